//! A ConnectX-5 with one port that is cabled to itself, and the part of mlx5_ib that programs see.
//!
//! The queues and their doorbell records are in the program's memory. Only the UAR pages are the adapter's.

mod cq;
mod doorbell;
mod layout;
mod qp;
mod receive;
mod request;
mod responder;
mod send;
mod window;

use std::{
    cell::Cell,
    rc::Rc,
    time::{SystemTime, UNIX_EPOCH},
};

use ibvrs_abi::{
    kernel::{ioctl::RDMA_DRIVER_MLX5, write::*},
    verbs::*,
};
use ibvrs_core::Errno;
use nix::{sys::time::TimeValLike, time::ClockId};
use zerocopy::IntoBytes;

use self::{doorbell::Uar, layout::*};
use crate::{
    process::{Memory, Samples},
    report::not_modelled,
    uverbs::{self, Adapter, Call, Identity, NewQp, Numbers, Pd, Region, Result, Table},
};

type Device = uverbs::Device<Mlx5>;
type Cq = uverbs::Cq<Mlx5>;
type Qp = uverbs::Qp<Mlx5>;
type Srq = uverbs::Srq<Mlx5>;

const LID: u16 = 1;
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const MOST_QPS: u32 = 1 << 17;
const MOST_ENTRIES: u32 = 1 << 15;
const LONGEST_WQE: u16 = 512;

pub struct Mlx5 {
    is_roce: bool,
    uars: Table<Uar>,
    /// How often the doorbells have been looked at.
    sweep: Cell<u64>,
}

/// What the driver keeps for a context.
struct Context {
    /// With 1, a CQE carries the number that the library chose for its queue.
    cqe_version: u8,
    _clock: Region,
}

fn cqe_version(call: &Call<'_>) -> u8 {
    call.context
        .driver
        .get()
        .and_then(|it| it.downcast_ref())
        .map_or(0, |it: &Context| it.cqe_version)
}

/// The adapter's clock, which counts nanoseconds.
fn cycles() -> u64 {
    ClockId::CLOCK_MONOTONIC.now().map_or(0, |now| now.num_nanoseconds().cast_unsigned())
}

/// A doorbell record.
pub struct Record {
    memory: Rc<Memory>,
    address: u64,
}

impl Record {
    /// Checks the record, and the queue that comes with it.
    fn new(call: &Call<'_>, address: u64, buffer: u64, length: u64) -> Result<Self> {
        if !buffer.is_multiple_of(BLOCK as u64) || !address.is_multiple_of(8) {
            return Err(call.malformed("has a misaligned buffer or doorbell record"));
        }
        let thread = call.caller.thread;
        if !thread.has_mapped(buffer, length, true) || !thread.has_mapped(address, 8, true) {
            call.malformed(format_args!(
                "has a buffer of {length} bytes or a doorbell record that is not all mapped"
            ));
            return Err(Errno::EFAULT);
        }
        Ok(Self { memory: call.memory.clone(), address })
    }

    fn read(&self, word: u64) -> Option<u32> {
        self.memory.get(self.address + word).map(u32::from_be_bytes)
    }

    fn sample(&self, samples: &mut Samples, word: u64) -> Option<u32> {
        samples.word(&self.memory, self.address + word).map(u32::from_be_bytes)
    }

    fn trace(&self, label: &str) {
        trace!(" {label}={:08x?}", [0, 4].map(|word| self.read(word).unwrap_or(0)));
    }
}

impl Mlx5 {
    pub fn new(is_roce: bool) -> Self {
        Self { is_roce, uars: Table::cyclic(0x20..1 << 16), sweep: Cell::new(2) }
    }
}

impl Adapter for Mlx5 {
    type Cq = cq::Ring;
    type Qp = qp::Queues;
    type Srq = receive::SharedRing;

