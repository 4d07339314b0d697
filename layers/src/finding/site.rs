//! Where in the program a call was made. Only addresses are taken here: `ibvrs run` gives them names.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    slice,
};

/// Enough for our own frames, and a few of the program's.
const DEPTH: usize = 18;
/// How many of the program's are reported.
const REPORTED: usize = 5;
/// The libraries between a program and the layer.
const OURS: [&str; 4] = ["libibverbs.so", "librdmacm.so", "libefa.so", "libmlx5.so"];

/// The return addresses of a thread's innermost calls.
#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Site(Box<[usize]>);

/// A call, as a place in a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    /// The executable or the library.
    pub file: PathBuf,
    /// An address in the call's instruction, as that file has it.
    pub address: u64,
}

impl Site {
    /// This thread's.
    #[inline(always)]
    pub fn here() -> Self {
        let mut addresses = [0_usize; DEPTH];
        // SAFETY: the array has room for that many pointers.
        let count = unsafe { libc::backtrace(addresses.as_mut_ptr().cast(), DEPTH as c_int) };
        Self(addresses[..count as usize].into())
    }

    fn all_frames(&self) -> impl Iterator<Item = Frame> {
        self.0.iter().filter_map(|&address| Frame::holding(address.wrapping_sub(1)))
    }

    /// The program's frames, from the call into our libraries outwards.
    pub fn frames(&self) -> Vec<Frame> {
        let is_ours = |frame: &Frame| OURS.iter().any(|name| frame.is_in(name));
        self.all_frames().skip_while(is_ours).take(REPORTED).collect()
    }

    /// The frame that called the innermost of our libraries.
    pub(crate) fn caller(&self) -> Option<Frame> {
        let mut frames = self.all_frames();
        let own = frames.next()?.file;
        frames.find(|frame| frame.file != own)
    }
}

impl Frame {
    fn holding(address: usize) -> Option<Self> {
        type Search = (usize, Option<Frame>);

        unsafe extern "C" fn look(
            object: *mut libc::dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes an object that it holds, and `search` is the pair below.
            let (object, (wanted, found), headers, name) = unsafe {
                let object = &*object;
                let headers = slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
                (object, &mut *search.cast::<Search>(), headers, CStr::from_ptr(object.dlpi_name))
            };
            let address = (*wanted as u64).wrapping_sub(object.dlpi_addr);
            let mut loaded = headers.iter().filter(|it| it.p_type == libc::PT_LOAD);
            if loaded.any(|it| address.wrapping_sub(it.p_vaddr) < it.p_memsz) {
                *found = Some(Frame { file: OsStr::from_bytes(name.to_bytes()).into(), address });
            }
            found.is_some().into()
        }

        let mut search: Search = (address, None);
        // SAFETY: the callback is given what it expects.
        unsafe { libc::dl_iterate_phdr(Some(look), (&raw mut search).cast()) };
        let Self { file, address } = search.1?;
        // The executable has no name there.
        let file = if file.as_os_str().is_empty() {
            std::env::current_exe()
        } else {
            std::path::absolute(file)
        };
        Some(Self { file: file.ok()?, address })
    }

    /// Whether the name of its file starts so.
    pub(crate) fn is_in(&self, name: &str) -> bool {
        self.file.file_name().is_some_and(|it| it.as_bytes().starts_with(name.as_bytes()))
    }
}

impl std::fmt::Display for Frame {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}+{:#x}", self.file.file_name().unwrap_or_default().display(), self.address)
    }
}
