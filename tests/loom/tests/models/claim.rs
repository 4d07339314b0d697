//! The claim, and what deregistration builds on it.

use ibvrs_abi::verbs::*;
use ibvrs_core::Region;
use ibvrs_loom::{
    fabric::{DEAD, Member},
    model::{self, check_ordering},
    shared::{Grant, Segment, Standing, Waiter},
};
use loom::thread::spawn;

use crate::segment;

/// The address of the data that a claim guards.
const GUARDED: usize = 1;

fn publish(segment: &Segment, index: u32) -> u32 {
    let region = Region { start: 4096, length: 1, iova: 0, access: IBV_ACCESS_REMOTE_WRITE };
    let key = segment.keys.fresh(index, 0);
    segment.keys.publish(key, &Grant { pd: 1, qp: 0, region });
    key
}

#[test]
fn holders_exclude_each_other() {
    let claim = &segment().qp(1).arrivals.visit;
    check_ordering(move || {
        let other = spawn(move || claim.take_soon(&Member(1)).map(|_held| model::writes(GUARDED)));
        let held = claim.wait_for(&mut Waiter::new(&Member(2), "a model"));
        model::writes(GUARDED);
        drop(held);
        other.join().unwrap();
        assert!(!claim.is_held());
    });
}

#[test]
fn one_member_at_a_time_succeeds_a_dead_holder() {
    let claim = &segment().qp(1).arrivals.visit;
    check_ordering(move || {
        std::mem::forget(claim.take(&Member(DEAD)).unwrap());
        let succeed =
            move |id| claim.take(&Member(id)).map(|_held| model::writes(GUARDED)).is_some();
        let other = spawn(move || succeed(1));
        assert!(succeed(2) | other.join().unwrap(), "both gave up");
    });
}

#[test]
fn no_visitor_touches_a_region_once_it_is_waited_out() {
    let segment = segment();
    let claim = &segment.qp(1).arrivals.visit;
    check_ordering(move || {
        let key = publish(segment, 1);
        let visitor = spawn(move || {
            for _ in 0..2 {
                let _held = claim.try_take(&Member(1)).unwrap();
                if segment.keys.grant(key, Standing::Valid).is_some() {
                    model::writes(GUARDED);
                }
            }
        });
        segment.keys.set_standing(1, Standing::Gone);
        claim.wait_out(&mut Waiter::new(&Member(2), "a model"));
        model::writes(GUARDED);
        visitor.join().unwrap();
    });
}

#[test]
fn a_qp_that_deregistration_forgets_is_noted_again_before_it_uses_a_key() {
    let segment = segment();
    let (claim, busy) = (&segment.qp(1).arrivals.visit, &segment.busy);
    let deregister = move |index: u32| {
        segment.keys.set_standing(index, Standing::Revoked);
        if busy.iter().next() == Some(1) && segment.stays_busy(1, || claim.is_held()) {
            claim.wait_out(&mut Waiter::new(&Member(2), "a model"));
        }
        model::writes(GUARDED + index as usize);
    };
    check_ordering(move || {
        // Another QP in the first word spares the model the reading of all the others.
        busy.insert(2);
        let keys = [0, 1].map(|index| publish(segment, index));
        let visitor = spawn(move || {
            for (index, key) in keys.into_iter().enumerate() {
                let _held = claim.try_take(&Member(1)).unwrap();
                segment.note_busy(1);
                if segment.keys.grant(key, Standing::Valid).is_some() {
                    model::writes(GUARDED + index);
                }
            }
        });
        (0..2).for_each(deregister);
        visitor.join().unwrap();
    });
}
