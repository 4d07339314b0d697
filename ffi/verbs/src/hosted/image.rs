//! What a provider's own library shows of its layouts, with no call into it.
//!
//! Its table of verbs is a constant among its data. Verbs are in the order of their names, so each
//! one that a release or a fork adds moves those after it, and the pattern of set and empty slots
//! fits hardly any table but the one that it was compiled for. Its imports give an earliest release.

use std::{
    ffi::{CStr, c_int, c_void},
    mem::offset_of,
    ops::Range,
    slice,
    sync::atomic::{AtomicPtr, Ordering::Release},
};

use ibvrs_abi::private::{Layout, verbs_context_ops};
use libc::{Elf64_Phdr, Elf64_Rela, PF_W, PF_X, PT_DYNAMIC, PT_LOAD};

macro_rules! ops {
    ($($op:ident)*) => { [$(offset_of!(verbs_context_ops, $op)),*] };
}

/// What every provider has in its main table. Some keep the data path in a second one.
const ALWAYS: [usize; 9] = ops! {
    alloc_pd dealloc_pd reg_mr dereg_mr create_cq create_qp free_context query_device_ex query_port
};

/// A table has both verbs of each pair, or neither.
#[rustfmt::skip]
const PAIRS: [[usize; 2]; 12] = [
    ops!(alloc_dm free_dm), ops!(alloc_mw dealloc_mw), ops!(alloc_td dealloc_td),
    ops!(attach_mcast detach_mcast), ops!(create_ah destroy_ah),
    ops!(create_counters destroy_counters), ops!(create_flow destroy_flow),
    ops!(create_rwq_ind_table destroy_rwq_ind_table), ops!(create_wq destroy_wq),
    ops!(import_mr unimport_mr), ops!(import_pd unimport_pd), ops!(open_xrcd close_xrcd),
];

/// Functions that came without a new ABI number, each with the release that brought it.
const SINCE: [(&str, u32); 5] = [
    ("__verbs_log", 37),
    ("ibv_wr_opcode_str", 49),
    ("ibv_cmd_create_cq_ex2", 53),
    ("ibv_cmd_export_dmabuf_fd", 62),
    ("ibv_cmd_query_port_speed", 62),
];

/// What a word of data could be in a table of verbs.
#[derive(Clone, Copy, PartialEq)]
enum Word {
    Null,
    OwnFunction,
    /// Such as `ibv_cmd_poll_cq`.
    OtherFunction,
    NoSlot,
}

/// A provider's library, as the dynamic loader has mapped it.
#[derive(Default)]
pub struct Image {
    data: Vec<Word>,
    /// The string table of its dynamic symbols.
    names: &'static [u8],
}

impl Image {
    /// The image that holds `address`.
    ///
    /// # Safety
    ///
    /// It is never unloaded.
    pub unsafe fn holding(address: *const c_void) -> Self {
        let objects = Object::all();
        let holds = |it: &&Object| it.segments(PT_LOAD, 0).any(|it| it.contains(&address.addr()));
        let Some(own) = objects.iter().find(holds) else { return Self::default() };
        let own_code = Vec::from_iter(own.segments(PT_LOAD, PF_X));
        let all_code = Vec::from_iter(objects.iter().flat_map(|it| it.segments(PT_LOAD, PF_X)));
        // SAFETY: the caller keeps the object mapped.
        let (names, stubs) = unsafe { (own.names(), own.stubs()) };

        let classify = |place: usize| {
            // SAFETY: the place is aligned, and in a segment of the object. Another thread may be
            // writing it, but then it is no constant, and any value will do.
            let value = unsafe { (place as *const usize).read_volatile() };
            let within = |code: &[Range<usize>]| code.iter().any(|it| it.contains(&value));
            match value {
                _ if stubs.contains(&place) => Word::NoSlot,
                0 => Word::Null,
                _ if within(&own_code) => Word::OwnFunction,
                _ if within(&all_code) => Word::OtherFunction,
                _ => Word::NoSlot,
            }
        };
        let words = |it: Range<usize>| {
            let places = (it.start.div_ceil(WORD)..it.end / WORD).map(|index| index * WORD);
            places.map(classify).chain([Word::NoSlot])
        };
        Self { data: own.segments(PT_LOAD, PF_W).flat_map(words).collect(), names }
    }

    /// Whether it could have been built with these layouts.
    pub fn fits(&self, row: &Layout) -> bool {
        self.has_table(row)
            && SINCE.iter().all(|&(name, since)| since <= row.last || !self.has(name))
    }

    /// Whether it imports or exports this symbol.
    pub fn has(&self, symbol: &str) -> bool {
        self.names.split(|&byte| byte == 0).any(|name| name == symbol.as_bytes())
    }

    fn has_table(&self, row: &Layout) -> bool {
        let ops = Vec::from_iter(row.ops());
        let slot = |op| ops.binary_search(&op).expect("every release has this verb");
        let (always, pairs) = (ALWAYS.map(slot), PAIRS.map(|pair| pair.map(slot)));
        self.data.windows(ops.len()).any(|table| {
            always.iter().all(|&slot| table[slot] == Word::OwnFunction)
                && pairs.iter().all(|&[a, b]| (table[a] == Word::Null) == (table[b] == Word::Null))
                && !table.contains(&Word::NoSlot)
        })
    }
}

