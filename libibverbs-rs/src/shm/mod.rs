//! Fabrics of `shm0`: private ones for tests, looking into one, and making it fail on demand.
//!
//! The last two are what `ibvrs ps` and `ibvrs fault` do.
//!
//! ```
//! use libibverbs_rs::{Event, shm::Fabric};
//!
//! let fabric = Fabric::private()?;
//! let context = fabric.open()?;
//!
//! fabric.take_port_down()?;
//! assert_eq!(context.next_event()?, Event::PortError(1));
//! # Ok::<(), libibverbs_rs::Error>(())
//! ```

mod report;

use std::{fmt, num::NonZeroU32, path::Path};

use ibvrs_core::Errno;
use ibvrs_devices::Native;
use ibvrs_shm::{Fault, Operator};

pub use self::report::{Counters, Member, Qp, QpKind};
use crate::{Context, Device, Error, Failure, Gid, PKey, Result, binding::Binding};

/// A fabric that has members. A fault reaches them all, and lasts until it is undone or the last
/// of them has left.
pub struct Fabric {
    operator: Operator,
    place: ibvrs_shm::Fabric,
    /// What keeps a private fabric in being.
    _founder: Option<Context>,
}

impl Fabric {
    /// Makes a fabric that nothing else uses, so that tests can run side by side on any machine. It is
    /// removed once this and all its contexts are gone, and until then this counts as a member.
    pub fn private() -> Result<Self> {
        let name = format!("private-{:016x}", fastrand::Rng::new().u64(..));
        let place = ibvrs_shm::Fabric::named(name.as_ref()).map_err(Error::of("make a fabric"))?;
        Self::at(place.clone(), Some(device(place).open()?))
    }

    /// Attaches to the fabric that `IBVRS_FABRIC` names, which is the one that `shm0` opens. That works
    /// from any process of the fabric's user.
    ///
    /// If nobody has the device open, the error is of the kind
    /// [`NotFound`](std::io::ErrorKind::NotFound).
    pub fn attach() -> Result<Self> {
        Self::at(ibvrs_shm::Fabric::from_env().map_err(Error::of("attach to shm0"))?, None)
    }

    fn at(place: ibvrs_shm::Fabric, founder: Option<Context>) -> Result<Self> {
        let not_found = |error: ibvrs_core::Error| match error.errno() {
            Errno::ENODEV => ibvrs_core::Error::new(Errno::ENOENT, error.cause().to_owned()),
            _ => error,
        };
        let operator = Operator::attach(&place).map_err(not_found);
        Ok(Self {
            operator: operator.map_err(Error::of("attach to shm0"))?,
            place,
            _founder: founder,
        })
    }

    /// Opens its `shm0` as a new member, as another process would.
    pub fn open(&self) -> Result<Context> {
        device(self.place.clone()).open()
    }

    /// Its folder. Another process joins it with this as `IBVRS_FABRIC`, and `IBVRS_SHM=1`.
    pub fn path(&self) -> &Path {
        self.place.folder()
    }

    /// Each open context, with its QPs, as it is now.
    pub fn members(&self) -> Vec<Member> {
        self.operator.members().into_iter().map(Member::new).collect()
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

    /// Puts a QP into the error state. Its owner gets [`QpFatal`](crate::Event::QpFatal), and its queues flush.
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
        self.operator.inject(fault).map_err(Error::of(call))
    }
}

fn device(fabric: ibvrs_shm::Fabric) -> Device {
    Device { binding: Binding::Native(Native::Shm(fabric)) }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fabric").field(&self.path()).finish()
    }
}
