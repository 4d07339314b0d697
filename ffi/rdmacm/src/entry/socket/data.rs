//! Sending and receiving. These are the data path, so they are not traced.
//!
//! The `unsafe` functions need each pointer to have the length that is passed with it.

use std::{
    ffi::{c_int, c_void},
    ptr::{null, null_mut},
};

use ibvrs_boundary::{
    args::{In, InOut, array},
    call::Call,
};
use ibvrs_cm::Address;
use ibvrs_core::{Errno, Error, Result};
use ibvrs_rsockets::{ReceiveMode, Socket};
use libc::{iovec, msghdr, off_t, sockaddr, socklen_t};

use super::{bytes, descriptor, read_address, write_address};

fn count(call: Call, body: impl AsyncFnOnce() -> Result<usize>) -> isize {
    call.waiting(async || body().await.map(usize::cast_signed))
}

/// # Safety
///
/// `start` is NULL or has `length` bytes, which nothing else uses for `'a`.
unsafe fn room<'a>(start: *mut c_void, length: usize) -> Result<&'a mut [u8]> {
    match length {
        0 => Ok(&mut []),
        _ if start.is_null() => Err(Error::new(Errno::EFAULT, "a buffer is NULL")),
        // SAFETY: it is not NULL, so by this function's contract it has `length` bytes that nothing
        // else uses.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(start.cast(), length) }),
    }
}

/// # Safety
///
/// `vector` is NULL or has `count` entries.
unsafe fn entries<'a>(vector: *const iovec, count: usize) -> Result<&'a [iovec]> {
    if count > libc::UIO_MAXIOV as usize {
        return Err(Error::invalid(format!("a vector has up to {} entries", libc::UIO_MAXIOV)));
    }
    // SAFETY: `array` checks for NULL, and otherwise there are `count` entries by this function's
    // contract.
    unsafe { array(vector, count) }.ok_or(Error::new(Errno::EFAULT, "a vector is NULL"))
}

fn no_control(message: &msghdr) -> Result<()> {
    let none = message.msg_control.is_null() || message.msg_controllen == 0;
    none.then_some(()).ok_or(Error::new(Errno::EOPNOTSUPP, "rsockets carry no control messages"))
}

/// # Safety
///
/// `to` is NULL or has `length` bytes.
async unsafe fn send(
    fd: c_int,
    pieces: &[&[u8]],
    flags: c_int,
    to: *const sockaddr,
    length: socklen_t,
) -> Result<usize> {
    let descriptor = descriptor(fd)?;
    // SAFETY: it is not NULL, so by this function's contract it has `length` bytes.
    let to =
        (!to.is_null() && length > 0).then(|| unsafe { read_address(to, length) }).transpose()?;
    match descriptor.socket()? {
        Socket::Stream(_) if to.is_some() => {
            Err(Error::new(Errno::EISCONN, "a stream takes no address"))
        }
        Socket::Stream(stream) => stream.send(pieces, descriptor.timeout(flags)).await,
        Socket::Datagram(datagram) => {
            datagram.send(pieces, to.as_ref(), descriptor.timeout(flags)).await
        }
    }
}

/// # Safety
///
/// As for [`send`], and each entry describes a buffer.
async unsafe fn send_vector(
    fd: c_int,
    vector: &[iovec],
    flags: c_int,
    to: *const sockaddr,
    length: socklen_t,
) -> Result<usize> {
    // SAFETY: by this function's contract each entry describes its buffer, and `to` is as `send`
    // needs it.
    unsafe {
        let pieces: Result<Vec<_>> =
            vector.iter().map(|entry| bytes(entry.iov_base, entry.iov_len)).collect();
        send(fd, &pieces?, flags, to, length).await
    }
}

