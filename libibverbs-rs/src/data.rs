//! What the data of a [`Request`](crate::Request) can be. Its type decides how it may be posted.
//!
//! | data | the device | posted with |
//! |---|---|---|
//! | [`Buffer`] | reads or writes it | [`QueuePair::post`](crate::QueuePair::post) |
//! | `&[u8]`, `&[u8; N]` | copies it during the post, up to the QP's [inline limit](crate::QueuePair::max_inline) | the same, or a scope |
//! | [`Slice`], or an array, a `Vec` or a `&[]` of them | reads it | [`Scope::post`](crate::Scope::post) |
//! | [`SliceMut`], or an array or a `Vec` of them | reads or writes it | the same |
//! | `&[`[`Sge`]`]` | reads or writes it | [`QueuePair::post_raw`](crate::QueuePair::post_raw) |

use arrayvec::ArrayVec;
use ibvrs_abi::verbs::ibv_sge;
use ibvrs_core::WorkError;
use smallvec::SmallVec;

use self::sealed::Data;
use crate::{Buffer, Slice, SliceMut, domain::DomainId, memory::slice::Span, raw::Sge};

pub(crate) mod sealed {
    use super::*;

    pub trait Data {
        const IS_INLINE: bool = false;

        /// Its pieces. Empty ones are left out, since some devices take a length of 0 for 2 GiB.
        fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError>;

        fn as_buffer(&self) -> Option<&Buffer> {
            None
        }
    }
}

/// Data that the device can read.
pub trait Source: Data {}

/// Data that the device can write.
#[diagnostic::on_unimplemented(message = "the device cannot write into a `{Self}`")]
pub trait Sink: Source {}

/// Data that is not borrowed after the post.
#[diagnostic::on_unimplemented(
    message = "a `{Self}` is borrowed, so the queue cannot keep it",
    note = "post a `Buffer`, or post this in a `CompletionQueue::scope`"
)]
pub trait Owned: Source {}

/// Data that is borrowed for `'env`.
pub trait Lent<'env>: Source {}

const FOREIGN: WorkError = WorkError::Invalid(&"the memory belongs to another protection domain");

/// At most one piece.
pub(crate) struct Single(pub ibv_sge);

impl AsRef<[ibv_sge]> for Single {
    #[inline(always)]
    fn as_ref(&self) -> &[ibv_sge] {
        &std::slice::from_ref(&self.0)[..usize::from(self.0.length != 0)]
    }
}

impl Buffer {
    #[inline(always)]
    pub(crate) fn check_domain(&self, domain: DomainId) -> Result<(), WorkError> {
        if self.domain() == domain { Ok(()) } else { Err(FOREIGN) }
    }
}

#[inline(always)]
fn piece(address: u64, length: usize, lkey: u32) -> Result<ibv_sge, WorkError> {
    let length = length.try_into().map_err(|_| WorkError::MessageTooLong(u32::MAX))?;
    Ok(ibv_sge { addr: address, length, lkey })
}

#[inline(always)]
fn gather<List: FromIterator<ibv_sge>>(
    spans: impl IntoIterator<Item = Span>,
    domain: DomainId,
) -> Result<List, WorkError> {
    let spans = spans.into_iter().filter(|span| span.length != 0);
    let own = |span: Span| Some(span).filter(|span| span.domain == domain).ok_or(FOREIGN);
    spans.map(|span| own(span).and_then(|it| piece(it.address, it.length, it.key))).collect()
}

impl Data for Buffer {
    #[inline(always)]
    fn pieces(&self, domain: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
        self.check_domain(domain).map(|()| Single(self.message()))
    }

    #[inline(always)]
    fn as_buffer(&self) -> Option<&Buffer> {
        Some(self)
    }
}

impl Source for Buffer {}
impl Sink for Buffer {}
impl Owned for Buffer {}

macro_rules! inline {
    ($([$($generics:tt)*] $bytes:ty),*) => {$(
        impl<$($generics)*> Data for &$bytes {
            const IS_INLINE: bool = true;

            #[inline(always)]
            fn pieces(&self, _: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
                piece(self.as_ptr().expose_provenance() as u64, self.len(), 0).map(Single)
            }
        }

        impl<$($generics)*> Source for &$bytes {}
        impl<$($generics)*> Owned for &$bytes {}
        impl<$($generics)*> Lent<'_> for &$bytes {}
    )*};
}

inline!([] [u8], [const N: usize] [u8; N]);

/// A list that is on the stack if it is as short as most are.
type AnyLength = SmallVec<[ibv_sge; 8]>;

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

        impl Source for Vec<$slice<'_>> {}
        impl<'env> Lent<'env> for Vec<$slice<'env>> {}
        impl Source for $slice<'_> {}
        impl<const N: usize> Source for [$slice<'_>; N] {}
        impl<'env> Lent<'env> for $slice<'env> {}
        impl<'env, const N: usize> Lent<'env> for [$slice<'env>; N] {}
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

impl Source for &[Slice<'_>] {}
impl<'env> Lent<'env> for &[Slice<'env>] {}

impl Data for &[Sge] {
    #[inline(always)]
    fn pieces(&self, _: DomainId) -> Result<impl AsRef<[ibv_sge]>, WorkError> {
        Ok(Sge::all(self))
    }
}

impl Source for &[Sge] {}
impl Sink for &[Sge] {}
