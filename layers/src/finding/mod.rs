//! What the checker says, and how that reaches the user.

mod ids;
mod job;
mod site;

use std::{
    fmt::Display,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use ibvrs_core::{Errno, PerProcess, lock, log, uncancellable};
use rustc_hash::FxHashSet;

pub use self::{ids::Id, job::*, site::*};
use crate::{Mode, check::budget, mode, mode::setting, objects, trace};

/// How many findings of one id, each with call sites of its own, a process reports. The rest are counted.
pub const MOST_OF_AN_ID: usize = 10;

static JOB: LazyLock<Option<Job>> =
    LazyLock::new(|| uncancellable(|| Job::join(setting(Mode::CHECK)?.as_ref()).ok()));

/// Maps the job's counts, while the process is sure to be able to.
pub(crate) fn prepare() {
    LazyLock::force(&JOB);
}

/// What a process has reported.
struct Said {
    /// A bit for each id.
    ids: AtomicU64,
    sites: Mutex<[FxHashSet<Vec<Site>>; Id::ALL.len()]>,
}

/// A mistake, or the cause of a failure.
#[must_use]
pub struct Finding {
    id: Id,
    message: String,
    sites: Vec<(&'static str, Site)>,
    /// The objects whose making and destruction are to be shown, and what to call each.
    objects: Vec<(&'static str, u64)>,
    is_of_this_call: bool,
}

impl Finding {
    /// One about the call that this thread is in.
    #[cold]
    pub fn new(id: Id, message: impl Display) -> Box<Self> {
        let (sites, objects) = Default::default();
        Box::new(Self { id, message: message.to_string(), sites, objects, is_of_this_call: true })
    }

    pub(crate) fn id(&self) -> Id {
        self.id
    }

    /// Puts what it is about before the message.
    pub(crate) fn of(mut self: Box<Self>, subject: impl Display) -> Box<Self> {
        self.message = format!("{subject}: {}", self.message);
        self
    }

    /// Names the object at this address, if it is known.
    pub(crate) fn about(mut self: Box<Self>, name: &'static str, address: u64) -> Box<Self> {
        self.objects.push((name, address));
        self
    }

    pub(crate) fn with_site(
        mut self: Box<Self>,
        role: &'static str,
        site: Option<&Site>,
    ) -> Box<Self> {
        self.sites.extend(site.map(|site| (role, site.clone())));
        self
    }

    /// It was not found inside a call of the program's.
    pub(crate) fn found_later(mut self: Box<Self>) -> Box<Self> {
        self.is_of_this_call = false;
        self
    }

    /// Reports it under `--check`. Under `--explain` alone it is one line, without call sites.
    pub(crate) fn explain(self: Box<Self>) {
        match mode().checks {
            true => self.report(),
            false => keeping_errno(|| {
                log::warn(format_args!("{}. Fix: {}.", self.message, self.id.fix()))
            }),
        }
    }

    /// Reports it, under `--check` only. The caller holds no lock of the layer.
    #[cold]
    pub fn report(self: Box<Self>) {
        static SAID: PerProcess<Said> = PerProcess::new();

        if !mode().checks || JOB.as_ref().is_some_and(|job| !job.note(self.id)) {
            return;
        }
        let fresh = || {
            Ok(Said { ids: 0.into(), sites: std::array::from_fn(|_| FxHashSet::default()).into() })
        };
        let Ok(said) = SAID.get_or_make(fresh) else { return };
        let bit = 1 << self.id as u32;
        let is_first = said.ids.fetch_or(bit, Relaxed) & bit == 0;
        // Telling a repeat from the same mistake elsewhere takes a walk of the stack.
        if let Some(_spending) = budget::spend().or_else(|| is_first.then(budget::overspend)) {
            keeping_errno(|| self.send_if_new(said));
        }
    }

    fn send_if_new(self, said: &Said) {
        let Self { id, message, sites, objects, is_of_this_call } = self;
        let here = is_of_this_call.then(|| ("at".to_owned(), Site::here()));
        let mut sites = Vec::from_iter(
            here.into_iter().chain(sites.into_iter().map(|(role, site)| (role.to_owned(), site))),
        );
        let mut identity = Vec::from_iter(sites.iter().map(|(_, site)| site.clone()));
        sites.extend(
            objects.into_iter().flat_map(|(name, address)| objects::history(name, address)),
        );
        if identity.is_empty() {
            identity.extend(sites.iter().map(|(_, site)| site.clone()));
        }
        let is_new = |seen: &mut FxHashSet<_>| seen.len() < MOST_OF_AN_ID && seen.insert(identity);
        if !is_new(&mut lock(&said.sites)[id as usize]) {
            return;
        }
        trace::instant(trace::Kind::Finding, id.name(), 0, 0);
        let sites = sites.into_iter().map(|(role, site)| (role, site.frames())).collect();
        let report = Report { id, pid: std::process::id(), message, sites };
        if JOB.as_ref().is_none_or(|job| job.send(&report).is_err()) {
            log::say(format_args!(
                "{}",
                report.line(|frames| frames.iter().map(Frame::to_string).collect())
            ));
        }
    }
}

/// Runs work that makes system calls, inside a call whose caller must not notice.
pub(crate) fn keeping_errno<T>(body: impl FnOnce() -> T) -> T {
    let errno = Errno::last_raw();
    let value = uncancellable(body);
    Errno::set_raw(errno);
    value
}

const _: () = assert!(Id::ALL.len() <= u64::BITS as usize);
