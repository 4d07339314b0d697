//! The adapter's registers, in its pages of user access (UARs).

use std::{
    ptr::NonNull,
    sync::{Arc, Mutex},
};

use ibvrs_abi::kernel::mlx5::*;
use ibvrs_core::{Errno, Error, QueueLock, Result, lock, queue_lock};
use ibvrs_uverbs::{Mapping, Uverbs, mmio, refused};

use crate::wqe::{BLOCK, Ring, SEGMENT};

/// The first QPs get a register each, which they need not lock. The others share these.
pub const DEDICATED: usize = 4;
pub const SHARED: usize = 12;

const UAR: usize = 4096;
const CQ_DOORBELL: usize = 0x20;
const FIRST_REGISTER: usize = 0x800;
/// The other two of a UAR are the kernel's.
const REGISTERS_IN_UAR: usize = 2;

/// A page of the processor's, which may hold several UARs.
pub struct Page {
    mapping: Mapping,
    pub id: u32,
}

impl Page {
    fn alloc(uverbs: &Uverbs, kind: u64) -> Result<Arc<Self>> {
        let (offset, length, id) = uverbs.alloc_mlx5_uar(kind).map_err(refused)?;
        if (length as usize) < UAR {
            return Err(Error::new(
                Errno::EPROTO,
                format!("the kernel has given a UAR of {length} bytes"),
            ));
        }
        Ok(Arc::new(Self { mapping: uverbs.map(offset, length as usize)?, id }))
    }

    /// One that no adapter watches.
    #[cfg(test)]
    pub fn of_memory() -> Arc<Self> {
        Arc::new(Self { mapping: memmap2::MmapMut::map_anon(UAR).unwrap().into(), id: 0 })
    }

    fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < self.mapping.len());
        NonNull::new(self.mapping.as_mut_ptr().wrapping_add(offset))
            .expect("no mapping is at address 0")
    }

    /// `request` is in the CQ's doorbell record already.
    #[inline(always)]
    pub fn arm(&self, cq: u32, request: u32) {
        // The adapter may read the record when it gets this, and the page may be write-combining.
        mmio::flush();
        // SAFETY: a page has at least one UAR.
        unsafe {
            mmio::write_u64(
                self.at(CQ_DOORBELL),
                (u64::from(request) << 32 | u64::from(cq)).to_be_bytes(),
            )
        };
        mmio::flush();
    }
}

/// A BlueFlame register. Its two halves are used in turn, so that a write is never combined with the last.
pub struct Register {
    /// The half that is next.
    next: QueueLock<Half>,
    /// The size of each, which is 0 for a plain doorbell.
    half: usize,
    /// How many sizes of WQE it takes whole, from the least that is more than a control segment.
    sizes: u32,
    pub uar: u32,
    _page: Arc<Page>,
}

struct Half(NonNull<u8>);

// SAFETY: it points into the register's page.
unsafe impl Send for Half {}

impl Register {
    /// # Safety
    ///
    /// Unless it `is_shared`, no two threads ring it at once.
    pub(crate) unsafe fn new(
        page: &Arc<Page>,
        (uar, offset): (usize, usize),
        half: usize,
        is_shared: bool,
    ) -> Arc<Self> {
        // SAFETY: by this function's contract.
        let next =
            unsafe { queue_lock(Half(page.at(uar * UAR + FIRST_REGISTER + offset)), is_shared) };
        let sizes = half.saturating_sub(SEGMENT) as u32;
        Arc::new(Self { next, half, sizes, uar: page.id + uar as u32, _page: page.clone() })
    }

