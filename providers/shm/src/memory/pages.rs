//! A region's pages: telling requesters how to reach them, and sharing those that are used enough.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::*},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Region, Result};
use ibvrs_shareable::{Pin, Sharing};

use super::{KeyTable, publisher::Publisher};
use crate::{
    context::Context,
    fabric::Heap,
    lock,
    os::Part,
    shared::{KeyRecord, PAGE},
};

/// In all its life an endpoint shares so many bytes, of so many regions, of whose use nothing is known.
/// That takes a millisecond or two.
const AHEAD: u64 = 512 << 10;
const RECENT: usize = 8;

pub struct Pages {
    /// `None` once the region has ended, which so waits for a step of sharing.
    pin: Mutex<Option<Pin>>,
    publisher: Publisher,
    /// How often sharing them has been put off.
    refusals: AtomicU32,
}

impl Pages {
    /// Pins a region's pages, and so checks that they are mapped with its rights.
    pub fn pin(heap: &Arc<Heap>, region: &Region) -> Result<Arc<Self>> {
        // The kernel pins the page of a region of no bytes, too.
        let (start, length) = (region.start as usize, region.length.max(1) as usize);
        let (pin, publisher);
        if region.access.contains(IBV_ACCESS_ON_DEMAND) {
            publisher = Publisher::new(heap, start..start)?;
            pin = Pin::on_demand(start, length)?;
        } else {
            // First, so that a wild length is refused before it gets a bitmap.
            ibvrs_shareable::populate(
                start,
                length,
                region.access.contains(IBV_ACCESS_LOCAL_WRITE),
            )?;
            publisher = Publisher::new(heap, start..start + length)?;
            pin = Pin::new(start, length, Box::new(publisher.clone()))?;
        }
        Ok(Arc::new(Self { pin: Some(pin).into(), publisher, refusals: 0.into() }))
    }

    pub fn are_private(&self) -> bool {
        lock(&self.pin).as_ref().is_some_and(Pin::is_private)
    }

    /// From now on the record says how they are reached.
    pub fn publish_in(&self, record: Part<KeyRecord>) {
        self.publisher.publish_in(record);
    }

    /// Lets go of them, once nobody uses the region.
    pub fn unpin(&self) {
        drop(lock(&self.pin).take());
    }

    fn share(&self) -> Sharing {
        let pin = lock(&self.pin);
        let Some(step) = pin.as_ref().map(Pin::share) else { return Sharing::Finished };
        self.publisher.with_record(|record| match step {
            Sharing::Finished => record.settle(),
            Sharing::Later => record.cool(self.refusals.fetch_add(1, Relaxed)),
            Sharing::Done | Sharing::NeedsProgramThread => {}
        });
        step
    }
}

/// The progress thread's list of the regions that it is sharing, a step at a time.
#[derive(Default)]
pub struct Sharer(VecDeque<u32>);

impl Sharer {
    /// Takes one step, and returns whether there are more.
    pub fn run(&mut self, context: &Context) -> bool {
        let hot = context.segment().hot.iter().filter(|index| index.load(Relaxed) != 0);
        self.0.extend(hot.filter_map(|index| index.swap(0, Relaxed).checked_sub(1)));
        let Some(index) = self.0.pop_front() else { return false };
        match context.pages(index).map(|pages| pages.share()) {
            Some(Sharing::Done) if !self.0.contains(&index) => self.0.push_back(index),
            Some(Sharing::NeedsProgramThread) => {
                context.tables().keys.for_program_thread.insert(index);
                context.wants_program_thread.store(true, Relaxed);
            }
            _ => {}
        }
        !self.0.is_empty()
    }
}

impl Context {
    fn pages(&self, index: u32) -> Option<Arc<Pages>> {
        Some(self.tables().keys.regions.get(&index)?.pages.clone())
    }

    /// Takes a step that the progress thread could not. The caller is in no lane and uses no key.
    pub fn share_from_program_thread(&self) {
        if !self.wants_program_thread.load(Relaxed) {
            return;
        }
        let next = self.tables().keys.for_program_thread.iter().next().copied();
        let step = next.and_then(|index| Some(self.pages(index)?.share()));
        let waiting = &mut self.tables().keys.for_program_thread;
        if step != Some(Sharing::Done) {
            next.inspect(|index| _ = waiting.remove(index));
        }
        self.wants_program_thread.store(!waiting.is_empty(), Relaxed);
    }

    /// Notes a new region for [`share_ahead`](Self::share_ahead).
    pub(super) fn note_recent(recent: &mut VecDeque<u32>, index: u32, region: &Region) {
        let remote = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        if region.access.intersects(remote) && (PAGE as u64..=AHEAD).contains(&region.length) {
            recent.truncate(RECENT - 1);
            recent.push_front(index);
        }
    }

    /// For when a connection is made. The target of reads and writes may never call a verb again, so
    /// where only the program's thread can share pages, this is the last chance.
    pub fn share_ahead(&self) {
        let recent = std::mem::take(&mut self.tables().keys.recent);
        for index in recent.into_iter().filter(|_| !ibvrs_shareable::can_share_in_background()) {
            let afford = |keys: &mut KeyTable| {
                let region = keys.regions.get(&index)?;
                let cost = keys.shared_ahead + region.region.length.max(AHEAD / RECENT as u64);
                keys.shared_ahead = Some(cost).filter(|&cost| cost <= AHEAD)?;
                Some(region.pages.clone())
            };
            let found = afford(&mut self.tables().keys);
            while found.as_ref().is_some_and(|pages| pages.share() == Sharing::Done) {}
        }
    }
}
