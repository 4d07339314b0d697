//! Nothing is written to what the program maps in place of a region.

use std::{os::fd::AsRawFd, sync::atomic::Ordering::SeqCst};

use ibvrs_core::Errno;
use ibvrs_shareable::{Extent, Sharing};

use crate::{device::*, hosts::*, memory::*};

const MOVE_TO: i32 = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;

/// `take` has the middle page of three from a cold region.
fn loses_the_middle(take: impl FnOnce(Memory)) {
    let (device, memory) = (Device::open(), Memory::new(3, 1));
    let (region, peer) = (memory.bytes(5..pages(3) - 5).register(), device.peer());
    take(memory.page(1));
    assert_eq!(region.extent(), Extent { shared: 0..0, lost: memory.page(1).range() });
    assert!(
        !peer.fills(region.key, memory.page(1), 3) && peer.fills(region.key, memory.page(2), 3)
    );
    assert!(memory.page(2).holds(3));
    assert_eq!(region.share(), Sharing::Finished);

    let again = memory.page(1).map_anew(2).register();
    assert_eq!(again.extent(), Extent::default());
    memory.page(1).unmap();
    assert_eq!(again.extent().lost, memory.page(1).range());
}

#[test]
fn each_call_of_the_c_library_is_noticed() {
    let ways: [fn(Memory); 7] = [
        Memory::unmap,
        |page| _ = page.map_anew(2),
        |page| page.advise(libc::MADV_DONTNEED),
        |page| _ = page.remap(page.length, MOVE_TO, Memory::new(1, 0).start).unwrap(),
        |page| _ = Memory::new(1, 0).remap(page.length, MOVE_TO, page.start).unwrap(),
        // SAFETY: nothing refers to it.
        |page| _ = unsafe { libc::syscall(libc::SYS_munmap, page.start, page.length) },
        |page| _ = attach(page.start, libc::SHM_REMAP),
    ];
    on(EVERY_HOST, || ways.into_iter().for_each(loses_the_middle));
}

#[test]
fn each_inline_system_call_is_noticed() {
    let ways: [fn(Memory) -> usize; 4] = [
        |it| {
            inline_call(libc::SYS_madvise, [it.start, it.length, libc::MADV_DONTNEED as _, 0, 0, 0])
        },
        |it| inline_call(libc::SYS_munmap, [it.start, it.length, 0, 0, 0, 0]),
        |it| inline_call(libc::SYS_mmap, [it.start, it.length, 3, REPLACING as _, !0, 0]),
        |it| {
            let target = Memory::new(1, 0).start;
            inline_call(libc::SYS_mremap, [it.start, it.length, it.length, MOVE_TO as _, target, 0])
        },
    ];
    on(WITH_USERFAULT, || ways.into_iter().for_each(|way| loses_the_middle(|page| _ = way(page))));
}

fn attach(address: usize, flags: i32) -> Memory {
    // SAFETY: the segment is this test's, and goes with its last mapping.
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, pages(1), 0o600);
        let start = Errno::result(libc::shmat(id, address as _, flags)).unwrap() as usize;
        libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
        Memory { start, length: pages(1) }
    }
}

#[test]
fn freeing_trimming_and_detaching_are_noticed() {
    on(EVERY_HOST, || {
        let _device = Device::open();
        // More than `malloc` ever keeps.
        let block = vec![0; 40 << 20];
        let memory = Memory::of(&block[..5000]);
        let region = memory.register();
        drop(block);
        assert_eq!(region.extent().lost, memory.range());

        let segment = attach(0, 0);
        let region = segment.register();
        assert!(!region.pin.is_private());
        // SAFETY: nothing refers to it.
        unsafe { libc::shmdt(segment.start as _) };
        assert_eq!(region.extent().lost, segment.range());

        // SAFETY: this thread's arena is not the one that uses the break.
        let top = unsafe { libc::sbrk(pages(3) as _) } as usize;
        let memory = Memory { start: top.next_multiple_of(pages(1)), length: pages(2) };
        let region = memory.register();
        // SAFETY: it gives back what it took.
        unsafe { libc::brk(top as _) };
        assert_eq!(region.extent().lost, memory.range());
    });
}

#[test]
fn what_leaves_the_pages_in_place_loses_nothing() {
    on(EVERY_HOST, || {
        let (device, room) = (Device::open(), Memory::new(4, 1));
        let (private, shared) =
            (room.pages(0..2), Memory::map(0, pages(1), READ_WRITE, libc::MAP_SHARED));
        let regions = [private.register(), shared.register()];
        assert!(regions[0].pin.is_private() && !regions[1].pin.is_private());
        room.pages(2..4).unmap();
        assert_eq!(private.remap(room.length, libc::MREMAP_MAYMOVE, 0), Ok(room));
        private.advise(libc::MADV_FREE);
        shared.advise(libc::MADV_DONTNEED);
        // SAFETY: both fail.
        unsafe {
            assert_eq!(libc::munmap((private.start + 1) as _, pages(1)), -1);
            let flags = libc::MAP_FIXED | libc::MAP_SHARED;
            assert_eq!(
                libc::mmap(private.start as _, 1, READ_WRITE, flags, -1, 0),
                libc::MAP_FAILED
            );
            assert_eq!(Errno::last(), Errno::EBADF);
        }
        for (region, memory) in regions.iter().zip([private, shared]) {
            assert!(device.peer().fills(region.key, memory, 2) && memory.holds(2));
        }
    });
}

