//! The fabric: a folder in which the processes of one user find each other. There is no daemon.
//!
//! Each open device is an [`Endpoint`] with a slot, and its segment is a file that is named by that. So
//! a peer needs nothing from it to make contact.

mod endpoint;
mod folder;
mod groups;
mod heap;
mod peer;

use std::{
    ffi::OsStr,
    fs,
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use ibvrs_core::{Doing, Errno, Error, Result, secure_env};
use nix::{fcntl::OFlag, unistd::geteuid};

use self::folder::{COMMONS, Folder};
#[cfg(test)]
pub use self::heap::heap_for_tests;
pub use self::{
    endpoint::{Endpoint, slot_of},
    folder::Commons,
    groups::{Group, Groups},
    heap::{Block, Heap},
    peer::{Peer, PeerCache, Peers, open_segment},
};
use crate::{
    limits::VERSION,
    os::{self, Growing},
    shared::{Segment, Traffic},
    subnet::{Port, Subnet},
};

const LONGEST_NAME: usize = 64;
const LONGEST_PATH: usize = 90;

/// Where a fabric is, whether or not it has endpoints.
#[derive(Clone, Debug, PartialEq)]
pub struct Fabric {
    folder: PathBuf,
    /// The folder in which `ibvrs run` shows the devices' files, if it does.
    view: Option<PathBuf>,
}

impl Fabric {
    /// The fabric that `IBVRS_FABRIC` names: a name, the absolute path of a folder, or by default
    /// `default`.
    pub fn from_env() -> Result<Self> {
        let name = secure_env("IBVRS_FABRIC").filter(|name| !name.is_empty());
        let fabric = Self::named(name.as_deref().unwrap_or("default".as_ref()))?;
        Ok(Self { view: secure_env("IBVRS_VIEW").map(PathBuf::from), ..fabric })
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
        Ok(Self { folder, view: None })
    }

    /// Its folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What its GUIDs follow from. Containers may see the folder at different paths.
    pub(crate) fn name(&self) -> &[u8] {
        self.folder.file_name().unwrap_or_default().as_bytes()
    }

    /// Where a port's counters are kept while there is no fabric. That folder may be shared by the
    /// nodes of a cluster, and like an adapter's, the counters start anew with the machine.
    pub(crate) fn counter_store(&self, guid: u64) -> Option<PathBuf> {
        static BOOT: LazyLock<u64> = LazyLock::new(|| {
            let mut id = [0; 36];
            let file = os::open("/proc/sys/kernel/random/boot_id", OFlag::O_RDONLY);
            let _ = file.and_then(|file| nix::sys::uio::pread(file, &mut id, 0));
            digest(&[&id])
        });

        Some(self.view.as_ref()?.join(format!("counters/{:016x}-{guid:016x}", *BOOT)))
    }

    /// The path of a file or a folder that goes with the fabric. It is for use while shm0 is open, which
    /// keeps its parent in place. Numbers and `port` are taken.
    pub fn file(&self, name: &str) -> PathBuf {
        self.subfolder().join(name)
    }

    /// Looks at the ports without joining, and without a thread. `None` if there is no endpoint.
    pub(crate) fn inspect(&self) -> Option<Subnet> {
        let folder = Folder::open(self).ok()??;
        folder.has_endpoints().ok()?.then_some(folder.subnet)
    }

    /// The same, whether or not it has endpoints.
    pub(crate) fn map_subnet(&self) -> Result<Subnet> {
        let absent = || Error::new(Errno::ENODEV, format!("{} is gone", self.folder.display()));
        Ok(Folder::open(self)?.ok_or_else(absent)?.subnet)
    }

    /// Catches up with the ports that have been added.
    pub(crate) fn cover_subnet(&self, memory: &Growing) {
        let _ = os::open(&self.file(COMMONS), OFlag::O_RDWR).map(|file| memory.cover(file.as_fd()));
    }

    /// The segment in a slot as it is now, whether or not its endpoint lives.
    pub(crate) fn segment(&self, slot: u32) -> Option<Segment> {
        folder::map_segment(nix::fcntl::AT_FDCWD, &self.file(&slot.to_string()))
    }

    /// What a port has carried.
    pub(crate) fn traffic(&self, subnet: &Subnet, port: &Port) -> Traffic {
        let slots = self.slots().filter(|&slot| subnet.port_of_slot(slot) == port.number().into());
        port.traffic(slots.filter_map(|slot| self.segment(slot)))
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

/// A hash that is the same in every process and on every machine: FNV-1a, with its high bits folded in.
pub(crate) fn digest(parts: &[&[u8]]) -> u64 {
    let add = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = parts.iter().copied().flatten().fold(0xcbf2_9ce4_8422_2325, add);
    let hash = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    hash ^ hash >> 32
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
