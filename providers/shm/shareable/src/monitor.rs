//! The thread that hears of changes to watched mappings that no hook saw.
//!
//! Threads may wait for it inside their allocator, so once started it allocates nothing and waits for no lock.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::{
    notices::{Notices, NoticesPage},
    os::{Descriptor, userfault::Watcher},
    process::Process,
};

/// It is made and dropped on the worker's thread, whose descriptors its own thread shares.
pub struct Monitor {
    pub watcher: Arc<Watcher>,
    stop: Descriptor,
    thread: Option<JoinHandle<()>>,
}

impl Monitor {
    /// There is none if the host refuses a userfaultfd, or a thread.
    pub fn start(process: &'static Process, notices: Arc<NoticesPage>) -> Option<Self> {
        let (watcher, stop) = (Arc::new(Watcher::open().ok()?), Descriptor::event().ok()?);
        let (its_watcher, wait) =
            (watcher.clone(), Descriptor::waiter([watcher.descriptor(), &stop]));
        let body = move || run(process, &notices, &its_watcher, wait);
        Some(Self { watcher, stop, thread: Some(ibvrs_core::spawn("shm0-monitor", body).ok()?) })
    }
}

/// Nothing is watched any more.
impl Drop for Monitor {
    fn drop(&mut self) {
        self.stop.signal();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// `wait` says whether there is an event, and whether to stop.
fn run(
    process: &Process,
    notices: &Notices,
    watcher: &Watcher,
    mut wait: impl FnMut() -> [bool; 2],
) {
    let mut index = 0;
    while let [has_event, false] = wait() {
        if !has_event || notices.is_full() {
            thread::sleep(Duration::from_millis(1));
            continue;
        }
        process.unapplied_events.fetch_add(1, SeqCst);
        // Which pages it concerns is unknown until it is read, and then the program is running again.
        let received = notices.receive(index, |message| {
            process.quiesce();
            watcher.read(message)
        });
        if received {
            index += 1;
            process.try_to_apply_events();
        } else {
            process.unapplied_events.fetch_sub(1, SeqCst);
        }
    }
}
