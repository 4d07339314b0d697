//! Whoever writes or waits during a move loses nothing.

use std::{
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use ibvrs_shareable::{Pin, Sharing, can_share_in_background};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::{device::*, hosts::*, memory::*};

const COUNT: usize = 32;

fn count_on_every_page(memory: Memory) {
    (0..COUNT).for_each(|page| _ = memory.page(page).word().fetch_add(1, Relaxed));
}

fn assert_counted(memory: Memory, rounds: usize) {
    (0..COUNT).for_each(|page| assert_eq!(memory.page(page).word().load(Relaxed), rounds));
}

/// With privilege the pages move in and out many times. Without, they can only leave, once.
fn move_beside(memory: Memory, writer: impl FnMut() + Send) -> usize {
    let (_device, first) = (Device::open(), memory.share());
    beside(writer, || {
        drop(first);
        let mut moves = 0;
        while can_share_in_background() && moves < 50 {
            moves += usize::from(memory.register().share() == Sharing::Finished);
        }
    })
}

#[test]
fn another_thread_loses_no_store() {
    on(SHARING, || {
        let memory = Memory::new(COUNT, 0);
        for _ in 0..if can_share_in_background() { 1 } else { 5 } {
            assert_counted(memory, move_beside(memory, || count_on_every_page(memory)));
            memory.fill(0);
            // A thread is still counted for a moment after it is joined.
            until(|| thread_count() == 1);
        }
    });
}

#[test]
fn another_threads_system_call_does_not_fail() {
    on(SHARING, || {
        let memory = Memory::new(COUNT, 0);
        let ((mut near, mut far), mut byte) = (UnixStream::pair().unwrap(), 0u8);
        move_beside(memory, || {
            byte = byte.wrapping_add(1);
            far.write_all(&[byte; 64]).unwrap();
            // SAFETY: it is mapped, and only this thread refers to it.
            let into = unsafe { std::slice::from_raw_parts_mut(memory.start as *mut u8, 64) };
            near.read_exact(into).unwrap();
            assert_eq!(into, [byte; 64]);
        });
    });
}

#[test]
fn another_threads_new_mapping_is_not_replaced() {
    on(&[Host::AsStarted], || {
        let (_device, memory) = (Device::open(), Memory::new(COUNT, 1));
        let replace = || {
            Memory::map(memory.start, memory.length, READ_WRITE, REPLACING);
            assert!(memory.holds(0));
            memory.fill(1);
        };
        beside(replace, || (0..100).for_each(|_| _ = memory.register().share()));
    });
}

#[test]
fn a_cold_peer_loses_no_write() {
    on(SHARING, || {
        let (device, memory, key) = (Device::open(), Memory::new(COUNT, 0), Key::new());
        let _everything = Pin::on_demand(0, usize::MAX).unwrap();
        let [written, stop] = shared_words();
        let words = memory.length / 8;
        let peer = start_child(|| {
            let peer = device.peer();
            for word in (0..words).take_while(|_| stop.load(Relaxed) == 0) {
                assert!(peer.writes(key, memory.start + 8 * word, &[7; 8]));
                written.store(word + 1, Relaxed);
            }
        });
        until(|| written.load(Relaxed) > 0);
        (0..30).for_each(|_| drop(memory.share()));
        stop.store(1, Relaxed);
        succeeds(peer);
        assert!(memory.bytes(0..8 * written.load(Relaxed)).holds(7));
    });
}

#[test]
fn a_signal_handler_loses_no_store_and_may_map_memory() {
    static START: AtomicUsize = AtomicUsize::new(0);
    static ROUNDS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn handle(_: i32) {
        count_on_every_page(Memory { start: START.load(Relaxed), length: pages(COUNT) });
        Memory::new(1, 0).unmap();
        ROUNDS.fetch_add(1, Relaxed);
    }
    on(SHARING, || {
        let (_device, memory) = (Device::open(), Memory::new(COUNT, 0));
        START.store(memory.start, Relaxed);
        let tick = |tv_usec| {
            let period = libc::timeval { tv_sec: 0, tv_usec };
            let timer = libc::itimerval { it_interval: period, it_value: period };
            // SAFETY: the handler only uses atomics, and makes system calls.
            unsafe {
                libc::signal(libc::SIGALRM, handle as *const () as usize);
                libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut());
            }
        };
        tick(500);
        while ROUNDS.load(Relaxed) < 100 {
            drop(memory.share());
        }
        tick(0);
        assert_counted(memory, ROUNDS.load(Relaxed));
    });
}

/// Runs `body` while a thread waits on the first word, which must then be woken.
fn with_waiter(memory: Memory, flags: i32, body: impl FnOnce()) {
    let futex = move |operation: i32, value| {
        inline_call(libc::SYS_futex, [memory.start, (operation | flags) as _, value, 0, 0, 0])
    };
    let waiter = thread::spawn(move || futex(libc::FUTEX_WAIT, 0));
    await_call(&format!("{} {:#x} ", libc::SYS_futex, memory.start));
    body();
    assert_eq!(futex(libc::FUTEX_WAKE, 1), 1);
    waiter.join().unwrap();
}

#[test]
fn a_thread_that_waits_on_a_futex_is_woken() {
    for flags in [0, libc::FUTEX_PRIVATE_FLAG] {
        on(WITH_USERFAULT, || {
            let (_device, shared, cold) = (Device::open(), Memory::new(1, 0), Memory::new(1, 0));
            let regions = (shared.share(), cold.register());
            with_waiter(shared, flags, || drop(regions.0));
            with_waiter(cold, flags, || _ = regions.1.share());
            assert_eq!(cold.is_shared(), flags != 0 && can_share_in_background());
        });
    }
}

/// A pipe stands in for a disk: it takes `O_DIRECT` too, and its read waits for as long as the test likes.
#[test]
fn pages_stay_shared_during_a_direct_read_into_them() {
    for flags in [OFlag::O_DIRECT, OFlag::empty()] {
        on(SHARING, || {
            let (_device, memory) = (Device::open(), Memory::new(1, 0));
            let (region, (from, to)) = (memory.share(), nix::unistd::pipe().unwrap());
            fcntl(&from, FcntlArg::F_SETFL(flags)).unwrap();
            let read = [from.as_raw_fd() as usize, memory.start, 1, 0, 0, 0];
            let reader = thread::spawn(move || inline_call(libc::SYS_read, read));
            await_call(&format!("{} {:#x} {:#x} ", libc::SYS_read, read[0], read[1]));
            drop(region);
            assert_eq!(memory.is_shared(), !flags.is_empty());
            nix::unistd::write(to, &[7]).unwrap();
            assert!(reader.join().unwrap() == 1 && memory.bytes(0..1).holds(7));
        });
    }
}
