//! `RDMA_VERBS_IOCTL`: a method of an object, with a list of attributes, built on the stack.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use ibvrs_abi::kernel::ioctl::*;
use ibvrs_core::{Errno, last_errno};
use smallvec::SmallVec;
use zerocopy::{Immutable, IntoBytes};

use super::{Encoding, Udata, Wire};

/// A call with room for `N` attributes, which borrows their buffers for `'a`.
#[repr(C)]
pub(crate) struct Method<'a, const N: usize> {
    header: ib_uverbs_ioctl_hdr,
    attributes: [ib_uverbs_attr; N],
    /// Whether a buffer is longer than an attribute can describe.
    oversized: bool,
    /// Whether no older encoding can carry the request.
    irreplaceable: bool,
    /// A driver's own, which follow the others.
    chained: &'a mut [ib_uverbs_attr],
}

impl<'a, const N: usize> Method<'a, N> {
    pub fn new(object_id: u16, method_id: u16) -> Self {
        Self {
            header: ib_uverbs_ioctl_hdr { object_id, method_id, ..Default::default() },
            attributes: [ib_uverbs_attr::default(); N],
            oversized: false,
            irreplaceable: false,
            chained: &mut [],
        }
    }

    pub fn object(&self) -> u16 {
        self.header.object_id
    }

    pub fn id(&self) -> u16 {
        self.header.method_id
    }

    pub fn is_irreplaceable(&self) -> bool {
        self.irreplaceable
    }

    fn push(&mut self, attr_id: u16, length: usize, data: u64) -> &mut Self {
        self.oversized |= length > usize::from(u16::MAX);
        self.attributes[usize::from(self.header.num_attrs)] = ib_uverbs_attr {
            attr_id,
            len: length as u16,
            flags: UVERBS_ATTR_F_MANDATORY,
            attr_data: 0,
            data,
        };
        self.header.num_attrs += 1;
        self
    }

    fn inline(&mut self, id: u16, bytes: &[u8]) -> &mut Self {
        let mut data = 0u64;
        data.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        self.push(id, bytes.len(), data)
    }

    /// An input of at most 8 bytes. One that the kernel declares as a constant is a `u64`.
    pub fn value<T: Wire>(&mut self, id: u16, value: T) -> &mut Self {
        const { assert!(size_of::<T>() <= size_of::<u64>()) };
        self.inline(id, value.as_bytes())
    }

    /// An input of any length. The kernel expects one of up to 8 bytes inside the attribute.
    pub fn input(
        &mut self,
        id: u16,
        input: &'a (impl IntoBytes + Immutable + ?Sized),
    ) -> &mut Self {
        match input.as_bytes() {
            short if short.len() <= size_of::<u64>() => self.inline(id, short),
            long => self.push(id, long.len(), long.as_ptr() as u64),
        }
    }

    /// An input that is one of several kinds.
    pub fn variant(&mut self, id: u16, kind: u8, input: &'a [u8]) -> &mut Self {
        self.input(id, input).last().attr_data = u16::from_ne_bytes([kind, 0]);
        self
    }

