//! The choice between a native provider and one in C, which `IBVRS_PROVIDERS` steers.

use ibvrs_core::{Doing, Error, Result};
use ibvrs_shm::Host;
use ibvrs_uverbs::Node;

use super::{Unusable, nldev, sysfs, sysfs_root};
use crate::native::Native;

/// What drives a device. The C library and the Rust API each have their own way to C providers,
/// and so their own `F`.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Choice<F> {
    Native(Native),
    Foreign(F),
}

/// What [`search`] found.
#[derive(Debug)]
pub struct Found<F> {
    /// In the kernel's order, and shm0's last.
    pub devices: Vec<Choice<F>>,
    /// The devices that nothing drives.
    pub unusable: Vec<Unusable>,
    /// Whether the kernel has RDMA support loaded, with or without devices.
    pub kernel: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Preference {
    NativeFirst,
    NativeOnly,
    ForeignFirst,
}

impl Preference {
    fn from_env() -> Result<Self> {
        match std::env::var_os("IBVRS_PROVIDERS").filter(|value| !value.is_empty()) {
            None => Ok(Self::NativeFirst),
            Some(value) if value == "native" => Ok(Self::NativeOnly),
            Some(value) if value == "hosted" => Ok(Self::ForeignFirst),
            Some(value) => {
                Err(Error::invalid(format!("IBVRS_PROVIDERS is {value:?}, not hosted or native")))
            }
        }
    }
}

/// Whether `IBVRS_SHM` asks for `shm0`.
pub fn shm_is_asked_for() -> bool {
    std::env::var_os("IBVRS_SHM").is_some_and(|value| value == "1")
}

/// Lists the devices, each with its provider.
///
/// `foreign` is asked only where a C provider is wanted. It gives `None` if none is for that
/// device, and an error, which is final, if one is for it and cannot be used.
pub fn search<F>(
    with_shm: bool,
    mut foreign: impl FnMut(&Node) -> Result<Option<F>, String>,
) -> Result<Found<F>> {
    let preference = Preference::from_env()?;
    let nodes = match nldev::list(sysfs_root()) {
        None => sysfs::list(sysfs_root()).doing("list the devices in sysfs")?,
        nodes => nodes,
    };
    let mut found = Found { devices: Vec::new(), unusable: Vec::new(), kernel: nodes.is_some() };
    for node in nodes.into_iter().flatten() {
        let choice = node.and_then(|node| {
            choose(&node, preference, &mut foreign)
                .map_err(|reason| Unusable { name: node.name, reason })
        });
        match choice {
            Ok(choice) => found.devices.push(choice),
            Err(unusable) => found.unusable.push(unusable),
        }
    }
    if with_shm {
        match Host::from_env().and_then(|host| host.adapters()) {
            Ok(adapters) => {
                let (removed, present): (Vec<_>, _) =
                    adapters.into_iter().partition(|it| it.is_removed());
                let reason = "it has been removed with `ibvrs fault`";
                let gone = removed
                    .iter()
                    .map(|it| Unusable { name: it.name().into(), reason: reason.into() });
                found.unusable.extend(gone);
                found.devices.extend(present.into_iter().map(|it| Choice::Native(Native::Shm(it))));
            }
            Err(error) if found.devices.is_empty() => return Err(error),
            Err(error) => found
                .unusable
                .push(Unusable { name: "shm0".to_owned(), reason: error.cause().to_owned() }),
        }
    }
    Ok(found)
}

fn choose<F>(
    node: &Node,
    preference: Preference,
    foreign: impl FnOnce(&Node) -> Result<Option<F>, String>,
) -> Result<Choice<F>, String> {
    let path = node.path();
    path.metadata().map_err(|error| format!("{}: {error}", path.display()))?;
    let native = Native::bind(node);
    let lack = |remedy| {
        format!("there is no provider for {:?} at driver ABI {}; {remedy}", node.driver, node.abi)
    };
    if preference == Preference::NativeOnly {
        return native
            .map(Choice::Native)
            .ok_or_else(|| lack("IBVRS_PROVIDERS=native rules out those in C"));
    }
    match native {
        Some(native) if native.is_proven() && preference == Preference::NativeFirst => {
            Ok(Choice::Native(native))
        }
        Some(native) if native.is_proven() => {
            Ok(foreign(node)?.map_or(Choice::Native(native), Choice::Foreign))
        }
        Some(native) if native.is_emulated() => {
            Ok(foreign(node).ok().flatten().map_or(Choice::Native(native), Choice::Foreign))
        }
        // Code that has never met silicon is not chosen unasked.
        Some(native) => {
            let name = native.name();
            let found = foreign(node)
                .and_then(|it| it.ok_or(format!("rdma-core's {name} provider is not installed")));
            found.map(Choice::Foreign).map_err(|why| {
                format!("{why}; IBVRS_PROVIDERS=native chooses our own {name} provider, which has run only on an emulator")
            })
        }
        None => foreign(node)?
            .map(Choice::Foreign)
            .ok_or_else(|| lack("is the package with rdma-core's providers installed?")),
    }
}
