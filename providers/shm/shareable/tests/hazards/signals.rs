//! Signals, and stacks, that a hook does not expect.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
};

use nix::{
    sys::signal::{SigHandler, Signal, signal},
    unistd::Pid,
};

use crate::{device::*, hosts::*, memory::*};

/// Runs `body` beside a thread that maps and unmaps memory. `body` can have `handler` run on that thread.
fn beside_a_mapper(handler: extern "C" fn(i32), body: impl FnOnce(&dyn Fn())) {
    static MAPPER: AtomicUsize = AtomicUsize::new(0);

    // SAFETY: the handlers use only atomics and system calls, and the mapper outlives `body`.
    unsafe {
        signal(Signal::SIGUSR1, SigHandler::Handler(handler)).unwrap();
        let map = || {
            MAPPER.store(libc::pthread_self() as usize, SeqCst);
            Memory::map(0, pages(1), READ_WRITE, libc::MAP_PRIVATE).unmap();
        };
        let interrupt = || {
            until(|| MAPPER.load(SeqCst) != 0);
            libc::pthread_kill(MAPPER.load(SeqCst) as _, libc::SIGUSR1);
        };
        beside(map, || body(&interrupt));
    }
}

#[test]
fn a_collector_changes_mappings_while_it_holds_the_other_threads() {
    static IS_HELD: AtomicBool = AtomicBool::new(false);
    extern "C" fn hold(_: i32) {
        IS_HELD.store(true, SeqCst);
        while IS_HELD.load(SeqCst) {
            thread::yield_now();
        }
    }
    on(&[Host::AsStarted], || {
        let (_device, memory) = (Device::open(), Memory::new(1, 1));
        beside_a_mapper(hold, |interrupt| {
            for _ in 0..1000 {
                interrupt();
                until(|| IS_HELD.load(SeqCst));
                memory.protect(READ_WRITE);
                IS_HELD.store(false, SeqCst);
            }
        });
    });
}

#[test]
fn a_child_that_a_handler_forks_has_the_shared_pages() {
    static START: AtomicUsize = AtomicUsize::new(0);
    static CHILD: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn fork(_: i32) {
        // SAFETY: the child only reads, and exits.
        match unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) } {
            0 => exit_after(|| assert!(Memory { start: START.load(SeqCst), length: 8 }.holds(1))),
            child => CHILD.store(child as usize, SeqCst),
        }
    }
    on(&[Host::AsStarted], || {
        let (_device, memory) = (Device::open(), Memory::new(1, 1));
        let _region = memory.share();
        START.store(memory.start, SeqCst);
        beside_a_mapper(fork, |interrupt| {
            for _ in 0..200 {
                interrupt();
                until(|| CHILD.load(SeqCst) != 0);
                succeeds(Pid::from_raw(CHILD.swap(0, SeqCst) as i32));
            }
        });
    });
}

#[test]
fn a_fiber_forks_on_a_stack_in_shared_pages() {
    extern "C" fn fiber() {
        succeeds(start_child(|| ()));
    }
    on(SHARING, || {
        let (_device, stack) = (Device::open(), Memory::new(64, 0));
        let _region = stack.share();
        // SAFETY: both contexts are filled before they are used, and outlive the fiber.
        unsafe {
            let [mut back, mut context] = std::mem::zeroed::<[libc::ucontext_t; 2]>();
            libc::getcontext(&raw mut context);
            (context.uc_stack.ss_sp, context.uc_stack.ss_size) = (stack.start as _, stack.length);
            context.uc_link = &raw mut back;
            libc::makecontext(&raw mut context, fiber, 0);
            assert_eq!(libc::swapcontext(&raw mut back, &raw const context), 0);
        }
    });
}
