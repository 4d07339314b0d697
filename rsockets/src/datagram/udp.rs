//! The UDP socket that has a datagram socket's port, and by which peers learn each other's QPs.

use std::{
    io::{IoSlice, IoSliceMut},
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
};

use ibvrs_cm::syscall::udp_socket;
use ibvrs_core::{Doing, Errno, Error, Result, above_standard};
use libc::c_int;
use nix::sys::socket::{self, MsgFlags, RecvMsg, SockaddrStorage};

pub struct Udp {
    pub fd: OwnedFd,
    any: SocketAddr,
}

impl Udp {
    pub fn new(any: SocketAddr) -> Result<Self> {
        let family = if any.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let fd = udp_socket(family).and_then(above_standard).doing("make a UDP socket")?;
        Ok(Self { fd, any })
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        socket::bind(self.fd.as_raw_fd(), &sockaddr(address))
            .doing(format_args!("bind to {address}"))
    }

    pub fn connect(&self, to: SocketAddr) -> Result<()> {
        socket::connect(self.fd.as_raw_fd(), &sockaddr(to)).doing(format_args!("reach {to}"))
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        let name = socket::getsockname(self.fd.as_raw_fd());
        name.and_then(|name| ip_address(name).ok_or(Errno::EAFNOSUPPORT)).doing("name the socket")
    }

    /// The address that its datagrams to `to` come from. Asking sends nothing.
    pub fn source_for(&self, to: SocketAddr) -> Result<SocketAddr> {
        if self.local_address()?.port() == 0 {
            self.bind(self.any)?;
        }
        let mut source = self.local_address()?;
        if source.ip().is_unspecified() {
            let (unbound, port) = (Self::new(self.any)?, source.port());
            unbound.connect(to)?;
            source = unbound.local_address()?;
            source.set_port(port);
        }
        Ok(source)
    }

    pub fn send(&self, header: &[u8], data: &[&[u8]], to: SocketAddr) -> Result<()> {
        let pieces: Vec<_> = [header].iter().chain(data).map(|piece| IoSlice::new(piece)).collect();
        let (fd, name) = (self.fd.as_raw_fd(), sockaddr(to));
        let sent = socket::sendmsg(fd, &pieces, &[], MsgFlags::MSG_DONTWAIT, Some(&name));
        match sent {
            // A datagram may be lost, and this one is.
            Err(Errno::EAGAIN) => Ok(()),
            _ => sent.doing(format_args!("send to {to}")).map(drop),
        }
    }

    /// The next datagram, unless there is none or it is longer than `room`.
    pub fn receive<'a>(&self, room: &'a mut [u8]) -> Option<(&'a [u8], SocketAddr)> {
        let (fd, pieces) = (self.fd.as_raw_fd(), &mut [IoSliceMut::new(room)]);
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC;
        let RecvMsg { bytes, address, .. } = socket::recvmsg(fd, pieces, None, flags).ok()?;
        Some((room.get(..bytes)?, ip_address(address?)?))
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

fn sockaddr(mut address: SocketAddr) -> SockaddrStorage {
    // nix copies the flow label as it is, and the kernel takes it in network byte order.
    if let SocketAddr::V6(v6) = &mut address {
        v6.set_flowinfo(v6.flowinfo().to_be());
    }
    address.into()
}

fn ip_address(name: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = name.as_sockaddr_in().map(|&name| name.into());
    v4.or_else(|| name.as_sockaddr_in6().map(|&name| name.into()))
}
