//! Keeping registered pages out of forked children, on kernels that would share them.
//!
//! Before Linux 5.12, a parent that writes a pinned page after `fork` gets a new copy, and the
//! device keeps the old one. `MADV_DONTFORK` prevents that. Regions may share pages, so each page's
//! regions are counted. shm0 pins nothing in the kernel, so its regions need none of this.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    fs::DirEntry,
    ops::Range,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Counts, Doing, Errno, Error, Result, lock};
use ibvrs_devices::{copies_on_fork, is_shms, past_the_view, sysfs_root};

use crate::args::Live;

/// Set once protection is on.
static PROTECTION: OnceLock<Protection> = OnceLock::new();
/// Whether memory was registered without protection, after which it cannot be turned on.
static TOO_LATE: AtomicBool = AtomicBool::new(false);

struct Protection {
    huge_pages: bool,
    counts: Mutex<Counts>,
    /// By the address of the region's `ibv_mr`, which a C provider may have laid out.
    regions: Mutex<BTreeMap<usize, Range<usize>>>,
}

pub fn status() -> ibv_fork_status {
    match PROTECTION.get() {
        _ if !kernel_has_rdma() => IBV_FORK_UNNEEDED,
        Some(_) => IBV_FORK_ENABLED,
        None if copies_on_fork() => IBV_FORK_UNNEEDED,
        None => IBV_FORK_DISABLED,
    }
}

/// If it has not, no device can pin a page, and there is no netlink to say that `fork` is safe.
fn kernel_has_rdma() -> bool {
    static FOUND: AtomicBool = AtomicBool::new(false);
    let look = || {
        let class = sysfs_root().join("class/infiniband_verbs");
        let is_adapters = |entry: DirEntry| entry.path().is_dir() && !is_shms(&entry.path());
        [&*class, "/dev/infiniband".as_ref()].iter().any(|folder| past_the_view(folder).exists())
            || class.read_dir().into_iter().flatten().flatten().any(is_adapters)
    };
    if !FOUND.load(Relaxed) && look() {
        FOUND.store(true, Relaxed);
    }
    FOUND.load(Relaxed)
}

/// It takes effect even on a kernel without RDMA, whose modules may yet be loaded.
pub fn enable() -> Result<()> {
    if PROTECTION.get().is_none() && !copies_on_fork() {
        if TOO_LATE.load(Relaxed) {
            return Err(Error::invalid("fork protection must be on before memory is registered"));
        }
        let huge_pages = std::env::var_os("RDMAV_HUGEPAGES_SAFE").is_some();
        let (counts, regions) = Default::default();
        PROTECTION.get_or_init(|| Protection { huge_pages, counts, regions });
    }
    Ok(())
}

/// Keeps the pages of these bytes out of children, until each such call is [`release`]d.
pub fn protect(start: usize, length: usize) -> Result<()> {
    with_pages(start, length, |counts, pages, page| {
        // All of them, counted or not: a counted page may have been unmapped and mapped anew.
        let advised = advise(&pages, libc::MADV_DONTFORK);
        match advised {
            Ok(()) => counts.add(pages),
            Err(_) => counts.unused(&pages).for_each(|gap| let_fork(gap, page)),
        }
        advised.doing(format_args!("keep the {length} bytes at {start:#x} from forked children"))
    })
}

pub fn release(start: usize, length: usize) -> Result<()> {
    with_pages(start, length, |counts, pages, page| {
        counts.remove(pages).into_iter().for_each(|unused| let_fork(unused, page));
        Ok(())
    })
}

/// The protection of one region's pages, if it has any, until this is dropped.
#[derive(Default)]
pub struct DontFork(Option<Range<usize>>);

impl DontFork {
    pub fn new(start: usize, length: usize) -> Result<Self> {
        protect(start, length)?;
        Ok(Self(PROTECTION.get().map(|_| start..start.wrapping_add(length))))
    }

    /// Takes back what [`keep_for`](Self::keep_for) left with `mr`.
    pub fn of(mr: Live<ibv_mr>) -> Self {
        Self(PROTECTION.get().and_then(|on| lock(&on.regions).remove(&mr.as_ptr().addr())))
    }

    pub fn keep_for(mut self, mr: Live<ibv_mr>) {
        if let Some((on, bytes)) = PROTECTION.get().zip(self.0.take()) {
            lock(&on.regions).insert(mr.as_ptr().addr(), bytes);
        }
    }

    pub fn is_some(&self) -> bool {
        self.0.is_some()
    }
}

impl Drop for DontFork {
    fn drop(&mut self) {
        if let Some(bytes) = &self.0 {
            // It fails only for a range that could not have been protected.
            let _ = release(bytes.start, bytes.len());
        }
    }
}

fn with_pages(
    start: usize,
    length: usize,
    change: impl FnOnce(&mut Counts, Range<usize>, usize) -> Result<()>,
) -> Result<()> {
    if !kernel_has_rdma() {
        return Ok(());
    }
    let Some(protection) = PROTECTION.get() else {
        TOO_LATE.store(true, Relaxed);
        return Ok(());
    };
    if start == 0 || length == 0 {
        return Ok(());
    }
    let page = protection.huge_pages.then(|| mapped_page_size(start)).flatten();
    let page = page.unwrap_or_else(base_page_size);
    let end = start.checked_add(length).and_then(|end| end.checked_next_multiple_of(page));
    let end = end.ok_or(Error::invalid("the range wraps the address space"))?;
    let mut counts = lock(&protection.counts);
    change(&mut counts, start / page * page..end, page)
}

fn let_fork(pages: Range<usize>, page: usize) {
    // The kernel steps over holes, and reports them as ENOMEM. It stops at a mapping that refuses.
    if advise(&pages, libc::MADV_DOFORK).is_err_and(|errno| errno != Errno::ENOMEM) {
        pages.step_by(page).for_each(|at| _ = advise(&(at..at + page), libc::MADV_DOFORK));
    }
}

#[allow(unsafe_code)]
fn advise(pages: &Range<usize>, advice: c_int) -> Result<(), Errno> {
    // SAFETY: the two kinds of advice given here change nothing in this process's memory.
    Errno::result(unsafe { libc::madvise(pages.start as _, pages.len(), advice) }).map(drop)
}

#[allow(unsafe_code)]
fn base_page_size() -> usize {
    // SAFETY: it only reads a value.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The size of the pages of the mapping that holds `address`.
fn mapped_page_size(address: usize) -> Option<usize> {
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&address).then_some(())
    };
    let smaps = std::fs::read("/proc/self/smaps").ok()?;
    let smaps = String::from_utf8_lossy(&smaps);
    let mut mapping = smaps.lines().skip_while(|line| holds(line).is_none());
    let size = mapping.find_map(|line| line.strip_prefix("KernelPageSize:"))?;
    Some(size.trim_end_matches("kB").trim().parse::<usize>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stack_has_base_pages_and_null_has_none() {
        let local = 0u8;
        assert_eq!(mapped_page_size(&raw const local as usize), Some(base_page_size()));
        assert_eq!(mapped_page_size(0), None);
    }
}
