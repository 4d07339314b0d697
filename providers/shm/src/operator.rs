//! Looking at a fabric from outside, and giving it faults.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result, rules};

use crate::{
    Fabric,
    fabric::{Dial, Member, Peer, Peers},
    limits::{QP_INDEX_BITS, TABLE_LENGTH},
    shared::{SRQ, Tally, Urgency},
};

/// How long a member has to answer.
const PATIENCE: Duration = Duration::from_secs(1);

/// What can be done to a fabric. It lasts until it is undone, or the last member has gone.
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
    /// If not, it is stopped, and nothing more is known of it.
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

/// A member of a fabric that has no device open.
pub struct Operator {
    member: Member,
}

impl Operator {
    /// Fails with `ENODEV` if no process has the fabric's device open.
    pub fn attach(fabric: &Fabric) -> Result<Self> {
        if !fabric.slots().any(|slot| fabric.knock(slot)) {
            return Err(Error::new(Errno::ENODEV, "no process has this fabric's shm0 open"));
        }
        Ok(Self { member: Member::join(fabric)? })
    }

    fn reach(&self, slot: u32, dial: &mut Dial) -> Result<Arc<Peer>> {
        Peers::default().reach(&self.member, slot, dial, PATIENCE)
    }

    /// Queries and requests show the fault once this returns, and its events follow.
    pub fn inject(&self, fault: Fault) -> Result<()> {
        let (port, fabric, last) =
            (self.member.port(), self.member.fabric(), TABLE_LENGTH as u32 - 1);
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
                let peer = self.find_qp(qp)?;
                if peer.segment.qp(qp).settings.state() == IBV_QPS_RESET {
                    return Err(Error::invalid(format!(
                        "QP {qp:#x} is in RESET, which no error leaves"
                    )));
                }
                peer.segment.qp(qp).settings.fail();
                peer.segment.announce(qp, Urgency::Solicited);
                peer.segment.raise(qp, IBV_EVENT_QP_FATAL);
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
        fabric.slots().for_each(|slot| _ = fabric.knock(slot));
        Ok(())
    }

    /// The member that has this QP.
    fn find_qp(&self, qp: u32) -> Result<Arc<Peer>> {
        let (slot, missing) =
            (qp >> QP_INDEX_BITS, || Error::new(Errno::ENOENT, format!("there is no QP {qp:#x}")));
        let peer = self.reach(slot, &mut Dial::default()).map_err(|error| match error.errno() {
            Errno::EAGAIN => {
                Error::new(Errno::EAGAIN, format!("the process of QP {qp:#x} is stopped"))
            }
            _ => missing(),
        })?;
        report(slot, &peer).qps.iter().any(|it| it.number == qp).then_some(peer).ok_or_else(missing)
    }

    /// The open devices, by slot.
    pub fn members(&self) -> Vec<MemberReport> {
        let mut slots: Vec<_> = self.member.fabric().slots().collect();
        slots.sort_unstable();
        let describe = |slot| {
            let dial = &mut Dial::default();
            match self.reach(slot, dial) {
                Ok(peer) => Some(report(slot, &peer)),
                Err(error) if error.errno() == Errno::EAGAIN => {
                    let (pid, (counters, qps)) =
                        (dial.process().filter(|&pid| pid != 0), Default::default());
                    Some(MemberReport { slot, pid, answers: false, counters, qps })
                }
                Err(_) => None,
            }
        };
        slots.into_iter().filter_map(describe).collect()
    }
}

fn report(slot: u32, peer: &Peer) -> MemberReport {
    let (mut total, mut qps) = (Counters::default(), Vec::new());
    total.add(&peer.segment.departed[0], &peer.segment.departed[1]);
    for index in peer.segment.existing.iter() {
        let (record, mut counters) = (peer.segment.qp(index), Counters::default());
        for sum in [&mut total, &mut counters] {
            sum.add(&record.own.sent, &record.placement.received);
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
    MemberReport {
        slot,
        pid: Some(peer.process).filter(|&pid| pid != 0),
        answers: true,
        counters: total,
        qps,
    }
}
