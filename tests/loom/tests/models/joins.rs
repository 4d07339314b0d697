//! The end of a fabric. A mutex stands for the kernel's locks on slots.

use std::sync::Arc;

use ibvrs_loom::{model, shared::Joins};
use loom::{sync::Mutex, thread};

use crate::endpoint::*;

#[test]
fn nobody_is_in_a_fabric_that_is_doomed() {
    let joins: &Joins = Endpoint::new().segment.at(HANDOVER).unwrap();
    model::check(move || {
        assert!(joins.add());
        let locked = Arc::new(Mutex::new(false));
        let slot = locked.clone();
        let joiner = thread::spawn(move || {
            *slot.lock().unwrap() = true;
            joins.add()
        });
        let is_doomed = joins.doom_unless(|| Ok::<_, ()>(*locked.lock().unwrap())).unwrap();
        assert_ne!(is_doomed, joiner.join().unwrap());
    });
}
