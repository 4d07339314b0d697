//! A member's segment: the memory that it shares with its peers.
//!
//! It is a sparse `memfd`, so it takes only the pages that are used, no room in `/dev/shm`, and
//! nothing at all once its last user has gone. [`Control`] is at the start, and each QP's
//! [`Inbox`] or [`Pool`] has a fixed place after that.
//!
//! Whatever is read from a segment may be wrong. No index or length from it is used unchecked.

mod claim;
mod inbox;
mod keys;
mod message;
mod pool;
mod qp;
mod ready;
mod receive;

use std::{
    fs::File,
    ops::Deref,
    sync::atomic::{AtomicU32, Ordering::*, fence},
};

use ibvrs_abi::verbs::ibv_event_type;
use ibvrs_core::{Doing, Errno, Error, Result};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::{
        memfd::{MFdFlags, memfd_create},
        resource::{Resource, getrlimit},
    },
};

pub use self::{claim::*, inbox::*, keys::*, message::*, pool::*, qp::*, ready::*, receive::*};
use crate::{
    limits::{MAX_CQ, MAX_QP},
    os::{Doorbell, Mapped, Pulse},
};

crate::shared_struct! {
    /// The part of a segment that every peer maps.
    pub struct Control {
        /// Beats while the member is open and its process alive.
        pub pulse: Pulse,
        /// Wakes the member's progress thread, which then looks at the QPs in `attention`.
        pub doorbell: Doorbell,
        pub attention: ReadySet,
        /// The QPs that may be using a key: see [`note_busy`](Self::note_busy).
        pub busy: ReadySet,
        /// The records that are in use.
        pub existing: ReadySet,
        /// The counts of the QPs that are destroyed: of what they sent, and of what they received.
        pub departed: [Tally; 2],
        qps: [QpRecord; MAX_QP],
        cqs: [CqRecord; MAX_CQ],
        pub keys: Keys,
    }

    /// What senders need of a CQ. The completions themselves are private to its owner.
    pub struct CqRecord {
        /// An [`Urgency`]: what is enough to raise an event. Zero is "not armed".
        pub armed: AtomicU32,
        /// The QPs that have something to complete, apart from those that are `watched`.
        pub ready: ReadySet,
    }
}

/// How much a completion wants the attention of a CQ that is armed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Ordinary = 1,
    /// Solicited, or an error.
    Solicited = 2,
}

impl Urgency {
    #[inline(always)]
    pub fn fires(self, armed: u32) -> bool {
        armed != 0 && self as u32 >= armed
    }
}

impl Control {
    /// The record of the QP with this number or index.
    #[inline(always)]
    pub fn qp(&self, number: u32) -> &QpRecord {
        &self.qps[number as usize % MAX_QP]
    }

    #[inline(always)]
    pub fn cq(&self, index: u32) -> &CqRecord {
        &self.cqs[index as usize % MAX_CQ]
    }

    /// Has the member's progress thread look at a QP.
    pub fn call_attention(&self, qp: u32) {
        self.attention.insert(qp);
        self.doorbell.ring();
    }

    /// Has the member raise an asynchronous event of a QP or an SRQ.
    #[cold]
    pub fn raise(&self, qp: u32, event: ibv_event_type) {
        self.qp(qp).settings.events.fetch_or(1 << event.0, SeqCst);
        self.call_attention(qp);
    }

    /// Done between taking one of a QP's claims and reading a key. Deregistration waits only for the
    /// QPs that are noted, and forgets those that it finds idle, so idle ones cost it nothing.
    #[inline(always)]
    pub fn note_busy(&self, qp: u32) {
        let noted = &self.qp(qp).settings.noted;
        if noted.load(SeqCst) == 0 {
            self.busy.insert(qp);
            noted.store(1, SeqCst);
        }
    }

    /// Takes a QP out of `busy` unless it is in use, and returns whether it stays.
    pub fn stays_busy(&self, qp: u32, in_use: impl FnOnce() -> bool) -> bool {
        let noted = &self.qp(qp).settings.noted;
        self.busy.remove(qp);
        noted.store(0, SeqCst);
        // A visitor may have added it before the removal, marked it after, and left since.
        let stays = in_use() || noted.load(SeqCst) != 0;
        if stays {
            self.busy.insert(qp);
        }
        stays
    }

    /// Tells the member that a QP has new receives to complete.
    #[inline(always)]
    pub fn announce(&self, qp: u32, urgency: Urgency) {
        // The owner clears `watched` or sets `armed`, fences, and looks at the inbox again. With
        // this fence, either it sees the news or we see its flag.
        fence(SeqCst);
        let settings = &self.qp(qp).settings;
        let cq = self.cq(settings.recv_cq.load(Relaxed));
        if settings.watched.load(Relaxed) == 0 {
            cq.ready.insert(qp);
            fence(SeqCst);
        }
        if urgency.fires(cq.armed.load(Relaxed)) {
            self.call_attention(qp);
        }
    }
}

/// The distance between two queues in the file.
const QUEUE_STRIDE: u64 = 160 << 20;
const FIRST_QUEUE: u64 = (size_of::<Control>() as u64).next_multiple_of(QUEUE_STRIDE);
const LENGTH: u64 = FIRST_QUEUE + MAX_QP as u64 * QUEUE_STRIDE;

/// A segment, this member's or a peer's.
pub struct Segment {
    control: Mapped<Control>,
    file: File,
}

impl Segment {
    pub fn create() -> Result<Self> {
        // Exceeding the limit would be a signal, not an error.
        let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE).doing("read RLIMIT_FSIZE")?;
        if limit < LENGTH {
            let cause =
                format!("RLIMIT_FSIZE is {limit}, and shm0's sparse file has {LENGTH} bytes");
            return Err(Error::new(Errno::EFBIG, cause));
        }
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"ibvrs-shm0", flags).doing("create shared memory")?);
        file.set_len(LENGTH).doing("size shared memory")?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK)).doing("seal shared memory")?;
        Self::open(file)
    }

    pub fn open(file: File) -> Result<Self> {
        if file.metadata().doing("inspect shared memory")?.len() < LENGTH {
            return Err(Error::new(Errno::EPROTO, "a peer's shared memory is too short"));
        }
        Ok(Self { control: Mapped::new(&file)?, file })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Maps the inbox of a QP.
    pub fn inbox(&self, qp: u32, shape: Shape) -> Result<Inbox> {
        Inbox::map(&self.file, place_of(qp), shape)
    }

    /// Maps the pool of an SRQ or a UD QP.
    pub fn pool(&self, number: u32, shape: Shape) -> Result<Pool> {
        Pool::map(&self.file, place_of(number), shape)
    }
}

fn place_of(number: u32) -> u64 {
    FIRST_QUEUE + u64::from(number) % MAX_QP as u64 * QUEUE_STRIDE
}

impl Deref for Segment {
    type Target = Control;

    #[inline(always)]
    fn deref(&self) -> &Control {
        &self.control
    }
}