    fn identity(&self) -> Identity {
        let (guid, lid) = (0x0000_00ff_fe00_0001_u64.to_be(), if self.is_roce { 0 } else { LID });
        let features = IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B
            | ibv_device_cap_flags(1 << 21) // memory management extensions
            | IBV_DEVICE_XRC;
        let layer = if self.is_roce { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND };
        Identity {
            name: "mlx5_0",
            driver: "mlx5_core",
            driver_id: RDMA_DRIVER_MLX5,
            pci_vendor: 0x15b3,
            node_type: "1: CA",
            firmware: "16.35.1000",
            device: ib_uverbs_query_device_resp {
                fw_ver: 16 << 32 | 35 << 16 | 1000,
                node_guid: guid,
                sys_image_guid: guid,
                max_mr_size: u64::MAX,
                page_size_cap: !0xfff,
                vendor_id: 0x2c9,
                vendor_part_id: 4119,
                max_qp: MOST_QPS as i32,
                max_qp_wr: MOST_ENTRIES as i32,
                device_cap_flags: features.0,
                max_sge: 30,
                max_sge_rd: 30,
                max_cq: 1 << 23,
                max_cqe: (1 << 22) - 1,
                max_mr: 1 << 23,
                max_pd: 1 << 23,
                max_qp_rd_atom: 16,
                max_res_rd_atom: 1 << 21,
                max_qp_init_rd_atom: 16,
                atomic_cap: IBV_ATOMIC_HCA.0,
                max_mw: 1 << 23,
                max_mcast_grp: 1 << 21,
                max_mcast_qp_attach: 240,
                max_total_mcast_qp_attach: 240 << 21,
                max_ah: i32::MAX,
                max_srq: 1 << 23,
                max_srq_wr: MOST_ENTRIES as i32 - 1,
                max_srq_sge: 31,
                max_pkeys: 16,
                local_ca_ack_delay: 16,
                phys_port_cnt: 1,
                ..Default::default()
            },
            port: ib_uverbs_query_port_resp {
                // GIDs come from IP addresses, and a GRH is required.
                port_cap_flags: u32::from(self.is_roce) << 26,
                flags: self.is_roce.into(),
                max_msg_sz: 1 << 30,
                gid_tbl_len: if self.is_roce { 255 } else { 8 },
                pkey_tbl_len: if self.is_roce { 1 } else { 16 },
                lid,
                sm_lid: lid,
                state: IBV_PORT_ACTIVE.0 as u8,
                max_mtu: IBV_MTU_4096.0 as u8,
                active_mtu: IBV_MTU_4096.0 as u8,
                max_vl_num: 3,
                subnet_timeout: 18,
                active_width: 2,
                active_speed: 32,
                phys_state: 5,
                link_layer: layer.0,
                ..Default::default()
            },
            // No two kinds start alike, so that a library which mixes them up fails.
            numbers: Numbers {
                pds: 0x10..1 << 24,
                keys: 0x1800..1 << 24,
                cqs: 0x400..1 << 24,
                srqs: 0x700..1 << 24,
                qps: 0x1100..0x1100 + MOST_QPS,
                reuses_qps: false,
            },
        }
    }

    fn work(device: &Device) -> bool {
        device.adapter.sweep.update(|sweep| sweep + 1);
        let (mut samples, mut moved) = (Samples::default(), false);
        for qp in device.qps.all() {
            moved |= send::run(device, &qp, &mut samples);
            doorbell::check(device, &qp, false);
            moved |= receive::flush(&qp, &mut samples);
        }
        device.cqs.all().iter().fold(moved, |moved, cq| cq::check_arming(cq, &mut samples) | moved)
    }

    fn open(device: &Device, call: &Call<'_>) -> Result<()> {
        const DEVX: u32 = 1;
        const DYNAMIC_UARS: u64 = 2;
        const CLOCK_INFO_PAGE: u64 = 7 << 8;

        let request: ContextRequest = call.request(16)?;
        // Firmware without DEVX answers so, and libmlx5 then asks again without it.
        if request.flags & DEVX != 0 {
            return Err(Errno::EINVAL);
        }
        call.check_reserved(request.flags | request.mask == 0 && request.reserved == [0; 7])?;
        if request.fast_registers >= request.registers.saturating_add(request.registers % 2) {
            return Err(call.malformed("leaves no register that is not of low latency"));
        }
        if request.capabilities & DYNAMIC_UARS == 0 {
            return Err(not_modelled("static UAR pages"));
        }
        let cqe_version = request.cqe_version.min(1);
        call.respond(&ContextReply {
            qps: device.identity.device.max_qp.cast_unsigned(),
            register_size: 2 * doorbell::REGISTER as u32,
            cache_line: 64,
            longest_send: LONGEST_WQE,
            longest_receive: LONGEST_WQE,
            send_blocks: MOST_ENTRIES,
            receives: MOST_ENTRIES,
            shared_receives: MOST_ENTRIES,
            ports: 1,
            length: call.driver_room.length.min(size_of::<ContextReply>()) as u32,
            cqe_version,
            // Queries of the device and address handles take driver data.
            commands: 3,
            clock_versions: 1,
            log_uar_size: 12,
            uars_per_page: 1,
            ..Default::default()
        })?;
        let (clock, now) = (
            call.context.fixed_page(CLOCK_INFO_PAGE)?,
            SystemTime::now().duration_since(UNIX_EPOCH),
        );
        let nanoseconds = now.unwrap_or_default().as_nanos() as u64;
        let info = ClockInfo {
            nanoseconds,
            cycles: cycles(),
            multiplier: 1,
            mask: u64::MAX >> 1,
            ..Default::default()
        };
        clock.write(0, info.as_bytes());
        call.context.driver.get_or_init(|| Box::new(Context { cqe_version, _clock: clock }));
        Ok(())
    }

