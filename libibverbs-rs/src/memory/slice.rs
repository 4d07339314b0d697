//! Loans of registered memory.

use std::{fmt, marker::PhantomData, ops::Range, ptr::NonNull};

use ibvrs_core::WorkError;

use super::{
    registration::{FOREIGN, Registration},
    within,
};
use crate::domain::DomainId;

/// A range of registered memory, as a request names it.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub address: u64,
    pub length: usize,
    pub key: u32,
    pub domain: DomainId,
    /// What knows its keys in other domains, if it can have any.
    registration: Option<&'a Registration>,
}

impl<'a> Span<'a> {
    #[inline]
    pub fn new(bytes: NonNull<[u8]>, of: &'a Registration) -> Self {
        Self::at(bytes.addr().get() as u64, bytes.len(), of)
    }

    #[inline]
    pub fn at(address: u64, length: usize, of: &'a Registration) -> Self {
        Self { address, length, key: of.keys.lkey, domain: of.pd.id(), registration: Some(of) }
    }

    /// The same, for a registration that is never [extended](Registration::extend).
    pub fn in_one_domain(self) -> Span<'static> {
        let Self { address, length, key, domain, .. } = self;
        Span { address, length, key, domain, registration: None }
    }

    /// The range is within it.
    pub fn part(self, range: Range<usize>) -> Self {
        Self { address: self.address + range.start as u64, length: range.len(), ..self }
    }

    #[inline(always)]
    pub fn key_in(self, domain: DomainId) -> Result<u32, WorkError> {
        if self.domain == domain {
            Ok(self.key)
        } else {
            self.registration.ok_or(FOREIGN)?.key_in(domain)
        }
    }
}

/// Borrowed memory that a [`Scope`](crate::Scope) can send or write from.
#[derive(Clone, Copy)]
#[doc(alias = "ibv_sge")]
pub struct Slice<'a>(pub(crate) Span<'a>, PhantomData<&'a [u8]>);

/// Borrowed memory that a [`Scope`](crate::Scope) can also receive or read into. The bytes are seen
/// through their owner, once the scope has ended.
#[doc(alias = "ibv_sge")]
pub struct SliceMut<'a>(pub(crate) Span<'a>, PhantomData<&'a mut [u8]>);

macro_rules! borrowed_slice {
    ($name:ident) => {
        impl<'a> $name<'a> {
            /// The caller ties the lifetime to a borrow of the memory.
            pub(crate) fn new(span: Span<'a>) -> Self {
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
