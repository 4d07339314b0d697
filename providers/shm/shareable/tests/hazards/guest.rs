//! The process's limits, descriptors and threads are the program's.

use std::fs;

use ibvrs_core::Errno;
use ibvrs_shareable::{Extent, Locator, Sharing, View};
use nix::sys::resource::{Resource, setrlimit};
use seccompiler::SeccompAction;

use crate::{buffers::buffer, device::*, hosts::*, memory::*};

fn limit(resource: Resource, value: u64) {
    setrlimit(resource, value, value).unwrap();
}

#[test]
fn it_has_no_descriptor_of_the_programs_and_leaves_no_thread() {
    on(SHARING, || {
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        for _ in 0..2 {
            let (device, memory) = (Device::open(), Memory::new(1, 1));
            let (region, peer) = (memory.share(), device.peer());
            assert!(peer.fills(region.key, memory, 2));
            assert_eq!(descriptors(), before);
            drop((device, region, peer));
            until(|| thread_count() == 1);
            assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("ibvrs-shareable"));
        }
    });
}

#[test]
fn tight_limits_leave_memory_cold() {
    for resource in [Resource::RLIMIT_FSIZE, Resource::RLIMIT_AS] {
        on(&[Host::OrdinaryUser], || {
            let size = fs::read_to_string("/proc/self/statm").unwrap();
            let size = pages(size.split(' ').next().unwrap().parse().unwrap()) as u64;
            limit(resource, (40 << 20) + if resource == Resource::RLIMIT_AS { size } else { 0 });
            let (device, own, (buffer, allocated)) = (Device::open(), Memory::new(2, 1), buffer(2));
            let regions = [own, allocated].map(Memory::register);
            for (region, memory) in regions.iter().zip([own, allocated]) {
                region.share();
                assert_eq!(region.extent(), Extent::default());
                assert!(device.peer().fills(region.key, memory, 2) && memory.holds(2));
            }
            drop(buffer);
            assert_eq!(regions[1].extent().lost, allocated.range());
        });
    }
}

#[test]
fn a_short_file_is_shared_out() {
    const SPAN: usize = 64 << 20;
    on(SHARING, || {
        limit(Resource::RLIMIT_FSIZE, 100 << 20);
        limit(Resource::RLIMIT_AS, 1 << 36);
        let (device, room) =
            (Device::open(), Memory::map(0, 4 * SPAN, READ_WRITE, libc::MAP_PRIVATE));
        // Both straddle the end of the file, at the same positions.
        let [first, second] = [1, 2].map(|lap| Memory {
            start: room.start.next_multiple_of(SPAN) + lap * SPAN - pages(1),
            length: pages(2),
        });
        let (old, new) = (first.share(), second.register());
        assert_eq!(new.share(), Sharing::Later);
        succeeds(start_child(|| assert!(device.peer().fills(old.key, first, 2))));
        succeeds(start_child(|| assert!(first.holds(2) && second.holds(0))));
        drop(old);
        assert_eq!((device.pages_in_file(), new.share()), (0, Sharing::Finished));
        assert!(second.is_shared() && device.peer().fills(new.key, second, 3));
        assert!(first.holds(2) && second.holds(3));
    });
}

#[test]
fn it_works_with_no_task_and_no_descriptor_to_spare() {
    on(&[Host::OrdinaryUser], || {
        let (device, memory) = (Device::open(), Memory::new(2, 1));
        limit(Resource::RLIMIT_NPROC, 0);
        limit(Resource::RLIMIT_NOFILE, 32);
        let _all: Vec<_> = std::iter::from_fn(|| fs::File::open("/").ok()).collect();
        let region = memory.share();
        assert!(device.peer().fills(region.key, memory, 1));
        memory.page(0).advise(libc::MADV_DONTNEED);
        drop(region);
        assert!(memory.page(0).holds(0) && memory.page(1).holds(1));
    });
}

#[test]
fn a_view_is_not_filled_under_mlockall() {
    on(&[Host::OrdinaryUser], || {
        let (device, memory) = (Device::open(), Memory::new(1, 1));
        let (region, peer) = (memory.register(), device.peer());
        // SAFETY: it changes no byte.
        assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
        assert_eq!(region.share(), Sharing::Finished);
        assert!(peer.fills(region.key, memory, 2) && memory.is_shared() && memory.holds(2));
        // Mapping a window touches its first page.
        assert_eq!(device.pages_in_file(), 2);
    });
}

