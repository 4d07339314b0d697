use std::collections::VecDeque;

use super::*;

#[derive(Clone, Copy)]
struct Sent {
    wr_id: u64,
    id: u64,
    is_signalled: bool,
    is_raw: bool,
    is_quiet: bool,
}

/// A device that reports signalled requests, and unsignalled ones that fail, some of them twice.
#[test]
fn each_request_is_retired_once_and_in_order() {
    let mut random = fastrand::Rng::with_seed(11);
    for depth in [1, 2, 3, 8, 33] {
        let (mut producer, mut posted) = (Producer::new(depth), 0);
        let mut flight = VecDeque::<Sent>::new();
        for _ in 0..20_000 {
            if random.u8(..5) < 3 {
                let Ok(free_slot) = producer.next_in_turn() else {
                    assert_eq!(flight.len(), depth as usize);
                    assert!(flight.iter().any(|it| it.is_signalled), "stuck");
                    continue;
                };
                let is_signalled = random.u8(..4) == 0 || !free_slot.may_be_unsignalled();
                let (opcode, id, is_raw) = (ibv_wc_opcode(0), posted, random.bool());
                let is_quiet = is_raw && (!is_signalled || random.bool());
                let entry = Entry { id, buffer: None, opcode, length: 0, waiter: 0 };
                let wr_id = match is_raw {
                    true => free_slot.insert_raw_send(id, is_signalled, is_quiet),
                    false => free_slot.insert_send(entry, Holds::default(), is_signalled),
                };
                if random.u8(..8) == 0 {
                    // SAFETY: the wr_id goes nowhere.
                    unsafe { producer.roll_back() };
                } else {
                    flight.push_back(Sent { wr_id, id, is_signalled, is_raw, is_quiet });
                    posted += 1;
                }
            } else if let Some(at) =
                flight.iter().position(|it| it.is_signalled || random.u8(..6) == 0)
            {
                let Sent { wr_id, id, is_signalled, is_raw, is_quiet } = flight[at];
                let fails = !is_signalled || random.u8(..6) == 0;
                let status = if fails { IBV_WC_WR_FLUSH_ERR } else { IBV_WC_SUCCESS };
                let wc = ibv_wc { wr_id, status, ..Default::default() };
                // SAFETY: the table is alive, and the wr_id is a completion's.
                let present =
                    || unsafe { retire_plain(&wc).map_or_else(|| retire(&wc), Retired::Own) };
                if random.u8(..4) == 0 {
                    // SAFETY: likewise.
                    unsafe { reclaim(&wc, &mut Vec::new()) };
                    flight.iter_mut().take(at).for_each(|it| it.is_quiet = true);
                }
                for earlier in flight.drain(..=at).take(at).filter(|it| !it.is_quiet) {
                    assert!(matches!(present(), Retired::Earlier(it) if it.id == earlier.id));
                }
                match present() {
                    Retired::Own(it) => assert!(
                        it.id == id && is_raw == (it.opcode == UNKNOWN) && (fails || !is_quiet)
                    ),
                    Retired::Void => assert!(is_quiet && !fails),
                    Retired::Earlier(it) => panic!("{} came back twice", it.id),
                }
                assert!(matches!(present(), Retired::Void));
            }
        }
        assert!(posted > 1000);
    }
}
