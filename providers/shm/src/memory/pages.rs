//! A region's pages: telling requesters how to reach them, and sharing those that are used enough.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, atomic::Ordering::*},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Region, Result, SpinLock};
use ibvrs_shareable::{Extent, Observer, Pin, Sharing};

use crate::{context::Context, lock, os::Part, shared::KeyRecord};

/// How many bytes, of how many regions, are shared when a connection is made and nothing is known of
/// their use: what takes a few milliseconds.
const AHEAD: (u64, usize) = (4 << 20, 8);

pub struct Pages {
    /// `None` once the region has ended, which so waits for a step of sharing.
    pin: Mutex<Option<Pin>>,
    publisher: Publisher,
}

/// Keeps the extent, and the region's record up to date with it while there is one.
#[derive(Clone)]
struct Publisher {
    start: usize,
    state: Arc<SpinLock<(Extent, Option<Part<KeyRecord>>)>>,
}

impl Observer for Publisher {
    fn update(&self, new: &Extent) {
        let (extent, record) = &mut *self.state.lock();
        extent.clone_from(new);
        record.as_ref().inspect(|record| record.set_backing(self.start, &new.shared, &new.lost));
    }
}

impl Pages {
    /// Pins a region's pages, and so checks that they are mapped with its rights.
    pub fn pin(region: &Region) -> Result<Arc<Self>> {
        // The kernel pins the page of a region of no bytes, too.
        let (start, length) = (region.start as usize, region.length.max(1) as usize);
        let publisher = Publisher { start, state: Arc::default() };
        let observer = Box::new(publisher.clone());
        let pin = match region.access.contains(IBV_ACCESS_ON_DEMAND) {
            true => Pin::on_demand(start, length, observer),
            false => {
                Pin::new(start, length, region.access.contains(IBV_ACCESS_LOCAL_WRITE), observer)
            }
        };
        Ok(Arc::new(Self { pin: Some(pin?).into(), publisher }))
    }

    pub fn are_private(&self) -> bool {
        lock(&self.pin).as_ref().is_some_and(Pin::is_private)
    }

    /// From now on the record says how they are reached.
    pub fn publish_in(&self, record: Part<KeyRecord>) {
        let (extent, place) = &mut *self.publisher.state.lock();
        place.insert(record).set_backing(self.publisher.start, &extent.shared, &extent.lost);
    }

    /// Lets go of them, once nobody uses the region.
    pub fn unpin(&self) {
        drop(lock(&self.pin).take());
    }

    fn share(&self) -> Sharing {
        let pin = lock(&self.pin);
        let Some(step) = pin.as_ref().map(Pin::share) else { return Sharing::Finished };
        if step == Sharing::Finished {
            self.publisher.state.lock().1.as_deref().inspect(|record| record.settle());
        }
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
        if region.access.intersects(remote) && region.length <= AHEAD.0 {
            recent.truncate(AHEAD.1 - 1);
            recent.push_front(index);
        }
    }

    /// For when a connection is made. The target of reads and writes may never call a verb again, so
    /// where only the program's thread can share pages, this is the last chance.
    pub fn share_ahead(&self) {
        let (recent, mut left) = (std::mem::take(&mut self.tables().keys.recent), AHEAD.0);
        for index in recent.into_iter().filter(|_| !ibvrs_shareable::can_share_in_background()) {
            let found = self
                .tables()
                .keys
                .regions
                .get(&index)
                .map(|it| (it.pages.clone(), it.region.length));
            if let Some((pages, length)) = found.filter(|&(_, length)| length <= left) {
                left -= length;
                while pages.share() == Sharing::Done {}
            }
        }
    }
}