#[test]
fn only_the_owner_views_a_process_that_is_not_dumpable() {
    on(&[Host::OrdinaryUser], || {
        nix::sys::prctl::set_dumpable(false).unwrap();
        let (device, (_buffer, memory)) = (Device::open(), buffer(1));
        let (region, locator) = (memory.share(), device.membership.locator());
        assert!(device.peer().fills(region.key, memory, 2) && memory.holds(2));
        succeeds(start_child(|| {
            assert_eq!(View::open(locator).err().unwrap().errno(), Errno::EACCES)
        }));
    });
}

#[test]
fn a_stale_locator_opens_nothing() {
    on(&[Host::AsStarted], || {
        let stale = Device::open().membership.locator();
        let device = Device::open();
        let Locator([thread, number, ..]) = device.membership.locator();
        assert!(View::open(stale).is_err());
        assert!(View::open(Locator([thread, number, stale.0[2], stale.0[3]])).is_err());
        assert!(device.peer().view.window(usize::MAX).is_none());
    });
}

#[test]
fn registering_watched_memory_only_faults_it_in() {
    on(EVERY_HOST, || {
        let (device, memory, key) = (Device::open(), Memory::new(8, 1), Key::new());
        let register = |page| {
            drop(pin(memory.page(page).start, 99, true, Box::new(key)).unwrap());
        };
        register(0);
        std::mem::forget(device);
        filter(
            &[libc::SYS_madvise, libc::SYS_rt_sigprocmask, libc::SYS_exit_group],
            SeccompAction::Allow,
            SeccompAction::KillProcess,
        );
        (0..8).for_each(register);
    });
}

#[test]
fn with_no_way_to_watch_registration_fails() {
    on(&[Host::NoUserfault], || {
        let memory = Memory::new(1, 1);
        // As where policy forbids writable code.
        nix::errno::Errno::result(
            // SAFETY: it takes no pointer.
            unsafe {
                libc::prctl(
                    libc::PR_SET_MDWE,
                    libc::PR_MDWE_REFUSE_EXEC_GAIN as u64,
                    0u64,
                    0u64,
                    0u64,
                )
            },
        )
        .unwrap();
        let refused = pin(memory.start, 1, true, Box::new(Key::new())).err().unwrap();
        assert_eq!(refused.errno(), Errno::EOPNOTSUPP);
        let (_buffer, allocated) = buffer(1);
        allocated.fill(1);
        let _region = allocated.share();
        succeeds(start_child(|| assert!(allocated.is_anonymous() && allocated.holds(1))));
    });
}

#[test]
fn a_later_mlockall_locks_all_but_the_views() {
    on(&[Host::AsStarted], || {
        let (device, memory) = (Device::open(), Memory::new(1, 1));
        let (region, peer) = (memory.share(), device.peer());
        assert!(peer.fills(region.key, memory, 2));
        // SAFETY: it changes no byte.
        let status = unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE) };
        if let Err(errno) = Errno::result(status) {
            // The test's own mappings are over an ordinary user's limit.
            return assert!(errno == Errno::ENOMEM && !memory.has("lo"));
        }
        assert!([memory, Memory::new(1, 1)].iter().all(|it| it.has("lo") && !it.has("lf")));
        assert_eq!(device.pages_in_file(), 1);
    });
}

#[test]
fn pages_that_a_ring_kept_shared_are_freed_when_they_are_unmapped() {
    on(SHARING, || {
        let (device, memory, mut ring) = (Device::open(), Memory::new(4, 1), 0usize);
        let region = memory.share();
        assert_eq!(inline_call(libc::SYS_io_setup, [1, &raw mut ring as _, 0, 0, 0, 0]), 0);
        drop(region);
        memory.pages(1..3).unmap();
        assert!(device.pages_in_file() == 2 && memory.page(0).holds(1) && memory.page(3).holds(1));
    });
}

#[test]
fn a_program_with_a_name_like_ours_is_not_taken_for_the_library() {
    on(&[Host::Forced], || {
        nix::sys::prctl::set_name(c"shm0-test").unwrap();
        let (_device, memory) = (Device::open(), Memory::new(1, 1));
        start_bystander();
        assert_eq!(memory.register().share(), Sharing::Later);
    });
}

#[test]
fn shared_pages_are_remapped_with_no_descriptor_to_spare() {
    on(SHARING, || {
        let (_device, memory) = (Device::open(), Memory::new(2, 1));
        let _region = memory.share();
        limit(Resource::RLIMIT_NOFILE, 32);
        let _all: Vec<_> = std::iter::from_fn(|| fs::File::open("/").ok()).collect();
        let grown = memory.remap(pages(9), libc::MREMAP_MAYMOVE, 0).unwrap();
        assert!(grown.pages(0..2).holds(1) && grown.pages(2..9).holds(0));
    });
}
