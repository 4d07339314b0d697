//! The slots of a context, through which the inline functions of `<infiniband/verbs.h>` call.

use std::{ffi::c_int, mem::offset_of};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Error, Result};

/// Posts a list of `Request`s to a `Queue`, and points to the first that it refuses.
pub type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

/// The provider's data path. Each field is the inline function of that name after `ibv_`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct DataOps {
    pub post_send: Post<ibv_qp, ibv_send_wr>,
    pub post_recv: Post<ibv_qp, ibv_recv_wr>,
    pub post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
}

impl DataOps {
    /// Takes them from a context's table, so that no call has to look for an empty slot.
    pub fn of(ops: &ibv_context_ops) -> Result<Self> {
        Ok(Self {
            post_send: offered(ops.post_send, "sending")?,
            post_recv: offered(ops.post_recv, "receiving")?,
            post_srq_recv: offered(ops.post_srq_recv, "receiving")?,
            poll_cq: offered(ops.poll_cq, "polling")?,
            req_notify_cq: offered(ops.req_notify_cq, "completion events")?,
        })
    }
}

/// The function in a slot that the library or the provider may have left empty.
pub fn offered<Function>(slot: Option<Function>, feature: &str) -> Result<Function> {
    slot.ok_or_else(|| Error::unsupported(feature))
}

/// Copies the `verbs_context` that ends with `context`. That struct has grown at the front, and
/// the slots that this one is too old for come out empty.
///
/// # Safety
///
/// The context is live, and no other thread is using it.
pub unsafe fn extended_context(context: *mut ibv_context) -> verbs_context {
    const WHOLE: usize = size_of::<verbs_context>();
    const SIZE_FIELD: usize = offset_of!(verbs_context, context) - offset_of!(verbs_context, sz);
    let mut copy = verbs_context::default();
    // SAFETY: the context is live and unchanging, by this function's contract. `abi_compat` says
    // whether `sz` precedes it, and `sz` says how many bytes of the struct exist.
    unsafe {
        let size = match (*context).abi_compat {
            usize::MAX => context.byte_sub(SIZE_FIELD).cast::<usize>().read().min(WHOLE),
            _ => size_of::<ibv_context>(),
        };
        let from = context.add(1).cast::<u8>().sub(size);
        (&raw mut copy).cast::<u8>().add(WHOLE - size).copy_from_nonoverlapping(from, size);
    }
    copy
}
