//! What the verbs specification and the kernel require of any device.
//!
//! A provider without a kernel behind it enforces these rules. One with a kernel runs them only
//! after a refusal, to [explain](crate::Error::explained_by) it.

mod limits;
mod path;
mod rnr;
mod transition;

pub use self::{limits::*, path::*, rnr::rnr_wait, transition::*};
