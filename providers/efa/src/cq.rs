//! Completion queues. The first adapters have two rings in each, and a work queue completes in one of them.

use std::{
    mem::MaybeUninit,
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::{AtomicPtr, AtomicU16, Ordering::Relaxed},
    },
};

use ibvrs_abi::{efadv::*, kernel::efa::*, verbs::*};
use ibvrs_core::{
    CqSpec, Cqe as _, Created, Error, QueueGuard, QueueLock, Result, WorkError, queue_lock,
    rules::at_most,
};
use ibvrs_uverbs::{Channel, Directory, Queue, Sequence, mmio};

use crate::{
    Efa,
    cqe::{Cqe, Entry, PHASE},
    direct,
    doorbell::{Doorbell, Mapped},
    ids::Outstanding,
};

const ARM: u32 = 1 << 31;

pub type Cq = Queue<Arc<Completions>>;

#[repr(C)]
pub struct Completions {
    /// Programs call its functions with its address, which is that of the whole.
    pub(crate) direct: efadv_cq,
    /// The entry that an extended poll is at.
    pub(crate) current: AtomicPtr<Entry>,
    consumer: QueueLock<Consumer>,
    /// How many entries have been taken. It changes under the lock, and arming reads it without.
    taken: AtomicU16,
    /// An adapter that raises no events has none.
    pub(crate) doorbell: Option<Doorbell>,
    pub(crate) entries: Mapped,
    pub(crate) count: u32,
    events: Sequence,
}

#[derive(Clone, Copy)]
struct Ring {
    next: NonNull<Entry>,
    /// The phase of an entry that is ours: 1 on the first lap, and 0 on the second.
    phase: u8,
    start: NonNull<Entry>,
    end: NonNull<Entry>,
}

// SAFETY: it points into the CQ's mapping.
unsafe impl Send for Ring {}

struct Consumer {
    ring: Ring,
    /// Each takes its turn when the one before it has given an entry, or has none.
    others: Box<[Ring]>,
    sends: Directory<Outstanding>,
    receives: Directory<Outstanding>,
}

impl Ring {
    #[inline(always)]
    fn has_entry(&self) -> bool {
        // SAFETY: it is mapped. The adapter may be writing the entry, and makes this byte visible last.
        let flags = unsafe { (&raw const (*self.next.as_ptr()).flags).read_volatile() };
        (flags.0 ^ self.phase) & PHASE == 0
    }

    #[inline(always)]
    fn take(&mut self) -> NonNull<Entry> {
        let entry = self.next;
        // SAFETY: the next entry is before the end.
        self.next = unsafe { entry.add(1) };
        if self.next == self.end {
            std::hint::cold_path();
            (self.next, self.phase) = (self.start, self.phase ^ PHASE);
        }
        entry
    }
}

impl Consumer {
    /// Turns to the next ring that has an entry, which may be the present one again.
    #[cold]
    #[inline(never)]
    fn turn(&mut self) -> bool {
        (0..=self.others.len()).any(|_| {
            std::mem::swap(&mut self.ring, &mut self.others[0]);
            self.others.rotate_left(1);
            self.ring.has_entry()
        })
    }

    #[inline(always)]
    fn find(&mut self) -> bool {
        if self.others.is_empty() { self.ring.has_entry() } else { self.turn() }
    }

    /// Takes the entry that has been [found](Self::find), and ends its request. One that names no request
    /// that is outstanding was left by a QP that has been reset or destroyed.
    #[inline(always)]
    fn take(&mut self) -> Option<Cqe> {
        let place = self.ring.take();
        mmio::after_ownership();
        // SAFETY: the entry is ours.
        let entry = unsafe { place.as_ref() };
        let wr_id = match entry.flags.is_of_send() {
            true => self.sends.get(entry.qp.into())?.retire(entry.id)?,
            false if entry.flags.is_unsolicited() => {
                self.receives.get(entry.qp.into()).map(|_| 0)?
            }
            false => self.receives.get(entry.qp.into())?.retire(entry.id)?,
        };
        Some(Cqe { entry: place, wr_id })
    }

