//! The file, and memory that is in it from birth.

use ibvrs_core::Errno;
use ibvrs_shareable::{Buffer, Extent::*, file, hold};
use rustix::process::{Resource, Rlimit, setrlimit};
use seccompiler::SeccompAction;

use crate::support::*;

pub fn buffer(length: usize) -> (Buffer, Memory) {
    let buffer = Buffer::new(length).unwrap();
    let start = buffer.as_ptr() as usize;
    (buffer, Memory { start, length })
}

#[test]
fn the_file_cannot_be_resized() {
    indirect(|| {
        let file = file().unwrap();
        assert_eq!(file.metadata().unwrap().len(), 1 << 47);
        assert!(file.set_len(0).is_err() && file.set_len(1 << 48).is_err());
    });
}

#[test]
fn a_buffer_is_in_the_file_until_it_is_dropped() {
    indirect(|| {
        let (buffer, memory) = buffer(pages(2) + 1);
        assert!(memory.start.is_multiple_of(pages(1)) && memory.holds(0));
        drop(memory.bytes(5..9).share(Everything));
        drop(memory.bytes(5..pages(3) + 1).share(Nothing));
        memory.peer_fills(7);
        assert!(memory.holds(7));
        drop(buffer);
        assert_eq!((memory.mapping(), file_usage()), (None, 0));
    });
}

#[test]
fn an_impossible_size_is_an_error() {
    indirect(|| {
        for size in [usize::MAX, 1 << 60] {
            assert_eq!(Buffer::new(size).err().unwrap().errno(), Errno::ENOMEM);
        }
    });
}

#[test]
fn a_limit_on_file_size_leaves_memory_private() {
    direct(|| {
        setrlimit(Resource::Fsize, Rlimit { current: Some(1 << 40), maximum: Some(1 << 40) })
            .unwrap();
        assert_eq!(file().unwrap_err().errno(), Errno::EFBIG);
        let (_buffer, memory) = buffer(pages(2));
        let _share = memory.share(Nothing);
        assert!(memory.is_anonymous() && memory.holds(0));
    });
}

#[test]
fn stores_to_a_dropped_buffer_reach_no_later_one() {
    indirect(|| {
        let (first, old) = buffer(pages(4));
        let share = old.share(Everything);
        drop(first);
        let (_second, new) = buffer(pages(4));
        old.peer_fills(9);
        assert!(new.holds(0));
        drop(share);
        assert_eq!((old.mapping(), file_usage()), (None, new.length));
    });
}

#[test]
fn stores_to_unmapped_pages_reach_no_later_buffer() {
    direct(|| {
        let old = Memory::new(300, 1);
        let _share = old.share(WholePages);
        old.unmap();
        let (_buffer, new) = buffer(old.length);
        old.peer_fills(9);
        let _new_share = new.share(Everything);
        assert!(new.holds(0));
    });
}

#[test]
fn without_the_variable_sharing_makes_no_system_call() {
    indirect(|| {
        let ((buffer, inside), outside) = (buffer(pages(2)), Memory::new(2, 1));
        let share_all = || {
            drop((inside.share(Everything), outside.share(Nothing), hold(0, usize::MAX)));
        };
        share_all();
        std::mem::forget(buffer);
        filter(&[libc::SYS_exit_group], SeccompAction::Allow, SeccompAction::KillProcess);
        share_all();
    });
}
