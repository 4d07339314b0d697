//! What sits between a program and any provider: the checker of `ibvrs run --check`, the explanations of
//! failed completions, the counters of `ibvrs top`, and the timeline of `--trace`.
//!
//! A layer only watches. It is told of each call as plain values, and knows objects by their addresses. The
//! ops table that tells it is in `ffi/verbs`. `docs/check-internals.md` describes the whole.
//!
//! - [`board`]: the records of a process's objects, which other processes read. `meter` counts in those.
//! - `context`, `region`, `queue`: what is done with each call. `check` has the rules, and the work in flight.
//! - [`objects`]: lifetimes. [`finding`]: what is said, and to whom. [`trace`]: the timeline.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.

pub mod board;
mod check;
mod context;
pub mod finding;
mod meter;
mod mode;
pub mod objects;
mod process;
mod queue;
mod refusal;
mod region;
mod shared;
pub mod trace;

pub use self::{
    check::{Posting, Target, Work},
    context::{Context, Device, Port, QpShape},
    mode::{Mode, mode},
    process::at_exit,
    queue::{CompletionQueue, Queue},
    refusal::{hang, refused},
    region::RegionShape,
    shared::now,
};
