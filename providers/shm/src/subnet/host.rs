//! Which host a process is on, and the adapters that it has there.

use std::{
    ffi::OsStr,
    net::{IpAddr, Ipv4Addr},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};

use super::{Port, Subnet};
use crate::{
    Fabric,
    fabric::digest,
    limits::{LONGEST_HOST_NAME, MAX_DEVICES},
    os,
};

/// A network namespace's place in a fabric, or that of a name within one.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub(crate) fabric: Fabric,
    pub(crate) name: Option<String>,
    pub(crate) namespace: u64,
    /// What is left out is as the fabric has it, or else one InfiniBand adapter.
    devices: Option<u8>,
    link_layer: Option<ibv_link_layer>,
}

/// How many adapters a host has, and of what kind.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Shape {
    pub devices: u8,
    pub link_layer: ibv_link_layer,
}

/// One of a host's devices, whether or not anyone has opened it. It has one port.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) host: Host,
    pub(crate) shape: Shape,
    pub(crate) index: u8,
    is_removed: bool,
}

const DEVICE_NAMES: [&str; MAX_DEVICES as usize] =
    ["shm0", "shm1", "shm2", "shm3", "shm4", "shm5", "shm6", "shm7"];

/// Which of its host's adapters a device of this name is.
pub fn device_index(name: &str) -> Option<u8> {
    DEVICE_NAMES.iter().position(|it| *it == name).map(|index| index as u8)
}

/// The GUID of the first adapter of the host that has the one with this GUID.
pub fn first_sibling(guid: u64) -> u64 {
    guid >> 8 << 8
}

pub(super) fn device_name(index: u8) -> &'static str {
    DEVICE_NAMES[usize::from(index % MAX_DEVICES)]
}

impl Host {
    /// The variables that give a host its name, its number of devices and their link layer.
    pub const VARIABLES: [&str; 3] = ["IBVRS_HOST", "IBVRS_DEVICES", "IBVRS_LINK_LAYER"];

    /// The host of the calling thread's network namespace.
    pub fn new(fabric: Fabric) -> Self {
        let namespace = os::network_namespace();
        Self { fabric, name: None, namespace, devices: None, link_layer: None }
    }

    /// The host that the environment describes.
    pub fn from_env() -> Result<Self> {
        Self::new(Fabric::from_env()?).with(Self::VARIABLES.map(std::env::var_os))
    }

    /// The fabric that it is in.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// The one that it was given, if any.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The same with these values of the [`VARIABLES`](Self::VARIABLES). An empty one counts as unset.
    pub fn with(self, [name, devices, link_layer]: [Option<impl AsRef<OsStr>>; 3]) -> Result<Self> {
        fn read<T>(
            which: usize,
            value: Option<impl AsRef<OsStr>>,
            parse: fn(&str) -> Result<T>,
        ) -> Result<Option<T>> {
            let text = value.as_ref().map(|it| it.as_ref().to_string_lossy());
            let named = |error| Error::invalid(format!("{}: {error}", Host::VARIABLES[which]));
            text.filter(|it| !it.is_empty()).map(|it| parse(&it).map_err(named)).transpose()
        }

        Ok(Self {
            name: read(0, name, Self::parse_name)?,
            devices: read(1, devices, Self::parse_devices)?,
            link_layer: read(2, link_layer, Self::parse_link_layer)?,
            ..self
        })
    }

    /// The host of this name in the same namespace.
    pub fn named(self, name: &str, shape: Shape) -> Result<Self> {
        let devices = Some(Self::parse_devices(&shape.devices.to_string())?);
        let link_layer = Some(shape.link_layer);
        Ok(Self { name: Some(Self::parse_name(name)?), devices, link_layer, ..self })
    }

    /// Reads a host's name, in which letter case does not count.
    pub fn parse_name(text: &str) -> Result<String> {
        let name = text.trim().to_ascii_lowercase();
        let is_valid = name.len() <= LONGEST_HOST_NAME
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let why = match () {
            () if name == "localhost" || name.parse::<IpAddr>().is_ok() => {
                "it would be taken for an address".to_owned()
            }
            () if is_valid => return Ok(name),
            () => format!(
                "that has up to {LONGEST_HOST_NAME} letters, digits, dots, hyphens and underscores, \
                 and starts with a letter or a digit"
            ),
        };
        Err(Error::invalid(format!("{text:?} is no host name: {why}")))
    }

    /// Reads a number of devices, in decimal or after `0x` in hexadecimal.
    pub fn parse_devices(text: &str) -> Result<u8> {
        let number = text.trim().to_ascii_lowercase();
        let count =
            number.strip_prefix("0x").map_or(number.parse(), |it| u8::from_str_radix(it, 16));
        count.ok().filter(|count| (1..=MAX_DEVICES).contains(count)).ok_or_else(|| {
            Error::invalid(format!("a host has from 1 to {MAX_DEVICES} devices, not {text:?}"))
        })
    }

    /// Reads a link layer, under its name or that of its protocol.
    pub fn parse_link_layer(text: &str) -> Result<ibv_link_layer> {
        match &*text.trim().to_ascii_lowercase() {
            "infiniband" | "ib" => Ok(IBV_LINK_LAYER_INFINIBAND),
            "ethernet" | "roce" => Ok(IBV_LINK_LAYER_ETHERNET),
            _ => Err(Error::invalid(format!("{text:?} is neither infiniband nor ethernet"))),
        }
    }

