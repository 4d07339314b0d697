//! The file and the two threads, which exist while anything uses them.

use std::{mem, ops::Deref, sync::Arc};

use ibvrs_core::{Errno, Error, Result, lock, uncancellable};

use crate::{
    code,
    file::Locator,
    fork, hooks,
    kernel::Kernel,
    moving::{Caller, Mover},
    notices::NoticesPage,
    os::Worker,
    process::{Locked, Process},
    ranges::EVERYTHING,
    view::Windows,
};

/// When the program's own pages are shared.
#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    Never,
    /// When the provider asks, if the program cannot tell.
    WhenUsed,
    /// When they are registered.
    Always,
}

impl Policy {
    /// What `IBVRS_SHM_DIRECT` asks for, if anything.
    fn from_env() -> Result<Option<Self>> {
        let value = std::env::var_os("IBVRS_SHM_DIRECT").unwrap_or_default();
        match value.as_encoded_bytes().trim_ascii() {
            b"" => Ok(None),
            b"0" => Ok(Some(Self::Never)),
            b"1" => Ok(Some(Self::Always)),
            _ => Err(Error::invalid(format!("IBVRS_SHM_DIRECT is {value:?}, not 0 or 1"))),
        }
    }

    fn choose(asked: Option<Self>, kernel: &Kernel) -> Self {
        // Without hooks, `mremap` would tell.
        let is_hidden = hooks::are_installed() && !hooks::is_under_valgrind();
        // Only taking the pages away shows that no device and no other process is writing to them.
        let is_exact = kernel.freezer.as_ref().is_some_and(|freezer| freezer.can_take);
        match asked {
            _ if kernel.file.span.is_empty() => Self::Never,
            Some(policy) => policy,
            None if is_exact && is_hidden => Self::WhenUsed,
            None => Self::Never,
        }
    }
}

pub struct Session {
    pub process: &'static Process,
    pub locator: Locator,
    pub holds_pages: bool,
    pub notices: Arc<NoticesPage>,
    pub windows: Arc<Windows>,
    pub policy: Policy,
    /// Whether pages can be shared while the program's threads run.
    pub can_freeze_threads: bool,
}

impl Session {
    fn new(process: &'static Process) -> Result<Self> {
        let asked = Policy::from_env()?;
        ibvrs_core::declare_root(process);
        if !hooks::install() {
            fork::install_handlers();
        }
        let worker = Arc::new(Worker::start("shm0-pages", || Kernel::open(process))?);
        let policy = worker.with(|kernel| Policy::choose(asked, kernel));
        let session = worker.with(|Kernel { file, notices, windows, freezer, .. }| Self {
            process,
            locator: file.locator,
            holds_pages: !file.span.is_empty(),
            windows: windows.clone(),
            notices: notices.clone(),
            policy,
            can_freeze_threads: freezer.as_ref().is_some_and(|it| it.holds_system_calls),
        });
        if policy == Policy::WhenUsed {
            code::prepare();
        }
        let mut table = process.table();
        table.notices = Some(session.notices.clone());
        (table.locator, table.worker, table.next_event) = (Some(session.locator), Some(worker), 0);
        Ok(session)
    }

    /// Runs `body` on the worker's thread, with the table locked.
    pub fn with<T: Send>(&self, body: impl FnOnce(&mut Locked<'_>, &Kernel) -> T + Send) -> T {
        self.process.table().with_kernel(body).expect("a session has a worker")
    }

    /// [`with`](Self::with), for moving pages.
    pub fn with_mover<T: Send>(&self, body: impl FnOnce(&mut Mover<'_, '_>) -> T + Send) -> T {
        self.process.let_others_lock();
        let caller = Caller::new();
        self.with(|table, kernel| {
            body(&mut Mover {
                table,
                kernel,
                session: self,
                caller,
                is_filtered: Default::default(),
            })
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut table = self.process.table();
        table.with_kernel(|table, kernel| {
            kernel.suspend(table, &EVERYTHING);
            table.watched.clear(&EVERYTHING);
            table.laps.clear(&EVERYTHING);
        });
        let worker = table.worker.take();
        drop(table);
        uncancellable(|| drop(worker));
        // The monitor has ended, so no more events need the notices. Our own reference is the last.
        let mut table = self.process.table();
        (table.notices, table.locator) = (None, None);
    }
}

impl Process {
    /// The session, if there is one.
    pub fn session(&self) -> Option<SessionRef> {
        lock(&self.session).clone().map(|session| SessionRef(Some(session)))
    }
}

/// Keeps the session alive. In a child, which has a session of its own, it does nothing.
pub struct SessionRef(Option<Arc<Session>>);

impl SessionRef {
    pub fn get() -> Result<Self> {
        let process = Process::get()?;
        let mut current = lock(&process.session);
        if current.is_none() {
            *current = Some(Arc::new(uncancellable(|| Session::new(process))?));
        }
        Ok(Self(current.clone()))
    }

    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }
}

impl Deref for SessionRef {
    type Target = Session;

    fn deref(&self) -> &Session {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl Drop for SessionRef {
    fn drop(&mut self) {
        if self.is_inherited() {
            return mem::forget(self.0.take());
        }
        let process = self.process;
        let mut current = lock(&process.session);
        self.0 = None;
        // Pages that cannot be restored yet need the file.
        let is_idle = |session: &Session| {
            process.table().unused.len() == 0
                || session.with_mover(|it| it.free_unused(&EVERYTHING))
        };
        current.take_if(|session| Arc::strong_count(session) == 1 && is_idle(session));
    }
}

/// Those who make cold accesses to this process's memory on behalf of one open device.
pub trait Accessors: Send + Sync {
    /// Returns once every cold access that began before the call, by a peer or by one of this
    /// process's own threads, has ended or can no longer happen.
    ///
    /// It is called on any thread, even one that is inside `free`. So it allocates nothing
    /// and takes no lock, and neither does an access that it may wait for.
    fn quiesce(&self);
}

/// An open device's use of the file and its threads.
pub struct Membership {
    accessors: Arc<dyn Accessors>,
    session: SessionRef,
}

/// Makes the file and its threads if need be. They go with the last membership, pin and buffer.
pub fn join(accessors: Arc<dyn Accessors>) -> Result<Membership> {
    let session = SessionRef::get()?;
    let all = &session.process.accessors;
    // The list must grow outside its lock.
    let mut spare = Vec::new();
    loop {
        let mut all = lock(all);
        if all.len() < spare.capacity() {
            spare.append(&mut all);
            spare.push(accessors.clone());
            mem::swap(&mut *all, &mut spare);
            break;
        }
        let needed = all.len() + 1;
        drop(all);
        spare.try_reserve(needed).map_err(|_| Error::new(Errno::ENOMEM, "out of memory"))?;
    }
    Ok(Membership { accessors, session })
}

impl Membership {
    /// What a [`View`](crate::View) of this process is opened with.
    pub fn locator(&self) -> Locator {
        self.session.locator
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if !self.session.is_inherited() {
            let mut all = lock(&self.session.process.accessors);
            let index = all.iter().position(|other| Arc::ptr_eq(other, &self.accessors));
            // This frees nothing, since we have another reference.
            index.map(|index| all.swap_remove(index));
        }
    }
}
