//! shm0: an RDMA device between the processes of one machine, which needs no kernel support.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface. `docs/shm0.md` has the protocol
//! and the reasons for it.
//!
//! Each open device is a *member* of a [`Fabric`]. It publishes its keys and receive queues in a
//! *segment* that its peers map, so the thread that posts a request checks it and carries it out
//! alone, and the target makes no call.
//!
//! - `shared`: what is in a segment, and the protocols on it.
//! - `fabric`: joining, leaving, and meeting other members.
//! - `qp`, `srq`, `cq`: the queues, in this process. `recv`: the receiving side of the first two.
//! - `memory`: regions and windows. `xrcd`: XRC domains.
//! - `node`: a member's objects. `progress`: the thread that works while the application sleeps.
//! - `device`, `provider`: the verbs. `operator`: looking at a fabric from outside, and disturbing it.
//! - `os`: the system calls that need `unsafe`.
//!
//! Locks are taken in this order: a QP's `changing`, its send queue, a CQ, a receive queue, an event
//! queue. A node's tables and a QP's attributes are never held across a wait for another thread.

mod cq;
mod device;
mod fabric;
mod limits;
mod memory;
mod node;
mod operator;
mod os;
mod pace;
mod progress;
mod provider;
mod qp;
mod recv;
mod shared;
mod slots;
mod srq;
mod xrcd;

use ibvrs_core::lock;

pub use self::{
    device::Shm,
    fabric::{Fabric, locks},
    limits::{LID, TABLE_LENGTH, VERSION},
    operator::{Counters, Fault, MemberReport, Operator, QpReport},
};
