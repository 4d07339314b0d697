//! The thread that does what an adapter would while the application makes no call: it raises
//! events, and retries requests that could not finish. With neither to do, it sleeps.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::JoinHandle,
    time::Instant,
};

use ibvrs_core::{Result, spawn};

use crate::node::Node;

/// The running thread, until this is dropped.
pub struct Progress {
    node: Arc<Node>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Progress {
    pub fn start(node: Arc<Node>) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let shared = (node.clone(), stop.clone());
        let thread = spawn("shm0-progress", move || run(&shared.0, &shared.1))?;
        Ok(Self { node, stop, thread: Some(thread) })
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        self.node.segment.doorbell.insist();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn run(node: &Node, stop: &AtomicBool) {
    // When to look at each QP that has asked for it.
    let mut due: HashMap<u32, Instant> = HashMap::new();
    while !stop.load(SeqCst) {
        let now = Instant::now();
        node.segment.attention.drain(|index| _ = due.insert(index, now));
        due.retain(|&index, at| {
            *at > now
                || node.qp(index).and_then(|qp| qp.attend(node)).is_some_and(|delay| {
                    *at = now + delay;
                    true
                })
        });
        let next = due.values().min().map(|at| at.saturating_duration_since(Instant::now()));
        node.segment.doorbell.wait(next);
    }
}
