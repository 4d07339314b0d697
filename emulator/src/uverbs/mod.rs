//! The kernel's `ib_uverbs`: commands, objects, keys and event files, for any [`Adapter`].
//!
//! A context's handles own its objects, and an object owns those that it depends on. So one is busy for as
//! long as it has a second owner, and closing a context is dropping it.

mod address;
mod call;
mod context;
mod cq;
mod device;
mod events;
mod ioctl;
mod memory;
mod qp;
mod srq;
mod table;
mod write;
mod xrc;

use std::{ops::Range, rc::Rc};

use ibvrs_abi::{
    kernel::{ioctl::rdma_driver_id, write::*},
    verbs::*,
};
use ibvrs_core::Errno;

pub use self::{
    address::Ah,
    call::Call,
    context::{Context, Region},
    cq::Cq,
    device::Device,
    memory::{Binding, Key, Pd},
    qp::{NewQp, Qp},
    srq::Srq,
    table::{Number, Table},
};

pub type Result<T> = std::result::Result<T, Errno>;

/// What an adapter says of itself.
pub struct Identity {
    pub name: &'static str,
    pub driver: &'static str,
    pub driver_id: rdma_driver_id,
    pub pci_vendor: u32,
    pub node_type: &'static str,
    pub firmware: &'static str,
    pub device: ib_uverbs_query_device_resp,
    pub port: ib_uverbs_query_port_resp,
    pub numbers: Numbers,
}

/// The numbers that each kind of object gets.
pub struct Numbers {
    pub pds: Range<u32>,
    pub keys: Range<u32>,
    pub cqs: Range<u32>,
    pub srqs: Range<u32>,
    pub qps: Range<u32>,
    /// Whether a new QP takes the lowest free number, and not the next.
    pub reuses_qps: bool,
}

impl Identity {
    pub fn is_ethernet(&self) -> bool {
        self.port.link_layer == IBV_LINK_LAYER_ETHERNET.0
    }

    /// How many entries of the GID table are in use. They all hold the one [GID](Self::gid).
    pub fn gids(&self) -> u32 {
        if self.is_ethernet() { 2 } else { 1 }
    }

    pub fn gid(&self) -> [u8; 16] {
        (0xfe80 << 112 | u128::from(u64::from_be(self.device.node_guid))).to_be_bytes()
    }
}

/// An adapter with its kernel driver. The commands that it lacks fail with `EOPNOTSUPP`.
#[allow(unused_variables)]
pub trait Adapter: Sized + 'static {
    /// Its part of each kind of queue.
    type Cq;
    type Qp;
    type Srq;

    fn identity(&self) -> Identity;
    /// Looks at every doorbell once, and says whether anything moved.
    fn work(device: &Device<Self>) -> bool;

    fn open(device: &Device<Self>, call: &Call<'_>) -> Result<()>;
    /// Adds to the extended attributes of the device.
    fn describe(&self, call: &Call<'_>, core: &mut ib_uverbs_ex_query_device_resp) -> Result<()>;
    /// Runs a method of the driver's own, if this is one.
    fn method(
        device: &Device<Self>,
        call: &mut Call<'_>,
        object: u16,
        method: u16,
    ) -> Option<Result<()>>;

    fn create_pd(call: &Call<'_>, number: u32) -> Result<()>;
    /// The rights that a region can have.
    fn rights(&self) -> ibv_access_flags;
    /// Returns the address handle's number in requests.
    fn create_ah(device: &Device<Self>, call: &Call<'_>, pd: &Rc<Pd>, gid: [u8; 16])
    -> Result<u16>;

    /// Returns the entries granted too.
    fn create_cq(
        &self,
        call: &Call<'_>,
        number: u32,
        request: &ib_uverbs_ex_create_cq,
    ) -> Result<(Self::Cq, u32)>;
    fn resize_cq(call: &Call<'_>, cq: &Cq<Self>, entries: u32) -> Result<u32> {
        Err(Errno::EOPNOTSUPP)
    }
    /// The program is destroying it, and has not just ended.
    fn retire_cq(cq: &Cq<Self>) {}

    /// `attr` becomes what was granted.
    fn create_srq(
        call: &Call<'_>,
        number: u32,
        attr: &mut ibv_srq_attr,
        is_xrc: bool,
    ) -> Result<Self::Srq> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Returns the capacities that a query is to show too.
    fn create_qp(&self, call: &Call<'_>, qp: &NewQp) -> Result<(Self::Qp, ibv_qp_cap)>;
    /// Checks the driver's part of a change, and returns the attributes that its rules pass over.
    fn check_modify(
        call: &Call<'_>,
        qp: &Qp<Self>,
        mask: ibv_qp_attr_mask,
    ) -> Result<ibv_qp_attr_mask>;
    /// The QP is new, or has gone to RESET.
    fn reset_qp(device: &Device<Self>, qp: &Qp<Self>);
    /// The program is destroying it, and has not just ended.
    fn retire_qp(device: &Device<Self>, qp: &Qp<Self>) {}
    /// Writes what the doorbells of the QP and of its CQs now hold to the trace.
    fn trace_doorbells(qp: &Qp<Self>);
}
