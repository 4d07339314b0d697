//! The faults that a fabric can be given, and where they are aimed.

use std::{net::IpAddr, time::Duration};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result, rules};

use super::Operator;
use crate::{
    limits::{QP_INDEX_BITS, TABLE_LENGTH},
    subnet::{Link, Port},
};

/// What can be done to ports. It lasts until it is undone, or the fabric's last endpoint has gone.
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

/// What can be done to links.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum LinkFault {
    Cut,
    /// Undoes all of the others.
    Heal,
    Delay(Duration),
    Loss {
        share: f64,
        seed: u64,
    },
}

/// Some of a fabric's ports. What is left out does not narrow them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Aim {
    /// A host's name, what `hostname` prints there, or one of its addresses.
    pub host: Option<String>,
    /// Such as `shm1`.
    pub device: Option<String>,
    /// The number of a port within its device.
    pub port: Option<u8>,
}

/// Some of its links: those between a host and its peer, or else all other hosts, or else all there are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LinkAim {
    /// The device and the port may be at either end.
    pub ports: Aim,
    /// A second host.
    pub peer: Option<String>,
    /// Whether the way back to the host is spared.
    pub is_one_way: bool,
}

fn listed(names: impl Iterator<Item = String>) -> String {
    const MOST: usize = 16;

    let mut names = Vec::from_iter(names);
    names.sort();
    names.dedup();
    let rest = if names.len() > MOST { ", ..." } else { "" };
    names[..names.len().min(MOST)].join(", ") + rest
}

impl Operator {
    /// The ports of the host that `text` names, or all.
    fn host(&self, text: Option<&str>) -> Result<Vec<&Port>> {
        let all = Vec::from_iter(self.endpoint.subnet().ports());
        let Some(wanted) = text.map(|text| text.trim().to_ascii_lowercase()) else {
            return Ok(all);
        };
        let those = |is_it: &dyn Fn(&Port) -> bool| {
            Vec::from_iter(all.iter().copied().filter(|it| is_it(it)))
        };
        let named = those(&|port| port.host_name() == wanted);
        if !named.is_empty() {
            return Ok(named);
        }
        let found = match wanted.parse::<IpAddr>() {
            Ok(address) => those(&|port| port.has_address(address)),
            Err(_) => those(&|port| port.node_name().eq_ignore_ascii_case(&wanted)),
        };
        let names = |ports: &[&Port]| listed(ports.iter().map(|port| port.host_name()));
        match found.first().map(|port| port.host()) {
            Some(host) if found.iter().all(|port| port.host() == host) => {
                Ok(those(&|it| it.host() == host))
            }
            Some(_) => Err(Error::invalid(format!("{wanted:?} could be any of {}", names(&found)))),
            None => {
                let cause = format!("the fabric has no host {wanted:?}, only {}", names(&all));
                Err(Error::new(Errno::ENOENT, cause))
            }
        }
    }

