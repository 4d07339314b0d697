//! Acknowledged events, and waiting for them.
//!
//! In C an event points to its id, so whatever ends an id, a membership or a stay on a channel must
//! wait until the application has acknowledged as many events as the transport says it handed out.
//! See rdma_destroy_id(3) and rdma_migrate_id(3).

use std::{
    fmt::{Arguments, Display},
    sync::{Arc, Condvar, Mutex, PoisonError},
};

use ibvrs_core::{lock, log};

/// A count of acknowledgements.
#[derive(Default)]
pub struct Acks {
    count: Mutex<Count>,
    grown: Condvar,
}

#[derive(Default)]
struct Count {
    events: u32,
    /// Notifying is a system call, so it is done only once someone has had to wait.
    awaited: bool,
}

impl Acks {
    pub fn add(&self) {
        let mut count = lock(&self.count);
        count.events = count.events.wrapping_add(1);
        if count.awaited {
            self.grown.notify_all();
        }
    }

    pub fn of(self: &Arc<Self>, reported: u32) -> Outstanding {
        Outstanding { acks: self.clone(), reported }
    }
}

/// The events that had been read when something ended. An [`Event`](crate::Event) keeps its id
/// alive, so only C has to wait for them.
pub struct Outstanding {
    acks: Arc<Acks>,
    reported: u32,
}

impl Outstanding {
    /// Waits until all are acknowledged. If that takes long it says so, once, since a forgotten
    /// acknowledgement makes it wait for ever.
    pub fn wait(self, doing: impl Display, say: fn(Arguments<'_>)) {
        let Self { acks, reported } = self;
        // The counts wrap.
        let missing = |count: &Count| reported.wrapping_sub(count.events).cast_signed();
        let pending = |count: &mut Count| {
            count.awaited |= missing(count) > 0;
            missing(count) > 0
        };
        let waited = acks.grown.wait_timeout_while(lock(&acks.count), log::PATIENCE, pending);
        let (count, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if missing(&count) > 0 {
            say(format_args!(
                "{doing} waits for {} of its {reported} events to be acknowledged with \
                 rdma_ack_cm_event",
                missing(&count)
            ));
        }
        drop(acks.grown.wait_while(count, pending));
    }
}
