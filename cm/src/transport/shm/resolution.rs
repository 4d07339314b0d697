//! Resolving an address: finding the port that has it, and the one of ours to reach that from.

use std::time::{Duration, Instant};

use ibvrs_abi::rdmacm::*;
use ibvrs_core::{Errno, Error, Result};

use super::{
    connection::new_event,
    host::Host,
    id::{IdState, ShmId},
    id_table::{IdTable, find},
    path::Path,
    transit::RECHECK,
};
use crate::{Address, transport::Handle};

impl IdTable {
    pub fn resolve_address(
        &mut self,
        id: Handle,
        from: Option<&Address>,
        to: &Address,
        ms: u32,
    ) -> Result<()> {
        let end = find(&mut self.ids, id)?;
        if let (IdState::Idle, Some(from)) =
            (&end.state, from.copied().or(Address::any(to.family())))
        {
            end.bind(&self.host, &mut self.ports, &from)?;
        }
        match (&end.state, end.source) {
            (IdState::Bound, Some(source)) if source.family() == to.family() => {}
            (IdState::Bound, _) => {
                return Err(Error::invalid("the two addresses are of different families"));
            }
            _ => return Err(Error::invalid("the id listens, or has resolved an address already")),
        }
        self.go_on_resolving(id, *to, Instant::now() + Duration::from_millis(ms.into()))
    }

    /// Another host answers only over a link that works, as to ARP, and is asked until the time is up.
    pub fn go_on_resolving(&mut self, id: Handle, to: Address, until: Instant) -> Result<()> {
        let end = find(&mut self.ids, id)?;
        end.state = IdState::Bound;
        let failure = match end.route_to(&self.host, &to)? {
            None => Errno::ENODEV,
            Some((source, path)) if path.ports[0] == path.ports[1] || self.host.is_open(&path) => {
                (end.source, end.destination) = (Some(source), Some(to.or_loopback()));
                (end.state, end.path) = (IdState::Resolved, Some(path));
                end.raise(new_event(RDMA_CM_EVENT_ADDR_RESOLVED, 0));
                return Ok(());
            }
            Some(_) if Instant::now() < until => {
                end.state = IdState::Resolving { to, until };
                self.set_deadline(id, Some(RECHECK));
                return Ok(());
            }
            Some(_) => Errno::ETIMEDOUT,
        };
        end.raise(new_event(RDMA_CM_EVENT_ADDR_ERROR, -(failure as i32)));
        Ok(())
    }
}

impl ShmId {
    /// The source address and the path of a bound id, unless no host has the destination.
    fn route_to(&self, host: &Host, to: &Address) -> Result<Option<(Address, Path)>> {
        let own_port = self.source.map_or(0, |source| source.port());
        let bound = self
            .path
            .zip(self.source)
            .map(|(path, source)| Ok((host.port(path.ports[0])?, source)));
        let to_group = to.host().is_multicast();
        let (near, far) = if to_group || host.owns(to)? {
            let to = Address::any(to.family()).filter(|_| to_group).unwrap_or(*to).or_loopback();
            let wish = self.path.map(|path| path.ports[0]).or(self.pinned);
            let far = host.port_for(host.id, &to, |port| Some(port.number()) == wish)?;
            let unbound = || Ok((self.pinned.map_or(Ok(far), |it| host.port(it))?, to));
            (bound.unwrap_or_else(unbound), far)
        } else {
            let Some(&far) = host.other_owners(to).first() else { return Ok(None) };
            (bound.unwrap_or_else(|| host.source_for((far, to), self.pinned)), far)
        };
        let (near, source) = near?;
        let far = host.port_for(far.host(), to, |port| port.device() == near.device())?;
        let path = Path::between([
            (near, &source),
            (far, &if to_group { source } else { to.or_loopback() }),
        ]);
        Ok(Some((source.with_port(own_port), path)))
    }
}
