//! A QP that an id moves.

use std::ptr::NonNull;

use ibvrs_abi::verbs::*;
use ibvrs_bindings::{done, linked::*};
use ibvrs_cm::{Ece, verbs::QueuePair};
use ibvrs_core::{Errno, Result};

/// A live QP that something else owns.
pub struct Qp(NonNull<ibv_qp>);

impl Qp {
    /// # Safety
    ///
    /// The QP stays live while this is used.
    pub unsafe fn new(qp: NonNull<ibv_qp>) -> Self {
        Self(qp)
    }
}

/// A device without ECE has no options, which is no failure.
fn unless_lacking(status: i32, what: &str) -> Result<()> {
    match done(status, what) {
        Err(error) if error.errno() == Errno::EOPNOTSUPP => Ok(()),
        outcome => outcome,
    }
}

impl QueuePair for Qp {
    fn number(&self) -> u32 {
        // SAFETY: the QP is live.
        unsafe { (*self.0.as_ptr()).qp_num }
    }

    fn has_srq(&self) -> bool {
        // SAFETY: the QP is live.
        unsafe { !(*self.0.as_ptr()).srq.is_null() }
    }

    fn modify(&self, attributes: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        // C's parameter is not `const`.
        let mut attributes = *attributes;
        // SAFETY: the QP is live.
        done(
            unsafe { ibv_modify_qp(self.0.as_ptr(), &raw mut attributes, mask) },
            "change the QP's state",
        )
    }

    fn ece(&self) -> Result<Ece> {
        let mut ece = ibv_ece::default();
        // SAFETY: the QP is live.
        let status = unsafe { ibv_query_ece(self.0.as_ptr(), &raw mut ece) };
        unless_lacking(status, "query ECE options")?;
        Ok(Ece { vendor_id: ece.vendor_id, attr_mod: ece.options })
    }

    fn set_ece(&self, Ece { vendor_id, attr_mod }: Ece) -> Result<()> {
        let mut ece = ibv_ece { vendor_id, options: attr_mod, comp_mask: 0 };
        // SAFETY: the QP is live.
        unless_lacking(unsafe { ibv_set_ece(self.0.as_ptr(), &raw mut ece) }, "set ECE options")
    }

    fn attach(&self, gid: &ibv_gid, lid: u16) -> Result<()> {
        // SAFETY: the QP is live.
        done(unsafe { ibv_attach_mcast(self.0.as_ptr(), gid, lid) }, "attach the QP to the group")
    }

    fn detach(&self, gid: &ibv_gid, lid: u16) -> Result<()> {
        // SAFETY: the QP is live.
        done(unsafe { ibv_detach_mcast(self.0.as_ptr(), gid, lid) }, "detach the QP from the group")
    }
}
