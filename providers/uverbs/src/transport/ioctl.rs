//! `RDMA_VERBS_IOCTL`: a method of an object, with a list of attributes, built on the stack.

#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    os::fd::{AsRawFd, BorrowedFd},
};

use ibvrs_abi::kernel::ioctl::*;
use ibvrs_core::Errno;
use zerocopy::{Immutable, IntoBytes};

use super::{Udata, Wire};

/// A call with room for `N` attributes, which borrows their buffers for `'a`.
#[repr(C)]
pub(crate) struct Method<'a, const N: usize> {
    header: ib_uverbs_ioctl_hdr,
    attributes: [ib_uverbs_attr; N],
    /// Whether a buffer is longer than an attribute can describe.
    oversized: bool,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a, const N: usize> Method<'a, N> {
    pub fn new(object_id: u16, method_id: u16) -> Self {
        Self {
            header: ib_uverbs_ioctl_hdr { object_id, method_id, ..Default::default() },
            attributes: [ib_uverbs_attr::default(); N],
            oversized: false,
            buffers: PhantomData,
        }
    }

    pub fn object(&self) -> u16 {
        self.header.object_id
    }

    pub fn id(&self) -> u16 {
        self.header.method_id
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

    /// An existing descriptor.
    pub fn fd(&mut self, id: u16, fd: BorrowedFd<'_>) -> &mut Self {
        self.push(id, 0, fd.as_raw_fd() as u64)
    }

    /// The object or descriptor that the method makes. It comes first; see [`Self::created`].
    pub fn creates(&mut self, id: u16) -> &mut Self {
        debug_assert_eq!(self.header.num_attrs, 0);
        self.push(id, 0, 0)
    }

    /// Lets a kernel that does not know the last attribute ignore it.
    pub fn optional(&mut self) -> &mut Self {
        self.attributes[usize::from(self.header.num_attrs) - 1].flags &= !UVERBS_ATTR_F_MANDATORY;
        self
    }

    /// The driver's private data, as up to two attributes.
    pub fn udata(&mut self, udata: &'a mut Udata<'_>) -> &mut Self {
        if !udata.input.is_empty() {
            self.input(UVERBS_ATTR_UHW_IN, udata.input);
        }
        if !udata.output.is_empty() {
            self.output(UVERBS_ATTR_UHW_OUT, udata.output);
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
        if self.oversized {
            return Err(Errno::EINVAL);
        }
        let attributes = usize::from(self.header.num_attrs) * size_of::<ib_uverbs_attr>();
        self.header.length = (size_of::<ib_uverbs_ioctl_hdr>() + attributes) as u16;
        self.header.driver_id = driver;
        // SAFETY: `self` starts with the header and the attributes that `length` covers. Each
        // pointer among them is to a buffer of the stated length, borrowed for `'a`, and borrowed
        // mutably where the kernel writes.
        let status = unsafe { libc::ioctl(fd.as_raw_fd(), RDMA_VERBS_IOCTL as _, &raw mut *self) };
        Errno::result(status).map(drop)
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
