//! The thread that does what an adapter would while the application makes no call: it raises
//! events, and retries requests that could not finish. With neither to do, it sleeps.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use ibvrs_core::{Result, spawn};

use crate::{fabric::Change, node::Node};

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
    let mut seen = node.joined_at;
    while !stop.load(SeqCst) {
        watch_port(node, &mut seen);
        let now = Instant::now();
        node.segment.attention.drain(|index| _ = due.insert(index, now));
        due.retain(|&index, at| {
            *at > now
                || attend(node, index).is_some_and(|delay| {
                    *at = now + delay;
                    true
                })
        });
        let next = due.values().min().map(|at| at.saturating_duration_since(Instant::now()));
        node.segment.doorbell.wait(next);
    }
}

/// Returns when to look at this QP or SRQ again.
fn attend(node: &Node, index: u32) -> Option<Duration> {
    node.srq(index).inspect(|srq| srq.attend(node));
    node.qp(index)?.attend(node)
}

/// Raises an event for each change of the port since the counts that were `seen`.
fn watch_port(node: &Node, seen: &mut [u32; 4]) {
    /// More than this at once is corruption.
    const MOST: u32 = 1024;

    if seen[Change::Removal as usize] != node.joined_at[Change::Removal as usize] {
        return;
    }
    for (change, seen) in Change::ALL.into_iter().zip(seen) {
        let first = std::mem::replace(seen, node.member.port().count(change));
        let mut new = seen.wrapping_sub(first).min(MOST);
        if new != 0 && matches!(change, Change::Removal) {
            let qps: Vec<_> = node.tables().qps.values().cloned().collect();
            qps.iter().for_each(|qp| qp.receiver.fail(node));
            new = 1;
        }
        let port = u64::from(!matches!(change, Change::Removal));
        (0..new).for_each(|n| node.events.raise(port, change.event(first.wrapping_add(n))));
    }
}
