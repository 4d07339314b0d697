use ibvrs_core::{Batch, Cookie, RecvBatch, SendBatch, SendRequest, Target};

use super::*;
use crate::{
    doorbell::Register,
    memory::Records,
    recv::{RecvQueue, Recvs},
    send::{self, SendQueue, Sends},
    srq::Links,
    wqe,
};

const DEPTH: u32 = 8;
const QP: u32 = 0x1234;
/// A request's buffer is the middle of its place, and the rest must stay as it is.
const PLACE: usize = 96;
const LENT: std::ops::Range<usize> = 40..56;

/// A CQ with a QP's two queues and an SRQ, under the user indexes 0 and 1, and no adapter.
struct Rig {
    cq: Completions,
    sends: QueueLock<SendQueue>,
    receives: [QueueLock<RecvQueue>; 2],
}

impl Rig {
    fn new() -> Self {
        let (records, uar) = (Records::default(), Page::of_memory());
        let (record, buffer) =
            (|| records.take().unwrap(), || Arc::new(Buffer::new(4096).unwrap()));
        let (sends, receives, translations) = Default::default();
        let cq = Completions {
            consumer: Consumer {
                ring: Ring::new(15, None).unwrap(),
                sends,
                receives,
                translations,
            }
            .into(),
            taken: 0.into(),
            record: record(),
            number: 0,
            parent: None,
            uar: uar.clone(),
            events: Sequence::new(None, Cookie::default()),
        };
        // SAFETY: the buffer is large enough, and one queue has the register.
        let (ring, register) =
            unsafe { (wqe::Ring::new(buffer(), 0, DEPTH), Register::new(&uar, (0, 0), 0, false)) };
        let ring = Arc::new(SendRing::new(ring, DEPTH, IBV_QPT_RC));
        cq.add_sends(0, ring.clone());
        let cap = ibv_qp_cap { max_send_wr: DEPTH, max_send_sge: 1, ..Default::default() };
        let parts = (ring, record().into(), register);
        let mut sends = SendQueue::new(parts, (QP, send::operations(IBV_QPT_RC)), cap, true);
        sends.enter(IBV_QPS_RTS);
        let receives = [false, true].map(|is_shared| {
            // SAFETY: the buffer is large enough.
            let ring = Arc::new(unsafe { RecvRing::new(buffer(), DEPTH, 32, is_shared) });
            cq.add_receives(is_shared.into(), ring.clone());
            let links = is_shared.then(|| Links::new(&ring));
            let mut queue = RecvQueue::new(ring, record().into(), DEPTH, links);
            queue.enter(IBV_QPS_RTS);
            queue.into()
        });
        Self { cq, sends: sends.into(), receives }
    }

    /// Posts a read or a receive, and says whether the queue had room.
    fn post(&self, queue: usize, id: u64, buffer: &mut [u8]) -> bool {
        let sges =
            &[ibv_sge { addr: buffer.as_mut_ptr() as u64, length: buffer.len() as u32, lkey: 1 }];
        // SAFETY: the test keeps its buffers until the end.
        unsafe {
            if let Some(receives) = self.receives.get(queue) {
                let mut batch = Recvs::begin(receives, queue == 1);
                return batch.push(id, sges).is_ok() && batch.commit().is_ok();
            }
            let (target, flags) = (Target::Memory { address: 0, rkey: 0 }, Default::default());
            let read =
                SendRequest { id, opcode: IBV_WR_RDMA_READ, flags, immediate: 0, target, sges };
            let mut batch = Sends::begin(&self.sends);
            batch.push(&read).is_ok() && batch.commit().is_ok()
        }
    }

    fn poll(&self, entry: Entry) -> Result<ibv_wc, WorkError> {
        // SAFETY: every earlier entry has been taken.
        unsafe { self.cq.consumer.lock().ring.put(self.cq.taken.load(Relaxed), entry) };
        let mut out = [MaybeUninit::uninit(); 2];
        assert_eq!(self.cq.poll(&mut out)?, 1);
        // SAFETY: the poll has written it.
        Ok(unsafe { out[0].assume_init() })
    }
}

/// Random bytes, in which each field is often near enough to the truth to pass its check.
fn malformed(random: &mut fastrand::Rng, reads: u16) -> Entry {
    // SAFETY: any bytes are an entry.
    let mut entry: Entry = unsafe { std::mem::transmute([0; 64].map(|_| random.u8(1..))) };
    let mut mostly = |field: &mut u32, value: u32| {
        if random.u8(..8) != 0 {
            *field = value.to_be();
        }
    };
    mostly(&mut entry.user_index, fastrand::u32(..3));
    mostly(&mut entry.length, fastrand::u32(..48));
    mostly(&mut entry.opcode_and_qp, u32::from(wqe::READ) << 24 | QP);
    entry.index = reads.wrapping_sub(random.u16(..12)).to_be();
    entry.index &= if random.bool() { 7u16.to_be() } else { !0 };
    entry.kind_and_owner = random.u8(..INVALID) << 4 | random.u8(..16);
    entry
}

#[test]
fn a_malformed_completion_ends_no_request_twice_and_writes_only_what_is_lent() {
    const STEPS: usize = 20_000;
    for seed in 0..4 {
        fastrand::seed(seed);
        let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let (mut places, mut outstanding) = (vec![[0; PLACE]; STEPS], [false; STEPS]);
        let (mut reads, mut completed, mut refused, mut scattered) = (0u16, 0, 0, 0);
        for id in 0..STEPS {
            let queue = random.usize(..3);
            outstanding[id] = rig.post(queue, id as u64, &mut places[id][LENT]);
            reads += u16::from(queue == 2 && outstanding[id]);
            match rig.poll(malformed(&mut random, reads)) {
                Ok(wc) => {
                    assert!(std::mem::take(&mut outstanding[wc.wr_id as usize]), "{wc:?}");
                    scattered += usize::from(places[wc.wr_id as usize] != [0; PLACE]);
                    places[wc.wr_id as usize][LENT].fill(0);
                    completed += 1;
                }
                Err(error) => refused += usize::from(error == WorkError::Malformed),
            }
        }
        assert!(places.iter().all(|place| *place == [0; PLACE]), "seed {seed}");
        assert!(
            completed + refused == STEPS && scattered > 50,
            "{completed} {refused} {scattered}"
        );
    }
}
