//! Buffers that move into a queue.

use std::{
    fmt, io,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut, RangeBounds},
    ptr::NonNull,
    sync::Arc,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::WorkError;

use super::{Region, Slice, SliceMut, pool::FreeList, slice::Span, within};
use crate::{ProtectionDomain, Result, domain::DomainId};

/// Registered memory for one message. A post takes it, and the completion gives it back.
///
/// Like a `Vec`, it has a length within its capacity, and dereferences to that many bytes. A send,
/// a write or a read moves as many. A receive offers the whole capacity, and sets the length.
///
/// ```
/// use std::io::Write;
/// # let pd = libibverbs_rs::shm::Fabric::private()?.open()?.create_pd()?;
///
/// let mut buffer = pd.buffer(64)?;
/// buffer.assign(b"GET ");
/// write!(buffer, "{}", 42)?;
/// assert_eq!((&buffer[..], buffer.capacity()), (&b"GET 42"[..], 64));
/// # Ok::<(), std::io::Error>(())
/// ```
// One word, so that it costs a queue no more than a request's id does. It is not a `Box`, because a
// post briefly has two copies.
pub struct Buffer(NonNull<Piece>);

// SAFETY: it owns its piece, as a `Box` would.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference can only read the piece and its bytes.
unsafe impl Sync for Buffer {}

struct Piece {
    /// The message, which is within the region.
    message: ibv_sge,
    /// The region's bytes from here on are zeros. Lengths are joined with `|`, which is one instruction
    /// and less than twice the greatest.
    dirty: u32,
    domain: DomainId,
    region: Region,
    /// Where it goes when it is dropped.
    home: Option<Arc<FreeList>>,
}

impl ProtectionDomain {
    /// Allocates and registers one buffer, whose length is its capacity. For many, a
    /// [`Pool`](crate::Pool) needs only one registration.
    pub fn buffer(&self, capacity: u32) -> Result<Buffer> {
        self.allocate(capacity as usize).map(Buffer::of_zeros)
    }
}

impl Buffer {
    /// The region has at most `u32::MAX` bytes.
    pub(super) fn new(region: Region) -> Self {
        let Span { address: addr, length, key: lkey, domain, .. } = region.span();
        let message = ibv_sge { addr, length: length as u32, lkey };
        let piece = Piece { message, dirty: u32::MAX, domain, region, home: None };
        Self(Box::leak(Box::new(piece)).into())
    }

    /// The same, of a region that holds only zeros.
    pub(super) fn of_zeros(region: Region) -> Self {
        let mut new = Self::new(region);
        new.piece_mut().dirty = 0;
        new
    }

    #[inline]
    fn piece(&self) -> &Piece {
        // SAFETY: the piece is ours.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn piece_mut(&mut self) -> &mut Piece {
        // SAFETY: the piece is ours.
        unsafe { self.0.as_mut() }
    }

    /// How many bytes lie before the message.
    #[inline]
    fn offset(&self) -> usize {
        self.piece().message.addr as usize - self.piece().region.bytes.addr().get()
    }

    #[inline]
    fn bytes(&self) -> NonNull<[u8]> {
        let Piece { message, region, .. } = self.piece();
        let start = region.bytes.cast::<u8>().as_ptr().with_addr(message.addr as usize);
        // SAFETY: the message is within the region.
        NonNull::slice_from_raw_parts(
            unsafe { NonNull::new_unchecked(start) },
            message.length as usize,
        )
    }

    /// The most that its length can be. After the receive of a datagram that is
    /// [`Ud::HEADER`](crate::Ud::HEADER) less, until it is [cleared](Self::clear).
    #[inline]
    pub fn capacity(&self) -> usize {
        self.piece().region.bytes.len() - self.offset()
    }

