//! A thread with private descriptors, which can be called on from inside `malloc`.

use std::{
    mem::{self, ManuallyDrop},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    ptr,
    sync::{
        Arc,
        atomic::{
            AtomicPtr, AtomicU32,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    thread::JoinHandle,
};

use ibvrs_core::{Keeper, Result};

use super::{
    Lock,
    lock::{sleep_while, wake_one},
};

const IDLE: u32 = 0;
const BUSY: u32 = 1;

/// A value that is made, used and dropped on a thread of its own, which shares the [`Keeper`]'s table of
/// descriptors. The keeper's own thread will not do: calling it allocates, and so may its other jobs.
pub struct Worker<T: Send + Sync> {
    value: ManuallyDrop<T>,
    thread: Thread,
}

struct Thread {
    request: Arc<Request>,
    turn: Lock<()>,
    handle: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Request {
    state: AtomicU32,
    /// A `&mut dyn FnMut()` on the caller's stack. Null ends the thread.
    job: AtomicPtr<()>,
}

impl Request {
    fn post(&self, job: *mut ()) {
        self.job.store(job, Relaxed);
        self.state.store(BUSY, Release);
        wake_one(&self.state);
    }

    fn wait_while(&self, state: u32) {
        while self.state.load(Acquire) == state {
            sleep_while(&self.state, state);
        }
    }

    fn serve(&self) {
        loop {
            self.wait_while(IDLE);
            // SAFETY: the caller waits until the state is idle again.
            match unsafe { self.job.load(Relaxed).cast::<&mut dyn FnMut()>().as_mut() } {
                Some(job) => job(),
                None => return,
            }
            self.state.store(IDLE, Release);
            wake_one(&self.state);
        }
    }
}

impl Thread {
    fn run<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R {
        let (_turn, mut body, mut outcome) = (self.turn.lock(), Some(body), None);
        let mut job: &mut dyn FnMut() =
            &mut || outcome = body.take().map(|body| catch_unwind(AssertUnwindSafe(body)));
        self.request.post((&raw mut job).cast());
        self.request.wait_while(BUSY);
        outcome.expect("the job has run").unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.request.post(ptr::null_mut());
        let _ = mem::take(&mut self.handle).map(JoinHandle::join);
    }
}

impl<T: Send + Sync> Worker<T> {
    pub fn start(name: &str, make: impl FnOnce() -> Result<T> + Send) -> Result<Self> {
        let request = Arc::new(Request::default());
        let served = request.clone();
        let handle = Keeper::get()?.run(|| ibvrs_core::spawn(name, move || served.serve()))?;
        let thread = Thread { request, turn: Lock::default(), handle: Some(handle) };
        Ok(Self { value: ManuallyDrop::new(thread.run(make)?), thread })
    }

    /// Runs `body` on the thread, and waits for it.
    pub fn with<R: Send>(&self, body: impl FnOnce(&T) -> R + Send) -> R {
        self.thread.run(|| body(&self.value))
    }
}

impl<T: Send + Sync> Drop for Worker<T> {
    fn drop(&mut self) {
        // SAFETY: the value is not used again.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        self.thread.run(|| drop(value));
    }
}
