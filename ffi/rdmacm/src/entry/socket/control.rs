//! Opening, connecting, configuring and closing.
//!
//! The `unsafe` functions need each pointer to have the length that is passed with it.

use std::{
    ffi::{c_int, c_long, c_void},
    sync::atomic::Ordering::Relaxed,
};

use ibvrs_boundary::memory::check_room;
use ibvrs_core::{Errno, Error};
use ibvrs_rsockets::Socket;
use libc::{sockaddr, socklen_t};

use super::{bytes, descriptor, read_address, sockets, write_address, write_value};

pub extern "C" fn rsocket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    call!(rsocket(family, kind, protocol)).or_negative(|| {
        check_room()?;
        sockets()?.open(family, kind, protocol)
    })
}

pub unsafe extern "C" fn rbind(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    call!(rbind(fd)).or_minus_one(|| {
        // SAFETY: as for bind(2), the address has `length` bytes.
        let (descriptor, address) = (descriptor(fd)?, unsafe { read_address(address, length) }?);
        match descriptor.socket()? {
            Socket::Stream(stream) => stream.bind(&address),
            Socket::Datagram(datagram) => datagram.bind(&address),
        }
    })
}

pub extern "C" fn rlisten(fd: c_int, backlog: c_int) -> c_int {
    call!(rlisten(fd, backlog)).or_minus_one(|| descriptor(fd)?.stream()?.listen(backlog))
}

pub unsafe extern "C" fn raccept(
    fd: c_int,
    address: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    call!(raccept(fd)).waiting(async || {
        let (accepted, peer) = sockets()?.accept(&*descriptor(fd)?).await?;
        // SAFETY: as for accept(2), the two are NULL or `*length` is the address's room. A caller
        // may do without the address, so a failure is ignored.
        peer.map(|peer| unsafe { write_address(&peer, address, length) });
        Ok(accepted)
    })
}

pub unsafe extern "C" fn rconnect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    call!(rconnect(fd)).waiting(async || {
        // SAFETY: as for connect(2), the address has `length` bytes.
        let (descriptor, address) = (descriptor(fd)?, unsafe { read_address(address, length) }?);
        match descriptor.socket()? {
            Socket::Stream(stream) => stream.connect(&address, descriptor.timeout(0)).await?,
            Socket::Datagram(datagram) => datagram.connect(&address)?,
        }
        Ok(0)
    })
}

pub extern "C" fn rshutdown(fd: c_int, how: c_int) -> c_int {
    call!(rshutdown(fd, how)).or_minus_one(|| match (descriptor(fd)?.socket()?, how) {
        (_, ..libc::SHUT_RD | 3..) => Err(Error::invalid(format!("{how} is no way to shut down"))),
        (Socket::Stream(stream), _) => stream.shut_down(how != libc::SHUT_WR, how != libc::SHUT_RD),
        // It has no connection to end.
        (Socket::Datagram(_), _) => Ok(()),
    })
}

pub extern "C" fn rclose(fd: c_int) -> c_int {
    call!(rclose(fd)).or_minus_one(|| sockets()?.close(fd))
}

pub unsafe extern "C" fn rgetsockname(
    fd: c_int,
    address: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    call!(rgetsockname(fd)).or_minus_one(|| {
        let found = match descriptor(fd)?.socket()? {
            Socket::Stream(stream) => stream.local_address(),
            Socket::Datagram(datagram) => datagram.local_address()?,
        };
        // SAFETY: as for getsockname(2), `*length` is the room at `address`.
        unsafe { write_address(&found, address, length) }
    })
}

pub unsafe extern "C" fn rgetpeername(
    fd: c_int,
    address: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    call!(rgetpeername(fd)).or_minus_one(|| {
        let found = match descriptor(fd)?.socket()? {
            Socket::Stream(stream) => stream.peer_address()?,
            Socket::Datagram(datagram) => datagram.peer_address()?,
        };
        // SAFETY: as for getpeername(2), `*length` is the room at `address`.
        unsafe { write_address(&found, address, length) }
    })
}

pub unsafe extern "C" fn rsetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> c_int {
    call!(rsetsockopt(fd, level, name, length)).or_minus_one(|| {
        // SAFETY: as for setsockopt(2), the value has `length` bytes.
        let (descriptor, value) = (descriptor(fd)?, unsafe { bytes(value, length as usize) }?);
        match descriptor.socket()? {
            Socket::Stream(stream) => stream.set_option(level, name, value),
            Socket::Datagram(datagram) => datagram.set_option(level, name, value),
        }
    })
}

pub unsafe extern "C" fn rgetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: *mut socklen_t,
) -> c_int {
    call!(rgetsockopt(fd, level, name)).or_minus_one(|| {
        let found = match descriptor(fd)?.socket()? {
            Socket::Stream(stream) => stream.option(level, name)?,
            Socket::Datagram(datagram) => datagram.option(level, name)?,
        };
        // SAFETY: as for getsockopt(2), `*length` is the room at `value`. `write_value` has refused
        // a `length` that is NULL.
        unsafe { write_value(&found, value.cast(), length).map(|written| length.write(written)) }
    })
}

/// In C it is variadic, which on the supported processors passes an integer in the same register.
pub extern "C" fn rfcntl(fd: c_int, command: c_int, argument: c_long) -> c_int {
    call!(rfcntl(fd, command)).or_negative(|| {
        let descriptor = descriptor(fd)?;
        let flags = match command {
            libc::F_GETFL | libc::F_SETFL => &descriptor.status_flags,
            libc::F_GETFD | libc::F_SETFD => &descriptor.descriptor_flags,
            _ => {
                return Err(Error::new(
                    Errno::EOPNOTSUPP,
                    format!("rsockets have no command {command}"),
                ));
            }
        };
        if matches!(command, libc::F_GETFL | libc::F_GETFD) {
            return Ok(flags.load(Relaxed));
        }
        flags.store(argument as c_int, Relaxed);
        Ok(0)
    })
}
