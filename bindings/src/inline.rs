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

/// Copies the slots of the `verbs_context` that ends with `context`, and leaves that last field zero.
/// The struct has grown at the front, so the slots that this context is too old for come out empty.
///
/// # Safety
///
/// The context is live.
pub unsafe fn extended_slots(context: *mut ibv_context) -> verbs_context {
    const SLOTS: usize = offset_of!(verbs_context, context);
    const SIZE_FIELD: usize = SLOTS - offset_of!(verbs_context, sz);
    let mut copy = verbs_context::default();
    // SAFETY: the context is live, and no verb writes to these fields. `abi_compat` says whether `sz`
    // precedes it, and `sz` says how many bytes of the whole struct exist.
    unsafe {
        if (*context).abi_compat == usize::MAX {
            let whole = context.byte_sub(SIZE_FIELD).cast::<usize>().read();
            let size = whole.saturating_sub(size_of::<ibv_context>()).min(SLOTS);
            let from = context.cast::<u8>().sub(size);
            (&raw mut copy).cast::<u8>().add(SLOTS - size).copy_from_nonoverlapping(from, size);
        }
    }
    copy
}
