//! What the data of a [`Request`](crate::Request) can be. Its type decides how it may be posted.
//!
//! | data | the device | posted with |
//! |---|---|---|
//! | [`Buffer`] | reads or writes it | [`QueuePair::post`](crate::QueuePair::post) |
//! | a [`Buffer`] and a [`SharedRegion`], as a tuple | reads one after the other | the same |
//! | `&[u8]`, `&[u8; N]` | copies it during the post, up to the QP's [inline limit](crate::QueuePair::max_inline) | the same, or a scope |
//! | [`SharedRegion`], a `&` to one, or a `Vec` or a `&[]` of them | reads it | the same, or a scope |
//! | [`DmaBufRegion`], in the same four ways | reads or writes it | the same, or a scope |
//! | [`Slice`], or an array, a `Vec` or a `&[]` of them | reads it | [`Scope::post`](crate::Scope::post) |
//! | [`SliceMut`], or an array or a `Vec` of them | reads or writes it | the same |
//! | `&[`[`Sge`]`]` | reads or writes it | [`QueuePair::post_raw`](crate::QueuePair::post_raw) |
//!
//! A list needs a QP with as many [pieces](crate::QpBuilder::pieces). Posting one allocates if it has more
//! than eight, or shared parts of more than one registration.

use std::{mem, slice, sync::Arc};

use arrayvec::ArrayVec;
use ibvrs_abi::verbs::ibv_sge;
use ibvrs_core::WorkError;
use smallvec::SmallVec;

use self::sealed::Data;
use crate::{
    Buffer, DmaBufRegion, SharedRegion, Slice, SliceMut,
    domain::DomainId,
    in_flight::Holds,
    memory::{registration::Registration, slice::Span},
    raw::Sge,
};

pub(crate) mod sealed {
    use super::*;

    pub trait Data: Sized {
        const IS_INLINE: bool = false;

        /// Its pieces. Empty ones are left out, since some devices take a length of 0 for 2 GiB.
        fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError>;

        /// Those that it offers to a receive.
        #[inline(always)]
        fn room(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
            self.pieces(domain)
        }

        /// What the in-flight table is to have a bitwise copy of.
        fn as_buffer(&self) -> Option<&Buffer> {
            None
        }

        /// What the table is to have a share of.
        #[inline(always)]
        fn holds(&self) -> Holds {
            Holds::default()
        }

        /// Ends it once it has been posted. Its buffer is the table's.
        #[inline(always)]
        fn dispose(self) {}

        /// Notes that a receive may write more of its buffer than it then reports.
        #[inline(always)]
        fn mark_all_dirty(&mut self) {}
    }
}

/// Data that the device can read.
pub trait Source: Data {
    /// What a post that is [refused](crate::Refused) gives back: data that it has taken, and `()` for a
    /// borrow. So the error borrows nothing, and `?` turns it into any other.
    type Returned: Send + Sync + 'static;

    /// That part of it.
    fn returned(self) -> Self::Returned;
}

/// Data that the device can write.
#[diagnostic::on_unimplemented(message = "the device cannot write into a `{Self}`")]
pub trait Sink: Source {}

/// Data that is not borrowed after the post.
#[diagnostic::on_unimplemented(
    message = "a `{Self}` is borrowed, so the queue cannot keep it",
    note = "post a `Buffer` or a `SharedRegion`, or post this in a `CompletionQueue::scope`"
)]
pub trait Owned: Source {}

/// Data that is borrowed for `'env`, or for which that does not matter.
pub trait Lent<'env>: Source {}

macro_rules! sources {
    (taken: $($data:ty),*) => {$(
        impl Source for $data {
            type Returned = Self;

            #[inline(always)]
            fn returned(self) -> Self {
                self
            }
        }
    )*};
    (borrowed: $([$($generics:tt)*] $data:ty),*) => {$(
        impl<$($generics)*> Source for $data {
            type Returned = ();

            #[inline(always)]
            fn returned(self) {}
        }
    )*};
}

/// At most one piece.
struct Single(ibv_sge);

impl AsRef<[ibv_sge]> for Single {
    #[inline(always)]
    fn as_ref(&self) -> &[ibv_sge] {
        &slice::from_ref(&self.0)[..usize::from(self.0.length != 0)]
    }
}

/// A list that is on the stack if it is as short as most are.
type AnyLength = SmallVec<[ibv_sge; 8]>;

#[inline(always)]
fn piece(address: u64, length: usize, lkey: u32) -> Result<ibv_sge, WorkError> {
    let length = length.try_into().map_err(|_| WorkError::MessageTooLong(u32::MAX))?;
    Ok(ibv_sge { addr: address, length, lkey })
}

#[inline(always)]
fn gather<'a, List: FromIterator<ibv_sge>>(
    spans: impl IntoIterator<Item = Span<'a>>,
    domain: DomainId,
) -> Result<List, WorkError> {
    let spans = spans.into_iter().filter(|span| span.length != 0);
    spans.map(|span| piece(span.address, span.length, span.key_in(domain)?)).collect()
}