    fn describe(&self, call: &Call<'_>, core: &mut ib_uverbs_ex_query_device_resp) -> Result<()> {
        (core.timestamp_mask, core.hca_core_clock) = (u64::MAX >> 1, 1_000_000);
        // The second word is the length, and the others are capabilities that the model lacks.
        let mut reply = [0u32; 26];
        reply[1] = call.driver_room.length.min(size_of_val(&reply)) as u32;
        call.respond(&reply)
    }

    fn method(
        device: &Device,
        call: &mut Call<'_>,
        object: u16,
        method: u16,
    ) -> Option<Result<()>> {
        match (object, method) {
            (0x1008, 0x1000) => Some(doorbell::alloc_uar(device, call)),
            (0x1008, 0x1001) => Some(doorbell::destroy_uar(call)),
            _ => None,
        }
    }

    fn create_pd(call: &Call<'_>, number: u32) -> Result<()> {
        call.respond(&number)
    }

    fn rights(&self) -> ibv_access_flags {
        let remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
        remote
            | IBV_ACCESS_LOCAL_WRITE
            | IBV_ACCESS_MW_BIND
            | IBV_ACCESS_ZERO_BASED
            | IBV_ACCESS_HUGETLB
    }

    /// Only Ethernet needs the kernel for one, to learn the MAC address.
    fn create_ah(device: &Device, call: &Call<'_>, _: &Rc<Pd>, _: [u8; 16]) -> Result<u16> {
        if device.adapter.is_roce {
            call.respond(&[&10u32.to_ne_bytes()[..], &MAC].concat()[..])?;
        }
        Ok(0)
    }

    fn create_cq(
        &self,
        call: &Call<'_>,
        number: u32,
        request: &ib_uverbs_ex_create_cq,
    ) -> Result<(cq::Ring, u32)> {
        cq::create(self, call, number, request)
    }

    fn resize_cq(call: &Call<'_>, cq: &Cq, entries: u32) -> Result<u32> {
        cq::resize(call, cq, entries)
    }

    fn retire_cq(cq: &Cq) {
        cq::retire(cq);
    }

    fn create_srq(
        call: &Call<'_>,
        number: u32,
        attr: &mut ibv_srq_attr,
        is_xrc: bool,
    ) -> Result<Self::Srq> {
        receive::create_srq(call, number, attr, is_xrc)
    }

    fn create_qp(&self, call: &Call<'_>, qp: &NewQp) -> Result<(qp::Queues, ibv_qp_cap)> {
        qp::create(self, call, qp)
    }

    fn check_modify(call: &Call<'_>, _: &Qp, mask: ibv_qp_attr_mask) -> Result<ibv_qp_attr_mask> {
        if call.request::<[u32; 4]>(0)? != [0; 4] || mask.contains(IBV_QP_RATE_LIMIT) {
            return Err(not_modelled("rate limits and ECE"));
        }
        Ok(ibv_qp_attr_mask::empty())
    }

    fn reset_qp(device: &Device, qp: &Qp) {
        doorbell::leave(device, qp);
        qp.queues.reset();
    }

    fn retire_qp(device: &Device, qp: &Qp) {
        doorbell::leave(device, qp);
    }

    fn trace_doorbells(qp: &Qp) {
        let Some(own) = &qp.queues.own else { return };
        own.record.trace("record");
        qp.srq.iter().for_each(|srq| srq.ring.record.trace("srq"));
        [&qp.send_cq, &qp.recv_cq].into_iter().flatten().for_each(|cq| cq.ring.trace());
        own.uar.upgrade().iter().for_each(|uar| uar.trace());
    }
}
