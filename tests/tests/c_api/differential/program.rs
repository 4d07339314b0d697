//! Builds and runs the program in `tests/differential`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use ibvrs_tests::{Library, Release, every_case, prepared};

use super::transcript::Transcript;

const SONAME: &str = "libibverbs.so.1";

/// The library to load, and whether the intended differences are made up for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    RdmaCore,
    Ours,
    RdmaCoreAsOurs,
}

/// The program, as a provider of one release.
pub struct Differential {
    number: u32,
    binary: PathBuf,
}

impl Differential {
    pub fn build(number: u32) -> Self {
        let prefix = Release::new(number).tool("..");
        let binary = prepared(&format!("differential{number}"), || {
            let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("differential/{number}"));
            let output = Command::new("make")
                .args(["-C", concat!(env!("CARGO_MANIFEST_DIR"), "/differential")])
                .arg(format!("RELEASE={number}"))
                .arg(format!("PREFIX={}", prefix.display()))
                .arg(format!("OUT={}", out.display()))
                .output()
                .expect("make");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            out.join("differential")
        });
        Self { number, binary }
    }

    /// The release's own libibverbs.
    pub fn original(&self) -> PathBuf {
        let provider = Release::new(self.number).provider("mlx5");
        provider.ancestors().nth(2).expect("the folder of libraries").join(SONAME)
    }

    /// Runs these cases, or all if none is named, and checks which library answered.
    pub fn run(&self, side: Side, cases: &[&str]) -> Transcript {
        let library = match side {
            Side::Ours => Library::Ours.folder().expect("our library's folder").join(SONAME),
            Side::RdmaCore | Side::RdmaCoreAsOurs => self.original(),
        };
        let folder = tempfile::tempdir().expect("a temporary folder");
        let output = Command::new(&self.binary)
            .arg(if side == Side::RdmaCore { "rdma-core" } else { "ours" })
            .arg(env::var("DIFFERENTIAL_SEED").unwrap_or("1".into()))
            .arg(if every_case() { "1000" } else { "128" })
            .args(cases)
            .current_dir(&folder)
            .env_clear()
            .env("LD_LIBRARY_PATH", library.parent().expect("a folder"))
            .env("IBVRS_PROVIDER_RELEASE", self.number.to_string())
            .output()
            .expect("the program");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        let text = String::from_utf8_lossy(&output.stdout);
        let (loaded, trials) = text.split_once('\n').expect("the library's name");
        assert_eq!(fs::canonicalize(loaded).ok(), Some(library.canonicalize().expect(SONAME)));
        Transcript::parse(trials)
    }
}