    /// Tells the adapter of new WQEs, which the doorbell record counts already. The last is `wqe`, at `block`.
    ///
    /// One that is alone has its `size` given. It is then written to the register whole, which saves
    /// the adapter from reading it over the bus.
    #[inline(always)]
    pub fn ring(&self, ring: &Ring, (block, wqe): (u32, NonNull<u8>), size: Option<u32>) {
        // SAFETY: `raw` is unsafe because it could unlock, and this only looks.
        let is_locked = unsafe { self.next.raw() }.is_needed();
        let mut next = self.next.lock();
        mmio::flush_unless_locked(is_locked);
        let to = next.0;
        // SAFETY: both halves lie in the page. They are aligned, and have room for `self.half` bytes. The
        // ring is made of blocks.
        unsafe {
            next.0 = NonNull::new_unchecked(to.as_ptr().map_addr(|address| address ^ self.half));
            if let Some(size) = size
                && size.wrapping_sub(SEGMENT as u32 + 1) < self.sizes
            {
                mmio::write_block(to, wqe);
                let mut done = BLOCK;
                while done < size as usize {
                    mmio::write_block(to.add(done), ring.at(block, done));
                    done += BLOCK;
                }
            } else {
                mmio::write_u64(to, wqe.cast().read());
            }
        }
        // Another processor's write to a shared register must not overtake this one.
        mmio::flush();
    }
}

/// A context's registers. One is free while only this has it.
pub struct Registers {
    /// It is uncached, and arms all CQs.
    pub plain: Arc<Page>,
    /// The size of a whole register, which is 0 where the platform cannot combine writes.
    size: usize,
    uars_in_page: usize,
    pools: Mutex<Pools>,
}

#[derive(Default)]
struct Pools {
    dedicated: Vec<Arc<Register>>,
    shared: Vec<Arc<Register>>,
    of_threads: Vec<Arc<Register>>,
}

fn least_used(pool: &[Arc<Register>]) -> Option<&Arc<Register>> {
    pool.iter().min_by_key(|register| Arc::strong_count(register))
}

fn free(pool: &[Arc<Register>]) -> Option<Arc<Register>> {
    least_used(pool).filter(|register| Arc::strong_count(register) == 1).cloned()
}

impl Registers {
    pub fn new(uverbs: &Uverbs, limits: &mlx5_ib_alloc_ucontext_resp) -> Result<Self> {
        let size = limits.bf_reg_size as usize;
        let fits = size.is_power_of_two()
            && (2 * BLOCK..=(UAR - FIRST_REGISTER) / REGISTERS_IN_UAR).contains(&size);
        Ok(Self {
            plain: Page::alloc(uverbs, MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC)?,
            size: if fits { size } else { 0 },
            uars_in_page: limits.num_uars_per_page.max(1) as usize,
            pools: Mutex::default(),
        })
    }

    fn grow(&self, uverbs: &Uverbs, pool: &mut Vec<Arc<Register>>, is_shared: bool) -> Result<()> {
        let page = Page::alloc(uverbs, MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF)?;
        for uar in 0..self.uars_in_page.min(page.mapping.len() / UAR) {
            let places = (0..REGISTERS_IN_UAR).map(|index| (uar, index * self.size));
            // SAFETY: one that is not shared goes to one QP at a time, whose lock then guards it, or to
            // one thread domain.
            pool.extend(
                places
                    .map(|place| unsafe { Register::new(&page, place, self.size / 2, is_shared) }),
            );
        }
        Ok(())
    }

    /// An uncached doorbell is one store, so any number of QPs can use its address at once.
    pub fn plain_register(&self) -> Arc<Register> {
        // SAFETY: this value is new, and goes to one QP or one thread domain.
        unsafe { Register::new(&self.plain, (0, 0), 0, false) }
    }

    pub fn for_qp(&self, uverbs: &Uverbs) -> Result<Arc<Register>> {
        if self.size == 0 {
            return Ok(self.plain_register());
        }
        let Pools { dedicated, shared, .. } = &mut *lock(&self.pools);
        if free(dedicated).is_none() && dedicated.len() < DEDICATED {
            self.grow(uverbs, dedicated, false)?;
        }
        if let Some(register) = free(dedicated) {
            return Ok(register);
        }
        if shared.len() < SHARED {
            self.grow(uverbs, shared, true)?;
        }
        Ok(least_used(shared).expect("a page has registers").clone())
    }

    pub fn for_thread(&self, uverbs: &Uverbs) -> Result<Arc<Register>> {
        if self.size == 0 {
            return Ok(self.plain_register());
        }
        let pool = &mut lock(&self.pools).of_threads;
        if free(pool).is_none() {
            self.grow(uverbs, pool, false)?;
        }
        Ok(free(pool).expect("a page has registers"))
    }
}
