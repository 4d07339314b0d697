//! Providers whose layout is not known for certain are refused, until the user names their release.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use ibvrs_tests::{Library, Program, Release};
use rstest::rstest;
use tempfile::TempDir;

use crate::{driver_of, in_guest};

/// A prefix that holds a copy of one release's rxe provider, and empty files for the rest.
struct Prefix {
    folder: TempDir,
    provider: PathBuf,
}

impl Prefix {
    fn new(release: &Release, files: &[&str]) -> Self {
        let (folder, original) = (TempDir::new().unwrap(), release.provider("rxe"));
        let providers = folder.path().join("lib/libibverbs");
        fs::create_dir_all(&providers).unwrap();
        fs::create_dir(folder.path().join("bin")).unwrap();
        let name = original.file_name().unwrap().to_str().unwrap();
        fs::copy(&original, providers.join(name)).unwrap();
        for file in files {
            fs::write(folder.path().join(file), "").unwrap();
            if file.contains("libmlx5") {
                let link = providers.join(name.replace("rxe", "mlx5"));
                symlink(folder.path().join(file), link).unwrap();
            }
        }
        Self { folder, provider: providers.join(name) }
    }

    fn hosted(&self, program: Program) -> Program {
        let stem = self.folder.path().join("lib/libibverbs/librxe");
        program.on(Library::Hosted).env("RDMAV_DRIVERS", stem).opening([self.provider.clone()])
    }
}

#[rstest]
#[case::by_mlx5("lib/libmlx5.so.1.25.63.0")]
#[case::by_libibverbs("lib/libibverbs.so.1.16.63.0")]
fn one_neighbour_tells_the_release(#[case] file: &str) {
    let release = Release::new(63);
    in_guest(|slots| {
        let prefix = Prefix::new(&release, &[file]);
        assert_eq!(driver_of("rxe0", &prefix.hosted(slots)), prefix.provider);
    });
}

/// Neither Debian's provider nor the native one takes the device instead.
#[rstest]
#[case::too_new(65, &["lib/libmlx5.so.1.27.66.0"], "66")]
#[case::alone(56, &[], "librxe-rdmav34.so")]
#[case::a_forks_version(57, &["lib/libmlx5.so.1.25.58.amzn0"], "58.amzn0")]
#[case::beside_ofed_info(59, &["lib/libmlx5.so.1.25.59.0", "bin/ofed_info"], "59")]
fn refused_until_overridden(#[case] number: u32, #[case] files: &[&str], #[case] named: &str) {
    let release = Release::new(number);
    in_guest(|slots| {
        let prefix = Prefix::new(&release, files);
        let slots = prefix.hosted(slots);
        for (variable, value) in [("IBV_SHOW_WARNINGS", "1"), ("IBVRS_LOG", "warn")] {
            let run = slots.clone().env(variable, value).start().wait();
            // The folder's random name could hold a number too.
            let reason = run.stderr.replace(prefix.folder.path().to_str().unwrap(), "");
            for part in ["rxe0", named, "IBVRS_PROVIDER_RELEASE"] {
                assert!(reason.contains(part), "{part} is not named by {run}");
            }
            assert_eq!(run.success(), "");
        }
        let overridden = slots.env("IBVRS_PROVIDER_RELEASE", number.to_string());
        assert_eq!(driver_of("rxe0", &overridden), prefix.provider);
    });
}

#[test]
fn the_override_leaves_other_abi_numbers_alone() {
    let release = Release::new(59);
    in_guest(|slots| {
        let slots = slots.env("IBVRS_PROVIDER_RELEASE", "56");
        let prefix = Prefix::new(&release, &[]);
        assert_eq!(prefix.hosted(slots.clone()).run(), "");
        assert_eq!(driver_of("rxe0", &release.hosted("rxe", slots)), release.provider("rxe"));
    });
}
