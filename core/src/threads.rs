//! The libraries' own threads, and their locks.

use std::{
    sync::{Arc, Barrier, LazyLock, Mutex, MutexGuard, PoisonError},
    thread::{Builder, JoinHandle},
};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::{
    Doing, Error, Result, errno_of, glibc,
    sanitizers::{ANNOTATIONS, Unwatched},
};

/// Under `mlockall` all of a stack is resident, so it is far smaller than the usual 8 MiB.
const STACK: usize = 256 << 10;

/// Starts a thread that the application's signals are never delivered to, and that does not keep the
/// process alive once the application's last thread has ended.
///
/// It has its name when this returns. Direct mode goes by that to tell shm0's threads, which write none of
/// the application's memory outside registered regions.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // The thread inherits the mask, so there is no moment at which it lacks it.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).doing("block signals")?;
    let builder = Builder::new().name(name.to_owned()).stack_size(STACK + *glibc::STACK_OVERHEAD);
    LazyLock::force(&ANNOTATIONS);
    let started = Arc::new(Barrier::new(2));
    let thread = glibc::start_uncounted(|| {
        let started = started.clone();
        builder.spawn(move || {
            started.wait();
            let _ending = glibc::CountedAgain;
            glibc::unlock_stack();
            let _unwatched = Unwatched::begin();
            body();
        })
    });
    // Setting a mask that was just read cannot fail.
    let _ = mask.thread_set_mask();
    thread.inspect(|_| _ = started.wait()).map_err(|error| {
        let cause = format!(
            "cannot start the thread {name}: there are too many (RLIMIT_NPROC, pids.max), or there \
             is no room for its stack (RLIMIT_AS, RLIMIT_MEMLOCK after mlockall)"
        );
        Error::new(errno_of(error.raw_os_error().unwrap_or(nix::libc::EAGAIN)), cause)
    })
}

/// Locks a mutex whose data is whole between any two statements, so that poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
