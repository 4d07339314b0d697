//! The timeline of `ibvrs run --trace`: rings of events in one file, which all of a job's processes map.
//!
//! A ring keeps its latest events. Requests have their own, so a busy program does not lose its set-up.

use std::{
    cell::Cell,
    io,
    path::Path,
    sync::{
        LazyLock,
        atomic::{Ordering::*, fence},
    },
};

use ibvrs_core::{PerProcess, uncancellable};
use nix::unistd::gettid;
use zerocopy::TryFromBytes;

use crate::{
    Mode,
    mode::setting,
    now,
    shared::{self, Mapped, Text, U32, U64, records},
};

const PROCESSES: usize = 4096;
const CONTROL: usize = 16_384;
const DATA: usize = 65_536;

/// What an event is.
#[derive(Clone, Copy, Debug, PartialEq, TryFromBytes)]
#[repr(u32)]
pub enum Kind {
    /// A process's first event, with the name of its program.
    Process,
    /// A control call. `status` is its errno.
    Call,
    /// A call of the data path. `value` is how many requests or completions it had.
    DataCall,
    /// A request from its post until its completion is polled. `value` is its `wr_id`.
    Request,
    /// An event of a connection, a QP or a device. `value` is the address of an id.
    Connection,
    /// A finding of the checker.
    Finding,
}

records! {
    #[repr(align(64))]
    struct Slot {
        /// One more than its ordinal in the ring, once it is written.
        ordinal: U64,
        start: U64,
        end: U64,
        value: U64,
        bytes: U64,
        kind: U32,
        pid: U32,
        thread: U32,
        qp: U32,
        status: U32,
        name: Text<6>,
    }

    struct Rings {
        cursors: [U64; 3],
        slots: [Slot; PROCESSES + CONTROL + DATA],
    }
}

/// An event, as it is read back.
#[allow(missing_docs, reason = "`Kind` says what each has")]
pub struct Event {
    pub kind: Kind,
    pub name: String,
    pub pid: u32,
    pub thread: u32,
    /// In the nanoseconds of [`now`].
    pub start: u64,
    /// `None` for what had not ended, or has no length.
    pub end: Option<u64>,
    pub qp: u32,
    pub value: u64,
    pub bytes: u64,
    pub status: u32,
}

/// A job's events.
pub struct Timeline(Mapped<Rings>);

impl Timeline {
    /// Makes the file that [`Mode::TRACE`] is to name.
    pub fn create(path: &Path) -> io::Result<Self> {
        Mapped::create(&shared::create(path)?).map(Self)
    }

    fn ring(&self, kind: Kind) -> (&U64, &[Slot]) {
        let Rings { cursors, slots } = &*self.0;
        match kind {
            Kind::Process => (&cursors[0], &slots[..PROCESSES]),
            Kind::DataCall | Kind::Request => (&cursors[2], &slots[PROCESSES + CONTROL..]),
            _ => (&cursors[1], &slots[PROCESSES..][..CONTROL]),
        }
    }

    /// How many events have made way for later ones.
    pub fn dropped(&self) -> u64 {
        let rings = [Kind::Process, Kind::Call, Kind::Request].map(|kind| self.ring(kind));
        rings.iter().map(|(cursor, slots)| cursor.get().saturating_sub(slots.len() as u64)).sum()
    }

    /// Those that are left, in no order.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        self.0.slots.iter().filter_map(|slot| {
            let ordinal = slot.ordinal.0.load(Acquire);
            let event = Event {
                kind: zerocopy::try_transmute!(slot.kind.get()).ok()?,
                name: slot.name.get(),
                pid: slot.pid.get(),
                thread: slot.thread.get(),
                start: slot.start.get(),
                end: Some(slot.end.get()).filter(|&end| end != 0),
                qp: slot.qp.get(),
                value: slot.value.get(),
                bytes: slot.bytes.get(),
                status: slot.status.get(),
            };
            fence(Acquire);
            (ordinal != 0 && slot.ordinal.get() == ordinal).then_some(event)
        })
    }

    fn add(
        &self,
        kind: Kind,
        name: &str,
        (pid, thread): (u32, u32),
        fill: impl FnOnce(&Slot),
    ) -> Span {
        let (cursor, slots) = self.ring(kind);
        let ordinal = cursor.add(1);
        let slot = &slots[ordinal as usize % slots.len()];
        slot.ordinal.0.swap(0, AcqRel);
        slot.kind.set(kind as u32);
        slot.name.set(name);
        slot.pid.set(pid);
        slot.thread.set(thread);
        slot.start.set(now());
        [&slot.end, &slot.value, &slot.bytes].iter().for_each(|it| it.set(0_u64));
        [&slot.qp, &slot.status].iter().for_each(|it| it.set(0_u32));
        fill(slot);
        slot.ordinal.0.store(ordinal, Release);
        Span { is_data: matches!(kind, Kind::DataCall | Kind::Request), ordinal: ordinal as u32 }
    }
}