    /// Those of `ports` that are of the device and the port that are aimed at, of which there must be one.
    fn narrow<'a>(mut ports: Vec<&'a Port>, aim: &Aim) -> Result<Vec<&'a Port>> {
        aim.port.map_or(Ok(()), |port| rules::check_port(port.into(), 1))?;
        if let Some(wanted) = aim.device.as_ref().map(|name| name.trim().to_ascii_lowercase()) {
            let names = listed(ports.iter().map(|port| port.device_name().to_owned()));
            ports.retain(|port| port.device_name() == wanted);
            if ports.is_empty() {
                return Err(Error::new(
                    Errno::ENOENT,
                    format!("there is no device {wanted:?}, only {names}"),
                ));
            }
        }
        Ok(ports)
    }

    /// Queries and requests show the fault once this returns, and its events follow. An error changes nothing.
    pub fn inject(&self, aim: &Aim, fault: Fault) -> Result<()> {
        let (subnet, ports) =
            (self.endpoint.subnet(), Self::narrow(self.host(aim.host.as_deref())?, aim)?);
        let each = |change: &dyn Fn(&Port)| ports.iter().for_each(|port| change(port));
        let is_aimed_at = |number| ports.iter().any(|port| u32::from(port.number()) == number);
        let find_qp = |qp| match self.find_qp(qp)? {
            segment if is_aimed_at(subnet.port_of_slot(qp >> QP_INDEX_BITS)) => Ok(segment),
            _ => Err(Error::new(Errno::ENOENT, format!("QP {qp} is on another host or device"))),
        };
        match fault {
            Fault::PortDown | Fault::PortUp => each(&|port| port.set_up(fault == Fault::PortUp)),
            Fault::Remove | Fault::Restore => {
                each(&|port| port.set_removed(fault == Fault::Remove))
            }
            Fault::Gid { index, gid } => {
                let length = ports.iter().map(|port| port.shape().gid_table_length()).min();
                rules::at_most("the GID index", index, length.unwrap_or(1) - 1)?;
                each(&|port| port.set_gid(index, gid.into()));
            }
            Fault::PKey { index, pkey } => {
                rules::at_most("the P_Key index", index, TABLE_LENGTH as u32 - 1)?;
                each(&|port| port.set_pkey(index, pkey));
            }
            Fault::QpError { qp } => {
                let segment = find_qp(qp)?;
                let record = segment.qp(qp).filter(|(it, _)| it.settings.state() != IBV_QPS_RESET);
                let in_reset =
                    || Error::invalid(format!("QP {qp} is in RESET, which no error leaves"));
                segment.raise(record.ok_or_else(in_reset)?.0, qp, IBV_EVENT_QP_FATAL, true);
            }
            Fault::FailRequest { nth, qp, status } => {
                if nth == 0 || !(1..=IBV_WC_GENERAL_ERR.0).contains(&status.0) {
                    return Err(Error::invalid(
                        "requests count from 1, and the status must be an error",
                    ));
                }
                qp.map(find_qp).transpose()?;
                subnet.ports().for_each(|port| port.set_counted(is_aimed_at(port.number().into())));
                subnet.directory.countdown.start(nth, qp, *aim != Aim::default(), status);
            }
        }
        subnet.note_change();
        self.segments().for_each(|(_, segment)| segment.doorbell.ring());
        Ok(())
    }

    /// The same for links, which have no events.
    pub fn impair(&self, aim: &LinkAim, fault: LinkFault) -> Result<()> {
        match fault {
            LinkFault::Delay(delay) if delay > Link::LONGEST_DELAY => {
                let most = Link::LONGEST_DELAY;
                return Err(Error::invalid(format!("a delay is at most {most:?}, not {delay:?}")));
            }
            LinkFault::Loss { share, .. } if !(0.0..=1.0).contains(&share) => {
                return Err(Error::invalid(format!("a share is from 0 to 1, not {share}")));
            }
            _ => {}
        }
        let links = self.links(aim)?;
        // A host's links to itself are inside it. They are meant if it has no others, or is named twice.
        let is_inside = |(from, to): &(&Port, &Port)| from.host() == to.host();
        let with_inside = fault == LinkFault::Heal || links.iter().all(is_inside);
        for (from, to) in links.into_iter().filter(|link| with_inside || !is_inside(link)) {
            if let LinkFault::Loss { seed, .. } = fault {
                from.set_seed(seed);
            }
            from.change_link(to, |mut link| match fault {
                LinkFault::Cut => {
                    link.is_cut = true;
                    link
                }
                LinkFault::Heal => Link::default(),
                LinkFault::Delay(delay) => link.with_delay(delay),
                LinkFault::Loss { share, .. } => link.with_loss(share),
            });
        }
        self.endpoint.subnet().note_change();
        Ok(())
    }

    fn links(
        &self,
        LinkAim { ports: aim, peer, is_one_way }: &LinkAim,
    ) -> Result<Vec<(&Port, &Port)>> {
        let (near, mut far) = (self.host(aim.host.as_deref())?, self.host(peer.as_deref())?);
        match (&aim.host, peer) {
            (None, None) if *is_one_way => return Err(Error::invalid("a direction needs a host")),
            (Some(host), None) => {
                far.retain(|port| near.iter().all(|it| it.host() != port.host()));
                if far.is_empty() {
                    return Err(Error::new(
                        Errno::ENOENT,
                        format!("the fabric has no host but {host:?}"),
                    ));
                }
            }
            _ => {}
        }
        let rail = Self::narrow([&near[..], &far[..]].concat(), aim)?;
        let is_on_rail = |port: &Port| aim.device.is_none() || port.device() == rail[0].device();
        let pairs = near.iter().flat_map(|&from| far.iter().map(move |&to| (from, to)));
        let pairs = pairs.filter(|(from, to)| is_on_rail(from) || is_on_rail(to));
        Ok(pairs
            .flat_map(|(from, to)| {
                [(from, to), (to, from)].into_iter().take(2 - usize::from(*is_one_way))
            })
            .collect())
    }
}
