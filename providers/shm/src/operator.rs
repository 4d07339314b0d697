//! Looking at a fabric from outside, and giving it faults.

use std::sync::atomic::Ordering::Relaxed;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result, rules};

use crate::{
    Fabric,
    fabric::{Endpoint, open_segment},
    limits::{QP_INDEX_BITS, TABLE_LENGTH},
    os::{self, ThreadState},
    shared::{SRQ, Segment, Tally},
};

/// What can be done to a fabric. It lasts until it is undone, or the last endpoint has gone.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Fault {
    PortDown,
    PortUp,
    /// Zero makes a hole, here and in the P_Key table.
    Gid {
        index: u32,
        gid: [u8; 16],
    },
    PKey {
        index: u32,
        pkey: u16,
    },
    QpError {
        qp: u32,
    },
    /// Counts from 1, among the send requests of one QP or of all.
    FailRequest {
        nth: u32,
        qp: Option<u32>,
        status: ibv_wc_status,
    },
    Remove,
    Restore,
}

/// Work requests that succeeded, with their bytes, and those of either kind that failed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Counters {
    pub requests: u64,
    pub request_bytes: u64,
    pub receives: u64,
    pub receive_bytes: u64,
    pub errors: u64,
}

/// An open device. Its counters include those of the QPs that it has destroyed.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct MemberReport {
    pub slot: u32,
    /// `None` if it is in a PID namespace that this one cannot see.
    pub pid: Option<i32>,
    /// If not, it is stopped.
    pub answers: bool,
    pub counters: Counters,
    pub qps: Vec<QpReport>,
}

/// A QP.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct QpReport {
    pub number: u32,
    pub kind: ibv_qp_type,
    pub state: ibv_qp_state,
    pub peer: Option<u32>,
    pub counters: Counters,
}

impl Counters {
    fn add(&mut self, sent: &Tally, received: &Tally) {
        for (sum, part) in [
            (&mut self.requests, &sent.done),
            (&mut self.request_bytes, &sent.bytes),
            (&mut self.receives, &received.done),
            (&mut self.receive_bytes, &received.bytes),
            (&mut self.errors, &sent.errors),
        ] {
            *sum = sum.wrapping_add(part.load(Relaxed));
        }
        self.errors = self.errors.wrapping_add(received.errors.load(Relaxed));
    }
}

/// An endpoint of a fabric that has no device open.
pub struct Operator {
    endpoint: Endpoint,
}

impl Operator {
    /// Fails with `ENODEV` if no process has the fabric's device open.
    pub fn attach(fabric: &Fabric) -> Result<Self> {
        let nobody = || Error::new(Errno::ENODEV, "no process has this fabric's shm0 open");
        fabric.inspect(|_| ()).ok_or_else(nobody)?;
        let operator = Self { endpoint: Endpoint::join(fabric)? };
        let has_devices = operator.segments().next().is_some();
        has_devices.then_some(operator).ok_or_else(nobody)
    }

    /// Those of the open devices, by slot.
    fn segments(&self) -> impl Iterator<Item = (u32, Segment)> {
        let mut slots: Vec<_> = self.endpoint.fabric().slots().collect();
        slots.sort_unstable();
        slots.into_iter().filter_map(|slot| Some((slot, open_segment(&self.endpoint, slot).ok()?)))
    }

    /// Queries and requests show the fault once this returns, and its events follow.
    pub fn inject(&self, fault: Fault) -> Result<()> {
        let (port, fabric, last) =
            (self.endpoint.port(), self.endpoint.fabric(), TABLE_LENGTH as u32 - 1);
        match fault {
            Fault::PortDown | Fault::PortUp => port.set_link(fault == Fault::PortUp),
            Fault::Gid { index, gid } => {
                rules::at_most("the GID index", index, last)?;
                port.set_gid(index, ibv_gid { raw: gid }, fabric.gid());
            }
            Fault::PKey { index, pkey } => {
                rules::at_most("the P_Key index", index, last)?;
                port.set_pkey(index, pkey);
            }
            Fault::QpError { qp } => {
                let segment = self.find_qp(qp)?;
                let record = segment.qp(qp).filter(|(it, _)| it.settings.state() != IBV_QPS_RESET);
                let in_reset =
                    || Error::invalid(format!("QP {qp:#x} is in RESET, which no error leaves"));
                segment.raise(record.ok_or_else(in_reset)?.0, qp, IBV_EVENT_QP_FATAL, true);
            }
            Fault::FailRequest { nth, qp, status } => {
                if nth == 0 || !(1..=IBV_WC_GENERAL_ERR.0).contains(&status.0) {
                    return Err(Error::invalid(
                        "requests count from 1, and the status must be an error",
                    ));
                }
                qp.map(|qp| self.find_qp(qp)).transpose()?;
                port.fail_request(nth, qp, status);
            }
            Fault::Remove => port.remove(),
            Fault::Restore => port.restore(),
        }
        self.segments().for_each(|(_, segment)| segment.doorbell.ring());
        Ok(())
    }

    /// The segment that has this QP.
    fn find_qp(&self, qp: u32) -> Result<Segment> {
        let slot = qp >> QP_INDEX_BITS;
        let has_it = |it: &Segment| count(slot, it).1.iter().any(|it| it.number == qp);
        let segment = open_segment(&self.endpoint, slot).ok().filter(has_it);
        segment.ok_or_else(|| Error::new(Errno::ENOENT, format!("there is no QP {qp:#x}")))
    }

    /// The open devices, by slot.
    pub fn members(&self) -> Vec<MemberReport> {
        let describe = |(slot, segment): (u32, Segment)| {
            let (identity, (counters, qps)) = (&segment.identity, count(slot, &segment));
            let (namespace, process) =
                (identity.pid_namespace.load(Relaxed), identity.process.load(Relaxed));
            let pid = match namespace == os::pid_namespace() {
                true => Some(process.cast_signed()),
                false => os::find_process(namespace, process),
            };
            let is_stopped =
                |pid: i32| os::thread_state(None, pid.cast_unsigned()) == ThreadState::Stopped;
            MemberReport { slot, pid, answers: !pid.is_some_and(is_stopped), counters, qps }
        };
        self.segments().map(describe).collect()
    }
}

/// An endpoint's totals, and its QPs.
fn count(slot: u32, segment: &Segment) -> (Counters, Vec<QpReport>) {
    let (mut total, mut qps) = (Counters::default(), Vec::new());
    total.add(&segment.departed[0], &segment.departed[1]);
    for (index, (record, _)) in segment.existing.iter().filter_map(|it| Some((it, segment.qp(it)?)))
    {
        let mut counters = Counters::default();
        for sum in [&mut total, &mut counters] {
            sum.add(&record.sending.tally, &record.receiving.tally);
        }
        let (kind, state) = (record.settings.kind(), record.settings.state());
        let is_connected = kind != IBV_QPT_UD && state != IBV_QPS_RESET;
        let peer =
            Some(record.settings.peer.load(Relaxed)).filter(|&peer| is_connected && peer != 0);
        if kind != SRQ {
            qps.push(QpReport {
                number: slot << QP_INDEX_BITS | index,
                kind,
                state,
                peer,
                counters,
            });
        }
    }
    (total, qps)
}
