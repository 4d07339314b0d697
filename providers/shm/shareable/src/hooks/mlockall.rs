//! `mlockall`, which would fill the whole of every view, and count it against the program's limit.

use ibvrs_core::Errno;

use super::calls::Call;
use crate::{
    os::{self, Maps, Result, Vma, syscall},
    process::Process,
    ranges::EVERYTHING,
};

pub fn mlockall(process: &'static Process, call: &Call) -> Result<usize> {
    let (table, flags) = (process.table(), call.arguments[0]);
    let is_view = |vma: &Vma| vma.is_shareable && !table.pieces.overlaps(&vma.range);
    let has_windows = |maps: &Maps| {
        maps.within(&EVERYTHING).any(|(pages, vma)| is_view(&vma) && pages.len() > os::page_size())
    };
    let Some(maps) = Maps::open().ok().filter(has_windows) else { return call.make() };

    // This fills nothing, and leaves it to the kernel to judge the flags and the caller's privilege.
    let [current, on_fault] = [libc::MCL_CURRENT, libc::MCL_ONFAULT].map(|flag| flag as usize);
    if let Err(errno) = call.with([flags | on_fault]).make() {
        let programs = maps.within(&EVERYTHING).filter(|(_, vma)| !is_view(vma));
        let needed = programs.map(|(pages, _)| pages.len() as u64).sum::<u64>();
        if errno != Errno::ENOMEM || os::limit(libc::RLIMIT_MEMLOCK as _) < Some(needed) {
            return Err(errno);
        }
    }
    for (pages, vma) in maps.within(&EVERYTHING) {
        let number = if is_view(&vma) { libc::SYS_munlock } else { libc::SYS_mlock2 };
        let how = if flags & on_fault != 0 { libc::MLOCK_ONFAULT as usize } else { 0 };
        // SAFETY: it changes no byte. Like the kernel, we pass over what cannot be filled.
        let _ = unsafe { syscall(number, [pages.start, pages.len(), how]) };
    }
    if flags & libc::MCL_FUTURE as usize != 0 {
        call.with([flags & !current]).make()
    } else {
        Ok(0)
    }
}
