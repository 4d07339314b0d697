use std::collections::HashSet;

use ibvrs_core::Cookie;
use memmap2::MmapMut;

use super::*;
use crate::ids::Ids;

const ENTRIES: u32 = 16;
const DEPTH: u32 = 8;

/// Entries are random bytes, often with the number of the QP and an id near those in use.
#[test]
fn a_malformed_completion_ends_no_request_twice() {
    for seed in 0..4 {
        let (mut random, rings) = (fastrand::Rng::with_seed(seed), 1 + seed as u32 % 2);
        let memory = Mapped::new(MmapMut::map_anon(4096).unwrap().into(), 0, 4096, 1).unwrap();
        let first = memory.start().cast::<[u8; size_of::<Entry>()]>();
        let (cookie, options) = (Cookie::default(), Default::default());
        let spec = CqSpec { entries: ENTRIES, vector: 0, channel: None, cookie, options };
        let cq = Completions::new(memory, [rings, ENTRIES], None, &spec);
        let mut queues = [0; 2].map(|posted| (Ids::new(DEPTH, 0), posted));
        queues.iter_mut().for_each(|queue| queue.0.allow(DEPTH, 0));
        cq.set_sends(1, Some(queues[0].0.shared.clone()));
        cq.set_receives(1, Some(queues[1].0.shared.clone()));

        let (mut outstanding, mut completed) = (HashSet::new(), 0);
        for step in 0..20_000 {
            let (ids, posted) = &mut queues[random.usize(..2)];
            if ids.has_free(*posted) {
                ids.take(*posted, u64::from(step) + 1);
                outstanding.insert(u64::from(step) + 1);
                *posted += 1;
            }
            let mut entry = [0; size_of::<Entry>()];
            random.fill(&mut entry);
            if random.u8(..8) != 0 {
                (entry[0], entry[1], entry[2]) = (random.u8(..12), 0, random.u8(..2));
                (entry[4], entry[5]) = (random.u8(..3), 0);
            }
            entry[3] = entry[3] & !PHASE | u8::from(step & ENTRIES == 0);
            // SAFETY: the first ring has that many entries, and none is waiting.
            unsafe { first.add((step % ENTRIES) as usize).write(entry) };
            let mut out = [MaybeUninit::uninit(); 2];
            let count = cq.poll(&mut out);
            assert!(count <= 1 && cq.taken.load(Relaxed) == step as u16 + 1);
            // SAFETY: the poll has written it.
            for wr_id in out[..count].iter().map(|wc| unsafe { wc.assume_init_ref() }.wr_id) {
                // An unsolicited write has no request.
                assert!(wr_id == 0 || outstanding.remove(&wr_id), "seed {seed}, step {step}");
                completed += usize::from(wr_id != 0);
            }
        }
        assert!(completed > 1000 && outstanding.len() <= 2 * DEPTH as usize, "{completed}");
    }
}
