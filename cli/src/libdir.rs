//! The shared objects that this program carries: where they are unpacked, and how another
//! program is made to load them.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, iter};

use anyhow::{Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use tempfile::NamedTempFile;

use crate::private_folder;

struct Library {
    soname: &'static str,
    /// The name that linkers look for, and that NCCL tries first in `dlopen`.
    link_name: &'static str,
    image: &'static [u8],
}

// `LIBRARIES`, `DIGEST` of their contents, and `VIEW`, the one that shows our devices' files.
include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

/// A folder that holds all the libraries, intact.
pub struct Libdir(PathBuf);

/// Unpacks the libraries unless they are there already. Any number of processes may do so at once.
///
/// The cache folder comes first because the nodes of a cluster usually share it. Each build gets
/// a subfolder, so an upgrade never changes the libraries under a running job.
pub fn unpack() -> Result<Libdir> {
    let mut refusals = String::new();
    for base in bases() {
        match unpack_into(&base.join(DIGEST)) {
            Ok(libdir) => return Ok(libdir),
            Err(error) => refusals += &format!("\n  {}: {error:#}", base.display()),
        }
    }
    bail!("nowhere to unpack the libraries; set XDG_CACHE_HOME to a folder of your own{refusals}")
}

/// The folders that this program may keep files in, from the best.
pub fn bases() -> impl Iterator<Item = PathBuf> {
    let cache = dirs::cache_dir().map(|cache| cache.join("ibvrs"));
    cache.into_iter().chain([env::temp_dir().join(format!("ibvrs-{}", geteuid()))])
}

fn unpack_into(folder: &Path) -> Result<Libdir> {
    let folder = private_folder::create(folder)?;
    // The loader splits its variables at the first three and expands the last, with no escape.
    let special = folder.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte));
    ensure!(!special, "the loader takes no path with a space, `:`, `;` or `$` in it");
    ensure!(!statvfs(&folder)?.flags().contains(FsFlags::ST_NOEXEC), "it is mounted noexec");
    for library in LIBRARIES {
        library.install(&folder)?;
    }
    Ok(Libdir(folder))
}

impl Library {
    fn install(&self, folder: &Path) -> io::Result<()> {
        let path = folder.join(self.soname);
        match fs::read(&path) {
            Ok(image) if image == self.image => {}
            Ok(_damaged) => drop(self.stage(folder)?.persist(path)?),
            // The loser of a race must not replace the winner's file: over NFS, that would take
            // it away from processes that have already mapped it on other nodes.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                first_wins(self.stage(folder)?.persist_noclobber(path).map_err(|e| e.error))?;
            }
            Err(error) => return Err(error),
        }
        if self.link_name == self.soname {
            return Ok(());
        }
        first_wins(symlink(self.soname, folder.join(self.link_name)))
    }

    /// Writes the image under a temporary name, so that no reader meets a part of it.
    fn stage(&self, folder: &Path) -> io::Result<NamedTempFile> {
        // Writing past the limit would end this process with `SIGXFSZ`, and no word of why.
        if getrlimit(Resource::RLIMIT_FSIZE)?.0 < self.image.len() as u64 {
            let cause = format!("{} is larger than `ulimit -f` allows", self.soname);
            return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
        }
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(self.image)?;
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        file.as_file().sync_all()?;
        Ok(file)
    }
}

/// Accepts that another process created the same thing before us.
pub fn first_wins<T>(creation: io::Result<T>) -> io::Result<()> {
    match creation {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

impl Libdir {
    /// The folder's absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes `command` and its descendants load these libraries. `shm` says that they have shm0.
    pub fn apply_to(&self, command: &mut Command, shm: bool) {
        self.apply(command, Preloads { verbs: true, efa: false, view: shm });
    }

    /// The same for some of them.
    pub fn apply(&self, command: &mut Command, preloads: Preloads) {
        let [search, preload, asan] = ["LD_LIBRARY_PATH", "LD_PRELOAD", "ASAN_OPTIONS"]
            .map(|name| env::var_os(name).unwrap_or_default());
        if preloads.verbs {
            command.env("LD_LIBRARY_PATH", join([self.0.clone().into(), search]));
        }

        // A program's DT_RPATH, which conda sets, comes before LD_LIBRARY_PATH, but no search
        // takes place for a soname that is already loaded. The user's own preloads stay first,
        // where they can wrap our functions.
        let libraries = LIBRARIES.iter().filter(|library| match library.soname {
            VIEW => preloads.view,
            "libefa.so.1" => preloads.verbs && preloads.efa,
            _ => preloads.verbs,
        });
        let libraries = libraries.map(|library| self.0.join(library.soname).into());
        command.env("LD_PRELOAD", join(iter::once(preload).chain(libraries)));

        // AddressSanitizer refuses to start behind a preloaded library, lest that one define
        // `malloc`. Ours do not.
        command.env("ASAN_OPTIONS", join(["verify_asan_link_order=0".into(), asan]));
    }
}

/// Which libraries a program is to have, whatever it would find itself.
#[derive(Clone, Copy)]
pub struct Preloads {
    /// libibverbs and librdmacm.
    pub verbs: bool,
    /// rdma-core's libefa does not know the native provider's devices.
    pub efa: bool,
    pub view: bool,
}

/// Joins with colons. Empty parts are dropped: to the loader they mean the working directory.
fn join(parts: impl IntoIterator<Item = OsString>) -> OsString {
    let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
    parts.join(OsStr::new(":"))
}
