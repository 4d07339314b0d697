//! Acknowledged events, and waiting for them before an object is freed.
//!
//! An event carries a pointer to its object. Destroying the object drops the events not yet read
//! and says how many were; the memory stays until the application has acknowledged that many.
//! The counts, their mutex and their condition variable are fields of the public C structs.

#![allow(unsafe_code)]

use std::{fmt::Display, marker::PhantomData};

use ibvrs_abi::verbs::{ibv_cq, ibv_qp, ibv_srq, ibv_wq};
use ibvrs_core::{EventCounts, log};
use libc::{pthread_cond_t, pthread_mutex_t};
use nix::time::{ClockId, clock_gettime};

use crate::args::Live;

/// One count of acknowledgements in a live object.
pub struct Acks<T> {
    mutex: *mut pthread_mutex_t,
    cond: *mut pthread_cond_t,
    count: *mut u32,
    /// The function that adds to the count.
    function: &'static str,
    object: PhantomData<Live<T>>,
}

macro_rules! acks {
    ($object:expr, $count:ident, $function:literal) => {{
        let object = $object.as_ptr();
        // SAFETY: the object is live, so its fields are in bounds.
        let (mutex, cond, count) = unsafe {
            (&raw mut (*object).mutex, &raw mut (*object).cond, &raw mut (*object).$count)
        };
        Acks { mutex, cond, count, function: $function, object: PhantomData }
    }};
}

/// An object that has asynchronous events.
pub trait HasEvents: Sized {
    fn async_acks(object: Live<Self>) -> Acks<Self>;

    /// Waits until the events that its destruction reported are acknowledged.
    fn wait_for_acks(object: Live<Self>, reported: EventCounts);
}

macro_rules! has_events {
    ($($type:ty: $name:literal $($number:ident)?,)*) => {$(
        impl HasEvents for $type {
            fn async_acks(object: Live<Self>) -> Acks<Self> {
                acks!(object, events_completed, "ibv_ack_async_event")
            }

            fn wait_for_acks(object: Live<Self>, reported: EventCounts) {
                let name = format_args!($name, has_events!(@ object $($number)?));
                Self::async_acks(object).wait(reported.asynchronous, name, &mut false);
            }
        }
    )*};
    (@ $object:ident) => { $object.as_ptr() };
    (@ $object:ident $number:ident) => { get!($object.$number) };
}

has_events! {
    ibv_qp: "QP {}" qp_num,
    ibv_srq: "the SRQ at {:p}",
    ibv_wq: "work queue {}" wq_num,
}

impl HasEvents for ibv_cq {
    fn async_acks(cq: Live<Self>) -> Acks<Self> {
        acks!(cq, async_events_completed, "ibv_ack_async_event")
    }

    fn wait_for_acks(cq: Live<Self>, reported: EventCounts) {
        let (name, said) = (format_args!("the CQ at {:p}", cq.as_ptr()), &mut false);
        completion_acks(cq).wait(reported.completion, name, said);
        Self::async_acks(cq).wait(reported.asynchronous, name, said);
    }
}

pub fn completion_acks(cq: Live<ibv_cq>) -> Acks<ibv_cq> {
    acks!(cq, comp_events_completed, "ibv_ack_cq_events")
}

impl<T> Acks<T> {
    /// Acknowledges events. The object may be freed as soon as the mutex is released.
    pub fn add(self, events: u32) {
        // SAFETY: the object is live, and the mutex guards the count.
        unsafe {
            libc::pthread_mutex_lock(self.mutex);
            *self.count = (*self.count).wrapping_add(events);
            libc::pthread_cond_signal(self.cond);
            libc::pthread_mutex_unlock(self.mutex);
        }
    }

    /// Waits until `reported` events are acknowledged. If that takes long it says so, once, since
    /// a forgotten acknowledgement makes it wait for ever.
    fn wait(self, reported: u32, object: impl Display, said: &mut bool) {
        let deadline = clock_gettime(ClockId::CLOCK_REALTIME).map(|now| now + log::PATIENCE.into());
        // SAFETY: the object is live, and the mutex guards the count.
        unsafe {
            // The counts wrap. Acknowledging too many is the caller's slip, and no reason to hang.
            let missing = || reported.wrapping_sub(*self.count).cast_signed();
            libc::pthread_mutex_lock(self.mutex);
            while missing() > 0 {
                let Some(deadline) = deadline.as_ref().ok().filter(|_| !*said) else {
                    libc::pthread_cond_wait(self.cond, self.mutex);
                    continue;
                };
                let status = libc::pthread_cond_timedwait(self.cond, self.mutex, deadline.as_ref());
                if status == libc::ETIMEDOUT && missing() > 0 {
                    *said = true;
                    ibvrs_layers::hang(format_args!(
                        "destroying {object} waits for {} of its {reported} events to be \
                         acknowledged with {}",
                        missing(),
                        self.function
                    ));
                }
            }
            libc::pthread_mutex_unlock(self.mutex);
        }
    }
}
