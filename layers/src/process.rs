//! What the layers keep for a whole process.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use ibvrs_core::{Doing, PerProcess, Result, generation, lock};
use ibvrs_shareable::Watch;
use rustc_hash::FxHashMap;

use crate::{
    Mode,
    board::{Board, locate},
    check::{InFlight, Sleepers, watchdog},
    finding, mode, objects,
};

static PROCESS: PerProcess<&'static Process> = PerProcess::new();

/// It is never freed. A forked child leaves its parent's alone.
pub struct Process {
    pub board: Arc<Board>,
    pub mode: Mode,
    pub generation: u32,
    pub pid: u32,
    /// The watchdog's clock. A record's 0 is long ago.
    pub tick: AtomicU32,
    /// How many contexts have been opened.
    pub contexts: AtomicU32,
    /// The work of each queue, by the index of its record, in chunks like the board's.
    in_flight: [OnceLock<Box<[InFlight]>>; 20],
    /// By the index of the region's first key.
    pub watches: Mutex<FxHashMap<u32, Watch>>,
    pub sleepers: Sleepers,
    /// The boards of other processes, as of the last survey.
    others: Mutex<Vec<Arc<Board>>>,
}

impl Process {
    pub fn get() -> Result<&'static Self> {
        let make = || {
            finding::prepare();
            Board::sweep();
            let (contexts, in_flight, watches, sleepers, others) = Default::default();
            let board = Board::create().doing("map memory")?.into();
            let (mode, generation, pid, tick) =
                (mode(), generation(), std::process::id(), (watchdog::PATIENCE + 1).into());
            let process = Self {
                board,
                mode,
                generation,
                pid,
                tick,
                contexts,
                in_flight,
                watches,
                sleepers,
                others,
            };
            let process = &*Box::leak(Box::new(process));
            if mode.explains {
                watchdog::start(process);
            }
            Ok(process)
        };
        PROCESS.get_or_make(make).copied()
    }

    #[inline(always)]
    pub fn now(&self) -> u32 {
        self.tick.load(Relaxed)
    }

    #[inline(always)]
    pub fn in_flight(&self, index: u32) -> &InFlight {
        let (chunk, place, length) = locate(index);
        &self.in_flight[chunk].get_or_init(|| (0..length).map(|_| InFlight::default()).collect())
            [place]
    }

    /// What `look` finds on the first board that has it, beginning with ours. Processes that have started since
    /// the last survey are looked for only if that fails.
    pub fn search<T>(&self, look: impl Fn(&Arc<Board>) -> Option<T>) -> Option<T> {
        look(&self.board).or_else(|| {
            let mut others = lock(&self.others);
            others.iter().find_map(&look).or_else(|| {
                let known = self.survey(&mut others);
                others[known..].iter().find_map(&look)
            })
        })
    }

    /// Drops the boards that have been removed, and adds the new ones. Returns where those begin.
    fn survey(&self, others: &mut Vec<Arc<Board>>) -> usize {
        let mut paths = std::collections::BTreeSet::from_iter(Board::paths());
        self.board.path().map(|own| paths.remove(own));
        others.retain(|board| board.path().is_some_and(|path| paths.remove(path)));
        let known = others.len();
        others
            .extend(paths.iter().filter_map(|path| Board::open(path).ok().flatten()).map(Arc::new));
        known
    }
}

/// The name of this process's program.
pub fn command() -> String {
    let name = std::fs::read("/proc/self/comm").unwrap_or_default();
    String::from_utf8_lossy(name.trim_ascii_end()).into_owned()
}

/// For a library's destructor, which runs after those of the program and of its other libraries.
pub extern "C" fn at_exit() {
    objects::report_leaks(None);
    PROCESS.get().inspect(|process| process.board.withdraw());
}
