//! The objects that C points to: a public struct, followed by the provider's own object.

use std::{cell::UnsafeCell, fmt, mem::MaybeUninit, ptr::NonNull};

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_core::{Cookie, Errno, Error, Provider, Result, ThreadDomain};

use super::{builder::Builder, poll::Polling};
use crate::{
    args::{Handle, Live},
    context::InContext,
    layer::quarantine,
    removal::destroyed,
};

/// The C struct `C`, with the object `T` of the provider `P`.
#[repr(C)]
pub struct Object<C, P, T> {
    c: UnsafeCell<C>,
    provider: NonNull<P>,
    pub inner: T,
    /// What [`CStruct::handle`] gave when the object was made.
    handle: Option<u32>,
}

pub type Pd<P> = Object<ibv_pd, P, <P as Provider>::Pd>;
pub type Td<P> = Object<ibv_td, P, ThreadDomain>;
pub type Mr<P> = Object<verbs_mr, P, <P as Provider>::Mr>;
pub type Mw<P> = Object<ibv_mw, P, <P as Provider>::Mw>;
pub type Xrcd<P> = Object<verbs_xrcd, P, <P as Provider>::Xrcd>;
pub type Channel<P> = Object<ibv_comp_channel, P, <P as Provider>::Channel>;
pub type Cq<P> = Object<ibv_cq_ex, P, (<P as Provider>::Cq, Polling<P>)>;
pub type Qp<P> = Object<VerbsQp, P, (<P as Provider>::Qp, Builder<P>)>;
pub type Srq<P> = Object<verbs_srq, P, <P as Provider>::Srq>;
pub type Ah<P> = Object<ibv_ah, P, <P as Provider>::Ah>;

/// rdma-core's `verbs_qp`, as its newest release has it.
#[repr(C)]
#[derive(Default)]
pub struct VerbsQp {
    pub qp_ex: ibv_qp_ex,
    pub tail: verbs_qp_tail,
}

/// The C part of an object.
///
/// # Safety
///
/// It is `repr(C)`, and starts with the public struct.
pub unsafe trait CStruct {
    type Public;

    /// The public `handle`, if destroying the object checks it. rdma-core names an object to the
    /// kernel by that field, so one whose handle has been changed is not found.
    fn handle(&self) -> Option<u32> {
        None
    }
}

macro_rules! c_structs {
    ($($whole:ty: $public:ty $([$($handle:ident).+])?),*) => {$(
        // SAFETY: each is the public struct, or is `repr(C)` with that or its extension first.
        unsafe impl CStruct for $whole {
            type Public = $public;

            $(fn handle(&self) -> Option<u32> {
                Some(self.$($handle).+)
            })?
        }
    )*};
}

c_structs! {
    ibv_pd: ibv_pd [handle], verbs_mr: ibv_mr [ibv_mr.handle], ibv_mw: ibv_mw [handle],
    ibv_td: ibv_td, verbs_xrcd: ibv_xrcd, ibv_comp_channel: ibv_comp_channel, ibv_cq_ex: ibv_cq,
    VerbsQp: ibv_qp, verbs_srq: ibv_srq, ibv_ah: ibv_ah
}

impl<C: CStruct, P, T> Object<C, P, T> {
    /// Makes an object whose events carry its address. The C part is in place before `make` runs,
    /// so even an event that comes at once can be acknowledged.
    ///
    /// `provider` is that of the object's context. By ibv_open_device(3), nothing uses an object
    /// once its context is closed.
    pub fn create<Extra>(
        provider: &P,
        c: C,
        make: impl FnOnce(Cookie) -> Result<(T, Extra)>,
    ) -> Result<(Live<C::Public>, Extra)> {
        // SAFETY: the object starts with the public struct. Its fields are written in place, and
        // the box is freed as uninitialised memory if `make` fails.
        unsafe {
            let live = Live::<C::Public>::leak(Box::<Self>::new_uninit());
            let object = live.as_ptr().cast::<Self>();
            (&raw mut (*object).handle).write(c.handle());
            (&raw mut (*object).c).write(c.into());
            let (inner, extra) = make(object as Cookie)
                .inspect_err(|_| drop(live.reclaim::<MaybeUninit<Self>>()))?;
            (&raw mut (*object).provider).write(provider.into());
            (&raw mut (*object).inner).write(inner);
            Ok((live, extra))
        }
    }

    /// Gives C an object that the provider has already made, and that has no events.
    pub fn wrap(provider: &P, c: C, inner: T) -> Live<C::Public> {
        let object = Self { handle: c.handle(), c: c.into(), provider: provider.into(), inner };
        // SAFETY: the object starts with the public struct.
        unsafe { Live::leak(Box::new(object)) }
    }

    /// The object that starts with `public`.
    ///
    /// # Safety
    ///
    /// It was created as a `Self`, and is not freed during `'a`.
    #[inline(always)]
    pub unsafe fn of<'a, Public>(public: *mut Public) -> &'a Self {
        // SAFETY: the contract gives the type and the lifetime. All that C changes is in the cell.
        unsafe { &*public.cast() }
    }

    /// The object that an argument names, which must be of `context`. NULL is refused.
    ///
    /// # Safety
    ///
    /// `P` is the provider of `context`, and `public` is NULL or stays live during `'a`.
    pub unsafe fn named<'a>(context: Live<ibv_context>, public: *mut C::Public) -> Result<&'a Self>
    where
        Live<C::Public>: InContext,
    {
        // SAFETY: a live object of this context was made by `P`'s adapter, which has one type for
        // each public struct.
        unsafe { Ok(Self::of(context.same_context(Handle::new(public).get()?)?.as_ptr())) }
    }

    /// Frees the object, if `end` succeeds in ending the provider's.
    ///
    /// # Safety
    ///
    /// It was created as a `Self`, and is not used after that.
    pub unsafe fn destroy(
        public: Live<C::Public>,
        end: impl FnOnce(&P, &T) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the contract gives the type, and the object is not freed while it is borrowed.
        let object = unsafe { Self::of(public.as_ptr()) };
        // SAFETY: an object with such a handle has no events, so no other thread uses it now.
        if object.handle.is_some() && object.handle != unsafe { &*object.c.get() }.handle() {
            return Err(Error::new(Errno::ENOENT, "the object's handle has been changed"));
        }
        destroyed(end(object.provider(), &object.inner))?;
        // SAFETY: it was leaked as a `Self`, and the borrow has ended.
        quarantine::release(unsafe { public.reclaim::<Self>() });
        Ok(())
    }

    /// The public struct.
    pub fn public(&self) -> Live<C::Public> {
        // SAFETY: the cell starts with it, and lasts until the object is destroyed.
        unsafe { Live::at(NonNull::from(self).cast()) }
    }

    #[inline(always)]
    pub fn provider(&self) -> &P {
        // SAFETY: the context owns the provider, and outlives the use of its objects.
        unsafe { self.provider.as_ref() }
    }
}

/// A trace shows an object as C knows it.
impl<C, P, T> fmt::Debug for Object<C, P, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        std::ptr::from_ref(self).fmt(f)
    }
}
