//! An open device.

use std::{
    collections::BTreeMap,
    fmt,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, MutexGuard},
};

use ibvrs_abi::verbs::{ibv_device_attr, ibv_device_attr_ex};
use ibvrs_core::readiness;
use ibvrs_devices::Tables;
use ibvrs_system::EFA_VENDOR;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{
    Device, Error, Event, Limits, Port, PortState, Result, backend::Backend, cq::Abandoned,
};

/// An open device. Clones share it, and it closes once they and all that was made from it are gone.
///
/// Its descriptor ([`AsFd`]) is readable while there is an [event](Self::next_event).
#[derive(Clone)]
#[doc(alias("ibv_context", "ibv_close_device"))]
pub struct Context(Arc<Shared>);

struct Shared {
    abandoned_cqs: Abandoned,
    device: Device,
    backend: Box<dyn Backend>,
    attr: ibv_device_attr_ex,
    /// The tables of the ports that no event has outdated.
    ports: Mutex<BTreeMap<u8, Arc<Tables>>>,
}

impl Context {
    pub(crate) fn open(device: &Device) -> Result<Self> {
        let backend = device.binding.open().map_err(Error::of("open device"))?;
        readiness::never_block(backend.device().async_fd()).map_err(Error::of("open device"))?;
        let attr = backend.device().query_device().map_err(Error::of("query device"))?;
        Ok(Self(Arc::new(Shared {
            abandoned_cqs: Abandoned::default(),
            device: device.clone(),
            backend,
            attr,
            ports: Mutex::default(),
        })))
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    pub(crate) fn provider(&self) -> &dyn ibvrs_core::Device {
        self.0.backend.device()
    }

    pub(crate) fn abandoned_cqs(&self) -> &Abandoned {
        &self.0.abandoned_cqs
    }

    pub(crate) fn attr(&self) -> &ibv_device_attr {
        &self.0.attr.orig_attr
    }

    // These go by the vendor, since only netlink tells the driver.
    pub(crate) fn is_efa(&self) -> bool {
        self.attr().vendor_id == EFA_VENDOR
    }

    pub(crate) fn is_mellanox(&self) -> bool {
        const OUI: u32 = 0x02c9;
        const AMONG_PCI_VENDORS: u32 = 0x15b3;
        matches!(self.attr().vendor_id, OUI | AMONG_PCI_VENDORS)
    }

    /// The device that this is.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// How many ports there are. They are numbered from 1.
    #[doc(alias = "phys_port_cnt")]
    pub fn port_count(&self) -> u8 {
        self.attr().phys_port_cnt
    }

    /// The most that the device offers.
    #[doc(alias("ibv_query_device", "ibv_query_device_ex"))]
    pub fn limits(&self) -> Limits {
        Limits::new(&self.0.attr, self.provider().completion_vectors())
    }

    /// The present time on the clock that [stamps completions](crate::Completion::timestamp), which has
    /// [its own rate](Limits::clock_khz).
    #[doc(alias = "ibv_query_rt_values_ex")]
    pub fn clock(&self) -> Result<u64> {
        self.provider().clock().map_err(Error::of("read clock"))
    }

    /// The first port that is active, if one is.
    pub fn active_port(&self) -> Result<Option<Port>> {
        let mut ports = (1..=self.port_count()).map(|number| self.port(number));
        ports
            .find(|port| port.as_ref().map_or(true, |port| port.state() == PortState::Active))
            .transpose()
    }

    /// A view of a port and its tables as they are now.
    ///
    /// The tables are cached until the device raises an event about that port. While any event
    /// waits unread the cache is not trusted, so events need not be read. The state, the MTU, the
    /// names of interfaces and InfiniBand's GIDs can change without an event, and are asked for each
    /// time.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self, number: u8) -> Result<Port> {
        let provider = self.provider();
        let attr = provider.query_port(number).map_err(Error::of("query port"))?;
        // Held throughout, so that an event read meanwhile outdates the new tables and not the old.
        let mut ports = self.ports();
        let quiet = poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO);
        if quiet != Ok(0) || !ports.contains_key(&number) {
            let tables = Tables::query(provider, self.device().binding.node(), number, &attr)
                .map_err(Error::of("query port"))?;
            ports.insert(number, Arc::new(tables));
        }
        Port::query(provider, number, attr, ports[&number].clone()).map_err(Error::of("query port"))
    }

    /// Waits for the next event, which needs no acknowledgement. Once it has returned,
    /// [`port`](Self::port) shows the change.
    #[doc(alias("ibv_get_async_event", "ibv_ack_async_event"))]
    pub fn next_event(&self) -> Result<Event> {
        loop {
            if let Some(event) = self.try_next_event()? {
                return Ok(event);
            }
            readiness::wait([self.as_fd()], None).map_err(Error::of("read event"))?;
        }
    }

    /// Takes the next event, if there is one now.
    #[doc(alias = "ibv_get_async_event")]
    pub fn try_next_event(&self) -> Result<Option<Event>> {
        let read = readiness::if_ready(self.provider().async_event());
        let event = read.map_err(Error::of("read event"))?.map(Event::from_raw);
        if let Some(event) = event.filter(|event| event.queue().is_none()) {
            self.ports().retain(|&number, _| event.port().is_some_and(|port| port != number));
        }
        Ok(event)
    }

    fn ports(&self) -> MutexGuard<'_, BTreeMap<u8, Arc<Tables>>> {
        ibvrs_core::lock(&self.0.ports)
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.provider().async_fd()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.device().name()).finish()
    }
}

/// Two are equal if one is a clone of the other.
impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}
