//! The rules, and the work in flight that they are applied to.
//!
//! A rule is a function from a request to a [`Verdict`]. `--check` applies it when the request is posted. Both that and
//! `--explain` apply it again when the request fails or stalls, and may then trust what was only likely before.
//!
//! - `posting`, `completion`: following each request. `work`: what is kept of one.
//! - `memory`, `connection`, `cq`: the rules. `failure`: the causes of a failure or a stall.
//! - `watchdog`: the thread that notices hangs. `budget`: how much time the costly checks get.

pub mod budget;
mod completion;
pub mod connection;
mod cq;
mod failure;
pub mod memory;
mod posting;
pub mod watchdog;
mod work;

use ibvrs_abi::verbs::ibv_wc_status;

pub use self::{
    cq::Sleepers,
    posting::Posting,
    work::{InFlight, Target, Work},
};
use crate::finding::Finding;

/// What a rule says.
type Verdict = Result<(), Box<Finding>>;

/// When a rule is applied.
#[derive(Clone, Copy, PartialEq)]
enum Moment {
    /// Only what is certain counts.
    Posting,
    /// The request has failed so. One that has stalled counts as having had no answer.
    Failure(ibv_wc_status),
}

/// Ends a rule with a finding.
macro_rules! found {
    ($id:ident, $($message:tt)*) => {
        $crate::finding::Finding::new($crate::finding::Id::$id, format_args!($($message)*))
    };
}
use found;
