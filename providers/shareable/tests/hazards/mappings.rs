//! Which pages are remapped, and when they are restored.

use ibvrs_shareable::{Extent::*, Share, hold};
use rustix::{
    io_uring::{IoringRegisterOp, io_uring_params, io_uring_register, io_uring_setup},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

use crate::support::*;

#[test]
fn whole_pages_move_in_and_out_with_their_contents() {
    direct(|| {
        let memory = Memory::new(4, 1);
        drop(memory.bytes(1..pages(2) - 1).share(Nothing));
        let (share, inner) = (memory.bytes(1..pages(4) - 1).share(WholePages), memory.pages(1..3));
        assert!(memory.holds(1) && inner.peer_sees(1));
        assert!(memory.is_anonymous() && memory.pages(3..4).is_anonymous());
        inner.peer_fills(2);
        assert!(inner.holds(2));
        drop(share);
        assert!(inner.is_anonymous() && inner.holds(2));
        assert_eq!(file_usage(), 0);
    });
}

#[test]
fn the_heap_is_remapped() {
    direct(|| {
        let bytes = vec![5u8; pages(8)];
        let memory = Memory { start: bytes.as_ptr() as usize, length: bytes.len() };
        let share = memory.share(WholePages);
        assert!(memory.pages(1..7).peer_sees(5));
        drop(share);
        assert!(memory.holds(5));
    });
}

#[test]
fn other_kinds_of_memory_are_left_alone() {
    direct(|| {
        let stack = [0u8; 200_000];
        let new = || Memory::new(3, 1);
        let (read_only, executable, locked, holed) = (new(), new(), new(), new());
        read_only.pages(2..3).protect(libc::PROT_READ);
        executable.protect(READ_WRITE | libc::PROT_EXEC);
        // SAFETY: it changes no byte.
        assert_eq!(unsafe { libc::mlock(locked.start as _, 1) }, 0);
        let shared = Memory::map(0, pages(3), READ_WRITE, libc::MAP_SHARED);
        holed.pages(1..2).unmap();
        let on_stack = Memory { start: stack.as_ptr() as usize, length: stack.len() };
        let too_high = Memory { start: usize::MAX - pages(3), length: usize::MAX };
        for memory in [holed, on_stack, read_only, executable, locked, shared, too_high] {
            let _share = memory.share(Nothing);
            assert_eq!(file_usage(), 0);
        }
    });
}

#[test]
fn discarding_zeroes_again_once_restored() {
    for frozen in [true, false] {
        direct(|| {
            let memory = Memory::new(2, 1);
            let share = memory.share(WholePages);
            memory.discard();
            assert!(memory.holds(1));
            if !frozen {
                deny_userfaultfd();
                start_bystander();
            }
            drop(share);
            assert_eq!((memory.is_anonymous(), file_usage()), (frozen, 0));
            assert!(memory.holds(1));
            memory.discard();
            assert!(memory.holds(0));
        });
    }
}

#[test]
fn pages_mapped_anew_are_neither_shared_nor_overwritten() {
    direct(|| {
        let memory = Memory::new(3, 1);
        let old = memory.share(WholePages);
        let middle = memory.pages(1..2).map_anew(2);
        let new = memory.share(Nothing);
        middle.peer_fills(3);
        drop((old, new));
        assert!(memory.pages(0..1).holds(1) && middle.holds(2) && memory.pages(2..3).holds(1));
        assert_eq!(file_usage(), 0);
        let _again = memory.share(WholePages);
        assert!(middle.peer_sees(2));
    });
}

#[test]
fn unmapped_pages_are_freed_and_stay_unmapped() {
    direct(|| {
        let memory = Memory::new(3, 1);
        let share = memory.share(WholePages);
        memory.unmap();
        drop(share);
        assert_eq!((memory.mapping(), file_usage()), (None, 0));
    });
}

#[test]
fn pages_that_the_program_moved_are_restored_where_they_are() {
    direct(|| {
        let (from, to) = (Memory::new(3, 1), Memory::new(3, 2));
        let (share, flags) = (from.share(WholePages), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: both ranges are this test's.
        unsafe { libc::mremap(from.start as _, from.length, to.length, flags, to.start) };
        drop(share);
        assert!(to.is_anonymous() && to.holds(1));
        assert_eq!(file_usage(), 0);
    });
}

#[test]
fn a_later_protection_is_kept() {
    direct(|| {
        let memory = Memory::new(2, 1);
        let share = memory.share(WholePages);
        memory.protect(libc::PROT_READ);
        drop(memory.share(Nothing));
        // SAFETY: there is one thread.
        assert_eq!(unsafe { Share::new(memory.start, memory.length, false) }.extent(), WholePages);
        memory.protect(libc::PROT_NONE);
        drop(share);
        assert_eq!(memory.mapping(), Some(("---p".into(), false)));
        memory.protect(READ_WRITE);
        assert!(memory.holds(1));
    });
}

#[test]
fn nothing_moves_under_a_hold() {
    direct(|| {
        let (before, after) = (Memory::new(1, 1), Memory::new(1, 1));
        let (share, everything) = (before.share(WholePages), hold(0, usize::MAX));
        assert_eq!(everything.extent(), Nothing);
        drop((share, after.share(Nothing)));
        assert!(before.is_shared());
        drop(everything);
        assert!(before.is_anonymous() && before.holds(1));
    });
}

#[test]
fn overlapping_shares_follow_a_model() {
    const COUNT: usize = 16;
    direct(|| {
        let (memory, mut random) = (Memory::new(COUNT, 1), fastrand::Rng::with_seed(6));
        let (mut users, mut shared, mut shares) = ([0; COUNT], [false; COUNT], Vec::new());
        for _ in 0..300 {
            if shares.len() < random.usize(1..5) {
                let (half, first) = (pages(1) / 2, random.usize(..2 * COUNT));
                let last = random.usize(first + 1..=(first + 12).min(2 * COUNT));
                let (whole, touched) = (first.div_ceil(2)..last / 2, first / 2..last.div_ceil(2));
                let moves =
                    !whole.is_empty() && whole.clone().all(|at| shared[at] || users[at] == 0);
                let extent = if moves { WholePages } else { Nothing };
                shares
                    .push((memory.bytes(first * half..last * half).share(extent), touched.clone()));
                whole.for_each(|at| shared[at] |= moves);
                touched.for_each(|at| users[at] += 1);
            } else {
                for at in shares.swap_remove(random.usize(..shares.len())).1 {
                    users[at] -= 1;
                    shared[at] &= users[at] > 0;
                }
            }
            assert_eq!(std::array::from_fn(|at| memory.pages(at..at + 1).is_shared()), shared);
        }
        assert!(memory.holds(1));
    });
}

#[test]
fn the_number_of_separate_ranges_is_bounded() {
    direct(|| {
        let memory = Memory::new(2 * 1025, 1);
        let page = |index: usize| memory.pages(2 * index..2 * index + 1);
        // Holes in one share are far quicker to make than as many shares.
        let all = memory.share(WholePages);
        let holds: Vec<_> = (0..1024).map(|index| hold(page(index).start, 1)).collect();
        drop(all);
        drop((page(1023).share(WholePages), page(1024).share(Nothing)));
        std::mem::forget(holds);
    });
}

/// Pins `memory` as a device would, during `body`.
fn pinned(memory: Memory, body: impl FnOnce()) {
    // Some kernels do not count what io_uring pins for a caller with this capability.
    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::IPC_LOCK;
    set_capabilities(None, sets).unwrap();
    let buffer = libc::iovec { iov_base: memory.start as _, iov_len: memory.length };
    // SAFETY: the arguments are what each call takes, and no request is ever submitted.
    unsafe {
        let ring = io_uring_setup(1, &mut io_uring_params::default()).expect("io_uring is allowed");
        io_uring_register(&ring, IoringRegisterOp::RegisterBuffers, (&raw const buffer).cast(), 1)
            .unwrap();
        body();
        io_uring_register(&ring, IoringRegisterOp::UnregisterBuffers, std::ptr::null(), 0).unwrap();
    }
}

#[test]
fn pinned_pages_are_neither_remapped_nor_restored() {
    direct(|| {
        let memory = Memory::new(2, 1);
        pinned(memory, || {
            let _share = memory.share(Nothing);
            assert!(memory.is_anonymous());
        });
        let share = memory.share(WholePages);
        pinned(memory, || {
            drop(share);
            assert!(memory.is_shared() && memory.peer_sees(1));
            drop(memory.share(WholePages));
        });
        drop(Memory::new(1, 1).share(WholePages));
        assert!(memory.is_anonymous() && memory.holds(1));
    });
}
