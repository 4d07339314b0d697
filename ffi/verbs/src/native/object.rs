//! The objects that C points to: a public struct, followed by the provider's own object.

use std::{cell::UnsafeCell, mem::MaybeUninit, ptr::NonNull};

use ibvrs_abi::{private::verbs_srq, verbs::*};
use ibvrs_core::{Cookie, Provider, Result};

use super::{builder::Builder, poll::CqHead};
use crate::args::Live;

/// The C struct `C`, with the object `T` of the provider `P`.
#[repr(C)]
pub struct Object<C, P, T> {
    c: UnsafeCell<C>,
    provider: NonNull<P>,
    pub inner: T,
}

pub type Channel<P> = Object<ibv_comp_channel, P, <P as Provider>::Channel>;
pub type Cq<P> = Object<CqHead, P, <P as Provider>::Cq>;
pub type Qp<P> = Object<ibv_qp_ex, P, (<P as Provider>::Qp, Option<Box<Builder<P>>>)>;
pub type Srq<P> = Object<verbs_srq, P, <P as Provider>::Srq>;
pub type Ah<P> = Object<ibv_ah, P, <P as Provider>::Ah>;

impl<C, P, T> Object<C, P, T> {
    /// Makes an object whose events carry its address. The C part is in place before `make` runs,
    /// so even an event that comes at once can be acknowledged.
    ///
    /// # Safety
    ///
    /// `C` starts with a `Public`, and `provider` outlives the object.
    pub unsafe fn create<Public, Extra>(
        provider: &P,
        c: C,
        make: impl FnOnce(Cookie) -> Result<(T, Extra)>,
    ) -> Result<(Live<Public>, Extra)> {
        // SAFETY: the fields are written in place, and the box is freed as uninitialised memory if
        // `make` fails. The caller promises the rest.
        unsafe {
            let live = Live::<Public>::leak(Box::<Self>::new_uninit());
            let object = live.as_ptr().cast::<Self>();
            (&raw mut (*object).c).write(c.into());
            let (inner, extra) = make(object as Cookie)
                .inspect_err(|_| drop(live.reclaim::<MaybeUninit<Self>>()))?;
            (&raw mut (*object).provider).write(provider.into());
            (&raw mut (*object).inner).write(inner);
            Ok((live, extra))
        }
    }

    /// The object that starts with `public`.
    ///
    /// # Safety
    ///
    /// It was created as a `Self`, and is not freed during `'a`.
    #[inline(always)]
    pub unsafe fn of<'a, Public>(public: *mut Public) -> &'a Self {
        // SAFETY: the caller's promise. All that C changes is in the cell.
        unsafe { &*public.cast() }
    }

    #[inline(always)]
    pub fn provider(&self) -> &P {
        // SAFETY: `create`'s caller promised that it outlives the object.
        unsafe { self.provider.as_ref() }
    }
}