static TIMELINE: LazyLock<Option<Timeline>> = LazyLock::new(|| {
    uncancellable(|| {
        Mapped::open(&shared::open(setting(Mode::TRACE)?.as_ref()).ok()?).ok().map(Timeline)
    })
});

fn add(kind: Kind, name: &str, fill: impl FnOnce(&Slot)) -> Span {
    static PID: PerProcess<u32> = PerProcess::new();
    thread_local!(static THREAD: Cell<(u32, u32)> = const { Cell::new((0, 0)) });

    let Some(timeline) = TIMELINE.as_ref() else {
        return Span::NONE;
    };
    let introduce = || {
        let pid = std::process::id();
        let _ = timeline.add(Kind::Process, &crate::process::command(), (pid, pid), |_| ());
        Ok(pid)
    };
    let pid = PID.get_or_make(introduce).copied().unwrap_or_default();
    if THREAD.get().0 != pid {
        THREAD.set((pid, gettid().as_raw().cast_unsigned()));
    }
    timeline.add(kind, name, THREAD.get(), fill)
}

/// An event that has begun.
#[derive(Clone, Copy)]
#[must_use]
pub struct Span {
    is_data: bool,
    /// The low half of its ordinal, which is enough to tell it from those that take its slot.
    ordinal: u32,
}

impl Span {
    /// One that is not recorded.
    pub const NONE: Self = Self { is_data: false, ordinal: 0 };

    fn slot(self) -> Option<&'static Slot> {
        let slots = TIMELINE
            .as_ref()
            .filter(|_| self.ordinal != 0)?
            .ring(if self.is_data { Kind::Request } else { Kind::Call })
            .1;
        Some(&slots[self.ordinal as usize % slots.len()])
            .filter(|slot| slot.ordinal.get() as u32 == self.ordinal)
    }

    /// Ends it, with an errno or the status of a completion.
    #[inline]
    pub fn end(self, status: u32) {
        if self.ordinal != 0
            && let Some(slot) = self.slot()
        {
            slot.status.set(status);
            slot.end.set(now());
        }
    }

    /// Gives a receive the length of its message, and the QP that took it.
    #[inline]
    pub(crate) fn received(self, qp: u32, bytes: u32) {
        if self.ordinal != 0
            && let Some(slot) = self.slot()
        {
            slot.qp.set(qp);
            slot.bytes.set(bytes);
        }
    }

    /// It did not happen after all.
    pub(crate) fn cancel(self) {
        self.slot().inspect(|slot| slot.ordinal.set(0_u64));
    }
}

thread_local! {
    /// The control call that this thread is in. Its entry point and its operation may each announce it.
    static CURRENT: Cell<&'static str> = const { Cell::new("") };
}

/// Begins a call of the function of this name.
#[inline]
pub fn begin(name: &'static str) -> Span {
    let is_control =
        name.starts_with("rdma_") || name.starts_with("ibv_") && !name.contains("_cq_event");
    // A provider's constructor makes calls, and must not fix the mode before `main` has set the environment.
    match TIMELINE.is_some() {
        true if !name.starts_with("ibv_cmd_") && name != CURRENT.get() => {
            add(if is_control { Kind::Call } else { Kind::DataCall }, name, |_| ())
        }
        _ => Span::NONE,
    }
}

/// Records a call that cannot be cancelled. `errno` gives that of its outcome, or 0.
#[inline]
pub fn call<T>(name: &'static str, body: impl FnOnce() -> T, errno: impl FnOnce(&T) -> u32) -> T {
    let span = begin(name);
    let outer = (span.ordinal != 0).then(|| CURRENT.replace(name));
    let outcome = body();
    if let Some(outer) = outer {
        CURRENT.set(outer);
        span.end(errno(&outcome));
    }
    outcome
}

/// Records a call of the data path that has returned.
pub fn data_call(name: &str, start: u64, qp: u32, count: u64) {
    let fill = |slot: &Slot| {
        slot.end.set(slot.start.get());
        slot.start.set(start);
        slot.qp.set(qp);
        slot.value.set(count);
    };
    let _ = add(Kind::DataCall, name, fill);
}

pub(crate) fn request(name: &str, qp: u32, wr_id: u64, bytes: u64) -> Span {
    add(Kind::Request, name, |slot| {
        slot.qp.set(qp);
        slot.value.set(wr_id);
        slot.bytes.set(bytes);
    })
}

/// Records something that has no length.
pub fn instant(kind: Kind, name: &str, qp: u32, value: u64) {
    let _ = add(kind, name, |slot| {
        slot.qp.set(qp);
        slot.value.set(value);
    });
}
