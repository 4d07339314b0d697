//! An Elastic Fabric Adapter that reaches only itself, and the part of the efa driver that programs see.
//!
//! Every queue and doorbell is memory of the adapter's.

mod cq;
mod layout;
mod qp;
mod receive;
mod send;

use std::{
    cell::Cell,
    rc::Rc,
    sync::atomic::Ordering::{Acquire, Relaxed},
};

use ibvrs_abi::{
    kernel::{ioctl::RDMA_DRIVER_EFA, write::*},
    verbs::*,
};
use ibvrs_core::Errno;

use self::layout::{capability::*, *};
use crate::uverbs::{self, Adapter, Call, Identity, Key, NewQp, Numbers, Pd, Region, Result};

type Device = uverbs::Device<Efa>;
type Cq = uverbs::Cq<Efa>;
type Qp = uverbs::Qp<Efa>;

const MTU: u32 = 8928;
const RDMA_SIZE: u32 = 1 << 30;
const MOST_SENDS: u32 = 4096;
const LEAST_SENDS: u32 = 32;
const MOST_RECEIVES: u32 = 32768;
const SEND_BUFFERS: u16 = 2;
const RECEIVE_BUFFERS: u16 = 3;
const INLINE: u16 = 32;
const WIDE_INLINE: u16 = 80;

pub struct Efa {
    /// Whether it has WQEs of 128 bytes, ids of 64 bits and writes that take no receive.
    is_recent: bool,
    seed: u64,
    last_ah: Cell<u16>,
}

/// A register, on a page of its own.
pub struct Doorbell {
    page: Region,
    /// It is not 0, so that a library which ignores it fails.
    offset: usize,
}

impl Doorbell {
    fn new(call: &Call<'_>, offset: usize) -> Result<Self> {
        Ok(Self { page: call.context.region(1)?, offset })
    }

    fn read(&self) -> u32 {
        u32::from_le(self.page.word(self.offset).load(Acquire))
    }

    fn clear(&self) {
        self.page.word(self.offset).store(0, Relaxed);
    }
}

impl Efa {
    pub fn new(is_recent: bool, seed: u64) -> Self {
        Self { is_recent, seed, last_ah: Cell::new(0) }
    }

    fn sub_cqs(&self) -> u16 {
        if self.is_recent { 1 } else { 2 }
    }
}

impl Adapter for Efa {
    type Cq = cq::Ring;
    type Qp = qp::Queues;
    type Srq = ();

    fn identity(&self) -> Identity {
        // Older programs do not know the newer parts.
        let part = if self.is_recent { 0xefa1 } else { 0xefa0 };
        Identity {
            name: "efa_0",
            driver: "efa",
            driver_id: RDMA_DRIVER_EFA,
            pci_vendor: 0x1d0f,
            node_type: "7: unspecified",
            firmware: "0.0.0.0",
            device: ib_uverbs_query_device_resp {
                node_guid: 0x0000_00ff_fe00_0002_u64.to_be(),
                max_mr_size: 96 << 30,
                page_size_cap: !0xfff,
                vendor_id: 0x1d0f,
                vendor_part_id: part,
                hw_ver: part,
                max_qp: 256,
                max_qp_wr: MOST_SENDS as i32,
                max_sge: SEND_BUFFERS.into(),
                max_sge_rd: 1,
                max_cq: 512,
                max_cqe: 32768,
                max_mr: 65000,
                max_pd: 256,
                max_ah: 32768,
                max_pkeys: 1,
                phys_port_cnt: 1,
                ..Default::default()
            },
            port: ib_uverbs_query_port_resp {
                max_msg_sz: MTU,
                gid_tbl_len: 1,
                pkey_tbl_len: 1,
                state: IBV_PORT_ACTIVE.0 as u8,
                max_mtu: IBV_MTU_4096.0 as u8,
                active_mtu: IBV_MTU_4096.0 as u8,
                lmc: 1,
                max_vl_num: 1,
                active_width: 2,
                active_speed: 32,
                phys_state: 5,
                ..Default::default()
            },
            numbers: Numbers {
                pds: 0..256,
                keys: 16..65016,
                cqs: 0..512,
                srqs: 0..0,
                qps: 0..256,
                reuses_qps: true,
            },
        }
    }

    fn work(device: &Device) -> bool {
        let moved = device
            .qps
            .all()
            .iter()
            .fold(false, |moved, qp| send::run(device, qp) | receive::flush(qp) | moved);
        device.cqs.all().iter().fold(moved, |moved, cq| cq::check_arming(cq) | moved)
    }

