//! The state that a hook can find, which a child does not share with its parent.

#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    ptr,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool, AtomicPtr, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, SeqCst},
        },
    },
    thread,
    time::Duration,
};

use ibvrs_core::{Doing, Result, lock, uncancellable};

use crate::{
    os::{
        self, Guard, Lock, Mapping,
        threads::{self, BlockedSignals},
    },
    session::{Accessors, Session},
    table::Table,
};

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

/// It is never freed, since a hook may be looking at it.
pub struct Process {
    /// On a page that the kernel zeroes in every child, however that was made.
    is_current: &'static AtomicBool,
    table: Lock<Table>,
    /// How many events the monitor has read, or is about to, that the table does not reflect.
    pub unapplied_events: AtomicUsize,
    /// How many hooked calls are changing mappings that the table knows nothing of, without its lock.
    pub unlocked_calls: AtomicUsize,
    /// Its lock is never held around an allocation.
    pub accessors: Mutex<Vec<Arc<dyn Accessors>>>,
    pub session: Mutex<Option<Arc<Session>>>,
}

impl Process {
    /// This process's state, if it has any.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: what it points to is never freed.
        unsafe { CURRENT.load(Acquire).as_ref() }.filter(|process| process.is_current())
    }

    pub fn get() -> Result<&'static Self> {
        Self::current().map(Ok).unwrap_or_else(|| Self::create().doing("map memory"))
    }

    /// It does not allocate, so a child can call it before the C library has recovered from the fork.
    pub fn create() -> os::Result<&'static Self> {
        let (flag, memory) = (Mapping::anonymous(1)?, Mapping::anonymous(size_of::<Self>())?);
        // Where an emulator lacks this, only the children that we see being forked are told.
        let _ = os::advise(flag.range(), libc::MADV_WIPEONFORK);
        let new = os::pointer::<Self>(memory.leak());
        // SAFETY: both mappings are large enough, aligned to a page, and never unmapped.
        let process = unsafe {
            new.write(Self {
                is_current: AtomicBool::from_ptr(os::pointer(flag.leak())),
                table: Lock::default(),
                unapplied_events: AtomicUsize::new(0),
                unlocked_calls: AtomicUsize::new(0),
                accessors: Mutex::default(),
                session: Mutex::default(),
            });
            &*new
        };
        process.is_current.store(true, Relaxed);
        let _ = CURRENT.fetch_update(AcqRel, Acquire, |_| Self::current().is_none().then_some(new));
        Ok(Self::current().unwrap_or(process))
    }

    #[inline]
    pub fn is_current(&self) -> bool {
        self.is_current.load(Relaxed)
    }

    /// In a child: this is the parent's.
    pub fn disown(&self) {
        self.is_current.store(false, Relaxed);
    }

    /// Whether the calling thread holds the table.
    pub fn is_reentered(&self) -> bool {
        self.table.is_held_by_caller()
    }

    /// Locks the table, which then reflects every change that has returned to the program.
    pub fn table(&self) -> Locked<'_> {
        let signals = Some(BlockedSignals::new());
        let mut table =
            Locked { process: self, guard: ManuallyDrop::new(self.table.lock()), signals };
        table.apply_events();
        table
    }

    /// The lock is not fair, so a thread that holds it for one long step after another calls this in
    /// between. It waits for about a millisecond at most.
    pub fn let_others_lock(&self) {
        for _ in (0..10).take_while(|_| self.table.has_waiters()) {
            uncancellable(|| thread::sleep(Duration::from_micros(50)));
        }
    }

    /// Applies the monitor's events, unless another thread has the table, which then does so when it
    /// lets go. The monitor must not wait for that thread, which may be waiting for the monitor.
    pub fn try_to_apply_events(&self) {
        while self.has_events()
            && let Some(mut table) = self.table.try_lock()
        {
            self.apply_events(&mut table);
        }
    }

    fn apply_events(&self, table: &mut Table) {
        while self.has_events() {
            if table.apply_next_event() {
                self.unapplied_events.fetch_sub(1, SeqCst);
            } else {
                threads::give_way();
            }
        }
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        self.unapplied_events.load(SeqCst) != 0
    }

    pub fn wait_for_unlocked_calls(&self) {
        while self.unlocked_calls.load(SeqCst) != 0 {
            threads::give_way();
        }
    }

    /// Waits out the cold accesses that may have missed the latest notice.
    pub fn quiesce(&self) {
        lock(&self.accessors).iter().for_each(|accessors| accessors.quiesce());
    }
}

/// The locked table. Nothing may be allocated or freed until this is dropped.
pub struct Locked<'a> {
    pub process: &'a Process,
    guard: ManuallyDrop<Guard<'a, Table>>,
    /// A handler may fork, or hold its thread for a collector that then changes mappings.
    signals: Option<BlockedSignals>,
}

impl Locked<'_> {
    /// Unlocks it, and goes on holding the thread's signals back.
    pub fn unlock(mut self) -> Option<BlockedSignals> {
        self.signals.take()
    }

    pub fn apply_events(&mut self) {
        self.process.apply_events(&mut self.guard);
    }
}

impl Deref for Locked<'_> {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.guard
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Table {
        &mut self.guard
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.guard) };
        self.process.try_to_apply_events();
    }
}
