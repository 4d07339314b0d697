//! XRC domains. One is an identity, which its SRQs and its receiving QPs show in their records.

use std::os::fd::BorrowedFd;

use ibvrs_core::{Doing, Errno, Error, Kept, PrivateFd, Result};
use libc::{O_CREAT, O_EXCL};
use zerocopy::IntoBytes;

use crate::{
    context::{Context, Tables},
    fabric::digest,
};

/// A handle of an XRC domain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Xrcd(pub(crate) u32);

pub struct Domain {
    /// Never zero.
    identity: u64,
    /// How many SRQs and handles of QPs are in it.
    users: usize,
    /// For the domain of a file: what tells other endpoints that it exists.
    _name: Option<Kept<PrivateFd>>,
}

impl Tables {
    fn domain(&mut self, xrcd: Xrcd) -> Result<&mut Domain> {
        self.domains.get_mut(&xrcd.0).ok_or_else(|| Error::invalid("the XRC domain does not exist"))
    }

    /// Counts one more user, and returns the domain's identity.
    pub fn join_domain(&mut self, xrcd: Xrcd) -> Result<u64> {
        let domain = self.domain(xrcd)?;
        domain.users += 1;
        Ok(domain.identity)
    }

    pub fn leave_domain(&mut self, xrcd: Xrcd) {
        self.domains.entry(xrcd.0).and_modify(|domain| domain.users -= 1);
    }
}

impl Context {
    pub fn open_domain(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> Result<Xrcd> {
        let (identity, name) = match file {
            None => (crate::fabric::random()? | 1, None),
            Some(file) => {
                let found = nix::sys::stat::fstat(file).doing("inspect the domain's file")?;
                // Each adapter has its own domain for a file.
                let place = [found.st_dev, found.st_ino, self.port.guid()];
                let identity = digest(&[place.as_bytes()]) >> 2 << 2 | 2;
                let (name, existed) = self.endpoint.hold_name(identity)?;
                if !existed && oflags & O_CREAT == 0 {
                    return Err(Error::new(
                        Errno::EAGAIN,
                        "the file has no domain, and O_CREAT is not set",
                    ));
                }
                if existed && oflags & O_EXCL != 0 {
                    return Err(Error::invalid("the file has a domain, and O_EXCL is set"));
                }
                (identity, Some(name))
            }
        };
        let mut tables = self.tables();
        let handle = tables.pd_slots.take()?;
        tables.domains.insert(handle, Domain { identity, users: 0, _name: name });
        Ok(Xrcd(handle))
    }

    pub fn close_domain(&self, xrcd: Xrcd) -> Result<()> {
        let mut tables = self.tables();
        if let users @ 1.. = tables.domain(xrcd)?.users {
            return Err(Error::new(
                Errno::EBUSY,
                format!("{users} SRQs and QPs still use the domain"),
            ));
        }
        tables.domains.remove(&xrcd.0);
        tables.pd_slots.free(xrcd.0);
        Ok(())
    }
}