pub unsafe extern "C" fn rsendto(
    fd: c_int,
    data: *const c_void,
    size: usize,
    flags: c_int,
    to: *const sockaddr,
    length: socklen_t,
) -> isize {
    // SAFETY: as for sendto(2), the data has `size` bytes, and the address is NULL or has `length`.
    count(Call("rsend"), async || unsafe {
        send(fd, &[bytes(data, size)?], flags, to, length).await
    })
}

pub unsafe extern "C" fn rsend(fd: c_int, data: *const c_void, size: usize, flags: c_int) -> isize {
    // SAFETY: as for send(2), the data has `size` bytes. There is no address.
    unsafe { rsendto(fd, data, size, flags, null(), 0) }
}

pub unsafe extern "C" fn rwrite(fd: c_int, data: *const c_void, size: usize) -> isize {
    // SAFETY: as for write(2), the data has `size` bytes.
    unsafe { rsend(fd, data, size, 0) }
}

pub unsafe extern "C" fn rwritev(fd: c_int, vector: *const iovec, length: c_int) -> isize {
    // SAFETY: as for writev(2), the vector has `length` entries, each of which describes a buffer.
    count(Call("rwritev"), async || unsafe {
        send_vector(fd, entries(vector, length as usize)?, 0, null(), 0).await
    })
}

pub unsafe extern "C" fn rsendmsg(fd: c_int, message: In<'_, msghdr>, flags: c_int) -> isize {
    count(Call("rsendmsg"), async || {
        let message = message.get()?;
        no_control(message)?;
        // SAFETY: as for sendmsg(2), each pointer in the message has the length that stands beside
        // it.
        unsafe {
            send_vector(
                fd,
                entries(message.msg_iov, message.msg_iovlen)?,
                flags,
                message.msg_name.cast(),
                message.msg_namelen,
            )
            .await
        }
    })
}

/// Returns what the call does, and whether a datagram was cut short.
///
/// # Safety
///
/// `from` is NULL, or `length` is NULL or says how many bytes it has.
async unsafe fn receive(
    fd: c_int,
    pieces: &mut [&mut [u8]],
    flags: c_int,
    from: *mut sockaddr,
    length: *mut socklen_t,
) -> Result<(usize, bool)> {
    let (descriptor, has) = (descriptor(fd)?, |flag| flags & flag != 0);
    let (timeout, peek) = (descriptor.timeout(flags), has(libc::MSG_PEEK));
    let tell = |sender: &dyn Fn() -> Result<Address>| {
        // SAFETY: by this function's contract `*length` is the room at `from`. The data has been
        // taken, so a failure here must not fail the call.
        _ = (!from.is_null()).then(|| unsafe { write_address(&sender()?, from, length) });
    };
    match descriptor.socket()? {
        Socket::Stream(stream) => {
            let whole = if has(libc::MSG_WAITALL) { ReceiveMode::All } else { ReceiveMode::Some };
            let received = stream
                .receive(pieces, if peek { ReceiveMode::Peek } else { whole }, timeout)
                .await?;
            tell(&|| stream.peer_address());
            Ok((received, false))
        }
        Socket::Datagram(datagram) => {
            let room: usize = pieces.iter().map(|piece| piece.len()).sum();
            let (whole, sender) = datagram.receive(pieces, peek, timeout).await?;
            tell(&|| Ok(sender));
            Ok((if has(libc::MSG_TRUNC) { whole } else { whole.min(room) }, whole > room))
        }
    }
}

/// # Safety
///
/// As for [`receive`], and each entry describes a buffer that nothing else uses.
async unsafe fn receive_vector(
    fd: c_int,
    vector: &[iovec],
    flags: c_int,
    from: *mut sockaddr,
    length: *mut socklen_t,
) -> Result<(usize, bool)> {
    // SAFETY: by this function's contract each entry describes a buffer that nothing else uses, and
    // `from` is as `receive` needs it.
    unsafe {
        let pieces: Result<Vec<_>> =
            vector.iter().map(|entry| room(entry.iov_base, entry.iov_len)).collect();
        receive(fd, &mut pieces?, flags, from, length).await
    }
}

