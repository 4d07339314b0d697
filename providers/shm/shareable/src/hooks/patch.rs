//! Finding the C library's system call instructions, and diverting them.

use std::{
    ffi::{CStr, c_long, c_void},
    mem,
    ops::Range,
    ptr, slice,
};

use arrayvec::ArrayVec;

use super::processor::{self, STUB_SIZE};
use crate::os::{self, Mapping, syscall};

/// The names that a function may have, and the call that it makes. `syscall` makes any.
const FUNCTIONS: [(&[&CStr], Option<c_long>); 14] = [
    (&[c"syscall"], None),
    (&[c"munmap"], Some(libc::SYS_munmap)),
    (&[c"mmap"], Some(libc::SYS_mmap)),
    (&[c"mremap"], Some(libc::SYS_mremap)),
    (&[c"madvise"], Some(libc::SYS_madvise)),
    (&[c"process_madvise"], Some(libc::SYS_process_madvise)),
    (&[c"mprotect"], Some(libc::SYS_mprotect)),
    (&[c"pkey_mprotect"], Some(libc::SYS_pkey_mprotect)),
    (&[c"mlockall"], Some(libc::SYS_mlockall)),
    (&[c"brk"], Some(libc::SYS_brk)),
    (&[c"shmat"], Some(libc::SYS_shmat)),
    (&[c"shmdt"], Some(libc::SYS_shmdt)),
    (&[c"clone"], Some(libc::SYS_clone)),
    (&[c"_Fork", c"fork"], Some(libc::SYS_clone)),
];

type Sites = ArrayVec<usize, 32>;

/// Where the hooks are.
#[derive(Clone, Copy, Default)]
pub struct Patches {
    pub first_site: usize,
    pub stubs: usize,
}

/// It is all or nothing, so a C library whose code is unfamiliar is left alone. So is one that another
/// copy of this crate has patched.
pub fn install() -> Option<Patches> {
    let sites = find_sites()?;
    Some(Patches { first_site: sites[0], stubs: divert(&sites).ok()? })
}

fn find_sites() -> Option<Sites> {
    // SAFETY: it loads nothing. The handle leads to the library's own functions, past any wrapper.
    let library =
        unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if library.is_null() {
        return None;
    }
    let mut sites = Sites::new();
    for (names, number) in FUNCTIONS {
        let code = match names.iter().find_map(|name| code_of(library, name)) {
            // It came with glibc 2.36.
            None if number == Some(libc::SYS_process_madvise) => continue,
            code => code?,
        };
        let is_hooked_by_another =
            number.is_some_and(|it| it != libc::SYS_clone) && processor::starts_with_jump(code);
        if !is_hooked_by_another {
            let before = sites.len();
            for offset in processor::sites(code, number) {
                sites.try_push(code.as_ptr().expose_provenance() + offset).ok()?;
            }
            (sites.len() > before).then_some(())?;
        }
    }
    Some(sites)
}

fn code_of(library: *mut c_void, name: &CStr) -> Option<&'static [u8]> {
    const RTLD_DL_SYMENT: i32 = 1;

    // SAFETY: the calls get what they take, and the symbol's size is that of its code, which stays mapped.
    unsafe {
        let start = libc::dlsym(library, name.as_ptr());
        let (mut info, mut symbol) = (mem::zeroed(), ptr::null_mut());
        libc::dladdr1(start, &raw mut info, &raw mut symbol, RTLD_DL_SYMENT);
        let size = symbol.cast::<libc::Elf64_Sym>().as_ref()?.st_size;
        Some(slice::from_raw_parts(start.cast(), size as usize))
    }
}

/// Returns the address of the stubs.
fn divert(sites: &[usize]) -> os::Result<usize> {
    const DISCARD_TRANSLATIONS: usize = 0x1002;

    let mut stubs = map_near(sites[0])?;
    let first = stubs.range().start;
    // SAFETY: the mapping is new, and each site is an instruction that `processor` has recognized.
    unsafe {
        for (&site, stub) in sites.iter().zip(stubs.bytes().as_chunks_mut().0) {
            *stub = processor::stub(site, os::address_of(stub));
        }
    }
    stubs.protect(libc::PROT_READ | libc::PROT_EXEC)?;
    let text = |&site: &usize| os::pages_touching(site, size_of::<u64>());
    let outcome = sites.iter().try_for_each(|site| protect(&text(site), libc::PROT_WRITE));
    if outcome.is_ok() {
        stay_loaded();
        stubs.leak();
        for (index, &site) in sites.iter().enumerate() {
            // SAFETY: the code is writable, and the stub does all that the instruction did.
            unsafe { processor::jump(site, first + index * STUB_SIZE) };
            processor::ask_valgrind([DISCARD_TRANSLATIONS, site, size_of::<u64>(), 0, 0, 0]);
        }
    }
    sites.iter().for_each(|site| _ = protect(&text(site), 0));
    outcome.map(|()| first)
}

/// Other threads may be running the code, so it stays executable.
fn protect(text: &Range<usize>, more: i32) -> os::Result<()> {
    let protection = (libc::PROT_READ | libc::PROT_EXEC | more) as usize;
    // SAFETY: it takes away no right that code has.
    unsafe { syscall(libc::SYS_mprotect, [text.start, text.len(), protection]) }.map(drop)
}

/// A page that a jump from around `address` can reach.
fn map_near(address: usize) -> os::Result<Mapping> {
    const TRIES: usize = 64;

    let is_near = |page: &Mapping| page.range().start.abs_diff(address) < processor::REACH;
    let hints = (1..TRIES).map(|step| step * (processor::REACH / TRIES));
    let hints = hints.flat_map(|distance| [address.wrapping_sub(distance), address + distance]);
    let anywhere = Mapping::for_the_program(1).ok().filter(is_near);
    anywhere
        .or_else(|| {
            hints.into_iter().find_map(|at| Mapping::anonymous_at(&os::pages_touching(at, 1)).ok())
        })
        .ok_or(ibvrs_core::Errno::ENOMEM)
}

/// The C library is about to point into whichever object this code was linked into.
fn stay_loaded() {
    // SAFETY: it loads nothing. In an executable it fails, and is not needed.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        if libc::dladdr(stay_loaded as *const c_void, &raw mut info) != 0 {
            libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
            libc::dlerror();
        }
    }
}
