//! Reading events.
//!
//! A C event points to its object, whose destruction waits until the event is acknowledged. Each
//! is exchanged for its object's cookie and acknowledged at once. So a destroy waits for a few
//! instructions at most, and never for the program.

#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{AsyncEvent, Cookie, EventCounts, Result, Subject};

use crate::{
    System,
    object::Owned,
    status::{done, filled},
};

/// A completion channel. It is destroyed once it and its CQs are all gone.
#[derive(Clone, Debug)]
pub struct Channel(Arc<Owned<ibv_comp_channel, Arc<Owned<ibv_context>>>>);

impl Channel {
    pub(crate) fn new(system: &System) -> Result<Self> {
        let System { verbs, context, .. } = system;
        // SAFETY: the context is live, and the channel keeps it so.
        let channel = unsafe {
            let create = || (verbs.ibv_create_comp_channel)(context.as_ptr());
            Owned::new(create, verbs.ibv_destroy_comp_channel, context.clone())?
        };
        Ok(Self(Arc::new(channel)))
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_comp_channel {
        self.0.as_ptr()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and so its descriptor is open.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }
}

/// What the user's pointer in each CQ, QP and SRQ points to. The object keeps it alive.
#[derive(Debug)]
pub struct Subscriber {
    cookie: Cookie,
    // Acknowledging takes the mutex that a destroy waits on, which orders these counts.
    completion: AtomicU32,
    asynchronous: AtomicU32,
    _parent: Parent,
}

/// What an object keeps alive.
#[derive(Debug)]
#[allow(dead_code, reason = "they are held")]
pub enum Parent {
    None,
    Channel(Channel),
    /// qedr frees a domain even when the kernel refuses to close it, so one that is in use must be
    /// refused here.
    Domain(Arc<Owned<ibv_xrcd>>),
}

impl Subscriber {
    /// A subscriber, and the user's pointer for its object.
    pub fn new(cookie: Cookie, parent: Parent) -> (Arc<Self>, *mut c_void) {
        let (completion, asynchronous) = Default::default();
        let new = Arc::new(Self { cookie, completion, asynchronous, _parent: parent });
        let pointer = Arc::as_ptr(&new).cast_mut().cast();
        (new, pointer)
    }

    /// How many events have been read.
    pub fn counts(&self) -> EventCounts {
        EventCounts {
            completion: self.completion.load(Relaxed),
            asynchronous: self.asynchronous.load(Relaxed),
        }
    }

    /// Counts an event, and returns its cookie. An SRQ of XRC has none while it is being made.
    ///
    /// # Safety
    ///
    /// `user` is the user's pointer of an object with an event that is not yet acknowledged.
    unsafe fn note(user: *mut c_void, count: fn(&Self) -> &AtomicU32) -> Cookie {
        // SAFETY: an object keeps its subscriber, and is not destroyed before its events are acknowledged.
        let Some(subscriber) = (unsafe { user.cast::<Self>().as_ref() }) else { return 0 };
        count(subscriber).fetch_add(1, Relaxed);
        subscriber.cookie
    }
}

impl System {
    pub(crate) fn read_cq_event(&self, channel: &Channel) -> Result<Cookie> {
        let (mut cq, mut user) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and the CQ is until the event is acknowledged.
        unsafe {
            done(|| (self.verbs.ibv_get_cq_event)(channel.as_ptr(), &raw mut cq, &raw mut user))?;
            let cookie = Subscriber::note(user, |it| &it.completion);
            (self.verbs.ibv_ack_cq_events)(cq, 1);
            Ok(cookie)
        }
    }

    pub(crate) fn read_async_event(&self) -> Result<AsyncEvent> {
        // SAFETY: the context is live. The kind says which member of the union is set, and that
        // object is live until the event is acknowledged.
        unsafe {
            let mut event =
                filled(|event| (self.verbs.ibv_get_async_event)(self.context.as_ptr(), event))?;
            let ibv_async_event { element: about, event_type: kind } = event;
            let cookie = |user| Subscriber::note(user, |it| &it.asynchronous);
            let element = match Subject::of(kind) {
                Subject::Cq => cookie((*about.cq).cq_context),
                Subject::Qp => cookie((*about.qp).qp_context),
                Subject::Srq => cookie((*about.srq).srq_context),
                // Only a provider's own code could have made a work queue, so it has no cookie.
                Subject::Wq => 0,
                Subject::Port => about.port_num.cast_unsigned().into(),
            };
            (self.verbs.ibv_ack_async_event)(&raw mut event);
            Ok(AsyncEvent { kind, element })
        }
    }
}
