//! The devices that ids are on, as the manager's core sees them.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use ibvrs_abi::verbs::{IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP};
use ibvrs_cm::{
    PerProcess, TransportKind,
    verbs::{self, DeviceAttributes, DeviceKey},
};
use ibvrs_core::{Errno, Error, Result, lock};
use libibverbs_rs::{Context, Discovery, LinkLayer, Transport};

use crate::error::cause;

/// The devices that an id may use.
#[derive(Clone, Default)]
pub(crate) enum Devices {
    /// Whichever of the kernel's its address leads to.
    #[default]
    Kernel,
    /// Whichever of those of this shm0's host, which keeps the fabric in being.
    Shm(Device),
    One(Device),
}

impl Devices {
    /// The given device, or else the process's. As in librdmacm, shm0 takes all connections where it
    /// is listed, since an id is made before any address says which device it is for.
    pub fn choose(given: Option<&Context>) -> Result<Self> {
        if let Some(context) = given {
            return Device::new(context.clone()).map(Self::One);
        }
        let scan = Discovery::new().scan().map_err(cause)?;
        match scan.devices().iter().find(|device| device.fabric_path().is_some()) {
            Some(shm0) => Device::shared(key_of(shm0), || Ok(shm0.clone())).map(Self::Shm),
            None if scan.devices().is_empty() => {
                Err(Error::new(Errno::ENODEV, "there is no RDMA device; IBVRS_SHM=1 adds shm0"))
            }
            None => Ok(Self::Kernel),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Device(Arc<Open>);

struct Open {
    context: Context,
    attributes: DeviceAttributes,
    removed: AtomicBool,
}

impl Device {
    fn new(context: Context) -> Result<Self> {
        let (limits, device) = (context.limits(), context.device());
        // 255 stands for "the most" in a connection's terms.
        let depth = |limit: u32| limit.min(254) as u8;
        let is_ethernet =
            |port| context.port(port).map(|port| port.link_layer() == LinkLayer::Ethernet);
        let ethernet: Result<_, _> = (1..=context.port_count()).map(is_ethernet).collect();
        let attributes = DeviceAttributes {
            transport: match device.transport() {
                Transport::Iwarp => IBV_TRANSPORT_IWARP,
                _ => IBV_TRANSPORT_IB,
            },
            max_qp_wr: limits.queue_depth,
            max_initiator_depth: depth(limits.initiator_depth),
            max_responder_resources: depth(limits.responder_resources),
            is_kernels: device.fabric_path().is_none(),
            ethernet: ethernet.map_err(cause)?,
        };
        Ok(Self(Arc::new(Open { context, attributes, removed: false.into() })))
    }

    /// The context that all ids share which were given none. It closes with the last of them, so
    /// that nothing here holds up the removal of its device.
    fn shared(
        key: DeviceKey,
        find: impl FnOnce() -> Result<libibverbs_rs::Device>,
    ) -> Result<Self> {
        static OPEN: PerProcess<Mutex<Vec<Weak<Open>>>> = PerProcess::new();
        let mut open = lock(OPEN.get_or_make(|| Ok(Mutex::default()))?);
        open.retain(|open| open.strong_count() > 0);
        let usable =
            |open: &Arc<Open>| is(open.context.device(), key) && !open.removed.load(Relaxed);
        if let Some(known) = open.iter().filter_map(Weak::upgrade).find(usable) {
            return Ok(Self(known));
        }
        let device = Self::new(find()?.open().map_err(cause)?)?;
        open.push(Arc::downgrade(&device.0));
        Ok(device)
    }

    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Fails unless `context`, which `what` was made from, is of this device.
    pub fn check(&self, context: &Context, what: &str) -> Result<()> {
        let (ours, theirs) = (self.context().device(), context.device());
        is(theirs, key_of(ours)).then_some(()).ok_or_else(|| {
            let [ours, theirs] = [ours, theirs].map(|it| format!("{} ({})", it.name(), it.guid()));
            Error::invalid(format!("{what} is on {theirs}, but the address is on {ours}"))
        })
    }
}

fn key_of(device: &libibverbs_rs::Device) -> DeviceKey {
    DeviceKey { guid: u64::from(device.guid()).to_be(), index: device.index() }
}

fn is(device: &libibverbs_rs::Device, key: DeviceKey) -> bool {
    key_of(device).matches(key)
}

impl verbs::Device for Device {
    type Registry = Devices;

    fn transport_kind(devices: &Devices) -> Result<TransportKind> {
        let (Devices::One(open) | Devices::Shm(open)) = devices else {
            return Ok(TransportKind::Kernel);
        };
        let (device, is_alone) = (open.context().device(), matches!(devices, Devices::One(_)));
        match device.fabric_path() {
            Some(folder) => TransportKind::shm(
                &ibvrs_shm::Fabric::at(folder.into())?,
                device.guid().into(),
                is_alone,
            ),
            None => Ok(TransportKind::Kernel),
        }
    }

    fn find(devices: &Devices, key: DeviceKey) -> Result<Self> {
        let absent = |but: &str| {
            let guid = u64::from_be(key.guid);
            Error::new(Errno::ENODEV, format!("the address is on the device {guid:#018x}, {but}"))
        };
        match devices {
            Devices::One(device) | Devices::Shm(device) if is(device.context().device(), key) => {
                Ok(device.clone())
            }
            Devices::One(device) => {
                Err(absent(&format!("not on {}", device.context().device().name())))
            }
            Devices::Kernel | Devices::Shm(_) => Self::shared(key, || {
                let scan = Discovery::new().scan().map_err(cause)?;
                let found = scan.devices().iter().find(|device| is(device, key));
                found.cloned().ok_or_else(|| absent("which no provider drives"))
            }),
        }
    }

    fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    fn set_removed(&self) {
        self.0.removed.store(true, Relaxed);
    }
}
