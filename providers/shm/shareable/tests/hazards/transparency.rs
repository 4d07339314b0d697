//! Shared pages behave as the private ones that the program takes them for.

use ibvrs_core::Errno;

use crate::{device::*, hosts::*, memory::*};

const MAY_MOVE: i32 = libc::MREMAP_MAYMOVE;

/// Runs a test on four pages, of which it is given the middle two in each state that they can be in.
fn in_each_state(test: impl Fn(&Device, Memory, Option<Region>)) {
    on(SHARING, || {
        let device = Device::open();
        let [shared, restored, copied] = [(); 3].map(|()| {
            let memory = Memory::new(8, 1);
            (memory, memory.pages(1..3).share())
        });
        test(&device, shared.0, Some(shared.1));
        drop(restored.1);
        test(&device, restored.0, None);
        // Without privilege, this leaves a private mapping of the file.
        start_bystander();
        drop(copied.1);
        test(&device, copied.0, None);
        assert_eq!(device.pages_in_file(), 0);
    });
}

#[test]
fn a_mapping_grows_in_place() {
    in_each_state(|device, room, region| {
        assert_eq!(room.pages(0..3).remap(pages(5), 0, 0), Err(Errno::ENOMEM));
        room.pages(3..8).unmap();
        assert_eq!(room.pages(0..3).remap(pages(5), MAY_MOVE, 0), Ok(room.pages(0..5)));
        assert!(
            room.pages(0..3).holds(1) && room.pages(3..5).holds(0) && room.page(3).is_anonymous()
        );
        if let Some(region) = region {
            assert!(device.peer().fills(region.key, room.page(2), 2) && room.page(2).holds(2));
        }
    });
}

#[test]
fn a_mapping_moves_and_grows_with_its_pages() {
    in_each_state(|device, room, region| {
        let moved = room.pages(0..4).remap(pages(6), MAY_MOVE, 0).unwrap();
        assert!(
            moved.pages(0..4).holds(1) && moved.pages(4..6).holds(0) && !room.page(1).is_mapped()
        );
        let target = Memory::new(5, 9);
        assert_eq!(moved.remap(pages(5), MAY_MOVE | libc::MREMAP_FIXED, target.start), Ok(target));
        assert!(
            target.pages(0..4).holds(1) && target.page(4).holds(0) && !moved.page(5).is_mapped()
        );
        if let Some(region) = region {
            assert!(device.peer().fills(region.key, room.page(2), 2) && target.page(2).holds(2));
            drop(region);
            assert!(target.page(2).is_anonymous() && target.page(2).holds(2));
        }
        assert!(target.remap(pages(50), MAY_MOVE, 0).unwrap().pages(0..2).holds(1));
    });
}

#[test]
fn a_mapping_moves_back_to_the_hole_that_it_left() {
    on(SHARING, || {
        let (device, away) = (Device::open(), Memory::new(300, 0));
        let home = Memory::map(0, away.length, READ_WRITE, libc::MAP_PRIVATE);
        let (region, flags) = (home.share(), MAY_MOVE | libc::MREMAP_FIXED);
        assert_eq!(home.remap(home.length, flags, away.start), Ok(away));
        assert_eq!(away.remap(home.length, flags, home.start), Ok(home));
        assert!(device.peer().fills(region.key, home, 2) && home.holds(2));
    });
}

#[test]
fn growing_does_not_reveal_a_neighbours_pages() {
    on(SHARING, || {
        let (_device, memory) = (Device::open(), Memory::new(4, 1));
        let _regions = [memory.pages(0..2).share(), memory.pages(2..4).share()];
        let grown = memory.pages(0..2).remap(pages(4), MAY_MOVE, 0).unwrap();
        assert!(grown.pages(2..4).holds(0));
        grown.fill(2);
        assert!(memory.pages(2..4).holds(1));
    });
}

#[test]
fn realloc_keeps_the_contents() {
    on(SHARING, || {
        let (_device, mut block) = (Device::open(), vec![0u8; 40 << 20]);
        block[..1 << 20].fill(5);
        let region = Memory::of(&block[..1 << 20]).register();
        region.share();
        assert!(!region.extent().shared.is_empty());
        block.reserve(block.len());
        drop(region);
        block.reserve(3 * block.len());
        assert!(Memory::of(&block[..1 << 20]).holds(5));
    });
}

#[test]
fn discarding_gives_zeros_that_peers_do_not_reach() {
    in_each_state(|device, memory, region| {
        memory.advise(libc::MADV_FREE);
        memory.fill(1);
        memory.pages(2..4).advise(libc::MADV_DONTNEED);
        if let Some(region) = region {
            assert!(device.peer().fills(region.key, memory.pages(1..3), 1));
        }
        assert!(memory.pages(0..2).holds(1) && memory.pages(2..4).holds(0));
    });
}

#[test]
fn what_is_set_while_pages_are_shared_outlasts_that() {
    on(SHARING, || {
        let (device, memory) = (Device::open(), Memory::new(5, 1));
        let region = memory.share();
        memory.page(0).protect(libc::PROT_NONE);
        memory.page(1).lock();
        memory.page(2).advise(libc::MADV_DONTDUMP);
        memory.page(3).advise(libc::MADV_WIPEONFORK);
        assert!(device.peer().fills(region.key, memory, 2));
        drop(region);
        for (page, word) in ["---p", "lo", "dd", "wf"].into_iter().enumerate() {
            assert!(memory.page(page).has(word) && !memory.page(4).has(word), "{word}");
        }
        memory.protect(READ_WRITE);
        assert!(memory.holds(2) && !memory.page(4).has("dc"));
    });
}

#[test]
fn pages_that_an_inline_call_moved_are_restored_where_they_are() {
    on(WITH_USERFAULT, || {
        let (device, from, to) = (Device::open(), Memory::new(3, 1), Memory::new(3, 2));
        let (region, flags) = (from.share(), (MAY_MOVE | libc::MREMAP_FIXED) as usize);
        inline_call(libc::SYS_mremap, [from.start, from.length, to.length, flags, to.start, 0]);
        drop(region);
        assert!(to.is_anonymous() && to.holds(1) && device.pages_in_file() == 0);
    });
}
