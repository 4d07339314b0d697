//! What the kernel says of this process's mappings.

use std::{
    ffi::c_int,
    iter, mem,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use ibvrs_core::Errno;
use linux_raw_sys::general::{procmap_query, procmap_query_flags::*};

use super::{
    Descriptor, Result, address_of,
    descriptor::{hexadecimal, words},
};
use crate::ranges::common;

const PROCMAP_QUERY: u32 = libc::_IOWR::<procmap_query>(b'f' as u32, 17) as u32;

/// One of the kernel's mappings, as it was a moment ago.
#[derive(Clone)]
pub struct Vma {
    pub range: Range<usize>,
    pub protection: c_int,
    pub is_private: bool,
    /// Private memory with no file, other than the main thread's stack and the kernel's own pages.
    pub is_anonymous: bool,
    /// Whether it is of some process's file of shared pages.
    pub is_shareable: bool,
    is_ring: bool,
    /// The file's device and inode.
    pub identity: [u64; 2],
    pub offset: usize,
}

impl Vma {
    fn new(
        range: Range<usize>,
        rights: [bool; 4],
        identity: [u64; 2],
        offset: usize,
        name: &[u8],
    ) -> Self {
        let bits = [libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC];
        let protection = iter::zip(bits, rights).map(|(bit, set)| if set { bit } else { 0 }).sum();
        let is_plain =
            name.is_empty() || name.starts_with(b"[heap]") || name.starts_with(b"[anon:");
        let is_ring = name.starts_with(b"anon_inode:[io_uring]") || name.starts_with(b"/[aio]");
        let is_shareable = name.starts_with(b"/memfd:ibvrs-shareable");
        let is_private = !rights[3];
        let is_anonymous = is_private && is_plain && identity[1] == 0;
        Self {
            range,
            protection,
            is_private,
            is_anonymous,
            is_shareable,
            is_ring,
            identity,
            offset,
        }
    }

    pub fn has_file(&self) -> bool {
        self.identity[1] != 0
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut words = words(line);
        let (start, end) = words.next()?.split_once('-')?;
        let (rights, offset) = (words.next()?, hexadecimal(words.next()?)?);
        let (major, minor) = words.next()?.split_once(':')?;
        let device = libc::makedev(hexadecimal(major)? as u32, hexadecimal(minor)? as u32);
        Some(Self::new(
            hexadecimal(start)?..hexadecimal(end)?,
            ['r', 'w', 'x', 's'].map(|right| rights.contains(right)),
            [device, words.next()?.parse().ok()?],
            offset,
            words.next().unwrap_or_default().as_bytes(),
        ))
    }
}

/// With how many shared mappings the last search for a ring looked at.
pub struct Maps(Descriptor, AtomicUsize);

impl Maps {
    pub fn open() -> Result<Self> {
        // `/proc/self` is empty once the main thread has exited.
        Descriptor::open(format_args!("/proc/thread-self/maps"), libc::O_RDONLY)
            .map(|file| Self(file, 0.into()))
    }

    /// Runs `body` on them, even if the program has used up its descriptors.
    pub fn with<T>(mut body: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        let mut outcome = Err(Errno::ENOMEM);
        let mut run = || Self::open().map(|maps| outcome = body(&maps));
        if run() == Err(Errno::EMFILE) {
            let _ = super::with_spare_descriptor(&mut || _ = run());
        }
        outcome
    }

    /// The mapping that holds `address`.
    pub fn at(&self, address: usize) -> Option<Vma> {
        self.at_or_after(address).filter(|vma| vma.range.contains(&address))
    }

    /// The mappings that hold any of `range`, each with the part that it holds.
    pub fn within(&self, range: &Range<usize>) -> impl Iterator<Item = (Range<usize>, Vma)> {
        let mut rest = range.clone();
        iter::from_fn(move || {
            let vma = (!rest.is_empty()).then(|| self.at_or_after(rest.start))??;
            let part = common(&vma.range, &rest)?;
            rest.start = part.end;
            Some((part, vma))
        })
    }

    pub fn executable(&self) -> impl Iterator<Item = Vma> {
        // The text also lists the kernel's page of `vsyscall`.
        let is_code =
            |vma: &Vma| vma.protection & libc::PROT_EXEC != 0 && vma.range.start >> 63 == 0;
        let from =
            move |address| self.search(address, PROCMAP_QUERY_VMA_EXECUTABLE as u64, is_code);
        iter::successors(from(0), move |last| from(last.range.end))
    }

    fn at_or_after(&self, address: usize) -> Option<Vma> {
        self.search(address, 0, |_| true)
    }

    /// The first mapping from `address` on that has these flags of the query. Before Linux 6.11 the text
    /// must be read, and it is the first that passes `test`.
    fn search(&self, address: usize, flags: u64, test: impl Fn(&Vma) -> bool) -> Option<Vma> {
        // Only a file's name is longer, and that is not needed.
        let answer = match self.query(address, flags, &mut [0; 96]) {
            Err(Errno::ENAMETOOLONG) => self.query(address, flags, &mut []),
            answer => answer,
        };
        let passes = |vma: &Vma| vma.range.end > address && test(vma);
        match answer {
            Ok(vma) => Some(vma),
            Err(Errno::ENOENT) => None,
            Err(_) => self.0.find_line(|line| Vma::parse(line).filter(passes)).ok()?,
        }
    }

    fn query(&self, address: usize, flags: u64, name: &mut [u8]) -> Result<Vma> {
        let mut query = procmap_query {
            size: size_of::<procmap_query>() as u64,
            query_flags: PROCMAP_QUERY_COVERING_OR_NEXT_VMA as u64 | flags,
            query_addr: address as u64,
            vma_name_size: name.len() as u32,
            vma_name_addr: if name.is_empty() { 0 } else { address_of(name.as_mut_ptr()) as u64 },
            // SAFETY: it is all integers.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the request takes this struct, and the name has that length.
        unsafe { self.0.ioctl(PROCMAP_QUERY, &raw mut query) }?;
        let rights = [
            PROCMAP_QUERY_VMA_READABLE,
            PROCMAP_QUERY_VMA_WRITABLE,
            PROCMAP_QUERY_VMA_EXECUTABLE,
            PROCMAP_QUERY_VMA_SHARED,
        ];
        Ok(Vma::new(
            query.vma_start as usize..query.vma_end as usize,
            rights.map(|right| query.vma_flags & right as u64 != 0),
            [libc::makedev(query.dev_major, query.dev_minor), query.inode],
            query.vma_offset as usize,
            &name[..query.vma_name_size as usize],
        ))
    }

    /// Whether the process has a ring of io_uring or AIO. It looks at each shared, writable mapping.
    pub fn has_asynchronous_io(&self) -> bool {
        const SHARED_WRITABLE: u64 =
            PROCMAP_QUERY_VMA_SHARED as u64 | PROCMAP_QUERY_VMA_WRITABLE as u64;

        let mut address = 0;
        self.1.store(0, Relaxed);
        while let Some(vma) = self.search(address, SHARED_WRITABLE, |vma| vma.is_ring) {
            if vma.is_ring {
                return true;
            }
            address = vma.range.end;
            self.1.fetch_add(1, Relaxed);
        }
        false
    }

    /// How many mappings that looked at the last time.
    pub fn cost_of_search(&self) -> usize {
        self.1.load(Relaxed)
    }

    /// Reports each of every private mapping's `VmFlags`, with its protection key. It is slow, since
    /// the kernel walks every page table for it.
    pub fn for_each_private_flag(mut report: impl FnMut(&Range<usize>, &str, usize)) -> Result<()> {
        let smaps = Descriptor::open(format_args!("/proc/thread-self/smaps"), libc::O_RDONLY)?;
        let (mut range, mut key) = (None, 0);
        let outcome = smaps.find_line(|line| {
            let mut words = words(line);
            match words.next()? {
                "ProtectionKey:" => key = words.next()?.parse().ok()?,
                "VmFlags:" => {
                    range.as_ref().map(|it| words.for_each(|flag| report(it, flag, key)))?
                }
                _ => range = Vma::parse(line).map(|vma| vma.is_private.then_some(vma.range))?,
            }
            None::<()>
        });
        outcome.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::Mapping;

    #[test]
    fn the_text_and_the_query_agree() {
        let (maps, memory) = (Maps::open().unwrap(), Mapping::anonymous(1).unwrap());
        let code = Maps::open as *const () as usize;
        for (address, is_anonymous) in [(memory.range().start, true), (code, false)] {
            let holds = |vma: &Vma| vma.range.contains(&address);
            let parsed = maps.0.find_line(|line| Vma::parse(line).filter(holds)).unwrap().unwrap();
            let facts = |vma: Vma| (vma.protection, vma.is_private, vma.is_anonymous, vma.identity);
            assert_eq!(parsed.is_anonymous, is_anonymous);
            assert_eq!(facts(parsed), facts(maps.at(address).unwrap()));
        }
    }
}
