//! shm0: an RDMA device between the processes of one machine, which needs no kernel support.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface. `docs/shm0-internals.md` has the
//! protocols and the reasons for them.
//!
//! Each open device is an *endpoint* of a [`Fabric`]. It publishes its keys, receive queues and CQs in a
//! *segment* that its peers map. So the thread that posts a request also does the responder's work, and
//! the responder's process makes no call.
//!
//! - `device`, `provider`: the verbs. `operator`: looking at a fabric from outside, and disturbing it.
//! - `sysfs`, `meter`: what `ibvrs run` shows of an adapter, and counts of a job.
//! - `context`: an endpoint's objects. `progress`: the thread that works while the program sleeps.
//! - `qp`, `srq`, `cq`: the queues, in this process. `receive`: the receiving side of the first two.
//! - `memory`: regions and windows. `xrcd`: XRC domains.
//! - `responder`: checking a request and carrying it out.
//! - `fabric`: joining, leaving, and finding other endpoints.
//! - `subnet`: the fabric's hosts, ports and links.
//! - `shared`: what is in a segment, and the protocols on it.
//! - `os`: the system calls and the instructions that need `unsafe`.
//!
//! Locks are taken in this order: a QP's `changing`, its send queue, a CQ, a receive queue, an event
//! queue. A thread in a lane takes none of them, since their holders may be waiting for it. A context's
//! tables and a QP's attributes are never held across a wait for a lane.

mod context;
mod cq;
mod device;
mod fabric;
mod limits;
mod memory;
mod meter;
mod operator;
mod os;
mod progress;
mod provider;
mod qp;
mod receive;
mod responder;
mod shared;
mod slots;
mod srq;
mod subnet;
mod sysfs;
mod xrcd;

use std::collections::TryReserveError;

use ibvrs_core::{Doing, Errno, Result, lock};

pub use self::{
    device::Shm,
    fabric::Fabric,
    limits::VERSION,
    meter::Meter,
    operator::{
        Aim, Counters, Fault, LinkAim, LinkFault, MemberReport, Operator, PortReport, QpReport,
    },
    shared::Traffic,
    subnet::{
        Adapter, Host, InterfaceAddress, Interfaces, Link, Port, Shape, Subnet, device_index,
        first_sibling,
    },
    sysfs::MODALIAS,
};

/// An empty vector with room for a queue's entries, whose number is the program's choice.
fn reserved<T>(entries: usize) -> Result<Vec<T>> {
    let mut room = Vec::new();
    allocated(room.try_reserve_exact(entries), entries).map(|()| room)
}

/// Words what came of making room for a queue of so many entries.
fn allocated(outcome: Result<(), TryReserveError>, entries: usize) -> Result<()> {
    outcome.map_err(|_| Errno::ENOMEM).doing(format_args!("allocate a queue of {entries} entries"))
}
