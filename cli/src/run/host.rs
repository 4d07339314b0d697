//! `ibvrs run --host`, `--devices` and `--link-layer`: where the program is on shm0's fabric.

use std::{env, ffi::OsString, process::Command};

use anyhow::Result;
use clap::Args;
use ibvrs_shm::{Adapter, Fabric, Host};

/// Each asks for shm0.
#[derive(Args)]
#[group(id = "place", multiple = true, conflicts_with_all = ["no_shm", "rdma_core"])]
pub struct Options {
    /// Run on a host of this name, with its own devices, addresses and ports on shm0's fabric
    #[arg(long, value_name = "NAME", value_parser = Host::parse_name)]
    host: Option<String>,
    /// Give the host this many devices, from shm0 on [default: 1, most: 8]
    #[arg(long, value_name = "N", value_parser = |text: &str| Host::parse_devices(text).map(|it| it.to_string()))]
    devices: Option<String>,
    /// Make them infiniband or ethernet, which is RoCE [default: infiniband]
    #[arg(long, value_name = "KIND", value_parser = |text: &str| Host::parse_link_layer(text).map(|_| text.trim().to_lowercase()))]
    link_layer: Option<String>,
}

impl Options {
    fn values(&self) -> [Option<&String>; 3] {
        [&self.host, &self.devices, &self.link_layer].map(Option::as_ref)
    }

    pub fn are_given(&self) -> bool {
        self.values().iter().any(Option::is_some)
    }

    /// Puts `command` on its host, and returns the adapters that it has there.
    ///
    /// It has none if `IBVRS_FABRIC` is wrong, which a program that needs them is told itself.
    pub fn apply_to(&self, command: &mut Command) -> Result<Vec<Adapter>> {
        let fabric = match Fabric::from_env() {
            Err(_) if !self.are_given() => return Ok(Vec::new()),
            fabric => fabric?,
        };
        let mut values = Host::VARIABLES.map(env::var_os);
        for ((value, given), name) in values.iter_mut().zip(self.values()).zip(Host::VARIABLES) {
            *value = given.map(OsString::from).or(value.take());
            command.envs(given.map(|given| (name, given)));
        }
        let host = Host::new(fabric).with(values)?;
        // The preload gives this out as it is.
        command.envs(host.name().map(|name| (Host::VARIABLES[0], name)));
        Ok(host.adapters()?)
    }
}
