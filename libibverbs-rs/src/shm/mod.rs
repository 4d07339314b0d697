//! Looking into a fabric of `shm0`, and making it fail on demand.
//!
//! This is what `ibvrs ps` and `ibvrs fault` do. It works from any process of the fabric's user,
//! whether or not that has the device open.
//!
//! ```no_run
//! use libibverbs_rs::{Discovery, Event, shm::Fabric};
//!
//! let scan = Discovery::new().shm(true).scan()?;
//! let shm0 = scan.devices().iter().find(|device| device.name() == "shm0").unwrap();
//! let context = shm0.open()?;
//!
//! Fabric::attach()?.take_port_down()?;
//! assert_eq!(context.next_event()?, Event::PortError(1));
//! # Ok::<(), libibverbs_rs::Error>(())
//! ```

mod failure;
mod report;

use std::{fmt, num::NonZeroU32};

use ibvrs_core::Errno;
use ibvrs_shm::{Fault, Operator};

pub use self::{
    failure::Failure,
    report::{Counters, Member, Qp, QpKind, QpState},
};
use crate::{Error, Gid, PKey, Result};

/// A fabric that has members. A fault reaches them all, and lasts until it is undone or the last
/// of them has left.
pub struct Fabric(Operator);

impl Fabric {
    /// Attaches to the fabric that `IBVRS_FABRIC` names, which is the one that `shm0` opens.
    ///
    /// If nobody has the device open, the error is of the kind
    /// [`NotFound`](std::io::ErrorKind::NotFound).
    pub fn attach() -> Result<Self> {
        let operator = ibvrs_shm::Fabric::from_env().and_then(|fabric| Operator::attach(&fabric));
        let not_found = |error: ibvrs_core::Error| match error.errno() {
            Errno::ENODEV => ibvrs_core::Error::new(Errno::ENOENT, error.cause().to_owned()),
            _ => error,
        };
        operator.map(Self).map_err(not_found).map_err(Error::of("attach to shm0"))
    }

    /// Each open context, with its QPs, as it is now.
    pub fn members(&self) -> Vec<Member> {
        self.0.members().into_iter().map(Member::new).collect()
    }

    /// Takes the port down, and raises [`PortError`](crate::Event::PortError) if it was up.
    pub fn take_port_down(&self) -> Result<()> {
        self.inject("take the port down", Fault::PortDown)
    }

    /// Brings the port up, and raises [`PortActive`](crate::Event::PortActive) if it was down.
    pub fn bring_port_up(&self) -> Result<()> {
        self.inject("bring the port up", Fault::PortUp)
    }

    /// Sets or empties one of the port's 8 GIDs, and raises [`GidChange`](crate::Event::GidChange).
    pub fn set_gid(&self, index: u32, gid: Option<Gid>) -> Result<()> {
        self.inject("set a GID", Fault::Gid { index, gid: gid.map_or([0; 16], Gid::into) })
    }

    /// Sets or empties one of the port's 8 P_Keys, and raises
    /// [`PKeyChange`](crate::Event::PKeyChange).
    pub fn set_pkey(&self, index: u16, pkey: Option<PKey>) -> Result<()> {
        let (index, pkey) = (index.into(), pkey.map_or(0, PKey::into));
        self.inject("set a P_Key", Fault::PKey { index, pkey })
    }

    /// Puts a QP into the error state. Its owner gets `IBV_EVENT_QP_FATAL`, and its queues flush.
    ///
    /// It fails if there is no such QP, if that is in RESET, or if its process is stopped.
    pub fn fail_qp(&self, number: u32) -> Result<()> {
        self.inject("fail a QP", Fault::QpError { qp: number })
    }

    /// Makes the `nth` send request from now fail, counting those of `qp` or else of the whole
    /// fabric. That request is not carried out. This replaces a failure that is still to come.
    pub fn fail_request(&self, nth: NonZeroU32, qp: Option<u32>, failure: Failure) -> Result<()> {
        let fault = Fault::FailRequest { nth: nth.get(), qp, status: failure.status() };
        self.inject("fail a request", fault)
    }

    /// Removes the device. It leaves the device list, and each context gets
    /// [`DeviceFatal`](crate::Event::DeviceFatal) and can from then on only be torn down.
    pub fn remove_device(&self) -> Result<()> {
        self.inject("remove the device", Fault::Remove)
    }

    /// Lets a removed device be listed and opened again. Contexts from before stay dead.
    pub fn restore_device(&self) -> Result<()> {
        self.inject("restore the device", Fault::Restore)
    }

    fn inject(&self, call: &'static str, fault: Fault) -> Result<()> {
        self.0.inject(fault).map_err(Error::of(call))
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").finish_non_exhaustive()
    }
}
