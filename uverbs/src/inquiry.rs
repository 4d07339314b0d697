//! Asking the kernel about a device, and finding out why it refused.
//!
//! The kernel answers with a bare errno. Each method here that takes one returns it with the cause
//! that the rules find, and none of them runs when a call succeeds.

use std::net::Ipv6Addr;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Doing, Errno, Error, Queries, Region, Result, rules};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::{Uverbs, refused};

/// Questions to an open device.
#[derive(Clone, Copy, Debug)]
pub struct Inquiry<'a>(pub &'a Uverbs);

impl Queries for Inquiry<'_> {
    fn query_device(&self) -> Result<ibv_device_attr_ex> {
        self.0.query_device().map_err(refused)
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        self.0.query_port(port).map_err(|errno| self.no_port(errno, port))
    }

    fn query_port_speed(&self, port: u32) -> Result<u64> {
        self.0.query_port_speed(port).map_err(refused)
    }

    fn query_gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
        self.0.query_gid(port, index).map_err(|errno| self.no_gid(errno, port, index))
    }

    fn query_gids(&self) -> Result<Vec<ibv_gid_entry>> {
        self.0.query_gids().map_err(refused)
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16> {
        self.0.node.read_pkey(port, index).doing(format_args!("read P_Key {index} of port {port}"))
    }
}