    /// A buffer for the kernel to fill.
    pub fn output<T>(&mut self, id: u16, output: &'a mut T) -> &mut Self
    where
        T: zerocopy::FromBytes + IntoBytes + ?Sized,
    {
        let bytes = output.as_mut_bytes();
        self.push(id, bytes.len(), bytes.as_mut_ptr() as u64)
    }

    /// An existing object.
    pub fn handle(&mut self, id: u16, handle: u32) -> &mut Self {
        self.push(id, 0, handle.into())
    }

    /// An existing object, if there is one.
    pub fn handle_if(&mut self, id: u16, handle: Option<u32>) -> &mut Self {
        match handle {
            Some(handle) => self.handle(id, handle),
            None => self,
        }
    }

    /// An existing descriptor, or nothing for -1.
    pub fn fd(&mut self, id: u16, fd: RawFd) -> &mut Self {
        if fd == -1 { self } else { self.push(id, 0, fd as u64) }
    }

    /// The object or descriptor that the method makes. It comes first; see [`Self::created`].
    pub fn creates(&mut self, id: u16) -> &mut Self {
        debug_assert_eq!(self.header.num_attrs, 0);
        self.push(id, 0, 0)
    }

    /// Lets a kernel that does not know the last attribute ignore it.
    pub fn optional(&mut self) -> &mut Self {
        self.last().flags &= !UVERBS_ATTR_F_MANDATORY;
        self
    }

    fn last(&mut self) -> &mut ib_uverbs_attr {
        &mut self.attributes[usize::from(self.header.num_attrs) - 1]
    }

    /// All that the driver adds. It takes the room of two attributes if there is private data.
    pub fn udata(&mut self, udata: &'a mut Udata<'_>) -> &mut Self {
        self.irreplaceable = udata.needs == Encoding::Native;
        self.chained = udata.attributes;
        self.private_data(udata.input, udata.output)
    }

    pub(super) fn private_data(&mut self, input: &'a [u8], output: &'a mut [u8]) -> &mut Self {
        if !input.is_empty() {
            self.input(UVERBS_ATTR_UHW_IN, input);
        }
        if !output.is_empty() {
            self.output(UVERBS_ATTR_UHW_OUT, output);
        }
        self
    }

    /// After the call: the handle or descriptor that [`Self::creates`] asked for.
    pub fn created(&self) -> u32 {
        self.attributes[0].data as u32
    }

    pub(super) fn execute(
        &mut self,
        fd: BorrowedFd<'_>,
        driver: rdma_driver_id,
    ) -> Result<(), Errno> {
        let own = usize::from(self.header.num_attrs);
        let count = own + self.chained.len();
        let length = size_of::<ib_uverbs_ioctl_hdr>() + count * size_of::<ib_uverbs_attr>();
        let length = u16::try_from(length).ok().filter(|_| !self.oversized).ok_or(Errno::EINVAL)?;
        self.header = ib_uverbs_ioctl_hdr { length, driver_id: driver, ..self.header };
        let call = |message: *mut ib_uverbs_ioctl_hdr| {
            // SAFETY: the header is followed by the attributes that `length` covers. Each pointer
            // among them is to a buffer of the stated length, borrowed for `'a`, and borrowed
            // mutably where the kernel writes.
            match unsafe { libc::ioctl(fd.as_raw_fd(), RDMA_VERBS_IOCTL as _, message) } {
                0.. => Ok(()),
                _ => Err(last_errno()),
            }
        };
        if self.chained.is_empty() {
            return call((&raw mut *self).cast());
        }

        // The kernel wants them all in one piece.
        let header = ib_uverbs_ioctl_hdr { num_attrs: count as u16, ..self.header };
        let (own, chained) = (self.attributes[..own].as_mut_bytes(), self.chained.as_mut_bytes());
        let mut message = SmallVec::<[u64; 64]>::from_elem(0, usize::from(length) / 8);
        let (head, rest) = message.as_mut_bytes().split_at_mut(size_of_val(&header));
        head.copy_from_slice(header.as_bytes());
        rest[..own.len()].copy_from_slice(own);
        rest[own.len()..].copy_from_slice(chained);
        let outcome = call(message.as_mut_ptr().cast());
        let (first, second) = message.as_bytes()[size_of_val(&header)..].split_at(own.len());
        own.copy_from_slice(first);
        chained.copy_from_slice(second);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::fd::AsFd};

    use super::*;

    #[test]
    fn inputs_of_eight_bytes_or_less_are_inlined() {
        let (short, long) = ([1u8; 8], [2u8; 9]);
        let mut method = Method::<3>::new(0, 0);
        method.input(5, &short).input(6, &long).value(7, 0x0303u16).optional();
        let seen = method.attributes.map(|attr| (attr.attr_id, attr.len, attr.flags, attr.data));
        assert_eq!(seen[0], (5, 8, UVERBS_ATTR_F_MANDATORY, u64::from_ne_bytes(short)));
        assert_eq!(seen[1], (6, 9, UVERBS_ATTR_F_MANDATORY, long.as_ptr() as u64));
        assert_eq!(seen[2], (7, 2, 0, u64::from_ne_bytes([3, 3, 0, 0, 0, 0, 0, 0])));
    }

    #[test]
    fn a_buffer_past_sixteen_bits_never_reaches_the_kernel() {
        let null = File::open("/dev/null").unwrap();
        for (length, errno) in [(65535, Errno::ENOTTY), (65536, Errno::EINVAL)] {
            let mut buffer = vec![0u8; length];
            let mut method = Method::<1>::new(0, 0);
            method.output(0, &mut buffer[..]);
            assert_eq!(method.execute(null.as_fd(), RDMA_DRIVER_RXE), Err(errno));
        }
    }
}
