//! Whether programs are offered shm0.

use std::env;

use anyhow::{Context, Result};
use libibverbs_rs::{Discovery, internal};

/// The device's name.
pub const NAME: &str = "shm0";
/// The library lists shm0 when this variable is `1`.
pub const VARIABLE: &str = "IBVRS_SHM";

/// What [`VARIABLE`] says, if it is set.
pub fn setting() -> Option<bool> {
    env::var_os(VARIABLE).filter(|value| !value.is_empty()).map(|value| value == "1")
}

/// The [`setting`] if there is one. Otherwise, yes only on a machine without RDMA.
///
/// A device that cannot be driven counts as RDMA: a job that was meant for an adapter must fail
/// there, not carry on within one host.
pub fn by_default() -> Result<bool> {
    if let Some(setting) = setting() {
        return Ok(setting);
    }
    // No C provider is loaded for this: a device that needs one counts just as well without it.
    let found = internal::search::<()>(&Discovery::new().shm(false), |_| Ok(None))
        .context("cannot look for RDMA devices")?;
    Ok(found.devices.is_empty() && found.unusable.is_empty())
}
