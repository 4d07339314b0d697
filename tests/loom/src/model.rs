//! Runs a model, and keeps loom's object for each address that it touches.

use loom::{cell::UnsafeCell, sync::Mutex, thread::ThreadId};
use real::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::atomic::Ordering::{self, Relaxed, SeqCst},
};

pub type Word = loom::sync::atomic::AtomicU64;

/// Loom takes making an object for a write to it, so all are made before any thread starts, and get
/// their addresses later.
struct Stock<T> {
    spare: Vec<Rc<T>>,
    placed: BTreeMap<usize, Rc<T>>,
}

impl<T: Default> Stock<T> {
    fn new(count: usize) -> Self {
        Self { spare: (0..count).map(|_| Rc::default()).collect(), placed: BTreeMap::new() }
    }

    fn at(&mut self, address: usize) -> Rc<T> {
        let spare = || self.spare.pop().expect("the model needs a larger stock");
        self.placed.entry(address).or_insert_with(spare).clone()
    }
}

struct Execution {
    words: Stock<Word>,
    /// One for each word: see [`touch`].
    shadows: Stock<Word>,
    lines: Stock<UnsafeCell<()>>,
    /// The threads that have made a `SeqCst` write since their last `SeqCst` load.
    unfenced: Vec<ThreadId>,
    /// If threads may be stopped: held by one that is in a restartable sequence, or is being looked at.
    scheduler: Option<Rc<Mutex<()>>>,
}

// Loom runs all of a model's threads on the one that started it.
thread_local! {
    static EXECUTION: RefCell<Option<Execution>> = const { RefCell::new(None) };
    static WEAKENED: Cell<bool> = const { Cell::new(false) };
}

fn execution<T>(body: impl FnOnce(&mut Execution) -> T) -> T {
    EXECUTION.with_borrow_mut(|execution| body(execution.as_mut().expect("a model is running")))
}

/// Runs `model` in every order with up to three preemptions, or with `EVERY_CASE=1` four, and with every
/// value that each load may see. All atomics start as zeros each time.
pub fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(if ibvrs_core::env_flag("EVERY_CASE") { 4 } else { 3 });
    builder.check(move || {
        let (words, lines) = (Stock::new(160), Stock::new(8));
        EXECUTION.set(Some(Execution {
            words,
            shadows: Stock::new(160),
            lines,
            unfenced: Vec::new(),
            scheduler: None,
        }));
        model();
    });
}

/// As [`check`], and shows that the model can fail: it must once all ordering is taken away, and guards
/// check nothing.
pub fn check_ordering(model: impl Fn() + Clone + Send + Sync + 'static) {
    check(model.clone());
    WEAKENED.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(|| check(model)));
    WEAKENED.set(false);
    assert!(outcome.is_err(), "the model passes with relaxed atomics too");
}

/// From now on, a thread that another waits for is always found stopped, wherever it is. Otherwise it
/// is always found running.
pub fn stop_anywhere() {
    execution(|it| it.scheduler = Some(Rc::new(Mutex::new(()))));
}

/// Runs `body` with no thread stopped in the middle of it, and tells it whether any ever is.
pub(crate) fn between_stops<T>(body: impl FnOnce(bool) -> T) -> T {
    let scheduler = execution(|it| it.scheduler.clone()).filter(|_| !real::thread::panicking());
    let _running = scheduler.as_ref().map(|scheduler| scheduler.lock().unwrap());
    body(scheduler.is_some())
}

pub(crate) fn is_weakened() -> bool {
    WEAKENED.get()
}

pub(crate) fn effective(order: Ordering) -> Ordering {
    if is_weakened() { Relaxed } else { order }
}

/// Loom reorders a store only with the last access before it. That is often the storing thread's own load,
/// which hides another's. So each access is also a store to a word that nobody reads.
fn touch(address: usize) {
    execution(|it| it.shadows.at(address)).store(0, Relaxed);
}

/// Loom lets a `SeqCst` load pass an earlier `SeqCst` write. A fence between just those forbids it.
pub(crate) fn load(address: usize, order: Ordering) -> u64 {
    let (order, me) = (effective(order), loom::thread::current().id());
    if order == SeqCst && execution(|it| it.unfenced.extract_if(.., |id| *id == me).count() > 0) {
        loom::sync::atomic::fence(SeqCst);
    }
    touch(address);
    execution(|it| it.words.at(address)).load(order)
}

pub(crate) fn write<T: Default>(
    address: usize,
    order: Ordering,
    body: impl FnOnce(&Word, Ordering) -> T,
) -> T {
    // A lane is released on the way out of a model that has failed, when loom has stopped.
    if real::thread::panicking() {
        return T::default();
    }
    let (order, me) = (effective(order), loom::thread::current().id());
    execution(|it| it.unfenced.extend((order == SeqCst).then_some(me)));
    touch(address);
    body(&execution(|it| it.words.at(address)), order)
}

/// Records a plain write of the data that starts at `address`. The model fails if that is a race.
pub fn writes(address: usize) {
    execution(|it| it.lines.at(address)).with_mut(|_| ());
}

/// The same for a read.
pub fn reads(address: usize) {
    execution(|it| it.lines.at(address)).with(|_| ());
}
