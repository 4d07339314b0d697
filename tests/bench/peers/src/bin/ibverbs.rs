//! The counted work on rxe0, through the `ibverbs` crate.

#[path = "../../../counting.rs"]
mod counting;

use counting::{BATCH, BYTES, DEPTH, Looped, Outcome, Side};
use ibverbs::{CompletionQueue, MemoryRegion, QueuePair, ibv_qp_type::IBV_QPT_RC, ibv_wc};

struct Queues<'a> {
    qp: QueuePair<'a>,
    cqs: [&'a CompletionQueue<'a>; 2],
    memory: MemoryRegion<[u8; BYTES]>,
    room: [ibv_wc; BATCH],
}

#[inline(always)]
fn id_of(completion: &ibv_wc) -> u64 {
    assert!(completion.is_valid());
    completion.wr_id()
}

impl Looped for Queues<'_> {
    #[inline(always)]
    fn receive(&mut self, id: usize) {
        // SAFETY: nothing else uses the bytes of this id until it completes.
        unsafe { self.qp.post_receive(&mut self.memory, id..id + 1, id as u64) }.unwrap();
    }

    #[inline(always)]
    fn send(&mut self, id: usize) {
        // SAFETY: as for a receive.
        unsafe { self.qp.post_send(&mut self.memory, id..id + 1, id as u64) }.unwrap();
    }

    #[inline(always)]
    fn poll_one(&mut self, side: Side) -> Option<u64> {
        self.cqs[side as usize].poll(&mut self.room[..1]).unwrap().first().map(id_of)
    }

    #[inline(always)]
    fn poll_many(&mut self, side: Side, each: impl FnMut(u64)) {
        self.cqs[side as usize].poll(&mut self.room).unwrap().iter().map(id_of).for_each(each);
    }
}

fn main() -> Outcome<()> {
    let devices = ibverbs::devices()?;
    let device = devices.iter().find(|device| device.name() == Some(c"rxe0"));
    let context = device.ok_or("there is no rxe0")?.open()?;
    let pd = context.alloc_pd()?;
    // A QP borrows its CQs, so they are leaked.
    let cq = || context.create_cq(DEPTH as i32, 0).map(|cq| &*Box::leak(Box::new(cq)));
    counting::run(|| {
        let cqs = [cq()?, cq()?];
        let prepared = pd
            .create_qp(cqs[Side::Sends as usize], cqs[Side::Receives as usize], IBV_QPT_RC)
            .set_gid_index(1)
            .set_timeout(18)
            .set_max_send_wr(DEPTH as u32)
            .set_max_recv_wr(DEPTH as u32)
            .build()?;
        let itself = prepared.endpoint();
        let (qp, memory) = (prepared.handshake(itself)?, pd.allocate(2 * DEPTH)?);
        Ok(Queues { qp, cqs, memory, room: Default::default() })
    })
}
