//! The libraries' own threads, and their locks.

use std::{
    sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError},
    thread::{Builder, JoinHandle},
};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::{Doing, Result};

/// Starts a thread that the application's signals are never delivered to.
///
/// It has its name when this returns. A name that starts with `shm0-` promises that the thread
/// writes none of the application's memory outside registered regions, which direct mode relies on.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // The thread inherits the mask, so there is no moment at which it lacks it.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).doing("block signals")?;
    let named = Arc::new(Barrier::new(2));
    let thread = Builder::new().name(name.to_owned()).spawn({
        let named = named.clone();
        move || {
            named.wait();
            body();
        }
    });
    // Setting a mask that was just read cannot fail.
    let _ = mask.thread_set_mask();
    thread.inspect(|_| _ = named.wait()).doing("start a thread")
}

/// Locks a mutex whose data is whole between any two statements, so that poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
