//! Who has which port, kept by the kernel as locks on the fabric's file `ports`.
//!
//! Each port of each space has a run of bytes there, with a byte for every address. An address
//! locks its byte and a wildcard its families' whole range, so bindings conflict just when their
//! locks do, and a process that dies leaves none behind. Ids that may share a port take read locks.

use std::{
    collections::HashSet,
    fs::{self, File},
    net::IpAddr,
    ops::{Range, RangeInclusive},
    os::unix::fs::OpenOptionsExt,
};

use ibvrs_abi::rdmacm::*;
use ibvrs_core::{Doing, Errno, Error, Result};
use ibvrs_shm::{
    Fabric,
    locks::{holder, lock},
};
use libc::{F_RDLCK, F_UNLCK, F_WRLCK};

use crate::Address;

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
pub const SPACES: [rdma_port_space; 4] = [RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IPOIB, RDMA_PS_IB];
/// The bytes of one family. IPv6 addresses and GIDs are folded to this size.
const FAMILY: u64 = 1 << 32;
/// The bytes of one port: IPv4, IPv6, InfiniBand, and a family to spare.
const PORT: u64 = 4 * FAMILY;

/// The addresses that a binding covers.
#[derive(Clone, Debug, PartialEq)]
pub struct Span(Range<u64>);

impl Span {
    /// `family_only` keeps the IPv6 wildcard from covering IPv4.
    pub fn of(space: rdma_port_space, address: &Address, family_only: bool) -> Result<Self> {
        let [exact, family, both] = Self::around(space, address)?;
        Ok(match address.host() {
            IpAddr::V6(ip)
                if ip.is_unspecified() && !family_only && matches!(address, Address::Ip(_)) =>
            {
                both
            }
            ip if ip.is_unspecified() => family,
            _ => exact,
        })
    }

    /// The spans whose listeners take requests to `address`, the best first.
    pub fn around(space: rdma_port_space, address: &Address) -> Result<[Self; 3]> {
        let (family, host) = match (address, address.host().to_canonical()) {
            // The fabric has one GID.
            (Address::Ib(_), _) => (2, 0),
            (_, IpAddr::V4(ip)) => (0, ip.to_bits()),
            (_, IpAddr::V6(ip)) => (
                1,
                (0..4).fold(0u32, |folded, word| {
                    folded.wrapping_mul(0x9e37_79b1) ^ (ip.to_bits() >> (96 - 32 * word)) as u32
                }),
            ),
        };
        let port = Self::port(space, address.port())?.0.start;
        let (start, pair) = (port + family * FAMILY, port + (family & 2) * FAMILY);
        let exact = start + u64::from(host);
        Ok([exact..exact + 1, start..start + FAMILY, pair..pair + 2 * FAMILY].map(Self))
    }

    fn port(space: rdma_port_space, port: u16) -> Result<Self> {
        let unknown = || Error::new(Errno::EPROTONOSUPPORT, format!("{space:?} is no port space"));
        let space = SPACES.iter().position(|&known| known == space).ok_or_else(unknown)? as u64;
        let start = (space << 16 | u64::from(port)) * PORT;
        Ok(Self(start..start + PORT))
    }

    fn whole_port(&self) -> Self {
        let start = self.0.start - self.0.start % PORT;
        Self(start..start + PORT)
    }

    /// What names its listener's socket.
    pub fn key(&self) -> u64 {
        self.0.start << 2 | ((self.0.end - self.0.start) / FAMILY)
    }
}

/// A port that an id has, until it is given to [`Ports::release`].
pub struct Claim {
    span: Span,
    /// A port that was asked for by number, or may be shared, has a file of its own, so that its lock can conflict with
    /// others of this process. The rest share one, and cost no descriptor.
    file: Option<File>,
}

/// This process's ports.
pub struct Ports {
    fabric: Fabric,
    shared: File,
    /// Where the ports start that have a claim on `shared`.
    ephemeral: HashSet<u64>,
    next: u16,
}

