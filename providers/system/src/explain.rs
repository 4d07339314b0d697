//! What was wrong with a call that the library refused with a bare errno. None of this runs when
//! a call succeeds.

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Provider, Queries, Region, Result, rules};

use crate::{System, provider::Qp};

/// What the kernel means by refusing to open the XRC domain of a file.
pub fn check_domain_of_file(oflags: i32, errno: Errno) -> Result<()> {
    let cause = match errno {
        Errno::EAGAIN if oflags & libc::O_CREAT == 0 => {
            "the file has no domain, and O_CREAT is not set"
        }
        Errno::EINVAL if oflags & libc::O_EXCL != 0 => "the file has a domain, and O_EXCL is set",
        _ => return Ok(()),
    };
    Err(Error::new(errno, cause))
}

/// Gives a failure its cause.
pub trait Explained {
    /// Takes the cause from `check`, if that finds a fault and the device has the verb.
    fn explained(self, check: impl FnOnce(Errno) -> Result<()>) -> Self;
}

impl<T> Explained for Result<T> {
    fn explained(self, check: impl FnOnce(Errno) -> Result<()>) -> Self {
        self.map_err(|error| match error.errno() {
            Errno::EOPNOTSUPP => error,
            errno => error.explained_by(|| check(errno)),
        })
    }
}

impl System {
    pub(crate) fn check_port(&self, port: u32) -> Result<()> {
        rules::check_port(port, self.query_device()?.phys_port_cnt_ex)
    }

    pub(crate) fn check_gid_index(&self, port: u32, index: u32) -> Result<()> {
        self.check_port(port)?;
        let length = self.query_port(port as u8)?.gid_tbl_len;
        rules::at_most("the GID index", i64::from(index), i64::from(length) - 1)
    }

    pub(crate) fn check_pkey_index(&self, port: u8, index: u32) -> Result<()> {
        let length = self.query_port(port)?.pkey_tbl_len;
        rules::at_most("the P_Key index", i64::from(index), i64::from(length) - 1)
    }

    pub(crate) fn check_region(&self, region: &Region, errno: Errno) -> Result<()> {
        let Region { start, length, access, .. } = *region;
        rules::check_region(&self.limits, region)?;
        match errno {
            Errno::EFAULT => Err(rules::unmapped(start, length, access)),
            Errno::ENOMEM | Errno::EPERM => Err(Error::new(
                errno,
                format!("cannot pin {length} bytes; is `ulimit -l` too low?"),
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_change(
        &self,
        qp: &Qp,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        // The rules are InfiniBand's, for the kinds of QP that its specification has.
        if self.is_iwarp || qp.kind == IBV_QPT_RAW_PACKET {
            return Ok(());
        }
        let (now, _) = self.query_qp(qp, IBV_QP_STATE | IBV_QP_PORT)?;
        rules::check_transition(qp.kind, now.qp_state, attr, mask)?;
        rules::check_attributes(self, now.port_num, attr, mask)
    }
}
