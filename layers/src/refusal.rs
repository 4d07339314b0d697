//! Calls that are refused, or that wait for ever.

use std::fmt::Arguments;

use ibvrs_core::{Errno, Error, log};

use crate::{
    finding::{Finding, Id, Site},
    mode,
};

/// Libraries that find out what a device can do by trying it.
const PROBERS: [&str; 9] = [
    "libuct",
    "libucs",
    "libfabric",
    "libnccl",
    "librccl",
    "libmpi",
    "libopen-pal",
    "mca_",
    "librdmacm",
];

/// Whether a failure of this call may be the answer to a question, and is then no fault.
fn may_be_a_probe(call: &str, errno: Errno) -> bool {
    const ASKING: [&str; 8] = [
        "ibv_query_",
        "ibv_create_",
        "ibv_alloc_",
        "ibv_reg_",
        "ibv_open_xrcd",
        "rdma_bind_addr",
        "rdma_resolve_addr",
        "rdma_set_option",
    ];

    let is_shortage = matches!(errno, Errno::ENOMEM | Errno::EMFILE | Errno::ENFILE);
    !is_shortage && ASKING.iter().any(|start| call.starts_with(start))
}

/// Says why a control call has failed, wherever that was asked for.
#[cold]
pub fn refused(call: &str, error: &Error) {
    let (mode, errno) = (mode(), error.errno());
    let is_from_a_prober =
        || Site::here().caller().is_some_and(|it| PROBERS.iter().any(|name| it.is_in(name)));
    if !log::tracing() && call == "ibv_cmd_get_context" && errno == Errno::EINVAL {
        return;
    }
    if mode.explains && !log::tracing() && may_be_a_probe(call, errno) && is_from_a_prober() {
        return;
    }
    // A C provider tries commands until one is taken, and its own failure is reported in the end.
    let is_the_programs =
        call.starts_with("rdma_") || call.starts_with("ibv_") && !call.starts_with("ibv_cmd_");
    // Other failures are the machine's or the peer's, and a program must expect them.
    let is_a_mistake = matches!(errno, Errno::EINVAL | Errno::EBUSY | Errno::EFAULT);
    if mode.checks && is_a_mistake && is_the_programs {
        return Finding::new(Id::CallRefused, format_args!("{call}: {error}")).report();
    }
    log::warn(format_args!("{call}: {error}"));
}

/// Says that a call has long been waiting for events to be acknowledged.
#[cold]
pub fn hang(message: Arguments<'_>) {
    match mode().checks {
        true => Finding::new(Id::UnacknowledgedEvents, message).report(),
        false => log::say(message),
    }
}
