//! The thread that hears of changes to watched mappings that no hook saw.
//!
//! Threads wait for it inside `free`, so once started it allocates nothing and waits for no lock.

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

/// It is made and dropped on the keeper's thread, whose descriptors its own thread shares.
pub struct Monitor {
    pub watcher: Arc<Watcher>,
    // Dropped second, so that the thread has the last reference to the watcher. It must close that
    // before it exits, since freeing its stack may cause an event.
    _thread: Thread,
}

struct Thread {
    stop: Arc<Descriptor>,
    handle: Option<JoinHandle<()>>,
}

impl Monitor {
    /// There is none if the host refuses a userfaultfd, or a thread.
    pub fn start(process: &'static Process, notices: Arc<NoticesPage>) -> Option<Self> {
        let (watcher, stop) =
            (Arc::new(Watcher::open().ok()?), Arc::new(Descriptor::event().ok()?));
        let (its_watcher, its_stop) = (watcher.clone(), stop.clone());
        let handle = ibvrs_core::spawn("shm0-monitor", move || {
            run(process, &notices, &its_watcher, &its_stop);
            drop(its_watcher);
        });
        Some(Self { watcher, _thread: Thread { stop, handle: Some(handle.ok()?) } })
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.stop.signal();
        let _ = self.handle.take().map(JoinHandle::join);
    }
}

fn run(process: &Process, notices: &Notices, watcher: &Watcher, stop: &Descriptor) {
    let mut index = 0;
    while let [has_event, false] = Descriptor::poll([watcher.descriptor(), stop]) {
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
