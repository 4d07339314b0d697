//! The counted work on rxe0, through this project's API: `count owned`, or `count raw`.

#[path = "../../../counting.rs"]
mod counting;

use counting::{BATCH, DEPTH, Looped, Outcome, Side};
use ibvrs_bench::{Owned, Path, Raw};
use libibverbs_rs::{CompletionQueue, Discovery, ProtectionDomain, QueuePair, Rc};

const _: () = assert!(counting::BYTES == ibvrs_bench::BYTES);

struct Queues<P> {
    qp: QueuePair<Rc>,
    cqs: [CompletionQueue; 2],
    path: P,
}

impl<P: Path> Queues<P> {
    fn new(pd: &ProtectionDomain) -> Outcome<Self> {
        let cq = || pd.context().create_cq(DEPTH as u32);
        let cqs = [cq()?, cq()?];
        let qp = pd
            .qp_builder(&cqs[Side::Sends as usize])
            .receive_cq(&cqs[Side::Receives as usize])
            .send_depth(DEPTH as u32)
            .receive_depth(DEPTH as u32)
            .build()?;
        qp.connect(&qp.endpoint())?;
        Ok(Self { qp, cqs, path: P::new(pd, 2 * DEPTH)? })
    }
}

impl<P: Path> Looped for Queues<P> {
    #[inline(always)]
    fn receive(&mut self, id: usize) {
        self.path.receive(&mut self.qp, id);
    }

    #[inline(always)]
    fn send(&mut self, id: usize) {
        self.path.send(&mut self.qp, id);
    }

    #[inline(always)]
    fn poll_one(&mut self, side: Side) -> Option<u64> {
        Some(self.path.finish(self.cqs[side as usize].poll().unwrap()?))
    }

    #[inline(always)]
    fn poll_many(&mut self, side: Side, mut each: impl FnMut(u64)) {
        for _ in 0..BATCH {
            each(self.poll_one(side).unwrap());
        }
    }
}

fn main() -> Outcome<()> {
    let pd = Discovery::new().open_named("rxe0")?.create_pd()?;
    match std::env::args().nth(1).as_deref() {
        Some("owned") => counting::run(|| Queues::<Owned>::new(&pd)),
        Some("raw") => counting::run(|| Queues::<Raw>::new(&pd)),
        _ => Err("usage: count owned|raw".into()),
    }
}
