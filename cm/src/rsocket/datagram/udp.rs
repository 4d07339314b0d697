//! The UDP socket that has a datagram socket's port, and by which peers learn each other's QPs.

use std::{
    io::IoSlice,
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
};

use ibvrs_core::{Doing, Errno, Error, Result, above_standard};
use libc::c_int;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType,
};

use crate::os::Trying;

pub struct Udp {
    pub fd: OwnedFd,
    any: SocketAddr,
}

impl Udp {
    pub fn new(any: SocketAddr) -> Result<Self> {
        let family = if any.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let fd = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let purpose = "make a UDP socket";
        Ok(Self { fd: above_standard(fd.trying(purpose)?).doing(purpose)?, any })
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        net::bind(&self.fd, &address).trying(format_args!("bind to {address}"))
    }

    pub fn connect(&self, to: SocketAddr) -> Result<()> {
        net::connect(&self.fd, &to).trying(format_args!("reach {to}"))
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        net::getsockname(&self.fd).and_then(SocketAddr::try_from).trying("name the socket")
    }

    /// The address that its datagrams to `to` come from. Asking sends nothing.
    pub fn source_for(&self, to: SocketAddr) -> Result<SocketAddr> {
        if self.local_address()?.port() == 0 {
            self.bind(self.any)?;
        }
        let mut source = self.local_address()?;
        if source.ip().is_unspecified() {
            let (scout, port) = (Self::new(self.any)?, source.port());
            scout.connect(to)?;
            source = scout.local_address()?;
            source.set_port(port);
        }
        Ok(source)
    }

    pub fn send(&self, header: &[u8], data: &[&[u8]], to: SocketAddr) -> Result<()> {
        let pieces: Vec<_> = [header].iter().chain(data).map(|piece| IoSlice::new(piece)).collect();
        let sent = net::sendmsg_addr(
            &self.fd,
            &to,
            &pieces,
            &mut SendAncillaryBuffer::default(),
            SendFlags::DONTWAIT,
        );
        match sent {
            // A datagram may be lost, and this one is.
            Err(rustix::io::Errno::AGAIN) => Ok(()),
            _ => sent.trying(format_args!("send to {to}")).map(drop),
        }
    }

    /// The next datagram, unless there is none or it is longer than `room`.
    pub fn receive<'a>(&self, room: &'a mut [u8]) -> Option<(&'a [u8], SocketAddr)> {
        let (_, length, from) =
            net::recvfrom(&self.fd, &mut *room, RecvFlags::DONTWAIT | RecvFlags::TRUNC).ok()?;
        Some((room.get(..length)?, from?.try_into().ok()?))
    }

    #[allow(unsafe_code)]
    pub fn set_option(&self, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        let length = value.len().try_into().map_err(|_| Error::invalid("the value is too long"))?;
        // SAFETY: the value has that length.
        let status = unsafe {
            libc::setsockopt(self.fd.as_raw_fd(), level, name, value.as_ptr().cast(), length)
        };
        Errno::result(status).doing(format_args!("set option {name} at level {level}")).map(drop)
    }
}
