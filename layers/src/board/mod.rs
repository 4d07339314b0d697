//! A process's board: the records of its queues and regions, in a file that the user's other processes read.
//!
//! That is how the checker sees both ends of a connection on any device, and how `ibvrs top` sees anything. The
//! owner holds a lock on the file through a mapping, so it costs no descriptor and ends with the process.
//! Whoever finds a board without its lock removes it.

mod held;
mod records;
mod table;

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock, atomic::Ordering::*},
};

use ibvrs_core::{lock, log};
use nix::unistd::geteuid;

pub(crate) use self::held::Held;
pub use self::{records::*, table::*};
use crate::shared::{self, Area, Mapped, Text, U32, U64, records};

const FOLDER: &str = "/dev/shm";
/// Its last two bytes are the version of the layout.
const MAGIC: u64 = u64::from_be_bytes(*b"board:01");

records! {
    /// The start of the file.
    #[repr(align(64))]
    pub struct Header {
        magic: U64,
        /// The owner, in its own PID namespace.
        pub pid: U32,
        /// Whether it has made a memory window, whose keys are not recorded.
        pub(crate) has_windows: U32,
        /// The name of its program.
        pub command: Text<2>,
        tables: [Directory; TABLES],
    }
}

/// This process's board, or another's.
pub struct Board {
    header: Mapped<Header>,
    /// `None` if it is in private memory.
    path: Option<PathBuf>,
    areas: [[OnceLock<Area>; AREAS]; TABLES],
    /// The owner's: the length of the file, and the records that can be used again.
    writer: Mutex<(u64, [Spares; TABLES])>,
    _lock: Option<Area>,
}

fn prefix() -> String {
    format!("ibvrs-{}.board.", geteuid())
}

impl Board {
    fn new(header: Mapped<Header>, path: Option<PathBuf>, held: Option<Area>) -> Self {
        let areas = std::array::from_fn(|_| std::array::from_fn(|_| OnceLock::new()));
        let writer = Mutex::new((size_of::<Header>() as u64, Default::default()));
        Self { header, path, areas, writer, _lock: held }
    }

    /// This process's. Where no file can be had, the process still sees its own records.
    pub(crate) fn create() -> io::Result<Self> {
        let path = Path::new(FOLDER).join(format!(
            "{}{:016x}",
            prefix(),
            fastrand::u64(..) ^ shared::now()
        ));
        let publish = || {
            let file = shared::create(&path)?;
            file.lock()?;
            let header = Mapped::create(&shared::open(&path)?)?;
            let held = Area::open(&file, 0, 1)?;
            held.keep_from_children()?;
            Ok(Self::new(header, Some(path.clone()), Some(held)))
        };
        let board = publish().or_else(|error: io::Error| {
            let _ = fs::remove_file(&path);
            log::warn(format_args!(
                "other processes will not see this one's queues: {FOLDER}: {error}"
            ));
            Mapped::anonymous().map(|header| Self::new(header, None, None))
        })?;
        board.header.pid.set(std::process::id());
        board.header.command.set(&crate::process::command());
        board.header.magic.0.store(MAGIC, Release);
        Ok(board)
    }

    /// The files of this user's boards, some of which may be of processes that have ended.
    pub fn paths() -> impl Iterator<Item = PathBuf> {
        let (entries, prefix) = (fs::read_dir(FOLDER).into_iter().flatten().flatten(), prefix());
        let is_board = move |it: &fs::DirEntry| {
            it.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
        };
        entries.filter(is_board).map(|entry| entry.path())
    }

    /// The board of a running process. One of another version is an error that says so.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        let is_own = |file: &File| {
            file.metadata().is_ok_and(|it| it.is_file() && it.uid() == geteuid().as_raw())
        };
        let Some(file) = shared::open(path).ok().filter(is_own) else { return Ok(None) };
        // Its owner takes the lock before it gives the file a length.
        let is_begun = file.metadata()?.len() != 0;
        if !is_held(&file) {
            let _ = is_begun.then(|| fs::remove_file(path));
            return Ok(None);
        }
        let Ok(magic) = Area::open(&file, 0, size_of::<u64>()) else { return Ok(None) };
        match magic.records::<U64>()[0].0.load(Acquire) {
            0 => Ok(None),
            MAGIC => Ok(Some(Self::new(Mapped::open(&file)?, Some(path.to_owned()), None))),
            _ => {
                Err(io::Error::other(format!("{} is of another version of ibvrs", path.display())))
            }
        }
    }

    /// Removes the boards of processes that have ended.
    pub fn sweep() {
        Self::paths().for_each(|path| drop(Self::open(&path)));
    }

    /// Whose it is.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Its file.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Whether its process is running.
    pub fn is_alive(&self) -> bool {
        self._lock.is_some()
            || self.path().is_none_or(|path| shared::open(path).is_ok_and(|file| is_held(&file)))
    }

    pub(crate) fn withdraw(&self) {
        let _ = self.path().map(fs::remove_file);
    }

    #[inline(always)]
    fn area(&self, table: usize, area: usize, length: usize) -> Option<&Area> {
        self.areas[table].get(area)?.get().or_else(|| self.map_area(table, area, length))
    }

    #[cold]
    fn map_area(&self, table: usize, area: usize, length: usize) -> Option<&Area> {
        let offset =
            Some(self.header.tables[table].offsets[area].0.load(Acquire)).filter(|&it| it != 0)?;
        let mapped = ibvrs_core::uncancellable(|| {
            Area::open(&shared::open(self.path()?).ok()?, offset, length).ok()
        })?;
        Some(self.areas[table][area].get_or_init(|| mapped))
    }

    /// Gives the owner an area, which is private if the file cannot grow. `end` is the file's length.
    fn grow(&self, end: &mut u64, table: usize, area: usize, length: usize) -> Option<()> {
        let place = self.areas[table].get(area)?;
        if place.get().is_some() {
            return Some(());
        }
        let published =
            self.path().and_then(|path| Area::create(&shared::open(path).ok()?, *end, length).ok());
        let offset = published.as_ref().map_or(0, |_| std::mem::replace(end, *end + length as u64));
        let memory = published.or_else(|| Area::anonymous(length).ok())?;
        place.get_or_init(|| memory);
        self.header.tables[table].offsets[area].0.store(offset, Release);
        Some(())
    }

    fn writing<T>(&self, table: usize, body: impl FnOnce(&mut u64, &mut Spares) -> T) -> T {
        let (end, spares) = &mut *lock(&self.writer);
        body(end, &mut spares[table])
    }
}

fn is_held(file: &File) -> bool {
    matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
}
