//! Loans of registered memory.

use std::{fmt, marker::PhantomData, ops::Range, ptr::NonNull};

use super::{registration::Registration, within};
use crate::domain::DomainId;

/// A range of registered memory, as a request names it.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: u64,
    pub length: usize,
    pub key: u32,
    pub domain: DomainId,
}

impl Span {
    pub fn new(bytes: NonNull<[u8]>, of: &Registration) -> Self {
        let (address, length) = (bytes.addr().get() as u64, bytes.len());
        Self { address, length, key: of.keys.lkey, domain: of.pd.id() }
    }

    /// The range is within it.
    pub fn part(self, range: Range<usize>) -> Self {
        Self { address: self.address + range.start as u64, length: range.len(), ..self }
    }
}

/// Borrowed memory that a [`Scope`](crate::Scope) can send or write from.
#[derive(Clone, Copy)]
#[doc(alias = "ibv_sge")]
pub struct Slice<'a>(pub(crate) Span, PhantomData<&'a [u8]>);

/// Borrowed memory that a [`Scope`](crate::Scope) can also receive or read into. The bytes are seen
/// through their owner, once the scope has ended.
#[doc(alias = "ibv_sge")]
pub struct SliceMut<'a>(pub(crate) Span, PhantomData<&'a mut [u8]>);

macro_rules! borrowed_slice {
    ($name:ident) => {
        impl $name<'_> {
            /// The caller ties the lifetime to a borrow of the memory.
            pub(crate) fn new(span: Span) -> Self {
                Self(span, PhantomData)
            }

            /// How many bytes it has.
            pub fn len(&self) -> usize {
                self.0.length
            }

            /// Whether it has none.
            pub fn is_empty(&self) -> bool {
                self.0.length == 0
            }

            /// The first `at` bytes, and the rest.
            ///
            /// # Panics
            ///
            /// If `at` is past the end.
            #[track_caller]
            pub fn split_at(self, at: usize) -> (Self, Self) {
                let rest = within(at.., self.len());
                (Self::new(self.0.part(0..at)), Self::new(self.0.part(rest)))
            }
        }

        impl fmt::Debug for $name<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.len()).finish()
            }
        }
    };
}

borrowed_slice!(Slice);
borrowed_slice!(SliceMut);

impl<'a> From<SliceMut<'a>> for Slice<'a> {
    fn from(slice: SliceMut<'a>) -> Self {
        Self::new(slice.0)
    }
}
