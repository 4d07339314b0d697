//! The queues, regions and address handles of rsockets.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
    ptr::null_mut,
};

use ibvrs_abi::{rdmacm::RDMA_UDP_QKEY, verbs::*};
use ibvrs_bindings::{DataOps, done, linked::*};
use ibvrs_cm::verbs::QueuePair;
use ibvrs_core::{Errno, Error, Result};
use ibvrs_rsockets::verbs::{self, DataPath, Operation, Payload, SendWr};

use super::{Qp, Verbs};

/// An object of a device, which it keeps open.
type Owned<T> = ibvrs_bindings::Owned<T, Verbs>;

impl Verbs {
    /// The index of a GID. RoCE lists one for each version, and version 2 is the manager's default.
    fn gid_index(&self, port: u8, gid: &ibv_gid, entries: u32) -> Result<u8> {
        let found = (0..entries.min(256))
            .filter_map(|index| self.context.gid(port, index))
            .filter(|entry| entry.gid.raw == gid.raw);
        let best = found.max_by_key(|entry| entry.gid_type.0).map(|entry| entry.gid_index as u8);
        best.ok_or(Error::new(Errno::EADDRNOTAVAIL, "the port no longer has the path's GID"))
    }
}

impl DataPath for Verbs {
    type Queues = Queues;
    type Region = Region;
    type AddressHandle = Owned<ibv_ah>;

    fn create_queues(&self, qp_type: ibv_qp_type, cap: &mut ibv_qp_cap) -> Result<Queues> {
        let (context, entries) =
            (self.context.as_ptr(), (cap.max_send_wr + cap.max_recv_wr).cast_signed());
        let ops = self.context.data_ops()?;
        // SAFETY: each object keeps the context and the PD alive, and is dropped before the objects that
        // it was made from: as a local variable on failure, and as a field otherwise.
        unsafe {
            let channel = ibv_create_comp_channel(context);
            let what = "create a completion channel";
            let channel = Owned::new(channel, ibv_destroy_comp_channel, self.clone(), what)?;
            let cq = ibv_create_cq(context, entries, null_mut(), channel.as_ptr(), 0);
            let cq = Owned::new(cq, ibv_destroy_cq, self.clone(), "create a CQ")?;
            let mut init = ibv_qp_init_attr {
                send_cq: cq.as_ptr(),
                recv_cq: cq.as_ptr(),
                cap: *cap,
                qp_type,
                ..Default::default()
            };
            let qp = ibv_create_qp(self.pd.as_ptr(), &raw mut init);
            let qp = Owned::new(qp, ibv_destroy_qp, self.clone(), "create a QP")?;
            *cap = init.cap;
            Ok(Queues { ops, qp, cq, channel })
        }
    }

    unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        access: ibv_access_flags,
    ) -> Result<Self::Region> {
        // SAFETY: the region keeps the PD alive, and the contract of `DataPath::register` gives the
        // device the memory until the region is dropped.
        unsafe {
            let region = ibv_reg_mr(self.pd.as_ptr(), start.cast(), length, access);
            Owned::new(region, ibv_dereg_mr, self.clone(), "register memory").map(Region)
        }
    }

    fn create_address(&self, port: u8, path: &ibv_sa_path_rec) -> Result<Self::AddressHandle> {
        let ibv_port_attr { lmc, gid_tbl_len, .. } = self.context.port(port)?;
        let mut address = ibv_ah_attr {
            dlid: u16::from_be(path.dlid),
            sl: path.sl,
            src_path_bits: u16::from_be(path.slid) as u8 & !(u8::MAX << lmc.min(7)),
            static_rate: path.rate,
            port_num: port,
            ..Default::default()
        };
        if path.hop_limit > 1 || self.attributes.is_roce(port) {
            address.is_global = 1;
            address.grh = ibv_global_route {
                dgid: path.dgid,
                flow_label: u32::from_be(path.flow_label),
                sgid_index: self.gid_index(port, &path.sgid, gid_tbl_len.cast_unsigned())?,
                hop_limit: path.hop_limit.max(1),
                traffic_class: path.traffic_class,
            };
        }
        // SAFETY: the address handle keeps the PD alive.
        unsafe {
            let handle = ibv_create_ah(self.pd.as_ptr(), &raw mut address);
            Owned::new(handle, ibv_destroy_ah, self.clone(), "create an address handle")
        }
    }
}

pub struct Region(Owned<ibv_mr>);

impl verbs::Region for Region {
    fn lkey(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.0.as_ptr()).lkey }
    }

    fn rkey(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.0.as_ptr()).rkey }
    }
}