impl Ports {
    pub fn new(fabric: &Fabric) -> Result<Self> {
        // A forked child's generator repeats its parent's.
        let next = fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(std::process::id()))
            .u16(EPHEMERAL);
        let ports =
            Self { fabric: fabric.clone(), shared: open(fabric)?, ephemeral: HashSet::new(), next };
        ports.sweep();
        Ok(ports)
    }

    /// Removes the sockets that dead listeners left at ephemeral ports, where they would pile up.
    /// A well-known port is used again, and locking it here could fail its next listener's bind.
    fn sweep(&self) {
        for key in self.fabric.listeners() {
            let Span(whole) = Span(key >> 2..0).whole_port();
            if EPHEMERAL.contains(&((whole.start / PORT) as u16))
                && lock(&self.shared, F_WRLCK, whole.clone()) == Ok(true)
            {
                let _ = (
                    fs::remove_file(self.fabric.listener(key)),
                    lock(&self.shared, F_UNLCK, whole),
                );
            }
        }
    }

    /// Takes `address`. For port 0 it finds a port that nobody has on any address.
    pub fn claim(
        &mut self,
        space: rdma_port_space,
        mut address: Address,
        family_only: bool,
        share: bool,
    ) -> Result<(Address, Claim)> {
        let any_port = address.port() == 0;
        let file = (share || !any_port).then(|| open(&self.fabric)).transpose()?;
        if any_port {
            address = address.with_port(self.lock_free_port(space, file.as_ref())?);
        }
        let claim = Claim { span: Span::of(space, &address, family_only)?, file };
        if any_port {
            let (Span(whole), Span(kept)) = (claim.span.whole_port(), &claim.span);
            for rest in [whole.start..kept.start, kept.end..whole.end]
                .into_iter()
                .filter(|rest| !rest.is_empty())
            {
                lock(claim.file.as_ref().unwrap_or(&self.shared), F_UNLCK, rest)
                    .doing("unlock a port")?;
            }
            self.ephemeral.extend(claim.file.is_none().then_some(whole.start));
        }
        claim.lock(&address, share).map(|()| (address, claim))
    }

    fn lock_free_port(&mut self, space: rdma_port_space, file: Option<&File>) -> Result<u16> {
        for _ in EPHEMERAL {
            let (port, Span(whole)) = (self.next, Span::port(space, self.next)?);
            self.next = if port == *EPHEMERAL.end() { *EPHEMERAL.start() } else { port + 1 };
            if !self.ephemeral.contains(&whole.start)
                && lock(file.unwrap_or(&self.shared), F_WRLCK, whole).doing("lock a port")?
            {
                return Ok(port);
            }
        }
        Err(Error::new(Errno::EADDRNOTAVAIL, format!("all of the ports {EPHEMERAL:?} are in use")))
    }

    /// Whether an id listens on this span's port, at whichever address.
    pub fn has_listener(&self, span: &Span) -> bool {
        let (Span(whole), Ok(probe)) = (span.whole_port(), open(&self.fabric)) else {
            return false;
        };
        let held = holder(&probe, whole).ok().flatten();
        held.is_some_and(|held| self.fabric.listener(Span(held).key()).exists())
    }

    pub fn release(&mut self, Claim { span, file }: Claim) {
        if file.is_none() {
            self.ephemeral.remove(&span.whole_port().0.start);
        }
        // Closing would not do, since a forked child may have the file too. Unlocking fails only
        // for want of memory, and then the port stays taken.
        let _ = lock(file.as_ref().unwrap_or(&self.shared), F_UNLCK, span.0);
    }
}

impl Claim {
    /// Shares the port or has it alone, as a listener must.
    pub fn lock(&self, address: &Address, share: bool) -> Result<()> {
        let (Some(file), Span(bytes)) = (&self.file, &self.span) else { return Ok(()) };
        if lock(file, if share { F_RDLCK } else { F_WRLCK }, bytes.clone()).doing("lock a port")? {
            return Ok(());
        }
        // The kernel tells a conflict that involves a wildcard or loopback from one over an address.
        let theirs = holder(file, bytes.clone()).ok().flatten().unwrap_or(bytes.clone());
        let single = [bytes, &theirs].iter().all(|bytes| bytes.end - bytes.start == 1);
        let errno = if single && !address.host().is_loopback() {
            Errno::EADDRINUSE
        } else {
            Errno::EADDRNOTAVAIL
        };
        Err(Error::new(errno, format!("another id has the port of {address}")))
    }
}

fn open(fabric: &Fabric) -> Result<File> {
    let path = fabric.ports();
    let file =
        File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path);
    file.doing(format_args!("open {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_process_removes_only_dead_listeners_at_ephemeral_ports() {
        let folder = tempfile::tempdir().unwrap();
        let fabric = Fabric::at(folder.path().into()).unwrap();
        let mut ports = Ports::new(&fabric).unwrap();
        let [(live, _claim), (dead, claim), (known, known_claim)] = [0, 0, 7].map(|port| {
            let (_, claim) =
                ports.claim(RDMA_PS_TCP, Address::Ip(([0; 4], port).into()), false, false).unwrap();
            let socket = fabric.listener(claim.span.key());
            drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
            (socket, claim)
        });
        [claim, known_claim].into_iter().for_each(|claim| ports.release(claim));
        Ports::new(&fabric).unwrap();
        assert_eq!([live, dead, known].map(|socket| socket.exists()), [true, false, true]);
    }

    #[test]
    fn bindings_conflict_just_when_they_could_take_the_same_request() {
        let folder = tempfile::tempdir().unwrap();
        let mut ports = Ports::new(&Fabric::at(folder.path().into()).unwrap()).unwrap();
        let (in_use, covered) = (Some(Errno::EADDRINUSE), Some(Errno::EADDRNOTAVAIL));
        for (first, second, family_only, share, errno) in [
            ("192.0.2.1:7", "192.0.2.1:7", false, false, in_use),
            ("192.0.2.1:7", "192.0.2.1:7", false, true, None),
            ("192.0.2.1:7", "192.0.2.2:7", false, false, None),
            ("192.0.2.1:7", "192.0.2.1:8", false, false, None),
            ("192.0.2.1:7", "[::ffff:192.0.2.1]:7", false, false, in_use),
            ("0.0.0.0:7", "192.0.2.1:7", false, false, covered),
            ("0.0.0.0:7", "[::1]:7", false, false, None),
            ("0.0.0.0:7", "[::]:7", false, false, covered),
            ("0.0.0.0:7", "[::]:7", true, false, None),
            ("[2001:db8::1]:7", "[::]:7", true, false, covered),
        ] {
            let mut claim = |text: &str| {
                ports.claim(RDMA_PS_TCP, Address::Ip(text.parse().unwrap()), family_only, share)
            };
            let (_, held) = claim(first).unwrap();
            assert_eq!(claim(second).err().map(|error| error.errno()), errno, "{first}, {second}");
            ports.release(held);
        }
    }
}
