//! An endpoint's own segment, and the room in it.

use std::{
    ops::Deref,
    os::fd::AsFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, AtomicU64, Ordering::*},
    },
};

use ibvrs_core::{Doing, Errno, Error, Keeper, Kept, PrivateFd, Result, lock};
use nix::{
    fcntl::OFlag,
    sys::stat::{Mode, fchmod},
};
use rustc_hash::FxHashMap;

use super::Fabric;
use crate::{
    os::{self, Growing, LINE, Part, Shared},
    shared::{CHUNK, Handover, Header, KeyRecord, QpRecord, Segment, locate},
};

/// The file's length is a multiple of this.
const STEP: usize = 32 << 10;

pub struct Heap {
    segment: Segment,
    memory: Arc<Growing>,
    file: Kept<PrivateFd>,
    fabric: Fabric,
    /// Private, so that no stray store can make two objects overlap.
    room: Mutex<Room>,
}

#[derive(Default)]
struct Room {
    /// How many bytes the file has, and how many of them have ever been handed out.
    length: usize,
    used: usize,
    /// The places of freed blocks, by their number of lines. Queues come in few sizes.
    freed: FxHashMap<u32, Vec<u32>>,
    /// The places of the chunks of records, by the address of their entry in the header.
    chunks: FxHashMap<usize, u32>,
    idle_handovers: Vec<Part<Handover>>,
}

/// Part of the segment, which is freed when this is dropped. No requester may be using it then.
pub struct Block<T> {
    values: Part<[T]>,
    place: u32,
    heap: Arc<Heap>,
}

impl Heap {
    /// Makes the segment of the endpoint that has this slot.
    pub fn create(keeper: &Arc<Keeper>, fabric: &Fabric, slot: u32) -> Result<Arc<Self>> {
        let (path, used) = (fabric.file(&slot.to_string()), size_of::<Header>());
        let length = used.next_multiple_of(STEP);
        let file = keeper.keep(|| {
            let file = os::open(&path, OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL);
            let file = file.doing(format_args!("make {}", path.display()))?;
            fchmod(&file, Mode::from_bits_truncate(0o666)).doing("open the segment to peers")?;
            os::allocate(&file, 0..length).map_err(|it| super::out_of_room(fabric, length, it))?;
            Ok(file)
        })?;
        let memory = Arc::new(file.with(|file| Growing::new(file.as_fd()))?);
        let segment = Segment::new(memory.clone(), Box::new(|_| ())).expect("it has a header");
        let room = Room { length, used, ..Room::default() }.into();
        Ok(Arc::new(Self { segment, memory, file, fabric: fabric.clone(), room }))
    }

    #[inline(always)]
    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    /// Zeros that have never been used.
    fn extend(&self, room: &mut Room, bytes: usize) -> Result<u32> {
        let (start, end) = (room.used, room.used + bytes.next_multiple_of(LINE));
        let too_large = |_| Error::new(Errno::ENOMEM, "the device's queues take over 256 GiB");
        u32::try_from(end / LINE).map_err(too_large)?;
        if end > room.length {
            // Peers look at the file again each time that it has grown, so it grows by a share.
            let [ample, least] =
                [end.max(room.length + room.length / 4), end].map(|it| it.next_multiple_of(STEP));
            room.length = self.file.with(|file| {
                let grow = |length| os::allocate(file, room.length..length).map(|()| length);
                let grown = grow(ample).or_else(|_| grow(least));
                let length =
                    grown.map_err(|errno| super::out_of_room(&self.fabric, least, errno))?;
                self.memory.cover(file.as_fd()).map(|()| length)
            })?;
        }
        room.used = end;
        Ok((start / LINE) as u32)
    }

    fn part<T: Shared>(&self, place: u32) -> Part<T> {
        Part::of(&self.memory, |memory| memory.slice(place, 1)?.first()).expect("it was allocated")
    }

