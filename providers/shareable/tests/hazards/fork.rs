//! A child has its own copy of everything, and cannot harm its parent's.

use std::{
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
};

use ibvrs_shareable::{Extent::*, file};
use nix::{
    sys::{
        signal::Signal,
        wait::{WaitStatus, waitpid},
    },
    unistd::Pid,
};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::{buffers::buffer, support::*};

/// Forks, runs `parent`, and only then lets `child` run.
fn fork_then(parent: impl FnOnce(), child: impl FnOnce()) {
    let (mut wait, mut go) = io::pipe().unwrap();
    let child = start_child(|| {
        wait.read_exact(&mut [0]).unwrap();
        child();
    });
    parent();
    go.write_all(&[0]).unwrap();
    succeeds(child);
}

#[test]
fn a_child_has_a_private_copy_as_of_the_fork() {
    direct(|| {
        let ((buffer, allocated), remapped) = (buffer(pages(2)), Memory::new(2, 1));
        allocated.fill(1);
        let mut held = Some((buffer, allocated.share(Everything), remapped.share(WholePages)));
        let (both, inode) = ([allocated, remapped], file().unwrap().metadata().unwrap().ino());
        fork_then(
            || both.iter().for_each(|memory| memory.peer_fills(2)),
            || {
                assert_ne!(file().unwrap().metadata().unwrap().ino(), inode);
                for memory in both {
                    assert!(memory.is_anonymous() && memory.holds(1));
                    memory.fill(3);
                }
                let _own = remapped.share(WholePages);
                drop(held.take());
                assert!(remapped.is_shared() && remapped.peer_sees(3));
            },
        );
        assert!(both.iter().all(|memory| memory.is_shared() && memory.holds(2)));
    });
}

#[test]
fn the_copy_of_a_sparse_buffer_is_sparse() {
    indirect(|| {
        let (_buffer, memory) = buffer(pages(4096));
        let written = [7, 2000, 4095].map(|page| memory.pages(page..page + 1));
        written.iter().for_each(|page| page.fill(1));
        succeeds(start_child(|| {
            assert!(written.iter().all(|page| page.holds(1)) && memory.pages(0..7).holds(0));
        }));
        assert_eq!(file_usage(), pages(3));
    });
}

#[test]
fn a_child_does_not_see_what_its_parent_later_shares_at_a_leftover() {
    direct(|| {
        let memory = Memory::new(2, 1);
        let share = memory.share(WholePages);
        deny_userfaultfd();
        start_bystander();
        drop(share);
        fork_then(
            || memory.peer_fills(2),
            || {
                assert!(memory.holds(1));
                memory.discard();
                assert!(memory.holds(0));
            },
        );
    });
}

#[test]
fn a_raw_clone_faults_and_frees_nothing_of_its_parents() {
    direct(|| {
        let ((buffer, allocated), remapped) = (buffer(pages(1)), Memory::new(1, 1));
        allocated.fill(1);
        let share = remapped.share(WholePages);
        // SAFETY: there is one thread, and this is `fork` without its handlers.
        let child = unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) };
        if child == 0 {
            set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
            drop((share, buffer));
            remapped.fill(2);
            std::process::abort();
        }
        let status = waitpid(Pid::from_raw(child as _), None).unwrap();
        assert!(matches!(status, WaitStatus::Signaled(_, Signal::SIGSEGV, _)), "{status:?}");
        assert!(allocated.holds(1) && remapped.holds(1));
    });
}
