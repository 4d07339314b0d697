//! Fabrics of `shm0`: private ones for tests, with several hosts if need be, looking into one, and making it
//! fail on demand.
//!
//! The last two are what `ibvrs ps` and `ibvrs fault` do.
//!
//! ```
//! use libibverbs_rs::{Event, LinkLayer, shm::Fabric};
//!
//! let fabric = Fabric::private()?;
//! let [a, b] = ["a", "b"].map(|name| fabric.add_host(name, 2, LinkLayer::Ethernet));
//! let (_near, far) = (a?[0].open()?, b?[1].open()?);
//!
//! fabric.ports().host("b").device("shm1").take_down()?;
//! assert_eq!(far.next_event()?, Event::PortError(1));
//! fabric.links().between("a", "b").device("shm0").cut()?;
//! # Ok::<(), libibverbs_rs::Error>(())
//! ```

mod faults;
mod report;

use std::{fmt, num::NonZeroU32, path::Path};

use ibvrs_abi::verbs::{IBV_LINK_LAYER_ETHERNET, IBV_LINK_LAYER_INFINIBAND};
use ibvrs_core::Errno;
use ibvrs_devices::Native;
use ibvrs_shm::{Adapter, Host, Operator, Shape};

pub use self::{
    faults::{Links, Ports},
    report::{Counters, Member, Qp, QpKind},
};
use crate::{Context, Device, Error, Failure, Gid, LinkLayer, PKey, Result, binding::Binding};

/// A fabric that has members. A fault lasts until it is undone or the last of them has left.
///
/// Those of this type reach every host that the fabric has. [`ports`](Self::ports) and [`links`](Self::links) aim.
pub struct Fabric {
    operator: Operator,
    /// The one whose `shm0` this opens.
    host: Host,
    /// What keeps a private fabric in being.
    _founder: Option<Context>,
}

impl Fabric {
    /// Makes a fabric that nothing else uses, so that tests can run side by side on any machine. It is
    /// removed once this and all its contexts are gone, and until then this counts as a member.
    pub fn private() -> Result<Self> {
        let name = format!("private-{:016x}", fastrand::Rng::new().u64(..));
        let place = ibvrs_shm::Fabric::named(name.as_ref()).map_err(Error::of("make a fabric"))?;
        let host = Host::new(place);
        Self::at(host.clone(), Some(open(&host)?))
    }

    /// Attaches to the fabric that `IBVRS_FABRIC` names, which is the one that `shm0` opens. That works
    /// from any process of the fabric's user.
    ///
    /// If nobody has the device open, the error is of the kind
    /// [`NotFound`](std::io::ErrorKind::NotFound).
    pub fn attach() -> Result<Self> {
        Self::at(Host::from_env().map_err(Error::of("attach to shm0"))?, None)
    }

    fn at(host: Host, founder: Option<Context>) -> Result<Self> {
        let not_found = |error: ibvrs_core::Error| match error.errno() {
            Errno::ENODEV => ibvrs_core::Error::new(Errno::ENOENT, error.cause().to_owned()),
            _ => error,
        };
        let operator = Operator::attach(host.fabric()).map_err(not_found);
        Ok(Self {
            operator: operator.map_err(Error::of("attach to shm0"))?,
            host,
            _founder: founder,
        })
    }

    /// Opens its `shm0` as a new member, as another process would.
    pub fn open(&self) -> Result<Context> {
        open(&self.host)
    }

    /// Adds a host with from 1 to 8 devices, as `ibvrs run --host` does, and returns those. If it has one of
    /// that name and shape already, they are that one's.
    pub fn add_host(&self, name: &str, devices: u8, link_layer: LinkLayer) -> Result<Vec<Device>> {
        let link_layer = match link_layer {
            LinkLayer::InfiniBand => Ok(IBV_LINK_LAYER_INFINIBAND),
            LinkLayer::Ethernet => Ok(IBV_LINK_LAYER_ETHERNET),
            other => Err(ibvrs_core::Error::invalid(format!("shm0 has no link layer {other}"))),
        };
        let add = || {
            let host = Host::new(self.host.fabric().clone());
            self.operator.add_host(&host.named(name, Shape { devices, link_layer: link_layer? })?)
        };
        Ok(add().map_err(Error::of("add a host"))?.into_iter().map(device).collect())
    }

    /// All its ports, to be narrowed and given a fault.
    pub fn ports(&self) -> Ports<'_> {
        Ports::new(&self.operator)
    }

    /// All its links, likewise.
    pub fn links(&self) -> Links<'_> {
        Links::new(&self.operator)
    }

    /// Its folder. Another process joins it with this as `IBVRS_FABRIC`, and `IBVRS_SHM=1`.
    pub fn path(&self) -> &Path {
        self.host.fabric().folder()
    }

    /// Each open context, with its QPs, as it is now.
    pub fn members(&self) -> Vec<Member> {
        self.operator.members().into_iter().map(Member::new).collect()
    }

    /// [`Ports::take_down`], for all.
    pub fn take_port_down(&self) -> Result<()> {
        self.ports().take_down()
    }

    /// [`Ports::bring_up`], for all.
    pub fn bring_port_up(&self) -> Result<()> {
        self.ports().bring_up()
    }

    /// [`Ports::set_gid`], for all.
    pub fn set_gid(&self, index: u32, gid: Option<Gid>) -> Result<()> {
        self.ports().set_gid(index, gid)
    }

    /// [`Ports::set_pkey`], for all.
    pub fn set_pkey(&self, index: u16, pkey: Option<PKey>) -> Result<()> {
        self.ports().set_pkey(index, pkey)
    }

    /// [`Ports::fail_qp`], wherever the QP is.
    pub fn fail_qp(&self, number: u32) -> Result<()> {
        self.ports().fail_qp(number)
    }

    /// [`Ports::fail_request`], counting on all.
    pub fn fail_request(&self, nth: NonZeroU32, qp: Option<u32>, failure: Failure) -> Result<()> {
        self.ports().fail_request(nth, qp, failure)
    }

    /// [`Ports::remove_devices`], for all.
    pub fn remove_device(&self) -> Result<()> {
        self.ports().remove_devices()
    }

    /// [`Ports::restore_devices`], for all.
    pub fn restore_device(&self) -> Result<()> {
        self.ports().restore_devices()
    }
}

fn device(adapter: Adapter) -> Device {
    Device { binding: Binding::Native(Native::Shm(adapter)) }
}

fn open(host: &Host) -> Result<Context> {
    device(host.adapters().map_err(Error::of("open device"))?.swap_remove(0)).open()
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fabric").field(&self.path()).finish()
    }
}