    /// Its adapters. This fails if the fabric already has the host in another shape.
    pub fn adapters(&self) -> Result<Vec<Adapter>> {
        let subnet = self.fabric.inspect();
        let port = |index| subnet.as_ref()?.find(self.guid(index));
        let known = port(0).map(Port::shape);
        let shape = Shape {
            devices: self.devices.or(known.map(|it| it.devices)).unwrap_or(1),
            link_layer: (self.link_layer.or(known.map(|it| it.link_layer)))
                .unwrap_or(IBV_LINK_LAYER_INFINIBAND),
        };
        port(0).map_or(Ok(()), |port| shape.check_against(port))?;
        let adapter = |index| {
            let is_removed = port(index).is_some_and(Port::is_removed);
            Adapter { host: self.clone(), shape, index, is_removed }
        };
        Ok((0..shape.devices).map(adapter).collect())
    }

    /// The address of a named host, if this one can find that under `name`. `shm1.NAME` is its second.
    ///
    /// A bare name must not hide one of DNS, so it counts only for a host that is known to be in this
    /// namespace. Names that end in `.localhost` are nobody else's (RFC 6761).
    pub fn resolve(&self, name: &str) -> Option<Ipv4Addr> {
        let name = Self::parse_name(name).ok()?;
        let rail =
            name.split_once('.').and_then(|(device, rest)| Some((device_index(device)?, rest)));
        let (index, name) = rail.filter(|(_, rest)| *rest != "localhost").unwrap_or((0, &name));
        if let Some(name) = name.strip_suffix(".localhost") {
            return Some(address_of(name, index));
        }
        let other = Self { name: Some(name.to_owned()), ..self.clone() };
        let is_there = |subnet: Subnet| subnet.find(other.guid(0)).is_some();
        (other == *self || self.fabric.inspect().is_some_and(is_there))
            .then(|| address_of(name, index))
    }

    /// It is locally administered, and known before the host has joined. The last byte is the index.
    pub(super) fn guid(&self, index: u8) -> u64 {
        let (fabric, name) = (self.fabric.name(), self.name.as_deref().unwrap_or_default());
        let host = digest(&[fabric, &self.namespace.to_le_bytes(), name.as_bytes()]);
        0x02 << 56 | host >> 16 << 8 | u64::from(index)
    }
}

/// How many of the bits of a named host's addresses say which of its adapters has them.
pub(super) const RAIL_PREFIX: u8 = 8 + MAX_DEVICES.ilog2() as u8;

/// A named host's own address on one adapter. It is of the loopback's network, where TCP reaches it with
/// no interface, and follows from the name, so that a client can have it before the server starts.
pub(super) fn address_of(name: &str, index: u8) -> Ipv4Addr {
    /// These have meanings already, as 127.0.0.1 and 127.0.1.1 do.
    const RESERVED: u64 = 1 << 16;
    const HOSTS: u64 = 1 << (32 - RAIL_PREFIX);

    // The last one would be the broadcast address.
    let host = RESERVED + digest(&[name.as_bytes()]) % (HOSTS - RESERVED - 1);
    Ipv4Addr::from_bits(127 << 24 | (u64::from(index) * HOSTS + host) as u32)
}

impl Shape {
    pub(super) fn check_against(self, port: &Port) -> Result<()> {
        let describe = |Self { devices, link_layer }| {
            let kind =
                if link_layer == IBV_LINK_LAYER_ETHERNET { "Ethernet" } else { "InfiniBand" };
            format!("{devices} {kind} device{}", if devices == 1 { "" } else { "s" })
        };
        if port.shape() == self {
            return Ok(());
        }
        let (host, [has, asked]) = (port.host_name(), [port.shape(), self].map(describe));
        let cause = format!(
            "the fabric has the host {host} with {has}, not {asked}; use the same options, another \
             --host, or another IBVRS_FABRIC"
        );
        Err(Error::new(Errno::EINVAL, cause))
    }
}

impl Adapter {
    /// Such as `shm0`.
    pub fn name(&self) -> &'static str {
        device_name(self.index)
    }

    /// That of the node, and of its port.
    pub fn guid(&self) -> u64 {
        self.host.guid(self.index)
    }

    /// The fabric that it is on.
    pub fn fabric(&self) -> &Fabric {
        &self.host.fabric
    }

    /// Whether a fault had removed it when it was listed.
    pub fn is_removed(&self) -> bool {
        self.is_removed
    }

    /// Whether two listings have found one device.
    pub fn is(&self, other: &Self) -> bool {
        (self.fabric().folder(), self.guid(), self.shape)
            == (other.fabric().folder(), other.guid(), other.shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_people_type_them() {
        assert_eq!(Host::parse_name(" Node-1.Rack_2\r\n").unwrap(), "node-1.rack_2");
        for name in ["", "-a", "a b", "a/b", "net:1", "é", "LocalHost", "10.0.0.1", &"a".repeat(64)]
        {
            assert!(
                Host::parse_name(name).unwrap_err().cause().contains("is no host name"),
                "{name}"
            );
        }
        assert_eq!([" 8\r", "0X2", "+3"].map(|it| Host::parse_devices(it).unwrap()), [8, 2, 3]);
        for count in ["0", "9", "-1", "two", "256"] {
            assert!(Host::parse_devices(count).unwrap_err().cause().contains("from 1 to 8"));
        }
        assert_eq!(Host::parse_link_layer(" RoCE ").unwrap(), IBV_LINK_LAYER_ETHERNET);
    }

    #[test]
    fn each_rail_is_a_network_of_the_loopbacks_apart_from_the_addresses_in_use() {
        for (name, index) in (0..2000).map(|number| (format!("node{number}"), number as u8 % 8)) {
            let address = address_of(&name, index);
            assert!(address.is_loopback() && address > Ipv4Addr::new(127, 0, 255, 255));
            assert_eq!(address.octets()[1] >> 5, index);
        }
    }
}
