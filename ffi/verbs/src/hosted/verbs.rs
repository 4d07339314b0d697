//! The way from a public function to the provider's, and the few verbs that no provider has.

use std::{
    ffi::c_int,
    mem::MaybeUninit,
    os::fd::{BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd},
    ptr::NonNull,
};

use ibvrs_abi::{
    kernel::ioctl::IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS,
    private::{VERBS_QP_EX, verbs_qp_tail},
    verbs::*,
};
use ibvrs_core::{AsyncEvent, Cookie, Errno, Error, Queries, Result, errno_of_status, log};
use ibvrs_uverbs::{Inquiry, read_async_event, read_cq_event, refused};

use super::{Hosted, Provider};
use crate::args::{Handle, Live};

/// Calls an operation of a [`Hosted`] provider, and gives its [`Outcome`]. With a `?` after the name
/// it gives just what that returns, or `None` if the provider lacks it.
///
/// The arguments are what the application passed to the public function of the same name, and so
/// what the operation requires.
macro_rules! forward {
    ($hosted:ident.$op:ident?($($argument:expr),*)) => {{
        let function = $hosted.ops().$op;
        match function {
            None => None,
            Some(function) => Some({
                // SAFETY: as the macro requires.
                #[allow(unused_unsafe)]
                let returned = unsafe { function($($crate::hosted::Argument::for_c($argument)),*) };
                returned
            }),
        }
    }};
    ($hosted:ident.$op:ident($($argument:expr),*)) => {
        match forward!($hosted.$op?($($argument),*)) {
            Some(returned) => $crate::hosted::Outcome::outcome(returned, $hosted.provider()),
            None => Err($hosted.lacks(stringify!($op))),
        }
    };
}
pub(crate) use forward;

/// What can be passed to C as a `C`.
pub trait Argument<C> {
    fn for_c(self) -> C;
}

impl<C> Argument<C> for C {
    fn for_c(self) -> C {
        self
    }
}

macro_rules! pointers {
    ($($type:ty: $convert:expr,)*) => {$(
        impl<T> Argument<*mut T> for $type {
            fn for_c(self) -> *mut T {
                $convert(self)
            }
        }
    )*};
}

pointers! {
    Live<T>: Live::as_ptr,
    &Handle<T>: Handle::as_ptr,
    &mut T: std::ptr::from_mut,
    &mut MaybeUninit<T>: MaybeUninit::as_mut_ptr,
}

/// What a provider's function returns, read while `errno` is as it left it.
pub trait Outcome {
    type Value;
    fn outcome(self, provider: Provider) -> Result<Self::Value>;
}

impl Outcome for () {
    type Value = ();

    fn outcome(self, _: Provider) -> Result<()> {
        Ok(())
    }
}

impl Outcome for c_int {
    type Value = ();

    fn outcome(self, provider: Provider) -> Result<()> {
        if self == 0 { Ok(()) } else { Err(refusal(provider, self)) }
    }
}

impl<T> Outcome for *mut T {
    type Value = Live<T>;

    fn outcome(self, provider: Provider) -> Result<Live<T>> {
        let made = NonNull::new(self).ok_or_else(|| refusal(provider, -1))?;
        // SAFETY: the provider has just made it.
        Ok(unsafe { Live::at(made) })
    }
}

/// Providers return an errno, its negative, or -1 with `errno` set.
fn refusal(provider: Provider, status: c_int) -> Error {
    let errno = errno_of_status(status);
    Error::new(errno, format!("the provider {} refused: {}", provider.name(), errno.desc()))
}

impl Hosted {
    pub fn provider(&self) -> Provider {
        self.provider
    }

    pub fn refusal(&self, status: c_int) -> Error {
        refusal(self.provider, status)
    }

    pub fn lacks(&self, op: &str) -> Error {
        let (name, release) = (self.provider.name(), self.provider.release());
        Error::new(
            Errno::EOPNOTSUPP,
            format!("the provider {name} of rdma-core {release} has no {op}"),
        )
    }