/// Makes the library that holds `address` call `function` for the one that it imports under this name.
///
/// # Safety
///
/// The library is never unloaded, and the function can stand in for the other at any moment.
pub unsafe fn redirect_import(address: *const c_void, name: &CStr, function: *const c_void) {
    const DT_SYMTAB: usize = 6;
    /// The tags of the start and the size of the two tables of relocations.
    const TABLES: [[usize; 2]; 2] = [[7, 8], [23, 2]];
    const PT_GNU_RELRO: u32 = 0x6474_e552;

    let holds = |it: &Object| it.segments(PT_LOAD, 0).any(|it| it.contains(&address.addr()));
    let Some(own) = Object::all().into_iter().find(holds) else { return };
    let page = ibvrs_shareable::page_size();
    // SAFETY: the loader has used these tables itself. A relocation's place is a word of the library's data, and is
    // read-only now if its whole page is in that segment.
    unsafe {
        let Some(symbols) = own.table(DT_SYMTAB, DT_SYMTAB) else { return };
        let tables = TABLES.iter().filter_map(|&[start, size]| own.table(start, size));
        for entry in tables.flat_map(|it| {
            slice::from_raw_parts(it.start as *const Elf64_Rela, it.len() / size_of::<Elf64_Rela>())
        }) {
            let symbol =
                &*(symbols.start as *const libc::Elf64_Sym).add((entry.r_info >> 32) as usize);
            let place = own.base.wrapping_add(entry.r_offset as usize);
            if !own.names()[symbol.st_name as usize..].starts_with(name.to_bytes_with_nul())
                || *(place as *const *const c_void) == function
            {
                continue;
            }
            let is_sealed = own
                .segments(PT_GNU_RELRO, 0)
                .any(|it| (it.start..it.end / page * page).contains(&place));
            let protect =
                |rights| libc::mprotect((place / page * page) as *mut c_void, page, rights) == 0;
            if protect(libc::PROT_READ | libc::PROT_WRITE) {
                AtomicPtr::from_ptr(place as *mut *mut c_void).store(function.cast_mut(), Release);
                let _ = is_sealed && protect(libc::PROT_READ);
            }
        }
    }
}

const WORD: usize = size_of::<usize>();

/// A loaded ELF object.
struct Object {
    base: usize,
    headers: Vec<Elf64_Phdr>,
}

impl Object {
    fn all() -> Vec<Self> {
        unsafe extern "C" fn add(it: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
            // SAFETY: the loader describes an object that it holds, and `all` is the vector below.
            unsafe {
                let headers = slice::from_raw_parts((*it).dlpi_phdr, (*it).dlpi_phnum.into());
                let object = Object { base: (*it).dlpi_addr as usize, headers: headers.to_vec() };
                (*all.cast::<Vec<Object>>()).push(object);
            }
            0
        }

        let mut all = Vec::<Self>::new();
        // SAFETY: the callback is given what it expects.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
        all
    }

    /// The addresses of the segments with this type and these flags, less what starts as zeros.
    fn segments(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<usize>> {
        let wanted = move |it: &&Elf64_Phdr| it.p_type == kind && it.p_flags & flags == flags;
        self.headers.iter().filter(wanted).map(|it| {
            let start = self.base.wrapping_add(it.p_vaddr as usize);
            start..start + it.p_filesz as usize
        })
    }

    /// What two tags of the dynamic section give the start and the size of.
    ///
    /// # Safety
    ///
    /// The object is still mapped.
    unsafe fn table(&self, start: usize, size: usize) -> Option<Range<usize>> {
        let section = self.segments(PT_DYNAMIC, 0).next()?;
        // SAFETY: the section is mapped with the object, and is an array of tags with values.
        let entries = unsafe {
            slice::from_raw_parts(section.start as *const [usize; 2], section.len() / (2 * WORD))
        };
        let value = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
        // The loader adds the base to addresses here, unless the section is read-only.
        let start = value(start).map(|it| if it < self.base { it + self.base } else { it })?;
        Some(start..start.wrapping_add(value(size)?))
    }

    /// # Safety
    ///
    /// The object is never unloaded.
    unsafe fn names(&self) -> &'static [u8] {
        const DT_STRTAB: usize = 5;
        const DT_STRSZ: usize = 10;

        // SAFETY: the loader itself reads that table, for as long as the object is mapped.
        unsafe {
            let table = self.table(DT_STRTAB, DT_STRSZ);
            table.map_or(&[], |it| slice::from_raw_parts(it.start as *const u8, it.len()))
        }
    }

    /// The slots of its imported functions. Until they are bound they point into its own code, and
    /// would pass for a full table of any length.
    ///
    /// # Safety
    ///
    /// The object is still mapped.
    unsafe fn stubs(&self) -> Range<usize> {
        const DT_PLTRELSZ: usize = 2;
        const DT_PLTGOT: usize = 3;
        const RESERVED: usize = 3;

        // SAFETY: the caller keeps it mapped.
        let table = unsafe { self.table(DT_PLTGOT, DT_PLTRELSZ) }.unwrap_or_default();
        let slots = RESERVED + table.len() / size_of::<Elf64_Rela>();
        table.start..table.start + slots * WORD
    }
}
