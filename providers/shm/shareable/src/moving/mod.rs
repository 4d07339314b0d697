//! Moving the program's pages into the file and out again, under its feet.
//!
//! Four kinds of writer must be kept off the pages between the copy and the exchange:
//!
//! | writer | kept off by |
//! |---|---|
//! | a cold accessor | the notices, in [`Mover::exchange`] |
//! | the program's threads | a [`freeze`], or there being only one, which is waiting for us |
//! | the program's changes to the mappings | the table's lock, which the hooks take |
//! | a device | leaving pinned pages alone |

#![allow(unsafe_code)]

mod freeze;
mod restore;
mod share;

use std::{cell::OnceCell, fmt, ops::Range};

use ibvrs_core::Errno;

use crate::{
    hooks,
    kernel::Kernel,
    notices::Change,
    os::{
        self, Descriptor, Maps,
        threads::{self, Threads},
    },
    pin::Sharing,
    process::Locked,
    session::{Policy, Session},
    table::Table,
};

/// The most that is moved at once. Accesses to it wait for as long as it takes to copy.
const STEP: usize = 4 << 20;

/// The thread that asked for a move, which is asleep with its signals blocked.
#[derive(Clone, Copy)]
pub struct Caller {
    is_the_librarys: bool,
    stack: usize,
}

impl Caller {
    pub fn new() -> Self {
        let is_the_librarys = threads::caller_is_the_librarys();
        Self { is_the_librarys, stack: (&raw const is_the_librarys).addr() }
    }
}

/// Why pages stay where they are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Kind,
    Settings,
    Program,
    OnDemand,
    Futex,
    Threads,
    ProgramThread,
    Pinned,
    NoRoom,
    TooManyPieces,
    Kernel(Errno),
}

impl Refusal {
    pub fn prospect(self) -> Sharing {
        match self {
            Self::Kind | Self::Settings | Self::Program | Self::Futex => Sharing::Finished,
            Self::ProgramThread => Sharing::NeedsProgramThread,
            _ => Sharing::Later,
        }
    }
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Kernel(errno)
    }
}

/// It follows "because".
impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Kind => "they are a stack, or not private, writable and anonymous",
            Self::Settings => "they are locked, or have advice or a policy",
            Self::Program => "the program has a seccomp filter, or makes inline system calls",
            Self::OnDemand => "another open device may reach them on demand",
            Self::Futex => "a thread waits on a process-shared futex in them",
            Self::Threads | Self::ProgramThread => {
                "other threads may be writing, and userfaultfd cannot stop them"
            }
            Self::Pinned => "a device may have pinned them",
            Self::NoRoom => "other pages have their place in the file, or it cannot be mapped",
            Self::TooManyPieces => "too many ranges have been shared already",
            Self::Kernel(errno) => return write!(out, "the kernel refused: {}", errno.desc()),
        })
    }
}

type Result<T> = std::result::Result<T, Refusal>;

/// What a move needs. It is used on the worker's thread.
pub struct Mover<'a, 'table> {
    pub table: &'a mut Locked<'table>,
    pub kernel: &'a Kernel,
    pub session: &'a Session,
    pub caller: Caller,
    pub is_filtered: OnceCell<bool>,
}

impl<'a> Mover<'a, '_> {
    fn maps(&self) -> Result<&'a Maps> {
        Ok(self.kernel.maps.as_ref().ok_or(Errno::ENOENT)?)
    }

    fn is_forced(&self) -> bool {
        self.session.policy == Policy::Always
    }

    /// Whether a seccomp filter may kill for making a child, and the user has not taken that risk.
    fn may_be_killed(&self) -> bool {
        !self.is_forced() && *self.is_filtered.get_or_init(threads::is_filtered)
    }

    /// Whether any of the process's pages may be pinned, for when the kernel cannot say which are. It
    /// counts neither asynchronous direct I/O nor the buffers of a privileged io_uring, and counts what VFIO
    /// has pinned as locked.
    fn may_have_pins(&self) -> bool {
        let has_vfio = || Descriptor::open(format_args!("/dev/vfio"), libc::O_PATH).is_ok();
        threads::status("VmPin:") != Some(0)
            || self.maps().map_or(true, Maps::has_asynchronous_io)
            || has_vfio() && threads::status("VmLck:") != Some(0)
    }

    /// Whether no thread of the program's is running.
    fn is_alone(&self, threads: &Threads) -> Result<()> {
        match threads.of_the_program() {
            Some(0) => Ok(()),
            Some(_) if self.caller.is_the_librarys => Err(Refusal::ProgramThread),
            Some(_) => Ok(()),
            None => Err(Refusal::Threads),
        }
    }

    /// Runs `body`, which replaces the mapping of `pages`, while no cold access to them is in progress.
    ///
    /// `has_accessors` is false if there can be none.
    fn exchange(
        &mut self,
        pages: &Range<usize>,
        has_accessors: bool,
        mut body: impl FnMut(&mut Table) -> Result<()>,
    ) -> Result<()> {
        self.table.pieces.reserve()?;
        // The freezer needs the pages, and a mapping can have only one userfaultfd.
        self.kernel.suspend(self.table, pages);
        let events = self.table.next_event;
        self.kernel.catch_up(self.table);
        let outcome = if self.table.next_event != events {
            Err(Errno::EAGAIN.into())
        } else if has_accessors {
            self.exclude_accessors(pages, &mut body)
        } else {
            body(self.table)
        };
        self.kernel.resume(self.table, pages);
        outcome
    }

    /// Peers wait while `body` runs, so it must end even if this process is stopped. Until it begins, a
    /// peer that finds us stopped calls the move off, and we start again when we are continued.
    fn exclude_accessors(
        &mut self,
        pages: &Range<usize>,
        body: &mut impl FnMut(&mut Table) -> Result<()>,
    ) -> Result<()> {
        let may_be_killed = self.may_be_killed();
        loop {
            let announcement = self.kernel.notices.announce(Change::Preparing, [pages, &(0..0)]);
            self.table.process.quiesce();
            let mut outcome = Some(Err(Errno::ECHILD.into()));
            let mut run = || {
                outcome = announcement.commit().then(|| body(self.table));
                announcement.end();
            };
            // Valgrind would fork, and a filter may kill for the call. Without a child, a stop in the
            // next millisecond delays the peers.
            if hooks::is_under_valgrind() || may_be_killed || os::run_unstoppable(&mut run).is_err()
            {
                run();
            }
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }
}