    /// The same for a success of the queue that completed last, which takes no call. Any other entry stays.
    #[inline(always)]
    fn take_usual(&mut self, to: &mut MaybeUninit<ibv_wc>) -> Option<()> {
        mmio::after_ownership();
        // SAFETY: the entry is ours.
        let entry = unsafe { self.ring.next.as_ref() };
        let (flags, qp) = (entry.is_success().then_some(entry.flags)?, entry.qp.into());
        if flags.is_of_send() {
            entry.write((flags, 0), self.sends.latest(qp)?.retire(entry.id)?, to);
        } else if flags.is_plain_receive() {
            entry.write((flags, 0), self.receives.latest(qp)?.retire(entry.id)?, to);
        } else {
            return None;
        }
        self.ring.take();
        Some(())
    }
}

impl Completions {
    #[inline(always)]
    fn ring(&self, arm: u32) {
        if let Some(doorbell) = &self.doorbell {
            doorbell.ring(arm | self.events.get() << 29 | u32::from(self.taken.load(Relaxed)));
        }
    }

    #[inline(always)]
    fn count_one(&self) {
        self.taken.store(self.taken.load(Relaxed).wrapping_add(1), Relaxed);
    }

    #[inline(always)]
    pub fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let (mut consumer, mut count) = (self.consumer.lock(), 0);
        // A poll that finds one entry or none needs no loop, and so few registers.
        if let ([first, rest @ ..], true) = (&mut *out, consumer.others.is_empty()) {
            if !consumer.ring.has_entry() {
                return 0;
            }
            if consumer.take_usual(first).is_some() {
                self.count_one();
                if rest.is_empty() || !consumer.ring.has_entry() {
                    self.ring(0);
                    return 1;
                }
                count = 1;
            }
        }
        self.drain(consumer, out, count)
    }

    /// Goes on with a poll that has found `count` so far, whatever the entries are.
    #[inline(never)]
    fn drain(
        &self,
        mut consumer: QueueGuard<'_, Consumer>,
        out: &mut [MaybeUninit<ibv_wc>],
        mut count: usize,
    ) -> usize {
        let before = self.taken.load(Relaxed);
        while count < out.len() && consumer.find() {
            self.count_one();
            if consumer.take_usual(&mut out[count]).is_some() {
                count += 1;
            } else if let Some(cqe) = consumer.take() {
                // SAFETY: the adapter has not been told that the entry is free.
                out[count].write(unsafe { cqe.read() });
                count += 1;
            }
        }
        if count != 0 || self.taken.load(Relaxed) != before {
            self.ring(0);
        }
        count
    }

    /// The next completion of an extended poll.
    #[inline(always)]
    fn advance(&self, consumer: &mut Consumer) -> Option<Cqe> {
        while consumer.find() {
            self.count_one();
            if let Some(cqe) = consumer.take() {
                self.current.store(cqe.entry.as_ptr(), Relaxed);
                return Some(cqe);
            }
        }
        None
    }

    /// Keeps the lock if it returns a completion.
    #[inline(always)]
    pub fn start_poll(&self) -> Option<Cqe> {
        let mut consumer = self.consumer.lock();
        let taken = self.taken.load(Relaxed);
        let found = self.advance(&mut consumer);
        match found {
            Some(_) => std::mem::forget(consumer),
            None if taken != self.taken.load(Relaxed) => self.ring(0),
            None => {}
        }
        found
    }

    /// # Safety
    ///
    /// This thread has the lock that [`start_poll`](Self::start_poll) kept.
    #[inline(always)]
    pub unsafe fn next_poll(&self) -> Option<Cqe> {
        // SAFETY: this thread has the lock.
        self.advance(unsafe { &mut *self.consumer.data_ptr() })
    }

    /// # Safety
    ///
    /// As for [`next_poll`](Self::next_poll).
    #[inline(always)]
    pub unsafe fn end_poll(&self) {
        self.ring(0);
        // SAFETY: this thread has the lock, and its guard is gone.
        unsafe { self.consumer.force_unlock() }
    }

    #[inline(always)]
    pub fn arm(&self, solicited_only: bool) -> Result<(), WorkError> {
        match (solicited_only, &self.doorbell) {
            (true, _) => {
                return Err(WorkError::Unsupported(&"events for solicited completions only"));
            }
            (_, None) => return Err(WorkError::Unsupported(&"completion events")),
            _ => self.ring(ARM),
        }
        Ok(())
    }

    /// Lists the send queue of the QP with this number, or with `None` takes it off the list.
    pub fn set_sends(&self, qp: u32, ids: Option<Arc<Outstanding>>) {
        self.consumer.lock().sends.set(qp, ids);
    }

    /// The same for its receive queue.
    pub fn set_receives(&self, qp: u32, ids: Option<Arc<Outstanding>>) {
        self.consumer.lock().receives.set(qp, ids);
    }

    /// `entries` holds `rings` of `count` entries each, which is a power of two.
    fn new(
        entries: Mapped,
        [rings, count]: [u32; 2],
        doorbell: Option<Doorbell>,
        spec: &CqSpec<'_, Channel>,
    ) -> Self {
        // SAFETY: the mapping has all the rings.
        let start =
            |index: u32| unsafe { entries.start().cast().add(index as usize * count as usize) };
        let ring = |index| Ring {
            next: start(index),
            phase: PHASE,
            start: start(index),
            end: start(index + 1),
        };
        // The first turn is to the first ring.
        let (ring, others) = (ring(rings - 1), (0..rings - 1).map(ring).collect());
        let consumer =
            Consumer { ring, others, sends: Directory::default(), receives: Directory::default() };
        Self {
            direct: direct::cq_functions(),
            current: ptr::null_mut::<Entry>().into(),
            // SAFETY: the program has promised to use one thread at a time if the lock is left out.
            consumer: unsafe { queue_lock(consumer, !spec.options.single_threaded) },
            taken: 0.into(),
            doorbell,
            entries,
            count,
            events: Sequence::new(spec.channel, spec.cookie),
        }
    }
}