impl Data for Buffer {
    #[inline(always)]
    fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
        self.key_in(domain).map(|lkey| Single(ibv_sge { lkey, ..self.message() }))
    }

    #[inline(always)]
    fn room(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
        self.key_in(domain).map(|lkey| [ibv_sge { lkey, ..self.whole() }])
    }

    #[inline(always)]
    fn as_buffer(&self) -> Option<&Buffer> {
        Some(self)
    }

    #[inline(always)]
    fn dispose(self) {
        mem::forget(self);
    }

    #[inline(always)]
    fn mark_all_dirty(&mut self) {
        Buffer::mark_all_dirty(self);
    }
}

impl Data for (Buffer, SharedRegion) {
    #[inline(always)]
    fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
        gather::<ArrayVec<_, 2>>([self.0.span(), self.1.span()], domain)
    }

    #[inline(always)]
    fn as_buffer(&self) -> Option<&Buffer> {
        Some(&self.0)
    }

    #[inline(always)]
    fn holds(&self) -> Holds {
        self.1.holds()
    }

    #[inline(always)]
    fn dispose(self) {
        self.0.dispose();
    }
}

sources!(taken: Buffer, (Buffer, SharedRegion));
impl Sink for Buffer {}
impl Owned for Buffer {}
impl Owned for (Buffer, SharedRegion) {}

macro_rules! inline {
    ($([$($generics:tt)*] $bytes:ty),*) => {$(
        impl<$($generics)*> Data for &$bytes {
            const IS_INLINE: bool = true;

            #[inline(always)]
            fn pieces(&self, _: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
                piece(self.as_ptr().expose_provenance() as u64, self.len(), 0).map(Single)
            }
        }

        impl<$($generics)*> Owned for &$bytes {}
        impl<$($generics)*> Lent<'_> for &$bytes {}
    )*};
}

inline!([] [u8], [const N: usize] [u8; N]);
sources!(borrowed: [] &[u8], [const N: usize] &[u8; N]);

#[inline(always)]
fn hold<'a>(mut registrations: impl Iterator<Item = &'a Arc<Registration>>) -> Holds {
    let Some(first) = registrations.next() else { return Holds::default() };
    let others = Vec::from_iter(registrations.filter(|it| !Arc::ptr_eq(it, first)).cloned());
    let dependency = (!others.is_empty()).then(|| Arc::new(others) as _);
    Holds { memory: Some(first.clone()), dependency }
}

/// `$parts` is `$data` as a slice of regions, and a `$list` takes their pieces.
macro_rules! shared {
    ($($type:ty => $list:ty, |$data:ident| $parts:expr;)*) => {$(
        impl Data for $type {
            #[inline(always)]
            fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
                let $data = self;
                gather::<$list>($parts.iter().map(|part| part.span()), domain)
            }

            fn room(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
                let $data = self;
                $parts.iter().try_for_each(|part| part.registration().check_receive())?;
                self.pieces(domain)
            }

            #[inline(always)]
            fn holds(&self) -> Holds {
                let $data = self;
                hold($parts.iter().map(|part| part.registration()))
            }
        }

        impl Owned for $type {}
        impl Lent<'_> for $type {}
    )*};
    ($($region:ident),*) => {$(
        shared! {
            $region => ArrayVec<_, 1>, |it| slice::from_ref(it);
            &$region => ArrayVec<_, 1>, |it| slice::from_ref(*it);
            Vec<$region> => AnyLength, |it| it;
            &[$region] => AnyLength, |it| it;
        }
        sources!(taken: $region, Vec<$region>);
        sources!(borrowed: [] &$region, [] &[$region]);
    )*};
}

shared!(SharedRegion, DmaBufRegion);

impl Sink for DmaBufRegion {}
impl Sink for &DmaBufRegion {}
impl Sink for Vec<DmaBufRegion> {}
impl Sink for &[DmaBufRegion] {}

macro_rules! lent {
    ($($slice:ident),*) => {$(
        impl Data for $slice<'_> {
            #[inline(always)]
            fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
                gather::<ArrayVec<_, 1>>([self.0], domain)
            }
        }

        impl<const N: usize> Data for [$slice<'_>; N] {
            #[inline(always)]
            fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
                gather::<ArrayVec<_, N>>(self.each_ref().map(|slice| slice.0), domain)
            }
        }

        impl Data for Vec<$slice<'_>> {
            fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
                gather::<AnyLength>(self.iter().map(|slice| slice.0), domain)
            }
        }

        sources!(borrowed: [] $slice<'_>, [const N: usize] [$slice<'_>; N], [] Vec<$slice<'_>>);
        impl<'env> Lent<'env> for $slice<'env> {}
        impl<'env, const N: usize> Lent<'env> for [$slice<'env>; N] {}
        impl<'env> Lent<'env> for Vec<$slice<'env>> {}
    )*};
}

lent!(Slice, SliceMut);

impl Sink for SliceMut<'_> {}
impl<const N: usize> Sink for [SliceMut<'_>; N] {}
impl Sink for Vec<SliceMut<'_>> {}

// The list is read during the post. Only the memory that it names must outlast the scope.
impl Data for &[Slice<'_>] {
    fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
        gather::<AnyLength>(self.iter().map(|slice| slice.0), domain)
    }
}

impl<'env> Lent<'env> for &[Slice<'env>] {}

impl Data for &[Sge] {
    #[inline(always)]
    fn pieces(&self, _: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
        Ok(Sge::all(self))
    }
}

sources!(borrowed: [] &[Slice<'_>], [] &[Sge]);
impl Sink for &[Sge] {}
