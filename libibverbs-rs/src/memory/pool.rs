//! Recycling buffers.

use std::{fmt, sync::Arc};

use ibvrs_core::SpinLock;

use super::Buffer;
use crate::{Error, ProtectionDomain, Result};

/// Buffers that come back when they are dropped, so that memory is registered only once. Clones
/// share them, and taking or dropping one allocates nothing.
///
/// Any buffers can be collected into a pool.
///
/// ```
/// # let pd = libibverbs_rs::shm::Fabric::private()?.open()?.create_pd()?;
/// let pool = pd.pool(1, 4096)?;
/// let buffer = pool.take().unwrap();
/// assert!(pool.take().is_none());
/// drop(buffer);
/// assert_eq!(pool.available(), 1);
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<FreeList>);

/// The buffers that are not in use. They have no home while they are here, so there is no cycle.
pub struct FreeList(SpinLock<Vec<Buffer>>);

impl FreeList {
    pub(super) fn put(&self, buffer: Buffer) {
        self.0.lock().push(buffer);
    }
}

impl ProtectionDomain {
    /// Makes a pool of `count` buffers of `capacity` bytes, in one region. Each starts on a cache
    /// line of its own.
    pub fn pool(&self, count: usize, capacity: u32) -> Result<Pool> {
        const CACHE_LINE: usize = 64;
        let stride = (capacity as usize).next_multiple_of(CACHE_LINE);
        let Some(length @ 1..) = stride.checked_mul(count) else {
            let cause = format_args!("there cannot be {count} buffers of {capacity} bytes");
            return Err(Error::invalid("create pool", cause));
        };
        let mut region = self.allocate(length)?;
        let last = |index: usize| {
            let mut buffer = region.split_off(index * stride);
            drop(buffer.split_off(capacity as usize));
            Buffer::of_zeros(buffer)
        };
        Ok((0..count).rev().map(last).collect())
    }
}

impl Pool {
    /// A buffer, unless all are in use. Its length is its capacity, and it holds only zeros.
    ///
    /// This clears as much as may have been written: the length at which the buffer was last changed,
    /// read into or received. After a receive of an SRQ or of a UC or UD QP, that is all of it. To
    /// avoid the cost, post a buffer again instead of dropping it.
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        let mut buffer = self.0.0.lock().pop()?;
        buffer.wipe();
        buffer.set_home(Some(self.0.clone()));
        Some(buffer)
    }

    /// How many are not in use.
    pub fn available(&self) -> usize {
        self.0.0.lock().len()
    }
}

/// A buffer of another pool leaves that for good.
impl FromIterator<Buffer> for Pool {
    fn from_iter<I: IntoIterator<Item = Buffer>>(buffers: I) -> Self {
        let mut buffers = Vec::from_iter(buffers);
        buffers.iter_mut().for_each(|buffer| buffer.set_home(None));
        Self(Arc::new(FreeList(buffers.into())))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("available", &self.available()).finish()
    }
}
