//! A port's counters.
//!
//! Traffic is counted in the records of QPs, which costs no cache line of its own. A port's count is that
//! of its endpoints' segments, and of those that are gone. Under `ibvrs run` it also outlives the
//! fabric, as an adapter's does its programs: see [`Fabric::counter_store`].

use std::{
    fs,
    os::unix::fs::symlink,
    sync::atomic::Ordering::{Relaxed, SeqCst},
};

use super::Port;
use crate::{
    Fabric,
    shared::{Segment, Totals, Traffic},
};

crate::shared_struct! {
    #[repr(align(64))]
    pub struct PortCounters {
        /// What the port had counted when it joined.
        earlier: Totals,
        /// That of the segments that have been retired.
        retired: Totals,
        /// The most that has been read. A reader misses a count that is on its way from one sum to another.
        highest: Totals,
    }
}

impl PortCounters {
    pub fn resume(&self, fabric: &Fabric, guid: u64) {
        self.earlier.raise_to(stored(fabric, guid));
    }

    fn without_segments(&self) -> Traffic {
        self.earlier.get() + self.retired.get()
    }
}

impl Port {
    /// What it has carried. `segments` are opened only as they are counted.
    pub(crate) fn traffic(&self, segments: impl Iterator<Item = Segment>) -> Traffic {
        let is_ours = |it: &Segment| {
            it.identity.port.load(Relaxed) == self.number().into()
                && it.is_retired.load(SeqCst) == 0
        };
        let gone = self.counters.without_segments();
        self.counters
            .highest
            .raise_to(segments.filter(is_ours).fold(gone, |sum, it| sum + it.traffic()));
        self.counters.highest.get()
    }

    /// Takes over the counts of one of its segments, which is about to be removed.
    pub(crate) fn retire(&self, segment: &Segment) {
        if segment.is_retired.swap(1, SeqCst) == 0 {
            self.counters.retired.add(segment.traffic());
        }
    }

    /// Keeps what it has retired for the next time that it joins. A failure loses only that.
    ///
    /// The counts are the text of a symbolic link, which is read and replaced whole with no descriptor.
    pub(crate) fn store_counters(&self, fabric: &Fabric) {
        let has_news = self.counters.retired.get() != Traffic::default();
        let Some(path) = fabric.counter_store(self.guid()).filter(|_| has_news) else { return };
        let counts = self.counters.without_segments().max(stored(fabric, self.guid()));
        let draft =
            path.with_extension(format!("{:x}", crate::fabric::random().unwrap_or_default()));
        let text = counts.to_array().map(|count| count.to_string()).join(" ");
        let _ = symlink(text, &draft).and_then(|()| fs::rename(draft, path));
    }
}

fn stored(fabric: &Fabric, guid: u64) -> Traffic {
    let read = || {
        let text = fs::read_link(fabric.counter_store(guid)?).ok()?;
        let counts: Option<Vec<_>> = text.to_str()?.split(' ').map(|it| it.parse().ok()).collect();
        Some(Traffic::from_array(counts?.try_into().ok()?))
    };
    read().unwrap_or_default()
}
