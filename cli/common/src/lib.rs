//! What `ibvrs` and `ipoibctl` share. Internal: not a stable interface.

pub mod manual;
pub mod table;

use std::io::{self, ErrorKind};

/// Says on standard error why `program` has failed.
pub fn complain(program: &str, error: &anyhow::Error) {
    // A reader such as `head` may leave early, which needs no remark.
    let cause = error.chain().next().and_then(|cause| cause.downcast_ref::<io::Error>());
    if cause.is_none_or(|cause| cause.kind() != ErrorKind::BrokenPipe) {
        eprintln!("{program}: {error:#}");
    }
}
