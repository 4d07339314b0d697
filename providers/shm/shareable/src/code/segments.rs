//! Where a mapped file's code begins and ends.
//!
//! lld lets code share its first and last page with data. Those bytes are mapped as executable, and some of
//! them would pass for a system call.

use std::{mem::offset_of, ops::Range};

use libc::{Elf64_Ehdr, Elf64_Phdr};

use crate::os::{self, Maps, Vma};

/// Room for a header and 17 entries. With more, a whole mapping counts as code.
const HEADERS: usize = 1024;

/// The mapping, without what its file's program headers show to be data at its ends.
pub fn code_in(vma: &Vma, maps: &Maps) -> Range<usize> {
    let trimmed = || {
        let first = maps.at(vma.range.start.checked_sub(vma.offset)?);
        let first = first.filter(|it| it.identity == vma.identity && it.offset == 0)?;
        let mut headers = [0; HEADERS];
        let length = os::read_memory(first.range.start, &mut headers).ok()?;
        let mapped = vma.offset..vma.offset + vma.range.len();
        let code = executable_part(&headers[..length], mapped, os::page_size())?;
        Some(vma.range.start + (code.start - vma.offset)..vma.range.start + (code.end - vma.offset))
    };
    trimmed().unwrap_or_else(|| vma.range.clone())
}

/// The one executable segment whose pages are just the `mapped` range of the file.
fn executable_part(headers: &[u8], mapped: Range<usize>, page: usize) -> Option<Range<usize>> {
    fn number<const N: usize>(bytes: &[u8], at: usize) -> Option<usize> {
        let mut word = [0; 8];
        word[..N].copy_from_slice(bytes.get(at..)?.first_chunk::<N>()?);
        Some(usize::from_le_bytes(word))
    }

    // 64 bits, little-endian.
    headers.starts_with(b"\x7fELF\x02\x01").then_some(())?;
    let count = number::<2>(headers, offset_of!(Elf64_Ehdr, e_phnum))?;
    let table = headers.get(number::<8>(headers, offset_of!(Elf64_Ehdr, e_phoff))?..)?;
    let entries = table.get(..count * size_of::<Elf64_Phdr>())?.chunks(size_of::<Elf64_Phdr>());
    let mut segments = entries.filter_map(|entry| {
        let is_code = number::<4>(entry, offset_of!(Elf64_Phdr, p_type))? == libc::PT_LOAD as usize
            && number::<4>(entry, offset_of!(Elf64_Phdr, p_flags))? & libc::PF_X as usize != 0;
        let start = number::<8>(entry, offset_of!(Elf64_Phdr, p_offset))?;
        let end = start.checked_add(number::<8>(entry, offset_of!(Elf64_Phdr, p_filesz))?)?;
        (is_code && start < mapped.end && mapped.start < end).then_some(start..end)
    });
    let only = segments.next().filter(|_| segments.next().is_none())?;
    let pages = only.start - only.start % page..only.end.checked_next_multiple_of(page)?;
    (pages == mapped).then_some(only)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(segments: &[(u32, u64, u64)]) -> Vec<u8> {
        let mut bytes = [&b"\x7fELF\x02\x01"[..], &[0; 58]].concat();
        (bytes[32], bytes[56]) = (64, segments.len() as u8);
        for &(flags, offset, size) in segments {
            let words =
                [u64::from(flags) << 32 | u64::from(libc::PT_LOAD), offset, 0, 0, size, size, 0];
            bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        }
        bytes
    }

    #[test]
    fn only_data_that_shares_a_page_with_code_is_left_out() {
        let file = headers(&[(4, 0, 0x12c0), (5, 0x12d0, 0x2000), (6, 0x32d0, 0x4000)]);
        assert_eq!(executable_part(&file, 0x1000..0x4000, 4096), Some(0x12d0..0x32d0));
        // The program has made data executable, with the code or alone.
        assert_eq!(executable_part(&file, 0x1000..0x5000, 4096), None);
        assert_eq!(executable_part(&file, 0x4000..0x5000, 4096), None);
        assert_eq!(executable_part(&file[..150], 0x1000..0x4000, 4096), None);
        let two = headers(&[(5, 0x1000, 0x10), (5, 0x1800, 0x10)]);
        assert_eq!(executable_part(&two, 0x1000..0x2000, 4096), None);
    }

    #[test]
    fn this_programs_code_is_found() {
        let (maps, own) = (Maps::open().unwrap(), code_in as *const () as usize);
        let vma = maps.at(own).unwrap();
        let code = code_in(&vma, &maps);
        assert!(code.contains(&own) && code.len() < vma.range.len(), "{code:x?}");
    }
}
