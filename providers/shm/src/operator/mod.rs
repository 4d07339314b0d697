//! Looking at a fabric from outside, and giving it faults.

mod faults;

use std::{net::IpAddr, sync::atomic::Ordering::Relaxed};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};

pub use self::faults::{Aim, Fault, LinkAim, LinkFault};
use crate::{
    Fabric,
    context::publish_addresses,
    fabric::{Endpoint, open_segment},
    limits::QP_INDEX_BITS,
    os::{self, ThreadState},
    shared::{SRQ, Segment, Tally, Traffic},
    subnet::{Adapter, Host, Link, Port},
};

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
    pub host: String,
    pub device: &'static str,
    /// `None` if it is in a PID namespace that this one cannot see.
    pub pid: Option<i32>,
    /// If not, it is stopped.
    pub answers: bool,
    pub counters: Counters,
    pub qps: Vec<QpReport>,
}

/// The port of one of a host's devices.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct PortReport {
    pub host: String,
    pub node_name: String,
    pub device: &'static str,
    pub guid: u64,
    pub lid: u16,
    pub is_ethernet: bool,
    pub is_up: bool,
    pub is_removed: bool,
    pub addresses: Vec<IpAddr>,
    pub traffic: Traffic,
    /// Those from it that are not sound, with the host and the device at the other end.
    pub links: Vec<(String, &'static str, Link)>,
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
        fabric.inspect().ok_or_else(nobody)?;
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

    /// Adds a host that has no device open yet, and returns its adapters.
    pub fn add_host(&self, host: &Host) -> Result<Vec<Adapter>> {
        let adapters = host.adapters()?;
        let endpoint = Endpoint::on(&adapters[0])?;
        endpoint
            .subnet()
            .find(adapters[0].guid())
            .inspect(|port| publish_addresses(&endpoint, port));
        Ok(adapters)
    }

    /// The segment that has this QP.
    fn find_qp(&self, qp: u32) -> Result<Segment> {
        let slot = qp >> QP_INDEX_BITS;
        let has_it = |it: &Segment| count(slot, it).1.iter().any(|it| it.number == qp);
        let segment = open_segment(&self.endpoint, slot).ok().filter(has_it);
        segment.ok_or_else(|| Error::new(Errno::ENOENT, format!("there is no QP {qp}")))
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
            let port = self.endpoint.subnet().port(identity.port.load(Relaxed) as u16);
            let (host, device) =
                port.map(|it| (it.host_name(), it.device_name())).unwrap_or_default();
            MemberReport {
                slot,
                host,
                device,
                pid,
                answers: !pid.is_some_and(is_stopped),
                counters,
                qps,
            }
        };
        self.segments().map(describe).collect()
    }

    /// The ports, in the order in which they joined.
    pub fn ports(&self) -> Vec<PortReport> {
        let subnet = self.endpoint.subnet();
        let describe = |port: &Port| {
            let links = subnet.ports().map(|to| (to, port.link_to(to)));
            let links = links.filter(|(_, link)| *link != Link::default());
            PortReport {
                host: port.host_name(),
                node_name: port.node_name(),
                device: port.device_name(),
                guid: port.guid(),
                lid: port.lid(),
                is_ethernet: port.is_ethernet(),
                is_up: port.is_up(),
                is_removed: port.is_removed(),
                addresses: port.addresses().map(|it| it.ip).collect(),
                traffic: self.endpoint.fabric().traffic(subnet, port),
                links: links.map(|(to, link)| (to.host_name(), to.device_name(), link)).collect(),
            }
        };
        subnet.ports().map(describe).collect()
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
