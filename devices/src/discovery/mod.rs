//! Finding devices: by RDMA netlink, or in sysfs where that is not to be had.

mod choice;
mod nldev;
mod sysfs;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use ibvrs_abi::verbs::{IBV_NODE_CA, IBV_NODE_UNKNOWN, IBV_NODE_UNSPECIFIED, ibv_node_type};
use ibvrs_core::secure_env;

pub use self::{
    choice::{Choice, Found, search, shm_is_asked_for},
    nldev::{copies_on_fork, is_omni_path},
    sysfs::{is_shms, past_the_view, read_node_type},
};

/// A device that exists and cannot be used.
#[derive(Clone, Debug)]
pub struct Unusable {
    name: String,
    reason: String,
}

impl Unusable {
    /// The device's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why not, as a sentence for people.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.reason)
    }
}

/// The type of a node, from the kernel's number for it.
fn node_type(number: u8) -> ibv_node_type {
    let known = IBV_NODE_CA.0..=IBV_NODE_UNSPECIFIED.0;
    if known.contains(&number.into()) { ibv_node_type(number.into()) } else { IBV_NODE_UNKNOWN }
}

/// Where sysfs is: `SYSFS_PATH`, or `/sys`.
pub fn sysfs_root() -> &'static Path {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        // Collecting the components drops a trailing slash.
        secure_env("SYSFS_PATH")
            .map_or("/sys".into(), |path| Path::new(&path).components().collect())
    });
    &ROOT
}
