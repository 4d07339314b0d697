//! Where the dynamic loader looks for libibverbs. It cannot be asked, since it would answer with
//! ours.

use std::{
    env,
    ffi::{CStr, OsStr, c_char, c_uint},
    fs,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use ibvrs_core::secure_env;

use crate::SONAME;

/// The library folders of the distributions, and of CMake's default prefix.
pub fn usual_folders() -> impl Iterator<Item = PathBuf> {
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    ["/usr", "/usr/local"].into_iter().flat_map(move |prefix| {
        [&multiarch, "lib64", "lib"].map(|folder| PathBuf::from(prefix).join(folder))
    })
}

/// Each file with our soname, links resolved. One may come more than once.
///
/// The order is the loader's, except that the program's run path is last: `ibvrs run` overrules a
/// run path, and must see what the program will see.
pub fn libraries() -> impl Iterator<Item = PathBuf> {
    let variable = secure_env("LD_LIBRARY_PATH").unwrap_or_default();
    let named = Vec::from_iter(env::split_paths(&variable).filter(|it| !it.as_os_str().is_empty()));
    let within = |folder: PathBuf| folder.join(SONAME);
    let cached = cached(&fs::read("/etc/ld.so.cache").unwrap_or_default()).unwrap_or_default();
    let last = usual_folders().chain(search_path()).map(within);
    named.into_iter().map(within).chain(cached).chain(last).flat_map(fs::canonicalize)
}

/// The entries for our soname in what `ldconfig` wrote, whose format is in glibc's `dl-cache.h`.
fn cached(cache: &[u8]) -> Option<Vec<PathBuf>> {
    const HEADER: usize = 48;
    const ENTRY: usize = 24;

    // Before glibc 2.32, a table in an older format comes first.
    let cache = &cache[memchr::memmem::find(cache, b"glibc-ld.so.cache1.1")?..];
    let number = |at| Some(u32::from_ne_bytes(*cache.get(at..)?.first_chunk()?) as usize);
    let text = |at| Some(CStr::from_bytes_until_nul(cache.get(number(at)?..)?).ok()?.to_bytes());
    let entries = (0..number(20)?).map(|index| HEADER + index * ENTRY);
    let files = entries.map_while(|entry| text(entry + 4).zip(text(entry + 8)));
    let files = files.filter(|(soname, _)| *soname == SONAME.as_bytes());
    Some(files.map(|(_, file)| OsStr::from_bytes(file).into()).collect())
}

/// The folders that the loader searches for the program, with its run path expanded.
#[allow(unsafe_code)]
fn search_path() -> Vec<PathBuf> {
    /// `Dl_serpath`, and the head of `Dl_serinfo`, which is as long and is followed by them.
    #[repr(C)]
    #[derive(Clone, Copy, Default)]
    struct Pair {
        size_or_name: usize,
        count_or_flags: c_uint,
    }

    let mut head = Pair::default();
    // SAFETY: the program's handle is always valid. The first request fills in only the head, and
    // the second as many bytes as that says, among them the C strings that its entries point to.
    unsafe {
        let program = libc::dlopen(std::ptr::null(), libc::RTLD_LAZY);
        if program.is_null()
            || libc::dlinfo(program, libc::RTLD_DI_SERINFOSIZE, (&raw mut head).cast()) != 0
        {
            return Vec::new();
        }
        let mut block = vec![head; head.size_or_name.div_ceil(size_of::<Pair>()).max(1)];
        if libc::dlinfo(program, libc::RTLD_DI_SERINFO, block.as_mut_ptr().cast()) != 0 {
            return Vec::new();
        }
        let entries = block.iter().skip(1).take(head.count_or_flags as usize);
        let names = entries.map(|entry| CStr::from_ptr(entry.size_or_name as *const c_char));
        names.map(|name| OsStr::from_bytes(name.to_bytes()).into()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_gives_our_sonames_files_in_order_and_survives_being_cut() {
        let strings = b"libc.so.6\0/b/libibverbs.so.1\0/a/libibverbs.so.1\0";
        let mut cache = b"glibc-ld.so.cache1.1".to_vec();
        cache.extend([3, 0, 0, 0, 0, 0, 0].map(u32::to_ne_bytes).as_flattened());
        for [soname, file] in [[0, 0], [13, 10], [13, 29]] {
            let entry = [0, 120 + soname, 120 + file, 0, 0, 0];
            cache.extend(entry.map(u32::to_ne_bytes).as_flattened());
        }
        cache.extend(strings);

        let files = ["/b/libibverbs.so.1", "/a/libibverbs.so.1"].map(PathBuf::from);
        assert_eq!(cached(&cache).unwrap(), files);
        assert_eq!(cached(&[b"ld.so-1.7.0\0", &cache[..]].concat()).unwrap(), files);
        for length in 0..cache.len() {
            assert!(files.starts_with(&cached(&cache[..length]).unwrap_or_default()));
        }
    }

    #[test]
    fn the_search_path_has_the_loaders_own_folders() {
        let folders = search_path();
        assert!(folders.iter().any(|folder| folder.join("libc.so.6").exists()), "{folders:?}");
    }
}
