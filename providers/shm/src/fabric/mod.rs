//! The fabric: a folder in which the members of one user find each other. There is no daemon.
//!
//! It holds the file `members` (see [`Member`]) and a socket for each member, named by its slot.
//! The connection manager keeps the file `ports` there, and a socket for each listener.

mod greeter;
mod groups;
pub mod locks;
mod member;
mod peer;
mod port;

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder},
    io::ErrorKind,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use ibvrs_abi::verbs::ibv_gid;
use ibvrs_core::{Doing, Errno, Error, Result, secure_env};
use nix::unistd::geteuid;

pub use self::{
    greeter::Greeter,
    groups::{Group, Groups, MULTICAST_LIDS},
    member::{MEMBER_BITS, Member},
    peer::{Dial, Peer, Peers, SharedPool},
    port::{Change, Port},
};

const LONGEST_NAME: usize = 64;
/// A socket's address has 108 bytes, for the folder, a slash, a name of up to 16 and a NUL.
const LONGEST_PATH: usize = 90;
/// How the name of a listener's socket starts.
const LISTENER: &str = "cm";

/// Where a fabric is, whether or not it has members.
#[derive(Clone, Debug, PartialEq)]
pub struct Fabric {
    folder: PathBuf,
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
        Ok(Self { folder })
    }

    /// Its folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The GUID of the fabric's one port. It is locally administered, and differs between fabrics.
    pub fn guid(&self) -> u64 {
        // FNV-1a, of the name only: containers may see the folder at different paths.
        let name = self.folder.file_name().unwrap_or_default().as_bytes();
        let hash = name.iter().fold(0xcbf2_9ce4_8422_2325, |hash: u64, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        0x02 << 56 | hash >> 8
    }

    /// That port's one GID.
    pub fn gid(&self) -> ibv_gid {
        ibv_gid { raw: (0xfe80 << 112 | u128::from(self.guid())).to_be_bytes() }
    }

    /// The file whose locks stand for the connection manager's ports. Like the next, it is for use
    /// while shm0 is open, which keeps the folder in place.
    pub fn ports(&self) -> PathBuf {
        self.folder.join("ports")
    }

    /// The socket of the listener with this key, of 56 bits.
    pub fn listener(&self, key: u64) -> PathBuf {
        self.folder.join(format!("{LISTENER}{key:014x}"))
    }

    /// The keys of the listeners' sockets, those of dead ones too.
    pub fn listeners(&self) -> impl Iterator<Item = u64> {
        self.sockets().filter_map(|name| u64::from_str_radix(name.strip_prefix(LISTENER)?, 16).ok())
    }

    /// The slots that have sockets, those of dead members too.
    pub(crate) fn slots(&self) -> impl Iterator<Item = u32> {
        self.sockets().filter_map(|name| name.parse().ok())
    }

    fn sockets(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let sockets = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()));
        sockets.filter_map(|entry| entry.file_name().into_string().ok())
    }

    fn socket(&self, slot: u32) -> PathBuf {
        self.folder.join(slot.to_string())
    }

    fn members(&self) -> PathBuf {
        self.folder.join("members")
    }

    /// Makes the folder if need be, and checks that it is closed to other users. Returns `false` if
    /// its last member removed it meanwhile.
    fn prepare(&self) -> Result<bool> {
        let folder = self.folder.display();
        match DirBuilder::new().mode(0o700).create(&self.folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made.doing(format_args!("make the fabric {folder}"))?,
        }
        let found = match fs::symlink_metadata(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            found => found.doing(format_args!("inspect the fabric {folder}"))?,
        };
        if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o077 != 0 {
            let cause =
                format!("the fabric {folder} is not a folder of this user's with mode 0700");
            return Err(Error::new(Errno::EACCES, cause));
        }
        Ok(true)
    }

    /// Removes what members have left, and nothing else. The caller keeps new ones out.
    fn remove(&self) {
        // What cannot be removed is used again by the next member.
        self.slots()
            .map(|slot| self.socket(slot))
            .chain(self.listeners().map(|key| self.listener(key)))
            .for_each(|socket| _ = fs::remove_file(socket));
        let _ = fs::remove_file(self.ports());
        let _ = fs::remove_file(self.members());
        let _ = fs::remove_dir(&self.folder);
    }
}
