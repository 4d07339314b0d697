//! A child has its own copy of everything, and cannot harm its parent's.

use std::io::{self, Read, Write};

use nix::{
    sys::{
        signal::Signal,
        wait::{WaitStatus, waitpid},
    },
    unistd::Pid,
};

use crate::{buffers::buffer, device::*, hosts::*, memory::*};

/// Forks, runs `parent`, and only then lets `child` run.
fn fork_then(fork: fn() -> i32, parent: impl FnOnce(), child: impl FnOnce()) {
    let (mut wait, mut go) = io::pipe().unwrap();
    let id = fork();
    if id == 0 {
        wait.read_exact(&mut [0]).unwrap();
        exit_after(child);
    }
    parent();
    go.write_all(&[0]).unwrap();
    succeeds(Pid::from_raw(id));
}

fn fork() -> i32 {
    // SAFETY: the other threads hold no lock that the child takes.
    unsafe { libc::fork() }
}

fn clone() -> i32 {
    // SAFETY: this is `fork` without its handlers, and the other threads are asleep.
    unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as i32 }
}

#[test]
fn a_child_has_a_private_copy_as_of_the_fork() {
    for way in [fork, clone] {
        on(SHARING, || {
            let (device, (buffer, allocated), own) = (Device::open(), buffer(2), Memory::new(4, 1));
            allocated.fill(1);
            let both = [allocated, own.pages(1..3)];
            let (regions, peer) = (both.map(Memory::share), device.peer());
            let keys = [0, 1].map(|at| regions[at].key);
            let mut held = Some((buffer, regions));
            fork_then(
                way,
                || (0..2).for_each(|at| assert!(peer.fills(keys[at], both[at], 2))),
                || {
                    for memory in both {
                        assert!(memory.is_anonymous() && memory.holds(1));
                        memory.fill(3);
                    }
                    drop(held.take());
                    assert!(own.remap(pages(9), libc::MREMAP_MAYMOVE, 0).unwrap().page(2).holds(3));
                },
            );
            assert!(both.iter().all(|memory| memory.is_shared() && memory.holds(2)));
        });
    }
}

#[test]
fn a_child_on_a_stack_of_its_own_has_a_copy_too() {
    extern "C" fn start(memory: *mut libc::c_void) -> i32 {
        // SAFETY: the child has a copy of its parent's stack.
        let memory = unsafe { *memory.cast::<Memory>() };
        exit_after(|| assert!(memory.is_anonymous() && memory.holds(1)))
    }
    on(SHARING, || {
        let (_device, mut memory, stack) = (Device::open(), Memory::new(2, 1), Memory::new(64, 0));
        let (_region, top) = (memory.share(), stack.range().end);
        // SAFETY: the stack is new, and the other threads are asleep.
        let child =
            unsafe { libc::clone(start, top as _, libc::SIGCHLD, (&raw mut memory).cast()) };
        succeeds(Pid::from_raw(child));
    });
}

#[test]
fn a_child_shares_pages_of_its_own() {
    on(SHARING, || {
        let (parents, memory) = (Device::open(), Memory::new(2, 1));
        let _region = memory.share();
        succeeds(start_child(|| {
            let (device, region) = (Device::open(), memory.share());
            assert_ne!(device.membership.locator(), parents.membership.locator());
            assert!(
                memory.holds(1) && device.peer().fills(region.key, memory, 2) && memory.holds(2)
            );
        }));
        assert!(memory.holds(1));
    });
}

#[test]
fn a_child_gets_what_the_advice_and_the_protection_say() {
    on(SHARING, || {
        let (_device, memory) = (Device::open(), Memory::new(5, 1));
        let _region = memory.share();
        memory.pages(1..3).advise(libc::MADV_DONTFORK);
        memory.page(2).advise(libc::MADV_DOFORK);
        memory.page(3).advise(libc::MADV_WIPEONFORK);
        memory.page(4).protect(libc::PROT_READ);
        succeeds(start_child(|| {
            assert!([0, 2, 4].iter().all(|&page| memory.page(page).holds(1)));
            assert!(
                memory.page(2).is_anonymous()
                    && memory.page(3).holds(0)
                    && memory.page(4).has("r--p")
            );
            assert!(!memory.page(1).is_mapped() || !memory.page(1).holds(1));
        }));
    });
}

#[test]
fn the_copy_of_a_sparse_buffer_is_sparse() {
    on(&[Host::AsStarted], || {
        let (device, (_buffer, memory)) = (Device::open(), buffer(4096));
        let written = [7, 2000, 4095].map(|page| memory.page(page));
        written.iter().for_each(|page| page.fill(1));
        succeeds(start_child(|| {
            assert!(written.iter().all(|page| page.holds(1)) && memory.pages(0..7).holds(0));
        }));
        assert_eq!(device.pages_in_file(), 3);
    });
}

#[test]
fn a_child_inherits_no_private_mapping_of_the_file() {
    on(&[Host::Forced], || {
        let (_device, memory) = (Device::open(), Memory::new(2, 1));
        let region = memory.share();
        start_bystander();
        drop(region);
        assert!(memory.has("rw-p") && !memory.is_anonymous());
        succeeds(start_child(|| assert!(memory.is_anonymous() && memory.holds(1))));
    });
}

#[test]
fn forking_beside_threads_that_allocate_does_not_deadlock() {
    on(SHARING, || {
        let _held = (Device::open(), Memory::new(2, 1).share());
        let allocate = || drop(std::hint::black_box([vec![1u8; 100_000], vec![1u8; 100_000]]));
        beside(allocate, || (0..20).for_each(|_| succeeds(start_child(allocate))));
    });
}

#[test]
fn a_child_of_an_inline_call_faults_and_frees_nothing_of_its_parents() {
    on(&[Host::AsStarted], || {
        let ((buffer, allocated), own) = (buffer(1), Memory::new(1, 1));
        allocated.fill(1);
        let region = own.share();
        let child = inline_call(libc::SYS_clone, [libc::SIGCHLD as _, 0, 0, 0, 0, 0]);
        if child == 0 {
            nix::sys::prctl::set_dumpable(false).unwrap();
            drop((region, buffer));
            exit_after(|| own.fill(2));
        }
        let status = waitpid(Pid::from_raw(child as _), None).unwrap();
        assert!(matches!(status, WaitStatus::Signaled(_, Signal::SIGSEGV, _)), "{status:?}");
        assert!(allocated.holds(1) && own.holds(1));
    });
}

#[test]
fn a_thread_that_lives_in_shared_pages_is_refused_a_child_that_would_crash() {
    extern "C" fn start(_: *mut libc::c_void) -> *mut libc::c_void {
        (if fork() == -1 { nix::errno::Errno::last_raw() } else { 0 }) as _
    }
    on(SHARING, || {
        let (_device, stack) = (Device::open(), Memory::new(128, 0));
        let _region = stack.share();
        // SAFETY: the attributes are initialised first, and nothing else uses the stack.
        unsafe {
            let (mut attributes, mut thread, mut errno) = std::mem::zeroed();
            libc::pthread_attr_init(&raw mut attributes);
            libc::pthread_attr_setstack(&raw mut attributes, stack.start as _, stack.length);
            assert_eq!(libc::pthread_create(&raw mut thread, &attributes, start, 0 as _), 0);
            libc::pthread_join(thread, &raw mut errno);
            assert_eq!(errno as i32, libc::ENOMEM);
        }
    });
}