#[test]
fn a_files_mapping_is_watched() {
    on(EVERY_HOST, || {
        let (_device, file) = (Device::open(), std::fs::File::open("/proc/self/exe").unwrap());
        // SAFETY: the kernel chooses the address.
        let start = unsafe {
            libc::mmap(0 as _, pages(1), READ_WRITE, libc::MAP_PRIVATE, file.as_raw_fd(), 0)
        };
        let memory = Memory { start: start as usize, length: pages(1) };
        let region = memory.register();
        assert_eq!(region.share(), Sharing::Finished);
        memory.unmap();
        assert_eq!(region.extent(), Extent { shared: 0..0, lost: memory.range() });
    });
}

#[test]
fn registration_checks_the_pages() {
    on(&[Host::AsStarted], || {
        let memory = Memory::new(3, 1);
        memory.page(1).protect(libc::PROT_READ);
        let pin = |start, length, writable| {
            pin(start, length, writable, Box::new(Key::new())).map(drop).map_err(|it| it.errno())
        };
        assert_eq!(pin(memory.start, memory.length, false), Ok(()));
        assert_eq!(pin(memory.start, memory.length, true), Err(Errno::EFAULT));
        assert_eq!(pin(memory.start, memory.length + 1, false), Err(Errno::EFAULT));
        assert_eq!(pin(usize::MAX - 9, 5, false), Err(Errno::EFAULT));
        assert_eq!(pin(memory.start, usize::MAX, false), Err(Errno::EFAULT));
    });
}

#[test]
fn a_peer_that_never_stops_writing_misses_each_new_mapping() {
    on(EVERY_HOST, || {
        let (device, memory) = (Device::open(), Memory::new(1, 0));
        let peer = device.peer();
        for _ in 0..50 {
            let region = memory.register();
            let write = || _ = peer.writes(region.key, memory.start, &[9; 8]);
            beside(write, || _ = Memory::map(memory.start, memory.length, READ_WRITE, REPLACING));
            assert_eq!(memory.word().load(SeqCst), 0);
        }
    });
}

#[test]
fn an_address_that_another_thread_has_just_given_up_is_registered_anew() {
    let churn = |unmap: fn(Memory)| {
        let memory = Memory::map(0, pages(2), READ_WRITE, libc::MAP_PRIVATE);
        let key = Key::new();
        let pin = pin(memory.start, memory.length, true, Box::new(key)).unwrap();
        std::thread::yield_now();
        assert_eq!(key.extent(), Extent::default());
        unmap(memory);
        ibvrs_shareable::catch_up();
        assert_eq!(key.extent().lost, memory.range());
        drop(pin);
    };
    let race = |unmap| {
        let _device = Device::open();
        churn(unmap);
        beside(|| churn(unmap), || (0..300).for_each(|_| churn(unmap)));
    };
    on(EVERY_HOST, || race(Memory::unmap));
    on(WITH_USERFAULT, || {
        race(|it| _ = inline_call(libc::SYS_munmap, [it.start, it.length, 0, 0, 0, 0]))
    });
}

#[test]
fn a_range_that_has_another_userfaultfd_is_watched_and_stays_cold() {
    on(WITH_USERFAULT, || {
        let (_device, memory) = (Device::open(), Memory::new(2, 1));
        let theirs = inline_call(libc::SYS_userfaultfd, [1, 0, 0, 0, 0, 0]);
        let ask = |request: u32, mut words: [usize; 4]| {
            inline_call(libc::SYS_ioctl, [theirs, request as _, words.as_mut_ptr() as _, 0, 0, 0])
        };
        ask(linux_raw_sys::ioctl::UFFDIO_API, [0xaa, 0, 0, 0]);
        ask(linux_raw_sys::ioctl::UFFDIO_REGISTER, [memory.start, memory.length, 1, 0]);
        let region = memory.register();
        assert_eq!(region.share(), Sharing::Later);
        assert!(memory.has("um") && memory.holds(1));
        memory.unmap();
        assert_eq!(region.extent(), Extent { shared: 0..0, lost: memory.range() });
    });
}

#[test]
fn process_madvise_discards_as_madvise_does() {
    on(WITH_USERFAULT, || {
        let (_device, shared, cold) = (Device::open(), Memory::new(1, 1), Memory::new(1, 1));
        let regions = [shared.share(), cold.register()];
        let vector = [shared, cold].map(|memory| [memory.start, memory.length]);
        // SAFETY: it discards the test's own pages.
        let done = unsafe {
            let us = libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0);
            libc::syscall(libc::SYS_process_madvise, us, &vector, 2, libc::MADV_DONTNEED, 0)
        };
        // Before Linux 6.13 it is refused, and then nothing changes.
        let (byte, lost) = if done < 0 { (1, 0..0) } else { (0, cold.range()) };
        assert!(shared.holds(byte) && cold.holds(byte));
        assert_eq!(regions[1].extent().lost, lost);
    });
}
