//! The file and the monitor, which exist while anything uses them.

use std::{
    mem,
    ops::{Deref, Range},
    sync::Arc,
};

use ibvrs_core::{Doing, Errno, Error, Keeper, Kept, Result, lock, uncancellable};

use crate::{
    file::{File, Locator},
    fork, hooks,
    monitor::Monitor,
    moving::{Caller, Mover},
    notices::NoticesPage,
    os::{self, Maps, threads, userfault::Freezer},
    process::{Locked, Process},
    ranges::EVERYTHING,
    table::{Origin, Watched},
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
    fn choose(holds_pages: bool) -> Self {
        // Without hooks `mremap` would tell. Under a limit, views would use up the program's addresses.
        let is_hidden = || {
            hooks::are_installed()
                && !hooks::is_under_valgrind()
                && os::limit(libc::RLIMIT_AS as _).is_none()
        };
        match std::env::var_os("IBVRS_SHM_DIRECT") {
            _ if !holds_pages => Self::Never,
            Some(value) if value == "0" => Self::Never,
            Some(_) => Self::Always,
            None if is_hidden() => Self::WhenUsed,
            None => Self::Never,
        }
    }
}

pub struct Session {
    pub process: &'static Process,
    pub locator: Locator,
    pub holds_pages: bool,
    pub notices: Arc<NoticesPage>,
    pub policy: Policy,
    pub can_freeze_threads: bool,
    kernel: Kept<Kernel>,
}

/// The session's descriptors, which only the keeper's thread can use.
pub struct Kernel {
    pub file: File,
    pub maps: Option<Maps>,
    pub freezer: Option<Freezer>,
    pub monitor: Option<Monitor>,
}

impl Session {
    fn new(process: &'static Process) -> Result<Self> {
        if !hooks::install() {
            fork::install_handlers();
        }
        let mut notices = None;
        // Valgrind complains of a system call that it does not know.
        let has_userfault = !hooks::is_under_valgrind();
        let kernel = Keeper::get()?.keep(|| {
            let file = File::create().doing("create the file of shared pages")?;
            let page = Arc::new(NoticesPage::map(&file.descriptor).doing("map memory")?);
            notices = Some(page.clone());
            Ok(Kernel {
                file,
                maps: Maps::open().ok(),
                freezer: has_userfault.then(|| Freezer::open().ok()).flatten(),
                monitor: has_userfault.then(|| Monitor::start(process, page)).flatten(),
            })
        })?;
        let notices = notices.expect("it was made with the file");
        let (locator, holds_pages, can_freeze_threads) =
            kernel.with(|Kernel { file, freezer, .. }| {
                (
                    file.locator,
                    file.holds_pages,
                    freezer.as_ref().is_some_and(|it| it.holds_system_calls),
                )
            });
        let policy = Policy::choose(holds_pages);
        let mut table = process.table();
        (table.notices, table.locator, table.next_event) =
            (Some(notices.clone()), Some(locator), 0);
        drop(table);
        Ok(Self { process, locator, holds_pages, notices, policy, can_freeze_threads, kernel })
    }

    /// Runs `body` on the keeper's thread, with the table locked and the kernel's events all applied.
    pub fn with<T: Send>(&self, body: impl FnOnce(&mut Locked<'_>, &Kernel) -> T + Send) -> T {
        self.kernel.with(|kernel| {
            let mut table = self.process.table();
            kernel.catch_up(&mut table);
            body(&mut table, kernel)
        })
    }

    /// Like [`with`](Self::with), and the calling thread runs none of the program's code meanwhile.
    pub fn with_mover<T: Send>(&self, body: impl FnOnce(&mut Mover<'_, '_>) -> T + Send) -> T {
        let (_signals, caller) = (threads::BlockedSignals::new(), Caller::new());
        self.with(|table, kernel| body(&mut Mover { table, kernel, session: self, caller }))
    }
}

impl Kernel {
    /// A thread that has bypassed the hooks may be waiting to report a change that others can see.
    pub fn catch_up(&self, table: &mut Locked<'_>) {
        while self.monitor.as_ref().is_some_and(|monitor| monitor.watcher.is_behind()) {
            table.apply_events(Origin::Unknown);
            threads::give_way();
        }
        table.apply_events(Origin::Unknown);
    }

    /// Sees to it that any change to these pages is noticed.
    ///
    /// Whole mappings are watched, because watching a part would split them, and then `mremap` would
    /// fail. They stay watched, so that later pins in them need no system call.
    pub fn watch(&self, table: &mut Locked<'_>, pages: &Range<usize>) -> os::Result<()> {
        table.process.wait_for_unlocked_calls();
        let Some(maps) = &self.maps else {
            return if hooks::are_installed() { Ok(()) } else { Err(Errno::EOPNOTSUPP) };
        };
        for (_, vma) in maps.within(pages) {
            table.watched.reserve()?;
            let has_userfault =
                self.monitor.as_ref().is_some_and(|it| it.watcher.watch(&vma.range).is_ok());
            // A file's mapping cannot be watched before Linux 6.7, and is seldom replaced.
            if !has_userfault
                && !hooks::are_installed()
                && (vma.is_anonymous || self.monitor.is_none())
            {
                return Err(Errno::EOPNOTSUPP);
            }
            let is_private = vma.is_private || vma.identity == self.file.locator.identity();
            table.watched.set(&vma.range, Watched { is_private, has_userfault });
        }
        Ok(())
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
        let is_last = |session: &mut Arc<Session>| {
            // Pages that cannot be restored yet need the file.
            Arc::strong_count(session) == 1
                && (process.table().unused.len() == 0 || session.with_mover(|it| it.free_unused()))
        };
        if let Some(session) = current.take_if(is_last) {
            uncancellable(|| drop(session));
            let mut table = process.table();
            table.watched.clear(&EVERYTHING);
            let notices = table.notices.take();
            drop(table);
            drop(notices);
        }
    }
}

/// Those who make cold accesses to this process's memory on behalf of one open device.
pub trait Accessors: Send + Sync {
    /// Returns once every cold access that began before the call, by a peer or by one of this
    /// process's own threads, has ended or can no longer happen.
    ///
    /// It is called on any thread: the keeper's, or one that is inside `free`. So it allocates nothing
    /// and takes no lock, and neither does an access that it may wait for.
    fn quiesce(&self);
}

/// An open device's use of the file and the monitor.
pub struct Membership {
    accessors: Arc<dyn Accessors>,
    session: SessionRef,
}

/// Makes the file and the monitor if need be. They go with the last membership, pin and buffer.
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
