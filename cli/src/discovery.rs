//! Finds and opens the devices that a program would have under `ibvrs run`.

use anyhow::{Context as _, Result};
use libibverbs_rs::{Context, Discovery};
use serde::Serialize;

use crate::libdir::{self, Libdir};
use crate::shm;

/// The outcome of [`open`].
pub struct Opened {
    pub contexts: Vec<Context>,
    pub unusable: Vec<Unusable>,
}

/// A device that is present but cannot be used. This is part of the [listing](crate::listing).
#[derive(Serialize)]
pub struct Unusable {
    name: String,
    reason: String,
}

impl Unusable {
    pub fn new(name: &str, reason: impl ToString) -> Self {
        Self { name: name.to_owned(), reason: reason.to_string() }
    }

    pub fn to_text(&self) -> String {
        format!("{} is unusable: {}", self.name, self.reason)
    }
}

/// A search that reaches C providers through our library, and not the distribution's.
#[allow(unsafe_code)]
pub fn through(libdir: &Libdir) -> Discovery {
    // SAFETY: it is the library that this program carries.
    unsafe { Discovery::new().library(libdir.path().join("libibverbs.so.1")) }
}

/// Opens the device called `name`, which must succeed, or else every device that can be opened.
/// Naming shm0 turns it on.
pub fn open(name: Option<&str>) -> Result<Opened> {
    let discovery =
        through(&libdir::unpack()?).shm(name.is_some_and(shm::is_device) || shm::by_default()?);
    if let Some(name) = name {
        return Ok(Opened { contexts: vec![discovery.open_named(name)?], unusable: Vec::new() });
    }
    let scan = discovery.scan().context("cannot look for RDMA devices")?;
    let unusable = scan.unusable().iter().map(|it| Unusable::new(it.name(), it.reason()));
    let mut opened = Opened { contexts: Vec::new(), unusable: unusable.collect() };
    for device in scan.devices() {
        match device.open() {
            Ok(context) => opened.contexts.push(context),
            Err(error) => opened.unusable.push(Unusable::new(device.name(), error)),
        }
    }
    Ok(opened)
}
