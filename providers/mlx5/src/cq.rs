//! Completion queues.

mod consumer;

use std::{
    mem::MaybeUninit,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use ibvrs_abi::{kernel::mlx5::*, verbs::*};
use ibvrs_core::{
    CqSpec, Created, Errno, Error, ParentDomain, QueueGuard, QueueLock, Result, WorkError,
    queue_lock, rules::at_most,
};
use ibvrs_uverbs::{Channel, Directory, Queue, Sequence, Udata, mmio, refused};

use self::consumer::Consumer;
use crate::{
    Mlx5,
    cqe::*,
    doorbell::Page,
    memory::{Buffer, Kind, Record},
    recv::RecvRing,
    send::SendRing,
};

/// The adapter counts entries in this many bits.
const INDEX: u32 = 0xff_ffff;
const SOLICITED_ONLY: u32 = 1 << 24;

pub type Cq = Queue<Arc<Completions>>;

pub struct Completions {
    consumer: QueueLock<Consumer>,
    /// How many entries have been taken. It changes under the lock, and arming reads it without.
    taken: AtomicU32,
    record: Record,
    number: u32,
    uar: Arc<Page>,
    events: Sequence,
    parent: Option<Arc<ParentDomain>>,
}

/// The entries of a CQ. One is ours if it is valid, and has the bit of the lap that we are on.
pub struct Ring {
    buffer: Buffer,
    count: u32,
    /// The count, less one.
    mask: u32,
}

impl Ring {
    /// A ring must have one entry more than can be waiting, for the one that ends it in a resize.
    fn new(wanted: u32, parent: Option<&Arc<ParentDomain>>) -> Result<Self> {
        at_most("cqe", wanted, INDEX)?;
        let count = (wanted + 1).next_power_of_two();
        let ring = Self {
            buffer: Buffer::for_ring(count as usize * size_of::<Entry>(), Kind::Cq, parent)?,
            count,
            mask: count - 1,
        };
        for index in 0..count {
            // SAFETY: the adapter has not been told of the ring.
            unsafe { ring.at(index).as_mut().kind_and_owner = INVALID << 4 };
        }
        Ok(ring)
    }

    #[inline(always)]
    fn at(&self, index: u32) -> NonNull<Entry> {
        // SAFETY: the count is a power of two.
        unsafe { self.buffer.start().cast::<Entry>().add((index & self.mask) as usize) }
    }

    #[inline(always)]
    fn lap(&self, index: u32) -> u8 {
        u8::from(index & self.count != 0)
    }

    #[inline(always)]
    fn is_written(&self, index: u32) -> bool {
        // SAFETY: it is mapped. The adapter may be writing the entry, and makes this byte visible last.
        let last =
            unsafe { (&raw const (*self.at(index).as_ptr()).kind_and_owner).read_volatile() };
        last & OWNER == self.lap(index) && last >> 4 != INVALID
    }

    /// The entry with this index, if the adapter has written it.
    #[inline(always)]
    fn written(&self, index: u32) -> Option<NonNull<Entry>> {
        self.is_written(index).then(|| {
            mmio::after_ownership();
            self.at(index)
        })
    }

    /// Copies of the entries from `first` on that the adapter has written.
    fn pending(&self, first: u32) -> Vec<Entry> {
        // SAFETY: each is ours.
        (0..self.count)
            .map_while(|ahead| self.written(first.wrapping_add(ahead)))
            .map(|it| unsafe { it.read() })
            .collect()
    }

    /// # Safety
    ///
    /// The adapter has passed this index, and will not come back to it until it has been read.
    unsafe fn put(&self, index: u32, mut entry: Entry) {
        entry.kind_and_owner = entry.kind_and_owner & !OWNER | self.lap(index);
        // SAFETY: by this function's contract.
        unsafe { self.at(index).write(entry) }
    }
}

impl Completions {
    /// Takes the next entry, which stays in place until the adapter is [told](Self::release).
    #[inline(always)]
    fn take(&self, consumer: &mut Consumer) -> Result<Option<Cqe>, WorkError> {
        let taken = self.taken.load(Relaxed);
        let Some(entry) = consumer.ring.written(taken) else { return Ok(None) };
        self.taken.store(taken.wrapping_add(1), Relaxed);
        // SAFETY: the entry is ours.
        consumer
            .complete(unsafe { entry.as_ref() }, |cqe| cqe)
            .map(Some)
            .ok_or(WorkError::Malformed)
    }

    #[inline(always)]
    fn release(&self, taken: u32) {
        self.taken.store(taken, Relaxed);
        self.record.set_first(taken & INDEX);
    }

    #[inline(always)]
    pub fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, WorkError> {
        let (consumer, taken) = (self.consumer.lock(), self.taken.load(Relaxed));
        let ([first, rest @ ..], Some(entry)) = (&mut *out, consumer.ring.written(taken)) else {
            return Ok(0);
        };
        // A poll that finds one entry needs no loop and no call, and so few registers.
        // SAFETY: the entry is ours, and has not been released.
        let is_done = unsafe {
            consumer.complete_usual(
                entry.as_ref(),
                #[inline(always)]
                |cqe| _ = cqe.write(first),
            )
        };
        let next = taken.wrapping_add(1);
        let count = match is_done {
            Some(()) if rest.is_empty() || !consumer.ring.is_written(next) => {
                self.release(next);
                return Ok(1);
            }
            _ => self.drain(consumer, out, is_done.is_some().into()),
        };
        if count == 0 { Err(WorkError::Malformed) } else { Ok(count) }
    }

    /// Goes on with a poll that has found `count` so far, and has seen a further entry.
    #[inline(never)]
    fn drain(
        &self,
        mut consumer: QueueGuard<'_, Consumer>,
        out: &mut [MaybeUninit<ibv_wc>],
        count: usize,
    ) -> usize {
        let first = self.taken.load(Relaxed);
        let mut taken = first.wrapping_add(count as u32);
        for place in &mut out[count..] {
            let Some(entry) = consumer.ring.written(taken) else { break };
            // SAFETY: the entry is ours, and has not been released.
            if unsafe {
                consumer.complete(
                    entry.as_ref(),
                    #[inline(always)]
                    |cqe| _ = cqe.write(place),
                )
            }
            .is_none()
            {
                break;
            }
            taken = taken.wrapping_add(1);
        }
        // An entry that makes no sense fails a poll of its own, after which it is gone.
        self.release(taken.wrapping_add((taken == first).into()));
        taken.wrapping_sub(first) as usize
    }

    /// Keeps the lock if it returns a completion.
    #[inline(always)]
    pub fn start_poll(&self) -> Result<Option<Cqe>, WorkError> {
        let mut consumer = self.consumer.lock();
        Ok(self
            .take(&mut consumer)
            .inspect_err(|_| self.release(self.taken.load(Relaxed)))?
            .inspect(|_| std::mem::forget(consumer)))
    }

    /// # Safety
    ///
    /// This thread has the lock that [`start_poll`](Self::start_poll) kept.
    #[inline(always)]
    pub unsafe fn next_poll(&self) -> Result<Option<Cqe>, WorkError> {
        // SAFETY: this thread has the lock.
        self.take(unsafe { &mut *self.consumer.data_ptr() })
    }

    /// # Safety
    ///
    /// As for [`next_poll`](Self::next_poll).
    #[inline(always)]
    pub unsafe fn end_poll(&self) {
        self.release(self.taken.load(Relaxed));
        // SAFETY: this thread has the lock, and its guard is gone.
        unsafe { self.consumer.force_unlock() }
    }

    #[inline(always)]
    pub fn arm(&self, solicited_only: bool) {
        let request = self.events.get() << 28
            | (u32::from(solicited_only) * SOLICITED_ONLY)
            | self.taken.load(Relaxed) & INDEX;
        self.record.set_second(request);
        self.uar.arm(self.number, request);
    }

    pub fn add_sends(&self, user_index: u32, ring: Arc<SendRing>) {
        self.consumer.lock().sends.set(user_index, Some(ring));
    }

    pub fn add_receives(&self, user_index: u32, ring: Arc<RecvRing>) {
        self.consumer.lock().receives.set(user_index, Some(ring));
    }

    /// Takes out the entries of a QP or an SRQ that has been reset or destroyed, whose number a later one
    /// may get. The others move up.
    pub fn clean(&self, user_index: u32, is_destroyed: bool) {
        let (consumer, first) = (&mut *self.consumer.lock(), self.taken.load(Relaxed));
        let pending = consumer.ring.pending(first);
        let (gone, kept): (Vec<Entry>, Vec<_>) =
            pending.iter().partition(|it| it.queue() & INDEX == user_index);
        for entry in gone.iter().filter(|it| ![REQUEST, REQUEST_ERROR].contains(&it.kind())) {
            // An SRQ gets its entries back.
            consumer
                .receives
                .get(user_index)
                .and_then(|ring| ring.retire(entry.index(), || Some(())));
        }
        if is_destroyed {
            consumer.sends.set(user_index, None);
            consumer.receives.set(user_index, None);
        }
        if !gone.is_empty() {
            let first = first.wrapping_add(gone.len() as u32);
            for (ahead, entry) in (0..).zip(kept) {
                // SAFETY: these are the last of the places that were pending.
                unsafe { consumer.ring.put(first.wrapping_add(ahead), entry) };
            }
            mmio::before_publishing();
            self.release(first);
        }
    }
}

impl Mlx5 {
    pub(crate) fn new_cq(&self, spec: &CqSpec<'_, Channel>) -> Result<Created<Cq, u32>> {
        if spec.entries == 0 {
            return Err(Error::invalid("cqe is 0, but must be at least 1"));
        }
        let (ring, record, uar) = (
            Ring::new(spec.entries, spec.options.parent)?,
            self.records.take()?,
            self.registers.plain.clone(),
        );
        let request = mlx5_ib_create_cq {
            buf_addr: ring.buffer.address(),
            db_addr: record.address(),
            cqe_size: size_of::<Entry>() as u32,
            flags: MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX,
            uar_page_index: uar
                .id
                .try_into()
                .map_err(|_| Error::unsupported("CQs once it has given out 65,536 UARs"))?,
            ..Default::default()
        };
        self.context.create_cq(
            &CqSpec { entries: ring.count - 1, ..*spec },
            &request,
            |reply: mlx5_ib_create_cq_resp, _| {
                let (sends, receives, translations) =
                    (Directory::default(), Directory::default(), self.translations.clone());
                // SAFETY: the program has promised to use one thread at a time if the lock is left out.
                let consumer = unsafe {
                    queue_lock(
                        Consumer { ring, sends, receives, translations },
                        !spec.options.single_threaded,
                    )
                };
                let events = Sequence::new(spec.channel, spec.cookie);
                Ok(Arc::new(Completions {
                    consumer,
                    taken: 0.into(),
                    record,
                    number: reply.cqn,
                    uar,
                    events,
                    parent: spec.options.parent.cloned(),
                }))
            },
        )
    }

    /// The adapter ends the old ring with an entry that says so, and goes on in the new. The entries that
    /// were waiting move there, each one place on, to take up the place of that entry.
    pub(crate) fn resize(&self, cq: &Cq, wanted: u32) -> Result<u32> {
        let (new, completions) = (Ring::new(wanted, cq.inner.parent.as_ref())?, &*cq.inner);
        let mut consumer = completions.consumer.lock();
        if new.count != consumer.ring.count {
            let request = mlx5_ib_resize_cq {
                buf_addr: new.buffer.address(),
                cqe_size: size_of::<Entry>() as u16,
                ..Default::default()
            };
            (self.context.uverbs.resize_cq(
                cq.handle,
                new.count - 1,
                Udata::new(&request, &mut ()),
            ))
            .map_err(|errno| self.context.inquiry().cq_not_resized(refused(errno), wanted))?;
            let (old, first) =
                (std::mem::replace(&mut consumer.ring, new), completions.taken.load(Relaxed));
            let pending = old.pending(first);
            let end = pending.iter().position(|entry| entry.kind() == RESIZE);
            for (ahead, &entry) in (1..).zip(&pending[..end.unwrap_or(pending.len())]) {
                // SAFETY: the adapter has gone on after these places.
                unsafe { consumer.ring.put(first.wrapping_add(ahead), entry) };
            }
            completions.taken.store(first.wrapping_add(1), Relaxed);
            end.ok_or(Error::new(Errno::EIO, "the adapter has not ended the old ring of the CQ"))?;
        }
        Ok(consumer.ring.count - 1)
    }
}

#[cfg(test)]
mod tests;