    /// Takes the cause of a failure from `diagnose`. That asks the kernel, so it runs only if the
    /// answer will be shown.
    pub fn explain<T>(
        &self,
        outcome: Result<T>,
        diagnose: impl FnOnce(Inquiry<'_>, Errno) -> Error,
    ) -> Result<T> {
        outcome.map_err(|error| match (error.errno(), self.inquiry()) {
            (errno, Ok(inquiry)) if log::explaining() && errno != Errno::EOPNOTSUPP => {
                let found = diagnose(inquiry, errno);
                if found.cause() == refused(errno).cause() { error } else { found }
            }
            _ => error,
        })
    }

    /// Drops the optional access flags for a kernel that would refuse them.
    pub fn acceptable(&self, access: ibv_access_flags) -> ibv_access_flags {
        let device = self.device();
        match get!(device.core_support) & IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS {
            0 => access - IBV_ACCESS_OPTIONAL_RANGE,
            _ => access,
        }
    }

    /// What follows the public struct in a `verbs_qp`.
    ///
    /// # Safety
    ///
    /// The QP starts one.
    pub(super) unsafe fn tail(&self, qp: Live<ibv_qp>) -> Live<verbs_qp_tail> {
        // SAFETY: the caller's promise.
        unsafe {
            Live::at(NonNull::new_unchecked(qp.as_ptr().byte_add(self.layout().qp_ex).cast()))
        }
    }

    /// Whether the QP has the `ibv_wr_*` functions.
    pub fn is_extended(&self, qp: Live<ibv_qp>) -> bool {
        // SAFETY: the QPs of a provider that makes extended ones are all `verbs_qp`. Those of the
        // others may end sooner.
        let tail = self.ops().create_qp_ex.map(|_| unsafe { self.tail(qp) });
        tail.is_some_and(|tail| get!(tail.comp_mask) & VERBS_QP_EX != 0)
    }

    pub fn create_channel(&self) -> Result<Live<ibv_comp_channel>> {
        let fd = self.uverbs()?.create_channel().map_err(refused)?.into_raw_fd();
        let channel = ibv_comp_channel { context: self.context.as_ptr(), fd, refcnt: 0 };
        // SAFETY: it is the public struct itself.
        Ok(unsafe { Live::leak(Box::new(channel)) })
    }

    /// # Safety
    ///
    /// The channel is of this context, and is not used again.
    pub unsafe fn destroy_channel(&self, channel: Live<ibv_comp_channel>) {
        // SAFETY: it was leaked as itself, and owns its descriptor.
        drop(unsafe { OwnedFd::from_raw_fd(channel.reclaim::<ibv_comp_channel>().fd) });
    }

    /// The thread may be cancelled while it waits.
    pub fn cq_event(&self, channel: Live<ibv_comp_channel>) -> Result<Cookie> {
        self.borrow(get!(channel.fd)).and_then(read_cq_event).map_err(refused)
    }

    /// Likewise.
    pub fn async_event(&self) -> Result<AsyncEvent> {
        self.borrow(self.events().fd).and_then(read_async_event).map_err(refused)
    }

    fn borrow(&self, fd: RawFd) -> Result<BorrowedFd<'_>, Errno> {
        // SAFETY: the callers pass the descriptor of an object that is live during their call.
        (fd != -1).then(|| unsafe { BorrowedFd::borrow_raw(fd) }).ok_or(Errno::EBADF)
    }

    fn inquiry(&self) -> Result<Inquiry<'_>> {
        self.uverbs().map(Inquiry)
    }
}

/// The kernel's own answers. No provider has a say in GIDs and P_Keys.
impl Queries for Hosted {
    fn query_device(&self) -> Result<ibv_device_attr_ex> {
        self.inquiry()?.query_device()
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        self.inquiry()?.query_port(port)
    }

    fn query_gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
        let found = self.uverbs()?.query_gid(port, index).map_err(refused);
        self.explain(found, |why, errno| why.no_gid(errno, port, index))
    }

    fn query_gids(&self) -> Result<Vec<ibv_gid_entry>> {
        self.inquiry()?.query_gids()
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16> {
        self.inquiry()?.query_pkey(port, index)
    }
}