/// The provider's data path, and the objects in the order in which they are destroyed.
pub struct Queues {
    ops: DataOps,
    qp: Owned<ibv_qp>,
    cq: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
}

impl AsFd for Queues {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }
}

/// A request as C has it, with its SGEs in `sges`.
#[inline]
fn request(
    SendWr { id, payload, operation }: SendWr<'_, Owned<ibv_ah>>,
    sges: &mut [ibv_sge; 2],
) -> ibv_send_wr {
    let mut wr = ibv_send_wr { wr_id: id.unwrap_or(0), opcode: IBV_WR_SEND, ..Default::default() };
    wr.send_flags.set(IBV_SEND_SIGNALED, id.is_some());
    match payload {
        Payload::Inline([]) => {}
        Payload::Inline(bytes) => {
            sges[0] = ibv_sge {
                addr: bytes.as_ptr().expose_provenance() as u64,
                length: bytes.len() as u32,
                lkey: 0,
            };
            wr.send_flags |= IBV_SEND_INLINE;
        }
        Payload::Registered(given) => *sges = given,
    }
    (wr.num_sge, wr.sg_list) =
        (sges.iter().filter(|sge| sge.length > 0).count() as i32, sges.as_mut_ptr());
    match operation {
        Operation::Send => {}
        Operation::Write { address, rkey, immediate } => {
            wr.opcode =
                if immediate.is_some() { IBV_WR_RDMA_WRITE_WITH_IMM } else { IBV_WR_RDMA_WRITE };
            wr.imm_data = immediate.unwrap_or(0).to_be();
            wr.wr.rdma = ibv_send_rdma { remote_addr: address, rkey };
        }
        Operation::SendTo { address, qp_num } => {
            wr.wr.ud = ibv_send_ud {
                ah: address.as_ptr(),
                remote_qpn: qp_num,
                remote_qkey: RDMA_UDP_QKEY,
            };
        }
    }
    wr
}

impl verbs::Queues for Queues {
    type AddressHandle = Owned<ibv_ah>;

    fn qp(&self) -> impl QueuePair {
        // SAFETY: the result borrows `self`.
        unsafe { Qp::new(self.qp.as_non_null()) }
    }

    fn send(
        &self,
        first: SendWr<'_, Owned<ibv_ah>>,
        second: Option<SendWr<'_, Owned<ibv_ah>>>,
    ) -> Result<()> {
        let ([first_sges, second_sges], mut refused) =
            (&mut [[ibv_sge::default(); 2]; 2], null_mut());
        let mut second = second.map(|work| request(work, second_sges));
        let next = second.as_mut().map_or(null_mut(), std::ptr::from_mut);
        let mut first = ibv_send_wr { next, ..request(first, first_sges) };
        // SAFETY: the QP is live, and the requests and their inline data outlast the call.
        done(
            unsafe { (self.ops.post_send)(self.qp.as_ptr(), &raw mut first, &raw mut refused) },
            "post a send",
        )
    }

    fn receive(&self, wr_id: u64, mut into: ibv_sge) -> Result<()> {
        let (num_sge, mut refused) = ((into.length > 0).into(), null_mut());
        let mut wr = ibv_recv_wr { wr_id, next: null_mut(), sg_list: &raw mut into, num_sge };
        // SAFETY: the QP is live, and the request outlasts the call.
        done(
            unsafe { (self.ops.post_recv)(self.qp.as_ptr(), &raw mut wr, &raw mut refused) },
            "post a receive",
        )
    }

    fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>]) -> Result<&'a [ibv_wc]> {
        // SAFETY: the CQ is live, and the provider fills in as many completions as it returns.
        unsafe {
            let count =
                (self.ops.poll_cq)(self.cq.as_ptr(), room.len() as i32, room.as_mut_ptr().cast());
            let count =
                usize::try_from(count).map_err(|_| Error::new(Errno::EIO, "cannot poll the CQ"))?;
            Ok(room[..count].assume_init_ref())
        }
    }

    fn arm(&self) -> Result<()> {
        // SAFETY: the CQ is live.
        done(unsafe { (self.ops.req_notify_cq)(self.cq.as_ptr(), 0) }, "arm the CQ")
    }

    fn take_event(&self) -> Result<()> {
        let (mut cq, mut user) = (null_mut(), null_mut());
        // SAFETY: the channel is live, and its one CQ.
        unsafe {
            done(
                ibv_get_cq_event(self.channel.as_ptr(), &raw mut cq, &raw mut user),
                "wait for a completion",
            )?;
            ibv_ack_cq_events(cq, 1);
        }
        Ok(())
    }
}
