//! Finding the libraries of providers, and loading them.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use ibvrs_abi::private::RELEASES;
use ibvrs_core::{log, secure_env};
use ibvrs_installation::{Installation, usual_folders};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_NOW};

use super::registry::{Unfit, file_holding};

/// Those of the distributions and of CMake's default prefix, which count even without a libibverbs.
const CONFIGURATIONS: [&str; 2] = ["/etc/libibverbs.d", "/usr/local/etc/libibverbs.d"];

/// Each rdma-core of the machine, from the one that the program would have run on.
pub fn installations() -> &'static [Installation] {
    static ALL: LazyLock<Vec<Installation>> = LazyLock::new(|| Installation::all().collect());
    &ALL
}

/// Loads the next group of providers: those that the environment names, then those that the machine
/// is configured with. Returns `false` if none was left.
pub fn load_more() -> bool {
    static DONE: AtomicUsize = AtomicUsize::new(0);

    let names = match DONE.fetch_add(1, Relaxed) {
        0 => match secure_env("RDMAV_DRIVERS").or_else(|| secure_env("IBV_DRIVERS")) {
            Some(list) => words(list.as_bytes(), b":;").map(OsStr::to_owned).collect(),
            None => return load_more(),
        },
        1 => {
            let own = installations().iter().filter_map(|it| it.configuration.as_deref());
            configured(own.chain(CONFIGURATIONS.map(Path::new)).collect())
        }
        _ => return false,
    };
    let places = places();
    for name in names {
        load(&name, &places);
    }
    true
}

fn words<'a>(text: &'a [u8], separators: &'a [u8]) -> impl Iterator<Item = &'a OsStr> {
    let words = text.split(|byte| separators.contains(byte));
    words.filter(|word| !word.is_empty()).map(OsStr::from_bytes)
}

/// The names in the `driver NAME` lines of the folders' files, sorted. Those need not be UTF-8.
fn configured(folders: BTreeSet<&Path>) -> Vec<OsString> {
    let files = folders.into_iter().flat_map(fs::read_dir).flatten().flatten().map(|it| it.path());
    let mut names = BTreeSet::new();
    for text in files.filter(|file| file.is_file()).flat_map(fs::read) {
        names.extend(text.split(|&byte| byte == b'\n').filter_map(|line| {
            let mut words = words(line, b" \t\r");
            words.next().filter(|&word| word == "driver").and(words.next()).map(OsStr::to_owned)
        }));
    }
    Vec::from_iter(names)
}

/// Where a provider may be, and of which ABI. The empty folder leaves it to the dynamic loader.
///
/// After the folder beside this library come the two places that each rdma-core would try, so that
/// the leftovers of another never win over what it would have loaded.
fn places() -> Vec<(PathBuf, u32)> {
    let of_any_abi =
        |folder: PathBuf| RELEASES.iter().rev().map(move |it| (folder.clone(), it.abi));
    let own = file_holding(load_more as *const _).map(|file| file.with_file_name("libibverbs"));
    let installed = installations().iter().flat_map(|it| {
        // An installation that has been moved still has its providers beside it.
        let others = [it.library.with_file_name("libibverbs"), PathBuf::new()];
        it.providers.clone().into_iter().chain(others).map(|folder| (folder, it.abi))
    });
    let usual = usual_folders().map(|folder| folder.join("libibverbs")).chain([PathBuf::new()]);
    let all = own.into_iter().flat_map(of_any_abi).chain(installed);
    let mut seen = BTreeSet::new();
    (all.chain(usual.flat_map(of_any_abi)).filter(|place| seen.insert(place.clone())))
        .filter(|(folder, _)| folder.as_os_str().is_empty() || folder.is_dir())
        .collect()
}

/// `name` is a provider's, or the path of its library up to the `-rdmav34.so`. As in rdma-core, a
/// file that does not load is passed over for the next.
fn load(name: &OsStr, places: &[(PathBuf, u32)]) {
    let prefix = if Path::new(name).is_absolute() { "" } else { "lib" };
    let mut failure = None;
    for (folder, abi) in places {
        // Joining an absolute name replaces the folder.
        let suffix = format!("-rdmav{abi}.so");
        let file = folder.join(OsString::from_iter([prefix.as_ref(), name, suffix.as_ref()]));
        if file.is_absolute() && !file.is_file() {
            continue;
        }
        // SAFETY: the machine's configuration or the user has named it as a provider.
        let why = match unsafe { Library::open(Some(&file), RTLD_NOW) } {
            Ok(library) => return std::mem::forget(library),
            Err(error) => cause(&error),
        };
        // The loader starts with the name that it was given only if it has found no such file.
        if file.is_absolute() || !why.starts_with(&format!("{}:", file.display())) {
            failure.get_or_insert(Unfit { file, why: format!("does not load: {why}") });
        }
    }
    let name = name.display();
    match failure {
        Some(unfit) => unfit.record(),
        None => log::warn(format_args!("there is no {prefix}{name}-rdmavN.so for any known N")),
    }
}

/// The dynamic loader's own words.
pub fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}

/// Makes a library stay for good, if it is loaded.
pub fn keep_loaded(file: &Path) {
    let flags = RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    // SAFETY: nothing is loaded, so no code runs.
    std::mem::forget(unsafe { Library::open(Some(file), flags) }.ok());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_driver_lines_name_providers() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a"), "# driver old\n\tdriver  mlx5 x\nother efa\ndriver\n")
            .unwrap();
        fs::write(folder.path().join("b"), b"# \xa9\ndriver /opt/libbnxt\ndriver mlx5").unwrap();
        fs::create_dir(folder.path().join("c")).unwrap();
        assert_eq!(configured([folder.path()].into()), ["/opt/libbnxt", "mlx5"]);
    }
}
