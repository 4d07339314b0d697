//! An owner that is stopped, wherever that finds it, neither delays nor fails its peers.

use std::{sync::atomic::Ordering::SeqCst, thread, time::Duration};

use ibvrs_shareable::{Locator, Pin};
use nix::{
    sys::{
        signal::{Signal, kill},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::Pid,
};

use crate::{device::*, hosts::*, memory::*};

/// Stops an owner at random while it repeats `work`, which is given the page that a peer writes to and
/// another one. Each write must end while the owner is stopped, and must land.
fn writes_to_a_stopped_owner(work: impl Fn(Memory, Memory)) {
    let (memory, other, key) = (Memory::new(64, 0), Memory::new(1, 0), Key::new());
    let [announced, written, locator @ ..] = shared_words::<6>();
    let owner = start_child(|| {
        let device = Device::with(announced);
        let _everything = Pin::on_demand(0, usize::MAX).unwrap();
        locator
            .iter()
            .zip(device.membership.locator().0)
            .for_each(|(to, word)| to.store(word as _, SeqCst));
        while written.load(SeqCst) < 100 {
            work(memory, other);
        }
        assert!(memory.bytes(0..100).holds(7));
    });
    until(|| locator[3].load(SeqCst) != 0);
    let mut peer = None;
    for round in 0..100 {
        thread::sleep(Duration::from_micros(fastrand::u64(..500)));
        stop(owner);
        let locator = Locator(locator.each_ref().map(|word| word.load(SeqCst) as u64));
        let peer = peer.get_or_insert_with(|| Peer::new(locator, owner, announced));
        assert!(peer.writes(key, memory.start + round, &[7]));
        written.fetch_add(1, SeqCst);
        kill(owner, Signal::SIGCONT).unwrap();
    }
    succeeds(owner);
}

fn stop(process: Pid) {
    kill(process, Signal::SIGSTOP).unwrap();
    waitpid(process, Some(WaitPidFlag::WUNTRACED)).unwrap();
}

#[test]
fn while_it_moves_the_pages() {
    on(SHARING, || writes_to_a_stopped_owner(|memory, _| drop(memory.share())));
}

#[test]
fn while_it_unmaps_others() {
    on(EVERY_HOST, || {
        writes_to_a_stopped_owner(|_, other| {
            let _region = other.register();
            other.map_anew(0);
        });
    });
}

#[test]
fn an_unmapping_that_has_returned_is_refused_at_once() {
    on(WITH_USERFAULT, || {
        let (memory, key) = (Memory::new(1, 0), Key::new());
        let [announced, locator @ ..] = shared_words::<5>();
        let owner = start_child(|| {
            let device = Device::with(announced);
            let _pin = pin(memory.start, memory.length, true, Box::new(key)).unwrap();
            locator
                .iter()
                .zip(device.membership.locator().0)
                .for_each(|(to, word)| to.store(word as _, SeqCst));
            inline_call(libc::SYS_mmap, [memory.start, memory.length, 3, REPLACING as _, !0, 0]);
            kill(Pid::this(), Signal::SIGSTOP).unwrap();
            assert!(memory.holds(0));
        });
        waitpid(owner, Some(WaitPidFlag::WUNTRACED)).unwrap();
        let locator = Locator(locator.each_ref().map(|word| word.load(SeqCst) as u64));
        assert!(!Peer::new(locator, owner, announced).fills(key, memory, 7));
        kill(owner, Signal::SIGCONT).unwrap();
        succeeds(owner);
    });
}
