//! Memory that peers can reach.

use std::{
    fmt,
    ops::RangeBounds,
    ptr::NonNull,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU8, AtomicU64, Ordering::*, fence},
    },
};

use ibvrs_abi::verbs::*;

use super::{Access, Region, Remote, SliceMut, registration::Registration, slice::Span, within};
use crate::{Error, ProtectionDomain, Refused, Result};

const WORD: usize = size_of::<u64>();

/// Registered memory that peers can read or write at any moment. So it never gives a reference to
/// its bytes: they are copied in and out, or used as atomic [words](Self::words).
///
/// A copy that races with a peer's write sees some mix of old and new bytes. Dropping the region
/// ends its key at once. A [`Window`](crate::Window) that is bound to it keeps the memory, and its own
/// key.
///
/// ```
/// use libibverbs_rs::Access;
/// # let pd = libibverbs_rs::shm::Fabric::private()?.open()?.create_pd()?;
///
/// let table = pd.allocate(4096)?.expose(Access::READ | Access::WRITE)?;
/// let for_the_peer = table.remote().to_bytes();
/// table.write(3, b"key");
///
/// // Once no peer can reach them, they are plain bytes again.
/// let table = table.revoke()?;
/// assert_eq!(&table[3..6], b"key");
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
#[doc(alias = "ibv_mr")]
pub struct ExposedRegion {
    /// They start on a word.
    bytes: NonNull<[u8]>,
    /// What its key allows.
    access: Access,
    /// A second one, of these bytes alone.
    registration: Arc<Registration>,
    /// A third, for windows. What they are bound to cannot be deregistered, so its key allows nothing.
    /// The second serves if that is true of it.
    for_windows: OnceLock<Arc<Registration>>,
    /// The local region, which each of those shares. Nothing dereferences it.
    region: Arc<Region>,
}

// SAFETY: every access to the bytes is atomic.
unsafe impl Send for ExposedRegion {}
// SAFETY: every access through a shared reference is atomic too.
unsafe impl Sync for ExposedRegion {}

/// Registers the bytes of `region` again.
///
/// # Safety
///
/// While the result lives, nothing makes a reference to them but to atomics.
unsafe fn register(region: &Arc<Region>, access: Access) -> Result<Arc<Registration>> {
    let Registration { pd, .. } = &*region.registration;
    let manner = Access(region.registration.access()).manner();
    let mut flags = (access | manner).0 | IBV_ACCESS_LOCAL_WRITE;
    flags.set(IBV_ACCESS_MW_BIND, is_for_windows(access) && pd.context().attr().max_mw > 0);
    // SAFETY: the region keeps its bytes, and the caller lets peers have them.
    Ok(unsafe { Registration::owning(pd, region.clone(), |region| region.bytes, flags) }?.0)
}

fn is_for_windows(access: Access) -> bool {
    access.rights() == Access::NONE
}

fn unshare(region: Arc<Region>) -> Region {
    Arc::into_inner(region).expect("no registration is left")
}

impl Region {
    /// Lets peers reach these bytes and no others, under a new key. They must start at a multiple of
    /// 8.
    #[doc(alias = "ibv_reg_mr")]
    pub fn expose(self, access: Access) -> Result<ExposedRegion, Refused<Self>> {
        const CALL: &str = "expose memory";
        let bytes = self.bytes;
        if !bytes.cast::<AtomicU64>().is_aligned() {
            let cause = format_args!("it starts at {:#x}, not at a multiple of 8", bytes.addr());
            return Err(Refused::new(Error::invalid(CALL, cause), self));
        }
        let (region, for_windows) = (Arc::new(self), OnceLock::new());
        // SAFETY: only `revoke` gives the region out again, once its registrations have ended.
        match unsafe { register(&region, access) } {
            Ok(registration) => {
                Ok(ExposedRegion { bytes, access, registration, for_windows, region })
            }
            Err(error) => Err(Refused::new(error.in_call(CALL), unshare(region))),
        }
    }
}

impl ExposedRegion {
    /// How many bytes it has.
    #[expect(clippy::len_without_is_empty, reason = "it never is")]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// What a peer needs to reach it.
    pub fn remote(&self) -> Remote {
        Remote::new(self.span().address, self.len() as u64, self.registration.keys.rkey)
    }

    /// Exposes it in another domain too, which may be of another device, and returns what a peer needs to
    /// reach it there. Its slices can then be posted there. That key ends with its own.
    #[doc(alias = "ibv_reg_mr")]
    pub fn expose_in(&self, pd: &ProtectionDomain) -> Result<Remote> {
        let keys = self.registration.extend(pd).map_err(Error::of("expose memory"))?;
        Ok(Remote::new(self.span().address, self.len() as u64, keys.rkey))
    }

