//! Which release of rdma-core a provider is from.
//!
//! A provider does not say. But the libraries of a release carry its number in their file names, as
//! in `libmlx5.so.1.24.44.0`, and are installed together.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use ibvrs_abi::private::{Layout, RELEASES};
use ibvrs_core::secure_env;

const OVERRIDE: &str = "IBVRS_PROVIDER_RELEASE";

/// A release whose layouts are known.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub number: u32,
    pub layout: &'static Layout,
}

impl Release {
    fn numbered(number: u32) -> Option<Self> {
        Some(Self { number, layout: Layout::of(number)? })
    }

    /// The release of the provider in `file`, which uses the private ABI `abi`, or why it cannot be
    /// hosted.
    pub fn of(file: &Path, abi: u32) -> Result<Self, String> {
        if let Some(value) = secure_env(OVERRIDE).filter(|value| !value.is_empty()) {
            let named = value.to_str().and_then(|text| Self::numbered(text.parse().ok()?));
            let named = named.ok_or(format!("{OVERRIDE} is {value:?}, not {}", known(|_| true)))?;
            if named.layout.abi == abi {
                return Ok(named);
            }
        }
        identify(file, abi).map_err(|doubt| {
            format!(
                "{} {doubt}, and hosting it with the wrong layouts would corrupt memory; if it has \
                 those of {}, set {OVERRIDE} to that number",
                file.display(),
                known(|row| row.abi == abi)
            )
        })
    }
}

/// Words the range of releases that these rows have.
fn known(wanted: impl Fn(&&Layout) -> bool) -> String {
    let mut releases = RELEASES.iter().filter(wanted).flat_map(|row| row.first..=row.last);
    match (releases.next().unwrap_or_default(), releases.last()) {
        (first, Some(last)) => format!("a release of rdma-core from {first} to {last}"),
        (only, None) => format!("rdma-core {only}"),
    }
}

/// An error completes a sentence about the file.
fn identify(file: &Path, abi: u32) -> Result<Release, String> {
    let real = file.canonicalize().map_err(|error| format!("cannot be examined ({error})"))?;
    let folder = file.parent().unwrap_or(file);
    let suffix = format!("-rdmav{abi}.so");
    let is_verbs = |name: &str| name.starts_with("libibverbs.so.1.");
    // Its own name is the best witness, then those of the providers beside it.
    let witnesses: [&dyn Fn() -> Vec<PathBuf>; 3] =
        [&|| vec![real.clone()], &|| files(folder, |name| name.ends_with(&suffix)), &|| {
            [files(folder, is_verbs), files(&folder.join(".."), is_verbs)].concat()
        }];
    let fits = |it: &Version| Layout::of(it.release).is_none_or(|row| row.abi == abi);
    let versions = witnesses
        .iter()
        .map(|files| files().iter().filter_map(|file| Version::of(file)).filter(fits).collect())
        .find(|versions: &BTreeSet<_>| !versions.is_empty())
        .unwrap_or_default();

    let Some((first, last)) = versions.first().zip(versions.last()) else {
        return Err("is of a release that no file beside it tells".to_owned());
    };
    if let Some(Version { release, patch }) = versions.iter().find(|it| it.is_a_forks()) {
        return Err(format!("is from a vendor's fork of rdma-core, {release}.{patch}"));
    }
    let number = first.release;
    if number != last.release {
        return Err(format!("lies among files of rdma-core {number} and {}", last.release));
    }
    if let Some(tool) = ofed_tool(&real) {
        return Err(format!(
            "is from a vendor's fork of rdma-core {number}, to go by {}",
            tool.display()
        ));
    }
    Release::numbered(number).ok_or(format!("is from rdma-core {number}, which is not known here"))
}

/// The files in `folder` with such a name, links resolved.
fn files(folder: &Path, wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_str().is_some_and(&wanted));
    named.filter_map(|entry| entry.path().canonicalize().ok()).collect()
}

/// The OFED distributions keep upstream's numbers, and install this program in their prefix.
fn ofed_tool(library: &Path) -> Option<PathBuf> {
    let libraries = library.ancestors().find(|it| it.ends_with("lib") || it.ends_with("lib64"))?;
    Some(libraries.with_file_name("bin/ofed_info")).filter(|tool| tool.exists())
}

/// The end of a name such as `libefa.so.1.2.44.0`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Version {
    release: u32,
    patch: String,
}

impl Version {
    fn of(file: &Path) -> Option<Self> {
        let (_, numbers) = file.file_name()?.to_str()?.split_once(".so.")?;
        let mut numbers = numbers.splitn(4, '.').skip(2);
        Some(Self { release: numbers.next()?.parse().ok()?, patch: numbers.next()?.to_owned() })
    }

    fn is_a_forks(&self) -> bool {
        self.patch.parse::<u32>().is_err()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Identifies an rxe provider among these files. Each libmlx5 is linked to as a provider.
    fn among(abi: u32, names: &[&str]) -> Result<u32, String> {
        let prefix = tempfile::tempdir().unwrap();
        let provider = |name| prefix.path().join(format!("lib/libibverbs/lib{name}-rdmav{abi}.so"));
        for file in names.iter().map(|name| prefix.path().join(name)).chain([provider("rxe")]) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, "").unwrap();
        }
        if let Some(mlx5) = names.iter().find(|name| name.contains("libmlx5")) {
            symlink(prefix.path().join(mlx5), provider("mlx5")).unwrap();
        }
        identify(&provider("rxe"), abi).map(|release| release.number)
    }

    #[test]
    fn the_nearest_witness_tells() {
        assert_eq!(among(34, &["lib/libmlx5.so.1.24.44.0", "lib/libibverbs.so.1.14.50.1"]), Ok(44));
        assert_eq!(among(34, &["lib/libibverbs.so.1.14.50.1", "lib/libibverbs.so.1"]), Ok(50));
    }

    #[test]
    fn a_file_of_another_abi_is_no_witness() {
        assert_eq!(
            among(59, &["lib/libibverbs.so.1.14.44.0", "lib/libibverbs.so.1.15.60.0"]),
            Ok(60)
        );
        assert!(among(59, &["lib/libibverbs.so.1.14.44.0"]).unwrap_err().contains("no file"));
    }

    #[test]
    fn each_doubt_is_named() {
        for (abi, names, words) in [
            (34, &["lib/libibverbs.so.1.14.44.0", "lib/libibverbs.so.1.14.50.0"][..], "44 and 50"),
            (65, &["lib/libmlx5.so.1.27.66.0"], "rdma-core 66"),
            (57, &["lib/libmlx5.so.1.25.58.amzn0"], "fork of rdma-core, 58.amzn0"),
            (34, &["lib/libmlx5.so.1.25.54.0", "bin/ofed_info"], "bin/ofed_info"),
        ] {
            let doubt = among(abi, names).unwrap_err();
            assert!(doubt.contains(words), "{doubt}");
        }
    }
}
