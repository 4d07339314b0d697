//! The list that keeps each device at one address while it exists.

use std::{collections::BTreeMap, sync::Mutex};

use ibvrs_core::{Errno, Error, Result, lock, log};
use ibvrs_devices::{Choice, Found, Native, search, shm_is_asked_for};

use crate::{
    device::{Binding, Device},
    hosted,
};

/// The devices that are left out although they have a C provider, and whether that has been said.
static REFUSED: Mutex<BTreeMap<String, bool>> = Mutex::new(BTreeMap::new());

/// Looks for devices, and returns them with what else the search found.
pub fn scan() -> Result<(Vec<Device>, Found<Device>)> {
    static KNOWN: Mutex<Vec<Device>> = Mutex::new(Vec::new());

    // The lock is held while providers load, so that threads agree on one device for each node. The
    // constructors of providers register them and no more, so they do not come back here.
    let mut known = lock(&KNOWN);
    let known_as = |same: &dyn Fn(&Binding) -> bool| {
        known.iter().find(|device| device.binding().is_some_and(same)).cloned()
    };
    let mut found = search(shm_is_asked_for(), |node| {
        let same = known_as(&|it| matches!(it, Binding::Hosted(old, _) if old.is(node)));
        same.map_or_else(|| hosted::bind(node), |device| Ok(Some(device)))
            .inspect_err(|_| _ = lock(&REFUSED).entry(node.name.clone()).or_default())
    })?;
    let native = |new: Native| {
        let same = known_as(&|it| matches!(it, Binding::Native(old) if old.is(&new)));
        same.unwrap_or_else(|| Device::native(new))
    };
    let current = found.devices.drain(..).map(|choice| match choice {
        Choice::Native(device) => native(device),
        Choice::Foreign(device) => device,
    });
    *known = current.collect();
    Ok((known.clone(), found))
}

/// The devices that exist now.
pub fn devices() -> Result<Vec<Device>> {
    let (devices, found) = scan()?;
    let shows_all = std::env::var_os("IBV_SHOW_WARNINGS").is_some();
    for device in &found.unusable {
        // rdma-core would list such a device, or say why not, so nobody expects it to be missing.
        let said = lock(&REFUSED).get_mut(device.name()).map(|said| std::mem::replace(said, true));
        let report = if shows_all || said == Some(false) { log::say } else { log::warn };
        report(format_args!("{} is not listed: {}", device.name(), device.reason()));
    }
    if devices.is_empty() && !found.kernel {
        let cause = "the kernel has no RDMA support loaded; IBVRS_SHM=1 gives a device without it";
        return Err(Error::new(Errno::ENOSYS, cause));
    }
    Ok(devices)
}
