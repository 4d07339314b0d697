//! The counted work on rxe0, through the extended QP and CQ that `sideway` recommends for speed.

#[path = "../../../counting.rs"]
mod counting;

use std::sync::Arc;

use counting::{BATCH, BYTES, DEPTH, Looped, Outcome, Side};
use sideway::ibverbs::{
    AccessFlags,
    address::{AddressHandleAttribute, Gid},
    completion::{
        ExtendedCompletionQueue, ExtendedWorkCompletion, PollCompletionQueueError,
        WorkCompletionStatus,
    },
    device::{DeviceInfo, DeviceList},
    device_context::Mtu,
    memory_region::MemoryRegion,
    queue_pair::{
        ExtendedQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState,
        SetScatterGatherEntry, WorkRequestFlags,
    },
};

const GID_INDEX: u8 = 1;

struct Queues {
    qp: ExtendedQueuePair,
    cqs: [Arc<ExtendedCompletionQueue>; 2],
    start: u64,
    lkey: u32,
    _region: Arc<MemoryRegion>,
}

impl Queues {
    #[inline(always)]
    fn address(&self, id: usize) -> u64 {
        self.start + (id * BYTES) as u64
    }
}

#[inline(always)]
fn id_of(completion: ExtendedWorkCompletion<'_>) -> u64 {
    assert!(completion.status() == WorkCompletionStatus::Success as u32);
    completion.wr_id()
}

impl Looped for Queues {
    #[inline(always)]
    fn receive(&mut self, id: usize) {
        let (address, mut batch) = (self.address(id), self.qp.start_post_recv());
        // SAFETY: nothing else uses the bytes of this id until it completes.
        unsafe { batch.construct_wr(id as u64).setup_sge(self.lkey, address, BYTES as u32) };
        batch.post().unwrap();
    }

    #[inline(always)]
    fn send(&mut self, id: usize) {
        let (address, mut batch) = (self.address(id), self.qp.start_post_send());
        let request = batch.construct_wr(id as u64, WorkRequestFlags::Signaled).setup_send();
        // SAFETY: as for a receive.
        unsafe { request.setup_sge(self.lkey, address, BYTES as u32) };
        batch.post().unwrap();
    }

    #[inline(always)]
    fn poll_one(&mut self, side: Side) -> Option<u64> {
        match self.cqs[side as usize].start_poll() {
            Ok(mut completions) => completions.next().map(id_of),
            Err(PollCompletionQueueError::CompletionQueueEmpty) => None,
            Err(error) => panic!("{error}"),
        }
    }

    /// This never asks for a completion after the last, which corrupts a CQ of rdma-core 44's rxe.
    #[inline(always)]
    fn poll_many(&mut self, side: Side, each: impl FnMut(u64)) {
        self.cqs[side as usize].start_poll().unwrap().take(BATCH).map(id_of).for_each(each);
    }
}

fn connect_to_itself(qp: &mut ExtendedQueuePair, gid: &Gid) -> Outcome<()> {
    let (number, mut path) = (qp.qp_number(), AddressHandleAttribute::new());
    path.setup_port(1)
        .setup_grh_src_gid_index(GID_INDEX)
        .setup_grh_dest_gid(gid)
        .setup_grh_hop_limit(1);
    qp.modify(
        QueuePairAttribute::new()
            .setup_state(QueuePairState::Init)
            .setup_pkey_index(0)
            .setup_port(1)
            .setup_access_flags(AccessFlags::LocalWrite),
    )?;
    qp.modify(
        QueuePairAttribute::new()
            .setup_state(QueuePairState::ReadyToReceive)
            .setup_address_vector(&path)
            .setup_path_mtu(Mtu::Mtu1024)
            .setup_dest_qp_num(number)
            .setup_rq_psn(0)
            .setup_max_dest_read_atomic(0)
            .setup_min_rnr_timer(12),
    )?;
    qp.modify(
        QueuePairAttribute::new()
            .setup_state(QueuePairState::ReadyToSend)
            .setup_sq_psn(0)
            .setup_timeout(18)
            .setup_retry_cnt(7)
            .setup_rnr_retry(7)
            .setup_max_read_atomic(0),
    )?;
    Ok(())
}

fn main() -> Outcome<()> {
    let devices = DeviceList::new()?;
    let device = devices.iter().find(|device| device.name() == "rxe0");
    let context = device.ok_or("there is no rxe0")?.open()?;
    let (pd, gid) = (context.alloc_pd()?, context.query_gid(1, GID_INDEX.into())?);
    let cq = || context.create_cq_builder().setup_cqe(DEPTH as u32).build_ex();
    counting::run(|| {
        let (memory, cqs) = (vec![0u8; 2 * DEPTH * BYTES].leak(), [cq()?, cq()?]);
        let start = memory.as_mut_ptr().expose_provenance();
        // SAFETY: the memory is never freed, and only the device uses it.
        let region = unsafe { pd.reg_mr(start, memory.len(), AccessFlags::LocalWrite) }?;
        let mut qp = pd
            .create_qp_builder()
            .setup_send_cq(cqs[Side::Sends as usize].clone())
            .setup_recv_cq(cqs[Side::Receives as usize].clone())
            .setup_max_send_wr(DEPTH as u32)
            .setup_max_recv_wr(DEPTH as u32)
            .build_ex()?;
        connect_to_itself(&mut qp, &gid)?;
        Ok(Queues { qp, cqs, start: start as u64, lkey: region.lkey(), _region: region })
    })
}