    /// Sets the length. The bytes that this uncovers are zeros, or what it has held since it was made
    /// or taken from its pool.
    ///
    /// # Panics
    ///
    /// If that is more than the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, length: usize) {
        let capacity = self.capacity();
        assert!(length <= capacity, "{length} bytes do not fit a buffer of {capacity}");
        self.piece_mut().message.length = length as u32;
    }

    /// Empties it.
    #[inline]
    pub fn clear(&mut self) {
        self.place(0, 0);
    }

    /// Replaces its contents with a copy of `bytes`. It panics as [`set_len`](Self::set_len) does.
    #[inline]
    #[track_caller]
    pub fn assign(&mut self, bytes: &[u8]) {
        self.clear();
        self.set_len(bytes.len());
        self.copy_from_slice(bytes);
    }

    /// A part of it for the device to read in a [`Scope`](crate::Scope).
    ///
    /// # Panics
    ///
    /// If the range is not within its length.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_> {
        Slice::new(self.span().part(within(range, self.len())))
    }

    /// A part of it for the device to write. It panics as [`slice`](Self::slice) does.
    #[track_caller]
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> SliceMut<'_> {
        self.mark_dirty();
        SliceMut::new(self.span().part(within(range, self.len())))
    }

    pub(crate) fn span(&self) -> Span<'_> {
        self.piece().region.span().part(self.offset()..self.offset() + self.len())
    }

    #[inline(always)]
    pub(crate) fn key_in(&self, domain: DomainId) -> Result<u32, WorkError> {
        let piece = self.piece();
        if piece.domain == domain {
            return Ok(piece.message.lkey);
        }
        piece.region.registration.key_in(domain)
    }

    #[inline]
    pub(crate) fn message(&self) -> ibv_sge {
        self.piece().message
    }

    /// All its bytes, for a receive.
    #[inline]
    pub(crate) fn whole(&self) -> ibv_sge {
        let Piece { message, region: Region { bytes, .. }, .. } = self.piece();
        ibv_sge { addr: bytes.addr().get() as u64, length: bytes.len() as u32, ..*message }
    }

    /// Makes the message `length` bytes from `offset` on, or as much of that as there is.
    #[inline]
    pub(crate) fn place(&mut self, offset: u32, length: u32) {
        let room = self.whole();
        let offset = offset.min(room.length);
        let message = &mut self.piece_mut().message;
        (message.addr, message.length) =
            (room.addr + u64::from(offset), length.min(room.length - offset));
    }

    /// Makes it the message of a receive that has succeeded. A write with immediate data leaves none.
    #[inline(always)]
    pub(crate) fn fill_from(&mut self, wc: &ibv_wc, header: u32) {
        self.place(header, if wc.opcode == IBV_WC_RECV { wc.byte_len } else { 0 });
        self.mark_dirty();
    }

    /// Notes that the message may be written. Only a datagram does not start with the region, and its
    /// receive has marked all.
    #[inline(always)]
    pub(crate) fn mark_dirty(&mut self) {
        let Piece { message, dirty, .. } = self.piece_mut();
        *dirty |= message.length;
    }

    /// Notes that any of its bytes may be written.
    #[inline(always)]
    pub(crate) fn mark_all_dirty(&mut self) {
        self.piece_mut().dirty = u32::MAX;
    }

    /// Makes it all zeros, and as long as it can be.
    #[inline]
    pub(super) fn wipe(&mut self) {
        let Piece { dirty, region, .. } = self.piece_mut();
        let length = region.len().min(std::mem::take(dirty) as usize);
        region[..length].fill(0);
        self.place(0, u32::MAX);
    }

    /// What a receive put before the message.
    pub(crate) fn header(&self) -> &[u8] {
        &self.piece().region[..self.offset()]
    }

    pub(crate) fn set_home(&mut self, home: Option<Arc<FreeList>>) {
        self.piece_mut().home = home;
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the message is within the region, whose bytes are ours and in no queue.
        unsafe { self.bytes().as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.mark_dirty();
        // SAFETY: the message is within the region, whose bytes are in no queue, and `self` is unique.
        unsafe { self.bytes().as_mut() }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends as much as fits.
impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (start, count) = (self.len(), bytes.len().min(self.capacity() - self.len()));
        self.set_len(start + count);
        self[start..].copy_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        /// It takes the pointer by value, so that what holds a buffer can stay in registers.
        #[inline(never)]
        fn release(mut buffer: ManuallyDrop<Buffer>) {
            match buffer.piece_mut().home.take() {
                Some(free_list) => free_list.put(ManuallyDrop::into_inner(buffer)),
                // SAFETY: it came from a box.
                None => drop(unsafe { Box::from_raw(buffer.0.as_ptr()) }),
            }
        }

        // This value is not used again, so the copy is the only one.
        release(ManuallyDrop::new(Self(self.0)));
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, capacity) = (self.len(), self.capacity());
        f.debug_struct("Buffer").field("len", &len).field("capacity", &capacity).finish()
    }
}