pub unsafe extern "C" fn rrecvfrom(
    fd: c_int,
    into: *mut c_void,
    size: usize,
    flags: c_int,
    from: *mut sockaddr,
    length: *mut socklen_t,
) -> isize {
    count(Call("rrecv"), async || {
        // SAFETY: as for recvfrom(2), the buffer has `size` bytes, and `from` is NULL or has
        // `*length`.
        Ok(unsafe { receive(fd, &mut [room(into, size)?], flags, from, length).await }?.0)
    })
}

pub unsafe extern "C" fn rrecv(fd: c_int, into: *mut c_void, size: usize, flags: c_int) -> isize {
    // SAFETY: as for recv(2), the buffer has `size` bytes. There is no address.
    unsafe { rrecvfrom(fd, into, size, flags, null_mut(), null_mut()) }
}

pub unsafe extern "C" fn rread(fd: c_int, into: *mut c_void, size: usize) -> isize {
    // SAFETY: as for read(2), the buffer has `size` bytes.
    unsafe { rrecv(fd, into, size, 0) }
}

pub unsafe extern "C" fn rreadv(fd: c_int, vector: *const iovec, length: c_int) -> isize {
    count(Call("rreadv"), async || {
        // SAFETY: as for readv(2), the vector has `length` entries, each of which describes a
        // buffer.
        Ok(unsafe {
            receive_vector(fd, entries(vector, length as usize)?, 0, null_mut(), null_mut()).await
        }?
        .0)
    })
}

pub unsafe extern "C" fn rrecvmsg(fd: c_int, message: InOut<'_, msghdr>, flags: c_int) -> isize {
    count(Call("rrecvmsg"), async || {
        let message = message.get()?;
        // SAFETY: as for recvmsg(2), each pointer in the message has the length that stands beside
        // it.
        let (received, cut) = unsafe {
            let vector = entries(message.msg_iov, message.msg_iovlen)?;
            receive_vector(fd, vector, flags, message.msg_name.cast(), &raw mut message.msg_namelen)
                .await
        }?;
        (message.msg_controllen, message.msg_flags) = (0, if cut { libc::MSG_TRUNC } else { 0 });
        Ok(received)
    })
}

/// The buffer must also stay mapped until `riounmap` or `rclose`.
pub unsafe extern "C" fn riomap(
    fd: c_int,
    start: *mut c_void,
    length: usize,
    rights: c_int,
    _: c_int,
    offset: off_t,
) -> off_t {
    call!(riomap(fd, start, length, rights, offset)).or_negative(|| {
        let descriptor = descriptor(fd)?;
        if rights & !libc::PROT_WRITE != 0 {
            return Err(Error::invalid("a mapping's rights are PROT_WRITE or PROT_NONE"));
        }
        let offset = if offset == -1 { start.addr() as off_t } else { offset };
        // SAFETY: rsocket(7) has `riomap` register the buffer, so it stays mapped until `riounmap`
        // or `rclose`.
        unsafe {
            descriptor.stream()?.map(start.cast(), length, offset.cast_unsigned(), rights != 0)
        }
        .map(|()| offset)
    })
}

pub extern "C" fn riounmap(fd: c_int, start: *mut c_void, length: usize) -> c_int {
    call!(riounmap(fd, start, length))
        .or_minus_one(|| descriptor(fd)?.stream()?.unmap(start.addr(), length))
}

pub unsafe extern "C" fn riowrite(
    fd: c_int,
    data: *const c_void,
    size: usize,
    offset: off_t,
    flags: c_int,
) -> isize {
    count(Call("riowrite"), async || {
        // SAFETY: as for write(2), the data has `size` bytes.
        let (descriptor, data) = (descriptor(fd)?, unsafe { bytes(data, size) }?);
        descriptor
            .stream()?
            .send_mapped(data, offset.cast_unsigned(), descriptor.timeout(flags))
            .await
    })
}
