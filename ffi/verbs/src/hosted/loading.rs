//! Finding the libraries of providers, and loading them.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use ibvrs_abi::private::RELEASES;
use ibvrs_core::{log, secure_env};
use libloading::os::unix::{Library, RTLD_NOW};

use super::registry::file_holding;

const CONFIGURATION: &str = "/etc/libibverbs.d";

/// Loads the next group of providers: those that the environment names, then those that the machine
/// is configured with. Returns `false` if none was left.
pub fn load_more() -> bool {
    static DONE: AtomicUsize = AtomicUsize::new(0);

    let names = match DONE.fetch_add(1, Relaxed) {
        0 => match named_by_environment() {
            Some(names) => names,
            None => return load_more(),
        },
        1 => configured(Path::new(CONFIGURATION)),
        _ => return false,
    };
    let folders = folders();
    for name in names {
        if let Err(why) = load(&name, &folders) {
            log::warn(format_args!("cannot load the provider {name}: {why}"));
        }
    }
    true
}

fn named_by_environment() -> Option<Vec<String>> {
    let list = secure_env("RDMAV_DRIVERS").or_else(|| secure_env("IBV_DRIVERS"))?;
    let list = list.to_string_lossy();
    Some(list.split([':', ';']).filter(|name| !name.is_empty()).map(str::to_owned).collect())
}

/// The names in the `driver NAME` lines of the folder's files, sorted.
fn configured(folder: &Path) -> Vec<String> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let texts = files.filter(|file| file.is_file()).flat_map(fs::read_to_string);
    let name = |line: &str| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == "driver").and(words.next()).map(str::to_owned)
    };
    let mut names: Vec<_> =
        texts.flat_map(|text| text.lines().filter_map(name).collect::<Vec<_>>()).collect();
    names.sort();
    names.dedup();
    names
}

/// rdma-core has its folder of providers compiled in. These are the ones that distributions give
/// it, after the one beside this library.
fn folders() -> Vec<PathBuf> {
    let own = file_holding(load_more as *const _).and_then(|file| Some(file.parent()?.to_owned()));
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let usual = [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib64", "/usr/local/lib"];
    let all = own.into_iter().chain(usual.map(PathBuf::from));
    all.map(|folder| folder.join("libibverbs")).filter(|folder| folder.is_dir()).collect()
}

/// `name` is a provider's, or the path of its library up to the `-rdmav34.so`.
fn load(name: &str, folders: &[PathBuf]) -> Result<(), String> {
    let stem = if name.starts_with('/') { name.to_owned() } else { format!("lib{name}") };
    let mut abis: Vec<_> = RELEASES.iter().rev().map(|row| row.abi).collect();
    abis.dedup();
    let names: Vec<_> = abis.iter().map(|abi| format!("{stem}-rdmav{abi}.so")).collect();
    // Joining an absolute name replaces the folder.
    let places = folders.iter().map(PathBuf::as_path).chain([Path::new("/")]);
    let mut files = places.flat_map(|folder| names.iter().map(|name| folder.join(name)));
    match files.find(|file| file.exists()) {
        Some(file) => open(file.as_os_str()),
        // Then the dynamic loader may know it.
        None => (names.iter().find_map(|name| open(name.as_ref()).ok()))
            .ok_or(format!("there is no {stem}-rdmavN.so for any N of {abis:?}")),
    }
}

fn open(file: &OsStr) -> Result<(), String> {
    // SAFETY: the machine's configuration or the user has named it as a provider.
    let library = unsafe { Library::open(Some(file), RTLD_NOW) };
    library.map(std::mem::forget).map_err(|error| {
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_driver_lines_name_providers() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a"), "# driver old\n\tdriver  mlx5 x\nother efa\ndriver\n")
            .unwrap();
        fs::write(folder.path().join("b"), "driver /opt/libbnxt\ndriver mlx5").unwrap();
        fs::create_dir(folder.path().join("c")).unwrap();
        assert_eq!(configured(folder.path()), ["/opt/libbnxt", "mlx5"]);
    }
}