impl Efa {
    pub(crate) fn new_cq(&self, spec: &CqSpec<'_, Channel>) -> Result<Created<Cq, u32>> {
        let (fields, has_channel) = (spec.options.driver_fields, spec.channel.is_some());
        let wants = [
            (has_channel, EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS, "completion events"),
            (
                fields & EFADV_WC_EX_WITH_SGID != 0,
                EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID,
                "source GIDs in completions",
            ),
            (
                fields & EFADV_WC_EX_WITH_IS_UNSOLICITED != 0,
                EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV,
                "unsolicited writes",
            ),
            (
                fields & !(EFADV_WC_EX_WITH_SGID | EFADV_WC_EX_WITH_IS_UNSOLICITED) != 0,
                0,
                "these wc_flags",
            ),
            (spec.options.ignore_overrun, 0, "ignoring an overrun"),
        ];
        if let Some((.., feature)) =
            wants.iter().find(|&&(is_wanted, capability, _)| is_wanted && !self.can(capability))
        {
            return Err(Error::unsupported(feature));
        }
        at_most("cqe", spec.entries, 1 << 30)?;
        let (rings, with_source) =
            (self.limits().queues.sub_cqs_per_cq, fields & EFADV_WC_EX_WITH_SGID != 0);
        let request = efa_ibv_create_cq {
            cq_entry_size: size_of::<Entry>() as u32,
            num_sub_cqs: rings,
            flags: (u8::from(has_channel) * EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL)
                | (u8::from(with_source) * EFA_CREATE_CQ_WITH_SGID),
            ..Default::default()
        };
        let (uverbs, entries) = (
            &self.context.uverbs,
            if spec.entries == 0 { 0 } else { spec.entries.next_power_of_two() },
        );
        self.context.create_cq(
            &CqSpec { entries, ..*spec },
            &request,
            |reply: efa_ibv_create_cq_resp, count| {
                if !count.is_power_of_two() {
                    return Err(Error::unsupported(format_args!(
                        "CQs of {entries} entries: it has made one of {count}"
                    )));
                }
                let length = usize::from(rings) * count as usize * size_of::<Entry>();
                let entries = Mapped::new(
                    uverbs.map_read_only(reply.q_mmap_key, reply.q_mmap_size as usize)?,
                    0,
                    length,
                    1,
                )?;
                let has_doorbell = reply.comp_mask & EFA_CREATE_CQ_RESP_DB_OFF != 0;
                let doorbell = has_doorbell
                    .then(|| Doorbell::map(uverbs, reply.db_mmap_key, reply.db_off))
                    .transpose()?;
                Ok(Completions::new(entries, [rings.into(), count], doorbell, spec).into())
            },
        )
    }
}

#[cfg(test)]
mod tests;
