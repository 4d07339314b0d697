//! Which pages are shared, and when they are restored.

use std::{os::fd::FromRawFd, sync::atomic::Ordering::Relaxed, thread};

use ibvrs_shareable::{Extent, Pin, Sharing, can_share_in_background};

use seccompiler::SeccompAction;

use crate::{device::*, hosts::*, memory::*};

#[test]
fn whole_pages_move_in_and_out_with_their_contents() {
    on(WITH_USERFAULT, || {
        let (device, memory) = (Device::open(), Memory::new(4, 1));
        let (region, inner) = (memory.bytes(1..pages(4) - 1).register(), memory.pages(1..3));
        assert!(region.extent() == Extent::default() && inner.is_anonymous());
        assert_eq!(region.share(), Sharing::Finished);
        assert_eq!(region.extent().shared, inner.range());
        assert!(memory.holds(1) && inner.is_shared() && region.pin.is_private());
        assert!(memory.is_anonymous() && memory.page(3).is_anonymous());
        succeeds(start_child(|| assert!(device.peer().fills(region.key, inner, 2))));
        assert!(inner.holds(2));
        drop(region);
        assert!(inner.is_anonymous() && inner.holds(2));
        assert_eq!(device.pages_in_file(), 0);
    });
}

#[test]
fn the_variable_says_always_or_never() {
    for &host in EVERY_HOST {
        isolated(host, Some(c"1"), || {
            let memory = Memory::new(2, 1);
            assert_eq!(memory.register().extent().shared, memory.range());
        });
    }
    isolated(Host::AsStarted, Some(c"off"), || {
        let refusal = Pin::on_demand(0, 1).err().unwrap();
        assert_eq!(refusal.cause(), r#"IBVRS_SHM_DIRECT is "off", not 0 or 1"#);
    });
    isolated(Host::AsStarted, Some(c" 0\r"), || {
        let region = Memory::new(2, 1).register();
        assert_eq!((region.share(), region.extent()), (Sharing::Finished, Extent::default()));
    });
}

#[test]
fn nothing_is_shared_unasked_where_a_write_could_be_lost_or_a_filter_may_kill() {
    let stays_cold = || {
        let region = Memory::new(2, 1).register();
        assert_eq!((region.share(), region.extent()), (Sharing::Finished, Extent::default()));
    };
    on(&[Host::NoUserfault], stays_cold);
    on(WITH_USERFAULT, || {
        filter(
            &[libc::SYS_wait4, libc::SYS_setpgid],
            SeccompAction::KillProcess,
            SeccompAction::Allow,
        );
        stays_cold();
    });
}

#[test]
fn nothing_more_is_shared_once_the_program_has_bypassed_the_hooks() {
    on(WITH_USERFAULT, || {
        let (_device, first) = (Device::open(), Memory::new(1, 1));
        let _watched = first.register();
        inline_call(libc::SYS_munmap, [first.start, first.length, 0, 0, 0, 0]);
        let region = Memory::new(2, 1).register();
        assert_eq!((region.share(), region.extent()), (Sharing::Finished, Extent::default()));
    });
}

#[test]
fn nothing_is_shared_in_a_program_whose_code_could_bypass_the_hooks() {
    let is_shared_beside = |number: i64| {
        let [low, high, ..] = number.to_le_bytes();
        let code = match cfg!(target_arch = "x86_64") {
            true => [0xb8, low, high, 0, 0, 0x0f, 0x05, 0xc3],
            false => (0xd400_0001_d280_0008 | (number as u64) << 5).to_le_bytes(),
        };
        let (page, memory) = (Memory::new(1, 0), Memory::new(2, 1));
        page.word().store(usize::from_le_bytes(code), Relaxed);
        page.protect(libc::PROT_READ | libc::PROT_EXEC);
        let region = memory.register();
        assert_eq!(region.share(), Sharing::Finished);
        memory.is_shared()
    };
    for number in [libc::SYS_mremap, libc::SYS_madvise, libc::SYS_clone] {
        on(WITH_USERFAULT, || {
            let _device = Device::open();
            assert!(is_shared_beside(libc::SYS_futex) && !is_shared_beside(number));
        });
    }
}

#[test]
fn pages_stay_cold_while_another_device_may_reach_them_on_demand() {
    on(WITH_USERFAULT, || {
        let (_devices, memory) = ([Device::open(), Device::open()], Memory::new(1, 1));
        let (everything, region) = (Pin::on_demand(0, usize::MAX).unwrap(), memory.register());
        assert_eq!((region.share(), memory.is_shared()), (Sharing::Later, false));
        drop(everything);
        assert_eq!((region.share(), memory.is_shared()), (Sharing::Finished, true));
    });
}

#[test]
fn a_threads_stack_stays_cold() {
    extern "C" fn wait(_: *mut libc::c_void) -> *mut libc::c_void {
        loop {
            // SAFETY: it polls no descriptor, for ever.
            unsafe { libc::ppoll(std::ptr::null_mut(), 0, std::ptr::null(), std::ptr::null()) };
        }
    }
    on(WITH_USERFAULT, || {
        let (_device, stack) = (Device::open(), Memory::new(128, 0));
        // SAFETY: the attributes are initialised first, and nothing else uses the stack.
        unsafe {
            let (mut attributes, mut thread) = std::mem::zeroed();
            libc::pthread_attr_init(&raw mut attributes);
            libc::pthread_attr_setstack(&raw mut attributes, stack.start as _, stack.length);
            assert_eq!(
                libc::pthread_create(&raw mut thread, &attributes, wait, std::ptr::null_mut()),
                0
            );
        }
        await_call(&format!("{} 0x0 0x0 ", libc::SYS_ppoll));
        let region = stack.register();
        region.share();
        assert_eq!(region.extent(), Extent::default());
    });
}

#[test]
fn a_large_region_goes_in_steps_across_windows() {
    on(&[Host::OrdinaryUser], || {
        let (device, room) =
            (Device::open(), Memory::map(0, 96 << 20, READ_WRITE, libc::MAP_PRIVATE));
        let boundary = (room.start + (6 << 20)).next_multiple_of(64 << 20);
        let memory = Memory { start: boundary - (5 << 20), length: 10 << 20 };
        let region = memory.register();
        assert_eq!(region.pin.share(), Sharing::Done);
        assert!((1..=8 << 20).contains(&region.extent().shared.len()));
        assert_eq!((region.share(), region.extent().shared), (Sharing::Finished, memory.range()));
        assert!(device.peer().fills(region.key, memory, 2) && memory.holds(2));
        drop(region);
        assert!(memory.holds(2) && device.pages_in_file() == 0);
    });
}

#[test]
fn other_kinds_of_memory_stay_cold() {
    on(WITH_USERFAULT, || {
        let (device, stack) = (Device::open(), [0u8; 200_000]);
        let with =
            |change: &dyn Fn(Memory)| Some(Memory::new(1, 1)).inspect(|&it| change(it)).unwrap();
        let advised = |advice| with(&|memory| memory.advise(advice));
        let stays_cold = |memory: Memory| {
            let region = memory.register();
            assert_eq!((region.share(), device.pages_in_file()), (Sharing::Finished, 0));
        };
        // Advice is learnt in one way before the first attempt, and in another after it.
        for _ in 0..2 {
            [libc::MADV_DONTFORK, libc::MADV_WIPEONFORK, libc::MADV_DONTDUMP]
                .map(advised)
                .into_iter()
                .for_each(stays_cold);
        }
        stays_cold(with(&|memory| memory.protect(READ_WRITE | libc::PROT_EXEC)));
        stays_cold(Memory::map(0, pages(3), READ_WRITE, libc::MAP_SHARED));
        stays_cold(Memory::of(&stack));

        let memory = advised(libc::MADV_DONTFORK);
        memory.advise(libc::MADV_DOFORK);
        memory.share();
        stays_cold(with(&Memory::lock));
    });
}

#[test]
fn a_library_thread_shares_only_if_it_can_hold_the_others() {
    on(WITH_USERFAULT, || {
        let (_device, memory) = (Device::open(), Memory::new(1, 1));
        let in_background = |region: &Region| {
            let thread = thread::Builder::new().name("shm0-progress".into());
            thread::scope(|scope| {
                thread.spawn_scoped(scope, || region.share()).unwrap().join().unwrap()
            })
        };
        let unless_privileged =
            |answer| if can_share_in_background() { Sharing::Finished } else { answer };
        assert_eq!(
            in_background(&memory.register()),
            unless_privileged(Sharing::NeedsProgramThread)
        );
        start_bystander();
        let region = memory.register();
        assert_eq!(region.share(), unless_privileged(Sharing::Later));
        assert_eq!(memory.is_shared(), can_share_in_background());
    });
}

#[test]
fn the_old_key_keeps_the_old_pages() {
    on(SHARING, || {
        let (device, memory) = (Device::open(), Memory::new(3, 1));
        let (old, peer) = (memory.share(), device.peer());
        let middle = memory.page(1).map_anew(2);
        let new = middle.register();
        assert_eq!((new.share(), new.extent()), (Sharing::Later, Extent::default()));
        assert!(peer.fills(old.key, memory, 3) && middle.holds(2));
        drop(old);
        assert!(memory.page(0).holds(3) && middle.holds(2) && memory.page(2).holds(3));
        assert_eq!((device.pages_in_file(), new.share()), (0, Sharing::Finished));
        assert!(middle.is_shared() && middle.holds(2));
        memory.unmap();
        drop(new);
        assert!(!middle.is_mapped() && device.pages_in_file() == 0);
    });
}

#[test]
fn an_on_demand_region_follows_pages_that_move() {
    on(SHARING, || {
        let (device, memory, key) = (Device::open(), Memory::new(1, 1), Key::new());
        let (everything, peer) = (Pin::on_demand(0, usize::MAX).unwrap(), device.peer());
        assert_eq!(everything.share(), Sharing::Finished);
        let region = memory.share();
        assert!(peer.fills(key, memory, 2) && memory.holds(2));
        drop(region);
        memory.map_anew(0);
        assert!(peer.fills(key, memory, 3) && memory.holds(3));
    });
}

#[test]
fn overlapping_regions_keep_their_pages_in_common() {
    const COUNT: usize = 16;
    on(EVERY_HOST, || {
        let (device, memory) = (Device::open(), Memory::new(COUNT, 0));
        let (peer, mut random) = (device.peer(), fastrand::Rng::with_seed(6));
        let (mut regions, mut model) = (Vec::<(Memory, Region)>::new(), [0; 2 * COUNT]);
        let half = pages(1) / 2;
        for round in 0..200 {
            if regions.len() < random.usize(1..5) {
                let first = random.usize(..2 * COUNT);
                let last = random.usize(first + 1..=(first + 12).min(2 * COUNT));
                let part = memory.bytes(first * half..last * half);
                regions.push((part, part.register()));
            } else {
                regions.swap_remove(random.usize(..regions.len()));
            }
            if let Some((part, region)) = random.choice(&regions) {
                assert_ne!(region.share(), Sharing::NeedsProgramThread);
                for start in part.range().step_by(half) {
                    assert!(peer.fills(region.key, Memory { start, length: half }, round));
                    model[(start - memory.start) / half] = round;
                }
            }
            for (at, &byte) in model.iter().enumerate() {
                assert!(memory.bytes(at * half..(at + 1) * half).holds(byte));
            }
            let is_needed = |at: &usize| regions.iter().any(|it| it.1.extent().shared.contains(at));
            assert_eq!(
                device.pages_in_file(),
                memory.range().step_by(pages(1)).filter(is_needed).count()
            );
        }
    });
}

/// Pins `memory` as a device would, during `body`.
fn pinned(memory: Memory, body: impl FnOnce()) {
    const REGISTER_BUFFERS: usize = 0;
    const UNREGISTER_BUFFERS: usize = 1;

    let (mut parameters, buffer) = ([0u64; 15], [memory.start, memory.length]);
    let ring = inline_call(libc::SYS_io_uring_setup, [1, parameters.as_mut_ptr() as _, 0, 0, 0, 0]);
    // SAFETY: it is new.
    let _ring = unsafe { std::fs::File::from_raw_fd(ring as _) };
    inline_call(
        libc::SYS_io_uring_register,
        [ring, REGISTER_BUFFERS, buffer.as_ptr() as _, 1, 0, 0],
    );
    let queue =
        inline_call(libc::SYS_mmap, [0, 1, READ_WRITE as _, libc::MAP_SHARED as _, ring, 0]);
    body();
    inline_call(libc::SYS_io_uring_register, [ring, UNREGISTER_BUFFERS, 0, 0, 0, 0]);
    Memory { start: queue, length: 1 }.unmap();
}

#[test]
fn pages_that_a_device_has_pinned_do_not_move() {
    on(WITH_USERFAULT, || {
        let (_device, memory) = (Device::open(), Memory::new(3, 1));
        let region = memory.register();
        pinned(memory.page(1), || {
            assert_eq!(region.share(), Sharing::Later);
            assert!(memory.is_anonymous() && memory.holds(1));
        });
        assert_eq!(region.share(), Sharing::Finished);
        pinned(memory, || {
            drop(region);
            assert!(memory.is_shared());
        });
        Memory::new(1, 1).share();
        assert!(memory.is_anonymous() && memory.holds(1));
    });
    on(&[Host::Forced], || {
        let (_device, memory) = (Device::open(), Memory::new(3, 1));
        pinned(memory.page(1), || assert_eq!(memory.register().share(), Sharing::Later));
    });
}
