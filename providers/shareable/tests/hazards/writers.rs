//! Whoever writes during a move loses nothing.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use ibvrs_shareable::Extent::{self, *};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::support::*;

const COUNT: usize = 64;

fn counter(memory: Memory, page: usize) -> &'static AtomicUsize {
    // SAFETY: it is aligned, and stays mapped.
    unsafe { AtomicUsize::from_ptr((memory.start + pages(page)) as _) }
}

fn count_on_every_page(memory: Memory) {
    (0..COUNT).for_each(|page| _ = counter(memory, page).fetch_add(1, Relaxed));
}

fn assert_counted(memory: Memory, rounds: usize) {
    (0..COUNT).for_each(|page| assert_eq!(counter(memory, page).load(Relaxed), rounds));
}

/// Repeats `round` on another thread throughout `body`, and returns how often.
fn beside(mut round: impl FnMut() + Send, body: impl FnOnce()) -> usize {
    let (rounds, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                rounds.fetch_add(1, Relaxed);
                round();
            }
        });
        while rounds.load(Relaxed) == 0 {
            thread::yield_now();
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        stop.store(true, Relaxed);
        outcome.unwrap();
    });
    rounds.into_inner()
}

/// What a process with several threads gets, which depends on its privileges.
fn with_threads() -> Extent {
    // SAFETY: the descriptor is not used.
    if unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC) }.is_ok() { WholePages } else { Nothing }
}

#[test]
fn another_thread_loses_no_store() {
    direct(|| {
        let (memory, extent) = (Memory::new(COUNT, 0), with_threads());
        memory.discard();
        let moves = || (0..200).for_each(|_| drop(memory.share(extent)));
        assert_counted(memory, beside(|| count_on_every_page(memory), moves));
        assert!(memory.is_anonymous());
    });
}

#[test]
fn another_threads_system_call_does_not_fail() {
    direct(|| {
        let (memory, extent) = (Memory::new(COUNT, 0), with_threads());
        let ((mut near, mut far), mut byte) = (UnixStream::pair().unwrap(), 0u8);
        let receive = || {
            byte = byte.wrapping_add(1);
            far.write_all(&[byte; 64]).unwrap();
            // SAFETY: it is mapped, and only this thread refers to it.
            let into = unsafe { std::slice::from_raw_parts_mut(memory.start as *mut u8, 64) };
            near.read_exact(into).unwrap();
            assert_eq!(into, [byte; 64]);
        };
        beside(receive, || (0..200).for_each(|_| drop(memory.share(extent))));
    });
}

#[test]
fn without_userfaultfd_another_thread_prevents_a_remap() {
    direct(|| {
        deny_userfaultfd();
        start_bystander();
        drop(Memory::new(1, 1).share(Nothing));
    });
}

#[test]
fn the_librarys_own_threads_do_not() {
    direct(|| {
        deny_userfaultfd();
        ibvrs_core::spawn("shm0-test", || thread::sleep(std::time::Duration::MAX)).unwrap();
        let memory = Memory::new(1, 1);
        drop(memory.share(WholePages));
        assert!(memory.is_anonymous());
    });
}

#[test]
fn without_userfaultfd_a_later_thread_loses_no_store_to_a_restore() {
    direct(|| {
        deny_userfaultfd();
        let (memory, mut rounds) = (Memory::new(COUNT, 0), 0);
        for _ in 0..30 {
            // A thread is still counted for a moment after it is joined.
            while std::fs::read_dir("/proc/self/task").unwrap().count() > 1 {
                thread::yield_now();
            }
            let share = memory.share(WholePages);
            rounds += beside(|| count_on_every_page(memory), || drop(share));
            assert_eq!(memory.mapping(), Some(("rw-p".into(), true)));
            // A fault of the writer's that began before the hole was punched brings in a page.
            assert!(memory.peer_sees(0) && file_usage() <= pages(1));
            assert_counted(memory, rounds);
        }
    });
}

#[test]
fn a_signal_handler_loses_no_store() {
    static START: AtomicUsize = AtomicUsize::new(0);
    static ROUNDS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn handle(_: i32) {
        count_on_every_page(Memory { start: START.load(Relaxed), length: pages(COUNT) });
        ROUNDS.fetch_add(1, Relaxed);
    }
    direct(|| {
        let memory = Memory::new(COUNT, 0);
        START.store(memory.start, Relaxed);
        let tick = |tv_usec| {
            let period = libc::timeval { tv_sec: 0, tv_usec };
            let timer = libc::itimerval { it_interval: period, it_value: period };
            // SAFETY: the handler only uses atomics.
            unsafe {
                libc::signal(libc::SIGALRM, handle as *const () as usize);
                libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut());
            }
        };
        tick(200);
        while ROUNDS.load(Relaxed) < 500 {
            drop(memory.share(WholePages));
        }
        tick(0);
        assert_counted(memory, ROUNDS.load(Relaxed));
    });
}
