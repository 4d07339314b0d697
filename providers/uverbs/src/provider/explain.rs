//! Finding out why the kernel refused. None of this runs when a call succeeds.

use std::net::Ipv6Addr;

use ibvrs_abi::verbs::*;
use ibvrs_core::{Device, Errno, Error, Region, Result, rules};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::{Driver, Kernel, Object, Qp};
use crate::transport::refused;

/// Maps the kernel's errno to an error whose cause is the fault that `diagnosis` finds.
pub(super) fn by(diagnosis: impl FnOnce(Errno) -> Result<()>) -> impl FnOnce(Errno) -> Error {
    |errno| refused(errno).explained_by(|| diagnosis(errno))
}

impl<D: Driver> Kernel<D> {
    /// Explains a refusal to make an object. If `diagnosis` finds nothing wrong with the request,
    /// the device may have run out: `most` gives the name and value of that limit.
    pub(super) fn creating(
        &self,
        most: fn(&ibv_device_attr) -> (&str, i32),
        diagnosis: impl FnOnce(&ibv_device_attr, Errno) -> Result<()>,
    ) -> impl FnOnce(Errno) -> Error {
        move |errno| {
            refused(errno).explained_by(|| {
                let limits = self.limits()?;
                diagnosis(&limits, errno)?;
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
    }

    pub(super) fn limits(&self) -> Result<ibv_device_attr> {
        Ok(self.query_device()?.orig_attr)
    }

    pub(super) fn check_port(&self, port: u32) -> Result<()> {
        rules::check_port(port, self.query_device()?.phys_port_cnt_ex)
    }

    pub(super) fn check_gid(&self, port: u32, index: u32) -> Result<()> {
        self.check_port(port)?;
        let last = i64::from(self.query_port(port as u8)?.gid_tbl_len) - 1;
        rules::at_most("the GID index", i64::from(index), last)
    }

    pub(super) fn check_address(&self, attr: &ibv_ah_attr, errno: Errno) -> Result<()> {
        if self.uverbs.node.kind == IBV_NODE_RNIC {
            return Err(Error::unsupported("address handles"));
        }
        rules::check_address(self, attr)?;
        self.check_route(attr, errno)
    }

    /// On RoCE the kernel looks for the destination's MAC address, by IP routing.
    fn check_route(&self, attr: &ibv_ah_attr, errno: Errno) -> Result<()> {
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

    pub(super) fn check_qp(
        &self,
        limits: &ibv_device_attr,
        cap: &ibv_qp_cap,
        srq: bool,
    ) -> Result<()> {
        rules::check_qp(limits, cap, srq)?;
        if self.uverbs.node.kind == IBV_NODE_RNIC && cap.max_send_wr == 0 {
            return Err(Error::invalid("max_send_wr is 0, and an iWARP QP needs a send queue"));
        }
        rules::at_most("max_inline_data", cap.max_inline_data, D::MAX_INLINE)
    }

    pub(super) fn check_srq_change(
        &self,
        srq: &Object<D::Srq>,
        attr: &ibv_srq_attr,
        mask: ibv_srq_attr_mask,
    ) -> Result<()> {
        let mut wanted = self.uverbs.query_srq(srq.handle).map_err(refused)?;
        if mask.contains(IBV_SRQ_MAX_WR) {
            wanted.max_wr = attr.max_wr;
            rules::check_srq(&self.limits()?, &wanted)?;
        }
        if mask.contains(IBV_SRQ_LIMIT) {
            wanted.srq_limit = attr.srq_limit;
        }
        rules::at_most("srq_limit", wanted.srq_limit, wanted.max_wr)
    }

    pub(super) fn check_modify(
        &self,
        qp: &Qp<D::Qp>,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
        errno: Errno,
    ) -> Result<()> {
        let (now, _) =
            self.uverbs.query_qp(qp.handle, IBV_QP_STATE | IBV_QP_PORT).map_err(refused)?;
        // iWARP has a state machine of its own.
        if self.uverbs.node.kind == IBV_NODE_RNIC {
            return Ok(());
        }
        rules::check_transition(qp.kind, now.qp_state, attr, mask)?;
        rules::check_attributes(self, now.port_num, attr, mask)?;
        if mask.contains(IBV_QP_AV) { self.check_route(&attr.ah_attr, errno) } else { Ok(()) }
    }
}

pub(super) fn check_region(limits: &ibv_device_attr, region: &Region, errno: Errno) -> Result<()> {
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
