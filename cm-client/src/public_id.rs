//! The QP of an id, as the manager's core sees it.

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use ibvrs_abi::verbs::*;
use ibvrs_cm::{Ece, verbs::QueuePair};
use ibvrs_core::Result;
use libibverbs_rs::{QpControl, WeakQpControl};

use crate::{devices::Device, error::cause};

/// The code for 0.64 ms. The manager's own choice makes a sender pause for 655 ms whenever it finds
/// no receive.
const RNR_PAUSE: u8 = 12;

#[derive(Default)]
pub(crate) struct PublicId {
    /// The program may drop the QP before the id, and that must end it.
    qp: OnceLock<WeakQpControl>,
    refused: AtomicBool,
}

pub(crate) struct Qp<'a> {
    control: QpControl,
    refused: &'a AtomicBool,
}

impl PublicId {
    /// Gives the id its one QP.
    pub fn adopt(&self, control: QpControl) -> Qp<'_> {
        self.qp.get_or_init(|| control.downgrade());
        Qp { control, refused: &self.refused }
    }

    fn control(&self) -> Option<QpControl> {
        self.qp.get()?.upgrade()
    }

    /// Flushes the QP's requests.
    pub fn flush(&self) -> Result<()> {
        let failed = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        self.control().map_or(Ok(()), |qp| qp.modify(&failed, IBV_QP_STATE)).map_err(cause)
    }

    /// Whether the QP has refused a change of its state.
    pub fn has_refused(&self) -> bool {
        self.refused.load(Relaxed)
    }
}

impl ibvrs_cm::PublicId for PublicId {
    type Device = Device;

    fn qp(&self) -> Option<impl QueuePair> {
        self.control().map(|control| Qp { control, refused: &self.refused })
    }

    fn for_request(&self) -> Self {
        Self::default()
    }
}

/// No provider of the Rust API has ECE options.
impl QueuePair for Qp<'_> {
    fn number(&self) -> u32 {
        self.control.number()
    }

    fn has_srq(&self) -> bool {
        self.control.has_srq()
    }

    fn modify(&self, attributes: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        let modified =
            self.control.modify(&ibv_qp_attr { min_rnr_timer: RNR_PAUSE, ..*attributes }, mask);
        modified.map_err(cause).inspect_err(|_| self.refused.store(true, Relaxed))
    }

    fn ece(&self) -> Result<Ece> {
        Ok(Ece::default())
    }

    fn set_ece(&self, _: Ece) -> Result<()> {
        Ok(())
    }

    fn attach(&self, gid: &ibv_gid, lid: u16) -> Result<()> {
        self.control.attach(gid.raw.into(), lid).map_err(cause)
    }

    fn detach(&self, gid: &ibv_gid, lid: u16) -> Result<()> {
        self.control.detach(gid.raw.into(), lid).map_err(cause)
    }
}
