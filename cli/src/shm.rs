//! Whether programs are offered shm0.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use ibvrs_devices::past_the_view;

/// The device's name.
pub const NAME: &str = "shm0";
/// The library lists shm0 when this variable is `1`.
pub const VARIABLE: &str = "IBVRS_SHM";

/// Whether this is the name of one of a host's devices.
pub fn is_device(name: &str) -> bool {
    ibvrs_shm::device_index(name).is_some()
}

/// What [`VARIABLE`] says, if it is set.
pub fn setting() -> Option<bool> {
    env::var_os(VARIABLE).filter(|value| !value.is_empty()).map(|value| value == "1")
}

/// The [`setting`] if there is one. Otherwise, yes only on a machine without RDMA.
pub fn by_default() -> Result<bool> {
    setting().map_or_else(|| Ok(Kernel::survey()?.lacks_rdma()), Ok)
}

/// What the kernel has of RDMA, as far as that shows without loading a C provider.
pub struct Kernel {
    pub has_devices: bool,
    /// Whether some device has no native provider, or is not to use it.
    pub needs_c_provider: bool,
    /// If there is no device, a sentence on what shows that there was meant to be one.
    pub hidden_adapter: Option<String>,
}

impl Kernel {
    pub fn survey() -> Result<Self> {
        let mut needs_c_provider = false;
        let found = ibvrs_devices::search::<()>(false, |_| {
            needs_c_provider = true;
            Ok(None)
        });
        let found = found.context("cannot look for RDMA devices")?;
        let has_devices = !(found.devices.is_empty() && found.unusable.is_empty());
        let hidden_adapter = (!has_devices).then(hidden_adapter).flatten();
        Ok(Self { has_devices, needs_c_provider, hidden_adapter })
    }

    /// A device that cannot be driven or reached counts as RDMA: a job that was meant for an adapter
    /// must fail there, not carry on within one host.
    pub fn lacks_rdma(&self) -> bool {
        !self.has_devices && self.hidden_adapter.is_none()
    }
}

/// With `rdma system set netns exclusive`, a container that has not been given its adapter is shown
/// no device. The character devices belong to no namespace, and still show.
fn hidden_adapter() -> Option<String> {
    let sysfs = ibvrs_devices::sysfs_root();
    // A made-up sysfs describes some other machine than `/dev` does.
    let nodes = (sysfs == Path::new("/sys")).then(|| "/dev/infiniband".into());
    let node =
        [sysfs.join("class/infiniband_verbs")].into_iter().chain(nodes).find_map(|folder| {
            let mut names =
                fs::read_dir(past_the_view(&folder)).ok()?.flatten().map(|it| it.file_name());
            Some(folder.join(names.find(|name| name.as_encoded_bytes().starts_with(b"uverbs"))?))
        })?;
    Some(format!("there is {}, but no RDMA device in this network namespace", node.display()))
}
