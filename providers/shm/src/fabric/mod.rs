//! The fabric: a folder in which the processes of one user find each other. There is no daemon.
//!
//! Each open device is an [`Endpoint`] with a slot, and its segment is a file that is named by that. So
//! a peer needs nothing from it to make contact.

mod endpoint;
mod folder;
mod groups;
mod heap;
mod peer;
mod port;

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use ibvrs_abi::verbs::ibv_gid;
use ibvrs_core::{Doing, Errno, Error, Keeper, Result, secure_env};
use nix::unistd::geteuid;

use self::folder::Folder;
#[cfg(test)]
pub use self::heap::heap_for_tests;
pub use self::{
    endpoint::{Endpoint, slot_of},
    groups::{Group, Groups, MULTICAST_LIDS},
    heap::{Block, Heap},
    peer::{Peer, PeerCache, Peers, open_segment},
    port::{Change, Port},
};
use crate::limits::VERSION;

const LONGEST_NAME: usize = 64;
const LONGEST_PATH: usize = 90;

/// Where a fabric is, whether or not it has endpoints.
#[derive(Clone, Debug, PartialEq)]
pub struct Fabric {
    folder: PathBuf,
    guid: u64,
}

impl Fabric {
    /// The fabric that `IBVRS_FABRIC` names: a name, the absolute path of a folder, or by default
    /// `default`.
    pub fn from_env() -> Result<Self> {
        let name = secure_env("IBVRS_FABRIC").filter(|name| !name.is_empty());
        Self::named(name.as_deref().unwrap_or("default".as_ref()))
    }

    /// The fabric that this value of `IBVRS_FABRIC` names.
    pub fn named(name: &OsStr) -> Result<Self> {
        if Path::new(name).is_absolute() {
            return Self::at(name.into());
        }
        let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-".contains(byte);
        if name.len() > LONGEST_NAME || !name.as_bytes().iter().all(allowed) {
            return Err(Error::invalid(format!(
                "IBVRS_FABRIC is {name:?}, not an absolute path or a name of up to {LONGEST_NAME} \
                 letters, digits, dots, hyphens and underscores"
            )));
        }
        Self::at(format!("/dev/shm/ibvrs-{}-{}", geteuid(), name.display()).into())
    }

    /// The fabric in this folder, whose parent exists.
    pub fn at(folder: PathBuf) -> Result<Self> {
        let folder: PathBuf = folder.components().collect();
        if folder.as_os_str().len() > LONGEST_PATH {
            let cause = format!("the fabric {} has over {LONGEST_PATH} bytes", folder.display());
            return Err(Error::new(Errno::ENAMETOOLONG, cause));
        }
        // FNV-1a, of the name only: containers may see the folder at different paths.
        let name = folder.file_name().unwrap_or_default().as_bytes();
        let hash = name.iter().fold(0xcbf2_9ce4_8422_2325, |hash: u64, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        Ok(Self { guid: 0x02 << 56 | hash >> 8, folder })
    }

    /// Its folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The GUID of the fabric's one port. It is locally administered, and differs between fabrics.
    pub fn guid(&self) -> u64 {
        self.guid
    }

    /// That port's one GID.
    pub fn gid(&self) -> ibv_gid {
        ibv_gid { raw: (0xfe80 << 112 | u128::from(self.guid())).to_be_bytes() }
    }

    /// The path of a file or a folder that goes with the fabric. It is for use while shm0 is open, which
    /// keeps its parent in place. Numbers and `port` are taken.
    pub fn file(&self, name: &str) -> PathBuf {
        self.subfolder().join(name)
    }

    /// Whether it has endpoints, from which its device has been removed.
    pub fn is_removed(&self) -> bool {
        // Listing the devices of a fabric that is not there starts no thread.
        self.subfolder().exists() && self.inspect(Port::is_removed) == Some(true)
    }

    /// Looks at the port without joining. `None` if there is no endpoint.
    pub(crate) fn inspect<T: Send>(&self, look: impl FnOnce(&Port) -> T + Send) -> Option<T> {
        Keeper::get().ok()?.run(|| {
            let folder = Folder::open(self).ok()??;
            folder.has_endpoints().ok()?.then(|| look(&folder.commons.port))
        })
    }

    /// The slots that have segments, those of dead endpoints too.
    pub(crate) fn slots(&self) -> impl Iterator<Item = u32> {
        let entries = fs::read_dir(self.subfolder()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    fn subfolder(&self) -> PathBuf {
        self.folder.join(format!("v{VERSION}"))
    }
}

pub(crate) fn random() -> Result<u64> {
    getrandom::u64().map_err(|_| Errno::EIO).doing("get a random number")
}

/// The error for a file of the fabric that cannot be given this length.
fn out_of_room(fabric: &Fabric, length: usize, errno: Errno) -> Error {
    let why = match errno {
        Errno::EFBIG => "that is more than RLIMIT_FSIZE (ulimit -f) allows",
        _ => errno.desc(),
    };
    let folder = fabric.folder.display();
    Error::new(errno, format!("cannot make a file of {length} bytes in {folder}: {why}"))
}