    /// Its whole 8-byte words, such as for flags and counters. Whether a peer's atomics exclude the
    /// processor's read-modify-write operations depends on the device; on most they do not.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the bytes are ours and aligned, and this process accesses these only as words.
        unsafe { std::slice::from_raw_parts(self.bytes.as_ptr().cast(), self.len() / WORD) }
    }

    /// The bytes after the last word.
    fn tail(&self) -> &[AtomicU8] {
        let start = self.bytes.as_ptr().cast::<AtomicU8>().wrapping_add(self.words().len() * WORD);
        // SAFETY: the bytes are ours, and this process accesses these only one by one.
        unsafe { std::slice::from_raw_parts(start, self.len() % WORD) }
    }

    /// Copies the bytes from `offset` on into `into`. Later loads come after it.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let (head, body) = into.split_at_mut(self.head(offset, into.len()));
        let (start, (words, rest)) = (offset + head.len(), body.as_chunks_mut());
        head.iter_mut().zip(offset..).for_each(|(byte, at)| *byte = self.load_byte(at));
        for (bytes, word) in words.iter_mut().zip(&self.words()[start / WORD..]) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        let start = start + size_of_val(words);
        rest.iter_mut().zip(start..).for_each(|(byte, at)| *byte = self.load_byte(at));
        fence(Acquire);
    }

    /// Copies `bytes` to `offset`. Earlier stores come before it. It panics as [`read`](Self::read)
    /// does.
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let (head, body) = bytes.split_at(self.head(offset, bytes.len()));
        let (start, (words, rest)) = (offset + head.len(), body.as_chunks());
        fence(Release);
        self.store_part(offset, head);
        for (bytes, word) in words.iter().zip(&self.words()[start / WORD..]) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        self.store_part(start + size_of_val(words), rest);
    }

    /// Checks a range, and returns how much of it lies before its first whole word.
    #[track_caller]
    fn head(&self, offset: usize, length: usize) -> usize {
        within(offset..offset.saturating_add(length), self.len());
        (offset.wrapping_neg() % WORD).min(length)
    }

    fn load_byte(&self, at: usize) -> u8 {
        match self.words().get(at / WORD) {
            Some(word) => word.load(Relaxed).to_ne_bytes()[at % WORD],
            None => self.tail()[at % WORD].load(Relaxed),
        }
    }

    /// Stores some bytes of one word, and keeps what a peer writes to the others meanwhile.
    fn store_part(&self, at: usize, bytes: &[u8]) {
        let place = at % WORD..at % WORD + bytes.len();
        match self.words().get(at / WORD) {
            _ if bytes.is_empty() => {}
            Some(word) => {
                word.update(Relaxed, Relaxed, |old| {
                    let mut new = old.to_ne_bytes();
                    new[place.clone()].copy_from_slice(bytes);
                    u64::from_ne_bytes(new)
                });
            }
            None => {
                self.tail()[place].iter().zip(bytes).for_each(|(to, &byte)| to.store(byte, Relaxed))
            }
        }
    }

    /// A part of it for a [`Scope`](crate::Scope) to send from or to receive into.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> SliceMut<'_> {
        SliceMut::new(self.span().part(within(range, self.len())))
    }

    /// Shuts peers out, and returns the memory as they left it. It fails while a window has it.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn revoke(mut self) -> Result<Region, Refused<Self>> {
        match self.deregister() {
            Ok(()) => Ok(unshare(self.region)),
            Err(cause) => Err(Refused::new(Error::new("revoke access", cause), self)),
        }
    }

    /// A failure leaves its key as it was.
    fn deregister(&mut self) -> ibvrs_core::Result<()> {
        const BOUND: &str =
            "a window is bound to it, or the completion of its unbinding has not been polled";
        if let Some(registration) = self.for_windows.get_mut() {
            Registration::release(registration, BOUND)?;
            self.for_windows.take();
        }
        Registration::release(&mut self.registration, BOUND).map(drop)
    }

    /// The registration that a window is to be bound to, and to hold.
    pub(crate) fn for_windows(&self) -> Result<&Arc<Registration>> {
        if is_for_windows(self.access) {
            return Ok(&self.registration);
        } else if let Some(registration) = self.for_windows.get() {
            return Ok(registration);
        }
        // SAFETY: only `revoke` gives the region out again, once this registration has ended too.
        let made = unsafe { register(&self.region, Access::NONE) }?;
        Ok(self.for_windows.get_or_init(|| made))
    }

    pub(crate) fn registration(&self) -> &Registration {
        &self.registration
    }

    pub(crate) fn span(&self) -> Span<'_> {
        Span::new(self.bytes, &self.registration)
    }
}

impl fmt::Debug for ExposedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExposedRegion").field("len", &self.len()).finish_non_exhaustive()
    }
}
