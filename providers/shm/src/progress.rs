//! The thread that does what an adapter would while the program makes no call. It raises events,
//! retries requests that could not finish, carries out those that are handed over, and shares pages.
//! With none of that to do, it sleeps. The endpoint's liveness word names it.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use ibvrs_core::{Doing, Errno, Result, spawn};
use rustc_hash::FxHashMap;

use crate::{context::Context, memory::Sharer, os::RobustList, responder::Service, subnet::Change};

/// The running thread, until this is dropped.
pub struct Progress {
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
}

struct State {
    context: Arc<Context>,
    stop: AtomicBool,
    robust: RobustList,
}

impl Progress {
    pub fn start(context: Arc<Context>) -> Result<Self> {
        let state = Arc::new(State { context, stop: false.into(), robust: RobustList::default() });
        let ((report, started), shared) = (mpsc::channel(), state.clone());
        let thread = spawn("shm0-progress", move || {
            // SAFETY: the `Progress` keeps the state until it has joined this thread.
            #[allow(unsafe_code)]
            let _ = report.send(unsafe { shared.context.segment().liveness.start(&shared.robust) });
            run(&shared.context, &shared.stop);
        })?;
        let progress = Self { state, thread: Some(thread) };
        started.recv().unwrap_or(Err(Errno::EIO)).doing("register a robust futex")?;
        Ok(progress)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.state.stop.store(true, SeqCst);
        self.state.context.segment().doorbell.insist();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// When to look again at each QP that has asked for it.
#[derive(Default)]
struct Timers {
    by_time: BTreeSet<(Instant, u32)>,
    by_index: FxHashMap<u32, Instant>,
}

impl Timers {
    /// Looks at a QP or an SRQ now.
    fn attend(&mut self, context: &Context, index: u32) {
        self.by_index.remove(&index).inspect(|&due| _ = self.by_time.remove(&(due, index)));
        if let Some(due) = attend(context, index).map(|delay| Instant::now() + delay) {
            self.by_time.insert((due, index));
            self.by_index.insert(index, due);
        }
    }

    /// Looks at those that are due, and returns how long it is until the next.
    fn run(&mut self, context: &Context) -> Option<Duration> {
        let now = Instant::now();
        while let Some(&(_, index)) = self.by_time.first().filter(|(due, _)| *due < now) {
            self.attend(context, index);
        }
        self.by_time.first().map(|(due, _)| due.saturating_duration_since(Instant::now()))
    }
}

fn run(context: &Context, stop: &AtomicBool) {
    let (mut timers, mut service, mut sharer) =
        (Timers::default(), Service::default(), Sharer::default());
    let (segment, mut seen) = (context.segment(), context.joined_at);
    let mut swept = Instant::now();
    while !stop.load(SeqCst) {
        watch_port(context, &mut seen);
        if segment.jammed.swap(0, SeqCst) != 0 {
            segment.lanes.sweep();
        }
        let serving = service.run(context);
        segment.attention.drain(|index| timers.attend(context, index));
        let sweeping = sweep_peers(context, &mut swept);
        let sharing = sharer.run(context).then_some(Duration::ZERO);
        segment
            .doorbell
            .wait([serving, timers.run(context), sharing, sweeping].into_iter().flatten().min());
    }
}

/// Nothing tells of a peer's death, so this looks now and then. Returns when to call again.
fn sweep_peers(context: &Context, last: &mut Instant) -> Option<Duration> {
    const PERIOD: Duration = Duration::from_secs(2);

    if last.elapsed() >= PERIOD && context.peers.are_cached.load(SeqCst) {
        context.drop_dead_peers();
        *last = Instant::now();
    }
    context.peers.are_cached.load(SeqCst).then(|| PERIOD.saturating_sub(last.elapsed()))
}

/// Returns when to look at this QP or SRQ again.
fn attend(context: &Context, index: u32) -> Option<Duration> {
    context.srq(index).inspect(|srq| srq.attend(context));
    context.qp(index)?.attend(context)
}

/// Raises an event for each change of the port since the counts that were `seen`.
fn watch_port(context: &Context, seen: &mut [u32; 4]) {
    /// More than this at once is corruption.
    const MOST: u32 = 1024;

    if seen[Change::Removal as usize] != context.joined_at[Change::Removal as usize] {
        return;
    }
    for (change, seen) in Change::ALL.into_iter().zip(seen) {
        let first = std::mem::replace(seen, context.port.count(change));
        let mut new = seen.wrapping_sub(first).min(MOST);
        if new != 0 && matches!(change, Change::Removal) {
            let qps: Vec<_> = context.tables().qps.values().cloned().collect();
            qps.iter().for_each(|qp| qp.fail(context));
            new = 1;
        }
        let port = u64::from(!matches!(change, Change::Removal));
        (0..new).for_each(|n| context.events.raise(port, change.event(first.wrapping_add(n))));
    }
}