    /// `count` values, all zeros.
    pub fn block<T: Shared>(self: &Arc<Self>, count: u32) -> Result<Block<T>> {
        let (mut room, lines) = (lock(&self.room), lines_of::<T>(count as usize));
        let place = match room.freed.get_mut(&lines).and_then(Vec::pop) {
            None => self.extend(&mut room, lines as usize * LINE)?,
            Some(place) => {
                let words = self.memory.slice::<AtomicU64>(place, lines * (LINE / 8) as u32);
                words.into_iter().flatten().for_each(|word| word.store(0, Relaxed));
                place
            }
        };
        let values = Part::of(&self.memory, |memory| memory.slice(place, count));
        Ok(Block { values: values.expect("it was allocated"), place, heap: self.clone() })
    }

    /// The record of the QP or SRQ with this index, and its place.
    pub fn qp_record(&self, index: u32) -> Result<(Part<QpRecord>, u32)> {
        self.record(&self.segment.qp_chunks, index)
    }

    pub fn key_record(&self, index: u32) -> Result<Part<KeyRecord>> {
        Ok(self.record(&self.segment.key_chunks, index)?.0)
    }

    fn record<T: Shared>(&self, chunks: &[AtomicU32], index: u32) -> Result<(Part<T>, u32)> {
        let ((chunk, lines), mut room) = (locate::<T>(index as usize), lock(&self.room));
        let entry = &chunks[chunk];
        let start = match room.chunks.get(&entry.as_ptr().addr()) {
            Some(&start) => start,
            None => {
                let start = self.extend(&mut room, CHUNK)?;
                room.chunks.insert(entry.as_ptr().addr(), start);
                entry.store(start, Release);
                start
            }
        };
        Ok((self.part(start + lines), start + lines))
    }

    /// A handover that nobody is using.
    pub fn take_handover(&self) -> Result<Part<Handover>> {
        let mut room = lock(&self.room);
        if let Some(at) = room.idle_handovers.iter().rposition(|handover| handover.withdraw()) {
            return Ok(room.idle_handovers.swap_remove(at));
        }
        let place = self.extend(&mut room, size_of::<Handover>())?;
        let handover = self.part::<Handover>(place);
        handover.next.store(self.segment.handovers.load(Relaxed), Relaxed);
        self.segment.handovers.store(place, Release);
        Ok(handover)
    }

    /// Takes one back, with its request. If a responder is at work on that, it rests until it is done.
    pub fn return_handover(&self, handover: Part<Handover>) {
        handover.withdraw();
        lock(&self.room).idle_handovers.push(handover);
    }
}

fn lines_of<T>(count: usize) -> u32 {
    (count * size_of::<T>()).div_ceil(LINE) as u32
}

impl<T> Block<T> {
    pub fn place(&self) -> u32 {
        self.place
    }
}

impl<T> Deref for Block<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.values
    }
}

impl<T> Drop for Block<T> {
    fn drop(&mut self) {
        // A forked child may have a copy of the lock that nobody will release.
        if self.heap.file.keeper().is_ours() {
            let lines = lines_of::<T>(self.len());
            lock(&self.heap.room).freed.entry(lines).or_default().push(self.place);
        }
    }
}

/// A segment that is in no fabric.
#[cfg(test)]
pub fn heap_for_tests() -> Arc<Heap> {
    let parent = tempfile::tempdir().unwrap();
    let fabric = Fabric::at(parent.path().into()).unwrap();
    std::fs::create_dir(fabric.subfolder()).unwrap();
    Heap::create(&Keeper::get().unwrap(), &fabric, 1).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_start_as_zeros_never_overlap_and_are_used_again() {
        let (heap, mut random, mut blocks) =
            (heap_for_tests(), fastrand::Rng::with_seed(1), vec![]);
        for round in 1..5000 {
            let block = heap.block::<AtomicU64>(1 << random.u32(..14)).unwrap();
            assert!(block.iter().all(|word| word.swap(round, Relaxed) == 0));
            blocks.push((block, round));
            if blocks.len() > 20 {
                let (block, round) = blocks.swap_remove(random.usize(..blocks.len()));
                let seen = heap.segment().slice::<AtomicU64>(block.place(), block.len() as u32);
                assert!(seen.unwrap().iter().all(|word| word.load(Relaxed) == round));
            }
        }
        assert!(lock(&heap.room).length < 4 << 20);
    }
}