    fn open(device: &Device, call: &Call<'_>) -> Result<()> {
        if call.request::<[u32; 2]>(0)?[0] & 3 != 3 {
            call.malformed(
                "does not own up to the batch limit and the least depth of a send queue",
            );
            return Err(Errno::EOPNOTSUPP);
        }
        call.respond(&ContextReply {
            // Queries of the device and address handles take driver data.
            commands: 3,
            sub_cqs: device.adapter.sub_cqs(),
            inline_size: INLINE,
            send_queue_bytes: MOST_SENDS * 64,
            batch: 16,
            least_sends: LEAST_SENDS as u16,
            wide_inline_size: if device.adapter.is_recent { WIDE_INLINE } else { 0 },
            ..Default::default()
        })?;
        call.context.driver.get_or_init(|| Box::new(()));
        Ok(())
    }

    fn describe(&self, call: &Call<'_>, _: &mut ib_uverbs_ex_query_device_resp) -> Result<()> {
        let recent = if self.is_recent { UNSOLICITED | WIDE_IDS } else { 0 };
        call.respond(&DeviceReply {
            mask: 0,
            sends: MOST_SENDS,
            receives: MOST_RECEIVES,
            send_buffers: SEND_BUFFERS,
            receive_buffers: RECEIVE_BUFFERS,
            rdma_size: RDMA_SIZE,
            capabilities: capability::READ
                | capability::WRITE
                | RNR_RETRY
                | NOTIFICATIONS
                | SOURCE_GID
                | recent,
        })
    }

    /// The one method says which interconnects reach a region. Here none is known.
    fn method(_: &Device, call: &mut Call<'_>, object: u16, method: u16) -> Option<Result<()>> {
        ((object, method) == (ibvrs_abi::kernel::ioctl::UVERBS_OBJECT_MR, 0x1000)).then(|| {
            call.begin("MR_QUERY", 0, 5)?;
            call.context.find::<Key>(call.number(0x1000)?)?;
            (0x1001..=0x1004).try_for_each(|id| call.reply(id, &0u16))
        })
    }

    fn create_pd(call: &Call<'_>, number: u32) -> Result<()> {
        call.respond(&[0, number])
    }

    fn rights(&self) -> ibv_access_flags {
        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE
    }

    /// Within a PD, every handle for one address gets the same index.
    fn create_ah(device: &Device, call: &Call<'_>, pd: &Rc<Pd>, gid: [u8; 16]) -> Result<u16> {
        let mut ours = device.ahs.all();
        ours.retain(|ah| Rc::ptr_eq(&ah.pd, pd));
        let after = device.adapter.last_ah.get();
        let mut free = (after + 1..u16::MAX)
            .chain(0..=after)
            .filter(|&it| ours.iter().all(|ah| ah.index != it));
        let same = ours.iter().find(|ah| ah.gid == gid).map(|ah| ah.index);
        let index = same
            .or_else(|| free.next().inspect(|&it| device.adapter.last_ah.set(it)))
            .ok_or(Errno::ENOMEM)?;
        call.respond(&[0, u32::from(index)]).map(|()| index)
    }

    fn create_cq(
        &self,
        call: &Call<'_>,
        number: u32,
        request: &ib_uverbs_ex_create_cq,
    ) -> Result<(cq::Ring, u32)> {
        cq::create(self, call, number, request).map(|ring| (ring, request.cqe))
    }

    fn create_qp(&self, call: &Call<'_>, qp: &NewQp) -> Result<(qp::Queues, ibv_qp_cap)> {
        qp::create(self, call, qp).map(|queues| (queues, qp.cap))
    }

    fn check_modify(_: &Call<'_>, qp: &Qp, mask: ibv_qp_attr_mask) -> Result<ibv_qp_attr_mask> {
        let state = IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY;
        let known = state
            | IBV_QP_PKEY_INDEX
            | IBV_QP_PORT
            | IBV_QP_QKEY
            | IBV_QP_SQ_PSN
            | IBV_QP_RNR_RETRY;
        let may_set_retries = qp.kind == IBV_QPT_DRIVER && qp.state() == IBV_QPS_RTR;
        let unchecked = if may_set_retries { IBV_QP_RNR_RETRY } else { ibv_qp_attr_mask::empty() };
        known.contains(mask).then_some(unchecked).ok_or(Errno::EOPNOTSUPP)
    }

    fn reset_qp(_: &Device, qp: &Qp) {
        qp.queues.reset();
        qp.change(|attr| attr.rnr_retry = 7);
    }

    fn trace_doorbells(qp: &Qp) {
        let receives = qp.queues.receive.as_ref().map(|ring| ring.doorbell.read());
        trace!(" sends={} receives={}", qp.queues.send.doorbell.read(), receives.unwrap_or(0));
        for cq in [&qp.send_cq, &qp.recv_cq].into_iter().flatten() {
            trace!(" cq={:08x}", cq.ring.doorbell.read());
        }
    }
}
