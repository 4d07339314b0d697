//! An open device.

use std::{
    collections::BTreeMap,
    fmt,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, MutexGuard},
};

use ibvrs_core::Provider;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{Device, Error, Event, Port, Result, native::Opener, port::Tables};

/// An open device. Clones share it, and the last one closes it.
///
/// Its descriptor ([`AsFd`]) is readable while [`next_event`](Self::next_event) has an event.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    device: Device,
    provider: Box<dyn ibvrs_core::Device>,
    port_count: u8,
    /// The tables of the ports that no event has outdated.
    ports: Mutex<BTreeMap<u8, Arc<Tables>>>,
}

struct Erase;

impl Opener for Erase {
    type Output = Box<dyn ibvrs_core::Device>;

    fn take<P: Provider>(self, provider: P) -> Self::Output {
        Box::new(provider)
    }
}

impl Context {
    pub(crate) fn open(device: &Device) -> Result<Self> {
        let provider = device.driver.open(Erase).map_err(Error::of("open device"))?;
        let attr = provider.query_device().map_err(Error::of("query device"))?;
        let (device, port_count) = (device.clone(), attr.orig_attr.phys_port_cnt);
        Ok(Self(Arc::new(Shared { device, provider, port_count, ports: Mutex::default() })))
    }

    /// The device that this is.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// How many ports there are. They are numbered from 1.
    pub fn port_count(&self) -> u8 {
        self.0.port_count
    }

    /// A view of a port and its tables as they are now.
    ///
    /// The tables are cached until the device raises an event about that port. While any event
    /// waits unread the cache is not trusted, so events need not be read. The state, the MTU, the
    /// names of interfaces and InfiniBand's GIDs can change without an event, and are asked for each
    /// time.
    pub fn port(&self, number: u8) -> Result<Port> {
        let provider = &*self.0.provider;
        let attr = provider.query_port(number).map_err(Error::of("query port"))?;
        // Held throughout, so that an event read meanwhile outdates the new tables and not the old.
        let mut ports = self.ports();
        let quiet = poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO);
        if quiet != Ok(0) || !ports.contains_key(&number) {
            let tables = Tables::query(provider, number, &attr).map_err(Error::of("query port"))?;
            ports.insert(number, Arc::new(tables));
        }
        Port::query(provider, number, attr, ports[&number].clone()).map_err(Error::of("query port"))
    }

    /// Takes the next event, which needs no acknowledgement. Once it has returned, [`port`](Self::port)
    /// shows the change.
    ///
    /// Waits for one, unless the descriptor is `O_NONBLOCK`: then the error is of the kind
    /// [`WouldBlock`](std::io::ErrorKind::WouldBlock).
    pub fn next_event(&self) -> Result<Event> {
        let event =
            Event::from_raw(self.0.provider.async_event().map_err(Error::of("read event"))?);
        self.ports().retain(|&number, _| event.port().is_some_and(|port| port != number));
        Ok(event)
    }

    fn ports(&self) -> MutexGuard<'_, BTreeMap<u8, Arc<Tables>>> {
        ibvrs_core::lock(&self.0.ports)
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.provider.async_fd()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.device().name()).finish()
    }
}
