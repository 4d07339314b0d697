//! The rdma-core that a machine has: the one that a program would run on without us.
//!
//! Our libibverbs takes its providers from there, and `ibvrs run` falls back on it.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.

mod search;

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use memchr::{memchr, memmem, memrchr};

pub use self::search::usual_folders;

/// The name that programs and providers link against, which is ours too.
pub const SONAME: &str = "libibverbs.so.1";

/// How the reason starts when we leave out a device that rdma-core's own library may well list.
pub const REFUSED: &str = "its C provider cannot be hosted";

/// A libibverbs of rdma-core or of a fork, with what its build has compiled into it.
#[derive(Clone, Debug, PartialEq)]
pub struct Installation {
    /// The library's file, links resolved.
    pub library: PathBuf,
    /// The number in `IBVERBS_PRIVATE_34` and `librxe-rdmav34.so`.
    pub abi: u32,
    /// `VERBS_PROVIDER_DIR`, which a build may leave empty.
    pub providers: Option<PathBuf>,
    /// `IBV_CONFIG_DIR`, the folder of `driver NAME` lines.
    pub configuration: Option<PathBuf>,
}

impl Installation {
    /// All that the dynamic loader could find, from the one that it would take first.
    pub fn all() -> impl Iterator<Item = Self> {
        let mut seen = BTreeSet::new();
        search::libraries().filter(move |file| seen.insert(file.clone())).filter_map(Self::at)
    }

    /// Reads `file` and runs none of it. It gives `None` for anything but rdma-core's libibverbs
    /// for this processor, and so for ours.
    pub fn at(file: impl AsRef<Path>) -> Option<Self> {
        let library = file.as_ref().canonicalize().ok().filter(|file| file.is_file())?;
        let image = fs::read(&library).ok().filter(|image| is_for_this_processor(image))?;
        // The formats that `load_driver` makes file names with, such as `/lib/lib%s-rdmav34.so`.
        let formats = Vec::from_iter(strings_with(&image, b"%s-rdmav"));
        let abi = formats.iter().find_map(|format| {
            str::from_utf8(format).ok()?.strip_suffix(".so")?.rsplit_once("-rdmav")?.1.parse().ok()
        })?;
        let providers = formats.into_iter().filter_map(absolute).find_map(Path::parent);
        let configuration = (strings_with(&image, b"/libibverbs.d").filter_map(absolute))
            .find(|folder| folder.ends_with("libibverbs.d"));
        let [providers, configuration] = [providers, configuration].map(|it| it.map(Into::into));
        Some(Self { library, abi, providers, configuration })
    }

    /// Whether programs get it by themselves, which they do not if ours comes before it.
    pub fn is_default(&self) -> bool {
        search::libraries().next().is_some_and(|first| first == self.library)
    }
}

/// The release that a name such as `libefa.so.1.2.44.0` claims. What follows the number is the
/// packager's, as in `44.amzn0` and `44.0-187`.
pub fn named_release(file: &Path) -> Option<u32> {
    let (_, version) = file.file_name()?.to_str()?.split_once(".so.")?;
    match version.split('.').collect::<Vec<_>>()[..] {
        [_, _, release, _, ..] => release.parse().ok(),
        _ => None,
    }
}

fn is_for_this_processor(image: &[u8]) -> bool {
    let machine = if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };
    // The last byte of these is `ELFCLASS64`, and `e_machine` is at 18.
    image.starts_with(b"\x7fELF\x02") && image.get(18..20) == Some(&machine.to_ne_bytes())
}

/// The C strings of `image` that contain `part`.
fn strings_with<'a>(image: &'a [u8], part: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    memmem::find_iter(image, part)
        .filter_map(|at| Some(&image[memrchr(0, &image[..at])? + 1..at + memchr(0, &image[at..])?]))
}

fn absolute(text: &[u8]) -> Option<&Path> {
    Some(Path::new(OsStr::from_bytes(text))).filter(|path| path.is_absolute())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packagers_suffix_hides_no_release() {
        for (name, release) in [
            ("libefa.so.1.3.58.amzn0", Some(58)),
            ("libionic.so.1.0.54.0-149.g3304be71", Some(54)),
            ("/usr/lib/libibverbs.so.1.14.44.0", Some(44)),
            ("libmlx5.so.1", None),
            ("libbnxt_re-rdmav34.so", None),
        ] {
            assert_eq!(named_release(Path::new(name)), release, "{name}");
        }
    }

    #[test]
    fn a_library_tells_its_abi_and_its_folders() {
        let own = fs::read("/proc/self/exe").unwrap();
        let folder = tempfile::tempdir().unwrap();
        let read = |parts: &[&[u8]]| {
            fs::write(folder.path().join("library"), parts.concat()).unwrap();
            let found = Installation::at(folder.path().join("library"))?;
            Some((found.abi, found.providers, found.configuration))
        };
        let header = &own[..64];
        let strings = b"\0lib%s-rdmav70.so\0/opt/lib/lib%s-rdmav70.so\0/opt/etc/libibverbs.d\0";
        let folders = (Some("/opt/lib".into()), Some("/opt/etc/libibverbs.d".into()));
        assert_eq!(read(&[header, strings]), Some((70, folders.0, folders.1)));
        assert_eq!(read(&[header, b"\0lib%s-rdmav34.so\0"]), Some((34, None, None)));
        assert_eq!(read(&[header, b"\0%s-rdmav and more\0"]), None);
        assert_eq!(read(&[b"\x7fELF\x01", &header[5..], strings]), None);
    }
}
