//! Aiming faults at some of a fabric's ports and links.

use std::{fmt, num::NonZeroU32, time::Duration};

use ibvrs_shm::{Aim, Fault, LinkAim, LinkFault, Operator};

use crate::{Error, Failure, Gid, PKey, Result};

/// Some of the ports that a [`Fabric`](super::Fabric) has when a fault is given.
///
/// A fault fails, and changes nothing, if the fabric has no such host, device or port.
#[derive(Clone)]
#[must_use]
pub struct Ports<'a> {
    operator: &'a Operator,
    aim: Aim,
}

impl<'a> Ports<'a> {
    pub(super) fn new(operator: &'a Operator) -> Self {
        Self { operator, aim: Aim::default() }
    }

    /// Only those of one host: its [name](super::Member::host), what `hostname` prints there, or one of
    /// its IP addresses.
    pub fn host(mut self, host: &str) -> Self {
        self.aim.host = Some(host.to_owned());
        self
    }

    /// Only those of the devices with this name, such as `shm1`.
    pub fn device(mut self, name: &str) -> Self {
        self.aim.device = Some(name.to_owned());
        self
    }

    /// Only those with this number within their device. Each device has the one port 1.
    pub fn port(mut self, number: u8) -> Self {
        self.aim.port = Some(number);
        self
    }

    /// Takes them down, and raises [`PortError`](crate::Event::PortError) on each that was up.
    pub fn take_down(&self) -> Result<()> {
        self.inject("take the port down", Fault::PortDown)
    }

    /// Brings them up, and raises [`PortActive`](crate::Event::PortActive) on each that was down.
    pub fn bring_up(&self) -> Result<()> {
        self.inject("bring the port up", Fault::PortUp)
    }

    /// Sets or empties one of their 8 GIDs, or 64 on Ethernet, and raises [`GidChange`](crate::Event::GidChange).
    pub fn set_gid(&self, index: u32, gid: Option<Gid>) -> Result<()> {
        self.inject("set a GID", Fault::Gid { index, gid: gid.map_or([0; 16], Gid::into) })
    }

    /// Sets or empties one of their 8 P_Keys, and raises [`PKeyChange`](crate::Event::PKeyChange).
    pub fn set_pkey(&self, index: u16, pkey: Option<PKey>) -> Result<()> {
        let (index, pkey) = (index.into(), pkey.map_or(0, PKey::into));
        self.inject("set a P_Key", Fault::PKey { index, pkey })
    }

    /// Puts a QP into the error state. Its owner gets [`QpFatal`](crate::Event::QpFatal), and its queues flush.
    ///
    /// It fails if these ports have no such QP, or if that is in RESET.
    pub fn fail_qp(&self, number: u32) -> Result<()> {
        self.inject("fail a QP", Fault::QpError { qp: number })
    }

    /// Makes the `nth` send request from now fail, counting those of `qp` or else all of these ports'.
    /// That request is not carried out. This replaces a failure that is still to come.
    pub fn fail_request(&self, nth: NonZeroU32, qp: Option<u32>, failure: Failure) -> Result<()> {
        let fault = Fault::FailRequest { nth: nth.get(), qp, status: failure.status() };
        self.inject("fail a request", fault)
    }

    /// Removes their devices. Each leaves the device list, and each of its contexts gets
    /// [`DeviceFatal`](crate::Event::DeviceFatal) and can from then on only be torn down.
    pub fn remove_devices(&self) -> Result<()> {
        self.inject("remove the device", Fault::Remove)
    }

    /// Lets removed devices be listed and opened again. Contexts from before stay dead.
    pub fn restore_devices(&self) -> Result<()> {
        self.inject("restore the device", Fault::Restore)
    }

    fn inject(&self, call: &'static str, fault: Fault) -> Result<()> {
        self.operator.inject(&self.aim, fault).map_err(Error::of(call))
    }
}

/// Some of the links between those ports. Those within a host count only if it is the only one, or is
/// named at both ends.
///
/// No event tells of a link's fault, and the ports stay up: it is a switch or a cable further off that has
/// failed. Hosts are named as for [`Ports::host`].
#[derive(Clone)]
#[must_use]
pub struct Links<'a> {
    operator: &'a Operator,
    aim: LinkAim,
}

impl<'a> Links<'a> {
    pub(super) fn new(operator: &'a Operator) -> Self {
        Self { operator, aim: LinkAim::default() }
    }

    /// Only those between this host and any other.
    pub fn host(mut self, host: &str) -> Self {
        (self.aim.ports.host, self.aim.peer) = (Some(host.to_owned()), None);
        self
    }

    /// Only those between these two.
    pub fn between(mut self, host: &str, peer: &str) -> Self {
        (self.aim.ports.host, self.aim.peer) = (Some(host.to_owned()), Some(peer.to_owned()));
        self
    }

    /// Only one rail: those with a device of this name at either end.
    pub fn device(mut self, name: &str) -> Self {
        self.aim.ports.device = Some(name.to_owned());
        self
    }

    /// As for [`Ports::port`].
    pub fn port(mut self, number: u8) -> Self {
        self.aim.ports.port = Some(number);
        self
    }

    /// Only the direction that leaves the first host.
    pub fn one_way(mut self) -> Self {
        self.aim.is_one_way = true;
        self
    }

    /// Nothing crosses them. A reliable request is tried until its QP's retries run out, and is carried out
    /// once, even if only its acknowledgement is lost.
    pub fn cut(&self) -> Result<()> {
        self.impair("cut a link", LinkFault::Cut)
    }

    /// They are no longer cut, slow or lossy.
    pub fn heal(&self) -> Result<()> {
        self.impair("heal a link", LinkFault::Heal)
    }

    /// Each direction takes this long, up to a minute.
    pub fn set_delay(&self, delay: Duration) -> Result<()> {
        self.impair("delay a link", LinkFault::Delay(delay))
    }

    /// They lose this share of datagrams, from 0 to 1. With one seed, a port loses the same ones in each run.
    pub fn set_loss(&self, share: f64, seed: u64) -> Result<()> {
        self.impair("make a link lossy", LinkFault::Loss { share, seed })
    }

    fn impair(&self, call: &'static str, fault: LinkFault) -> Result<()> {
        self.operator.impair(&self.aim, fault).map_err(Error::of(call))
    }
}

impl fmt::Debug for Ports<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ports").field(&self.aim).finish()
    }
}

impl fmt::Debug for Links<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Links").field(&self.aim).finish()
    }
}