impl Inquiry<'_> {
    /// Why a port could not be queried.
    pub fn no_port(self, errno: Errno, port: u8) -> Error {
        refused(errno).explained_by(|| self.check_port(port.into()))
    }

    /// Why an entry of a GID table could not be read.
    pub fn no_gid(self, errno: Errno, port: u32, index: u32) -> Error {
        refused(errno).explained_by(|| {
            self.check_port(port)?;
            let last = i64::from(self.query_port(port as u8)?.gid_tbl_len) - 1;
            rules::at_most("the GID index", i64::from(index), last)
        })
    }

    /// Why there is no new PD.
    pub fn no_pd(self, errno: Errno) -> Error {
        self.not_made(errno, |it| ("max_pd", it.max_pd), |_| Ok(()))
    }

    /// Why `region` was not registered.
    pub fn no_region(self, errno: Errno, region: &Region) -> Error {
        self.not_made(errno, |it| ("max_mr", it.max_mr), |it| check_region(it, region, errno))
    }

    /// Why there is no new window.
    pub fn no_window(self, errno: Errno, kind: ibv_mw_type) -> Error {
        let check = |_: &_| match kind {
            IBV_MW_TYPE_1 | IBV_MW_TYPE_2 => Ok(()),
            _ => Err(Error::invalid(format!("{kind:?} is no type of window"))),
        };
        self.not_made(errno, |it| ("max_mw", it.max_mw), check)
    }

    /// Why there is no new CQ, on a context that has `vectors` completion vectors.
    pub fn no_cq(self, errno: Errno, entries: u32, vector: u32, vectors: u32) -> Error {
        let check = |it: &_| rules::check_cq(it, entries).and(rules::check_vector(vector, vectors));
        self.not_made(errno, |it| ("max_cq", it.max_cq), check)
    }

    /// Why a CQ keeps its size.
    pub fn cq_not_resized(self, error: Error, entries: u32) -> Error {
        error.explained_by(|| rules::check_cq(&self.limits()?, entries))
    }

    /// Names the device's own limit, if that is why a provider cannot lay out a QP's queues.
    pub fn qp_too_large(self, error: Error, cap: &ibv_qp_cap, has_srq: bool) -> Error {
        error.explained_by(|| rules::check_qp(&self.limits()?, cap, has_srq))
    }

    /// Why there is no new QP. No query tells `max_inline`.
    pub fn no_qp(self, errno: Errno, cap: &ibv_qp_cap, has_srq: bool, max_inline: u32) -> Error {
        let check = |limits: &_| {
            rules::check_qp(limits, cap, has_srq)?;
            if self.is_iwarp() && cap.max_send_wr == 0 {
                return Err(Error::invalid("max_send_wr is 0, and an iWARP QP needs a send queue"));
            }
            rules::at_most("max_inline_data", cap.max_inline_data, max_inline)
        };
        self.not_made(errno, |it| ("max_qp", it.max_qp), check)
    }

    /// Why a QP stays as it is.
    pub fn qp_not_modified(
        self,
        errno: Errno,
        qp: u32,
        kind: ibv_qp_type,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Error {
        refused(errno).explained_by(|| {
            let (now, _) = self.0.query_qp(qp, IBV_QP_STATE | IBV_QP_PORT).map_err(refused)?;
            // iWARP has a state machine of its own.
            if self.is_iwarp() {
                return Ok(());
            }
            rules::check_transition(kind, now.qp_state, attr, mask)?;
            rules::check_attributes(&self, now.port_num, attr, mask)?;
            if mask.contains(IBV_QP_AV) { self.check_route(&attr.ah_attr, errno) } else { Ok(()) }
        })
    }

    /// Why there is no new SRQ.
    pub fn no_srq(self, errno: Errno, attr: &ibv_srq_attr) -> Error {
        self.not_made(errno, |it| ("max_srq", it.max_srq), |it| rules::check_srq(it, attr))
    }

    /// Why an SRQ stays as it is.
    pub fn srq_not_modified(
        self,
        error: Error,
        srq: u32,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Error {
        error.explained_by(|| {
            let mut wanted = self.0.query_srq(srq).map_err(refused)?;
            if mask.contains(IBV_SRQ_MAX_WR) {
                wanted.max_wr = attr.max_wr;
                rules::check_srq(&self.limits()?, &wanted)?;
            }
            if mask.contains(IBV_SRQ_LIMIT) {
                wanted.srq_limit = attr.srq_limit;
            }
            rules::at_most("srq_limit", wanted.srq_limit, wanted.max_wr)
        })
    }

    /// Why there is no new address handle.
    pub fn no_address(self, errno: Errno, attr: &ibv_ah_attr) -> Error {
        let check = |_: &_| {
            if self.is_iwarp() {
                return Err(Error::unsupported("address handles"));
            }
            rules::check_address(&self, attr)?;
            self.check_route(attr, errno)
        };
        self.not_made(errno, |it| ("max_ah", it.max_ah), check)
    }

    /// Explains a refusal to make an object. If `check` finds nothing wrong with the request, the
    /// device may have run out: `most` gives the name and value of that limit.
    fn not_made(
        self,
        errno: Errno,
        most: fn(&ibv_device_attr) -> (&str, i32),
        check: impl FnOnce(&ibv_device_attr) -> Result<()>,
    ) -> Error {
        refused(errno).explained_by(|| {
            let limits = self.limits()?;
            check(&limits)?;
            let (name, count) = most(&limits);
            match errno {
                Errno::EINVAL | Errno::ENOMEM => Err(Error::invalid(format!(
                    "the kernel refused: {}; the device's {name} is {count}, for all its users together",
                    errno.desc()
                ))),
                _ => Ok(()),
            }
        })
    }

    fn limits(self) -> Result<ibv_device_attr> {
        Ok(self.query_device()?.orig_attr)
    }

    fn is_iwarp(self) -> bool {
        self.0.node.kind == IBV_NODE_RNIC
    }

    fn check_port(self, port: u32) -> Result<()> {
        rules::check_port(port, self.query_device()?.phys_port_cnt_ex)
    }

    /// On RoCE the kernel looks for the destination's MAC address, by IP routing.
    fn check_route(self, attr: &ibv_ah_attr, errno: Errno) -> Result<()> {
        let (port, index) = (attr.port_num, attr.grh.sgid_index);
        let unresolved = [Errno::ETIMEDOUT, Errno::ENETUNREACH, Errno::EHOSTUNREACH, Errno::ENODEV];
        match self.query_gid(port.into(), index.into())? {
            Some(source) if attr.is_global != 0 && unresolved.contains(&errno) => {
                let [from, to] =
                    [source.gid, attr.grh.dgid].map(|gid| Ipv6Addr::from(gid.raw).to_canonical());
                let cause = format!(
                    "{to} cannot be reached from GID index {index} of port {port}, which is {from}"
                );
                Err(Error::new(errno, cause))
            }
            _ => Ok(()),
        }
    }
}

fn check_region(limits: &ibv_device_attr, region: &Region, errno: Errno) -> Result<()> {
    let Region { start, length, access, .. } = *region;
    let cause = match (errno, getrlimit(Resource::RLIMIT_MEMLOCK)) {
        (Errno::ENOMEM | Errno::EPERM, Ok((limit, _))) if limit != RLIM_INFINITY => format!(
            "cannot pin {length} bytes: without CAP_IPC_LOCK, RLIMIT_MEMLOCK allows {limit} bytes \
             for all of this process's regions together; raise it with `ulimit -l`"
        ),
        (Errno::EFAULT, _) => return Err(rules::unmapped(start, length, access)),
        (Errno::EOPNOTSUPP, _) => return Err(Error::unsupported(format_args!("{access:?}"))),
        _ if length == 0 => "the region is empty".to_owned(),
        _ => return rules::check_region(limits, region),
    };
    Err(Error::new(errno, cause))
}
