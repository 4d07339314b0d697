//! Descriptors that the program cannot see.
//!
//! A program may close descriptors that it does not know, print to a standard one that was closed,
//! or use up its limit, and its children inherit what it has open. An adapter's state is out of reach
//! of all that, in the kernel. Ours is in a second descriptor table, which belongs to one thread.

#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    mem::ManuallyDrop,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Condvar, Mutex, PoisonError, Weak},
    thread::{self, JoinHandle},
};

use nix::libc;

use crate::{PerProcess, Result, generation, lock, spawn};

/// The thread that has the private descriptor table. It ends with its last user.
///
/// A descriptor that is opened in [`run`](Self::run) means something only there, and in the threads
/// that are started from there. The program's descriptors mean nothing there, standard error included.
/// See [`PrivateFd`](crate::PrivateFd) for the calls that may be made on one.
pub struct Keeper {
    queue: Arc<Queue>,
    thread: Option<JoinHandle<()>>,
    generation: u32,
}

#[derive(Default)]
struct Queue {
    /// `None` ends the thread.
    jobs: Mutex<VecDeque<Option<Job>>>,
    added: Condvar,
}

type Job = Box<dyn FnOnce() + Send>;

impl Queue {
    fn add(&self, job: Option<Job>) {
        lock(&self.jobs).push_back(job);
        self.added.notify_one();
    }

    fn next(&self) -> Option<Job> {
        let jobs = self.added.wait_while(lock(&self.jobs), |jobs| jobs.is_empty());
        jobs.unwrap_or_else(PoisonError::into_inner).pop_front()?
    }
}

impl Keeper {
    /// This process's keeper, which is started if there is none.
    pub fn get() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Weak<Keeper>>> = PerProcess::new();
        let mut current = lock(CURRENT.get_or_make(|| Ok(Mutex::default()))?);
        if let Some(keeper) = current.upgrade() {
            return Ok(keeper);
        }
        let queue = Arc::new(Queue::default());
        let served = queue.clone();
        let thread = spawn("shm0-keeper", move || {
            while let Some(job) = served.next() {
                job();
            }
        })?;
        let keeper = Arc::new(Self { queue, thread: Some(thread), generation: generation() });
        keeper.run(take_an_empty_table);
        *current = Arc::downgrade(&keeper);
        Ok(keeper)
    }

    /// Whether this is the process that started it. A forked child has neither the thread nor the table.
    pub fn is_ours(&self) -> bool {
        self.generation == generation()
    }

    fn is_current(&self) -> bool {
        use std::os::unix::thread::JoinHandleExt;

        // SAFETY: it only reads the thread's own handle.
        let current = unsafe { libc::pthread_self() };
        self.thread.as_ref().is_some_and(|thread| thread.as_pthread_t() == current)
    }

    /// Runs `body` on the keeper's thread, and waits for it. That takes two switches of thread, and
    /// all callers take turns, so `body` must not wait for anything.
    ///
    /// # Panics
    ///
    /// In a forked child, and if `body` does.
    pub fn run<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        assert!(self.is_ours(), "a forked child has used its parent's descriptors");
        if self.is_current() {
            return body();
        }
        let (mut outcome, done) = (None::<thread::Result<T>>, Arc::new(Latch::default()));
        let (place, finished) = (&mut outcome, done.clone());
        let job: Box<dyn FnOnce() + Send + '_> = Box::new(move || {
            *place = Some(catch_unwind(AssertUnwindSafe(body)));
            finished.open();
        });
        // SAFETY: only the lifetime changes, and what the job borrows outlives the wait for it.
        self.queue
            .add(Some(unsafe { std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Job>(job) }));
        done.wait();
        outcome.expect("the job has run").unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// As [`run`](Self::run), without waiting. `body` runs before anything that is given later.
    pub fn post(&self, body: impl FnOnce() + Send + 'static) {
        assert!(self.is_ours(), "a forked child has used its parent's descriptors");
        // The thread must outlive a panic, which has been reported.
        self.queue.add(Some(Box::new(|| _ = catch_unwind(AssertUnwindSafe(body)))));
    }

    /// Makes a value that owns descriptors of the private table.
    pub fn keep<T: Send>(
        self: &Arc<Self>,
        make: impl FnOnce() -> Result<T> + Send,
    ) -> Result<Kept<T>> {
        Ok(Kept { value: ManuallyDrop::new(self.run(make)?), keeper: self.clone() })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if !self.is_ours() {
            return std::mem::forget((self.thread.take(), self.queue.clone()));
        }
        self.queue.add(None);
        if !self.is_current() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

#[derive(Default)]
struct Latch(Mutex<bool>, Condvar);

impl Latch {
    fn open(&self) {
        *lock(&self.0) = true;
        self.1.notify_one();
    }

    fn wait(&self) {
        drop(self.1.wait_while(lock(&self.0), |open| !*open));
    }
}

/// A value that is used and dropped only on the keeper's thread.
pub struct Kept<T: Send> {
    value: ManuallyDrop<T>,
    keeper: Arc<Keeper>,
}

impl<T: Send + Sync> Kept<T> {
    /// Runs `body` as [`Keeper::run`] does.
    pub fn with<R: Send>(&self, body: impl FnOnce(&T) -> R + Send) -> R {
        self.keeper.run(|| body(&self.value))
    }

    /// The keeper that has it.
    pub fn keeper(&self) -> &Arc<Keeper> {
        &self.keeper
    }
}

impl<T: Send> Drop for Kept<T> {
    fn drop(&mut self) {
        // In a forked child its descriptors' numbers are the program's.
        if self.keeper.is_ours() {
            // SAFETY: the value is not used again.
            let value = unsafe { ManuallyDrop::take(&mut self.value) };
            self.keeper.run(|| drop(value));
        }
    }
}

/// Where the kernel is older than 5.9 and the sandbox refuses `unshare` too, the table stays the
/// program's, and everything works for as long as the program leaves our descriptors alone.
fn take_an_empty_table() {
    // SAFETY: each `close` is of this thread's own copy of a descriptor.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) != 0 {
            if libc::unshare(libc::CLONE_FILES) != 0 {
                return;
            }
            let listing = std::fs::read_dir("/proc/thread-self/fd").into_iter().flatten().flatten();
            let copies: Vec<i32> =
                listing.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
            copies.into_iter().for_each(|fd| _ = libc::syscall(libc::SYS_close, fd));
        }
        // A panic's message must not go into one of our files.
        (0..3).for_each(|_| _ = libc::open(c"/".as_ptr(), libc::O_PATH));
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, File},
        io::{Read, pipe},
        os::fd::AsRawFd,
    };

    use super::*;
    use crate::Doing;

    #[test]
    fn the_two_tables_share_nothing() {
        let (mut reader, writer) = pipe().unwrap();
        let keeper = Keeper::get().unwrap();
        drop(writer);
        assert_eq!(reader.read(&mut [0]).unwrap(), 0, "the keeper has a copy of the pipe");

        let kept = keeper.keep(|| File::open("/proc/version").doing("open")).unwrap();
        let name = |fd| fs::read_link(format!("/proc/thread-self/fd/{fd}")).unwrap_or_default();
        let fd = kept.with(File::as_raw_fd);
        assert_eq!(keeper.run(|| name(fd)).to_str(), Some("/proc/version"));
        assert_ne!(name(fd).to_str(), Some("/proc/version"));
        drop(kept);
        assert_eq!(keeper.run(|| name(fd)).to_str(), Some(""));
    }
}
