//! rsockets: stream and datagram sockets over RDMA, on the wire as rdma-core's are.
//!
//! This is part of `librdmacm.so.1`, and no stable interface. It calls no verb itself: its user
//! implements the traits of [`verbs`].
//!
//! Data moves in the application's own calls. One thread, the `service`, does the rest: it makes and
//! accepts connections, notices their ends, and reads the datagrams that come by UDP.
//!
//! - `stream`, `datagram`: the two protocols.
//! - `monitor`: a socket's lock, and sleeping until the socket changes. `poll`, `epoll`: many at once.
//! - `readiness`: what a socket is ready for.
//! - `buffer`: registered memory. `options`: what `setsockopt` sets.
//!
//! A socket's lock is taken before its id's. No thread has two sockets' locks.

mod buffer;
mod datagram;
mod epoll;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod monitor;
mod options;
mod poll;
mod readiness;
mod service;
mod stream;
pub mod verbs;

use std::{
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::{
        Arc, Mutex, PoisonError, RwLock,
        atomic::{AtomicBool, AtomicI32, Ordering::Relaxed},
    },
};

use ibvrs_cm::{Address, syscall::epoll_create};
use ibvrs_core::{Doing, Errno, Error, Result, above_standard, lock};
use libc::{
    AF_IB, IPPROTO_TCP, IPPROTO_UDP, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_NONBLOCK, SOCK_STREAM, c_int,
};
use nix::sys::eventfd::{EfdFlags, EventFd};

pub use self::{
    datagram::Datagram,
    epoll::{Change, EpollEvent},
    monitor::Timeout,
    stream::{ReceiveMode, Stream},
};
use self::{epoll::Epoll, service::Service, verbs::DataPath};

/// A process's rsockets, each under the number of a descriptor that it keeps open.
pub struct Sockets<D: DataPath> {
    table: RwLock<Vec<Option<Arc<Descriptor<D>>>>>,
    service: Mutex<Option<Arc<Service<D>>>>,
}

/// An open rsocket, or a set of `repoll_create`.
pub struct Descriptor<D: DataPath> {
    object: Object<D>,
    /// What `F_GETFL` gives. Only `O_NONBLOCK` has an effect.
    pub status_flags: AtomicI32,
    /// What `F_GETFD` gives. No rsocket outlives `exec`, so it has none.
    pub descriptor_flags: AtomicI32,
    is_closed: AtomicBool,
    /// A socket uses only the number. For a set it is the kernel's `epoll`.
    fd: OwnedFd,
}

enum Object<D: DataPath> {
    Socket(Socket<D>),
    Epoll(Epoll<D>),
}

/// Either kind of rsocket.
pub enum Socket<D: DataPath> {
    /// `SOCK_STREAM`.
    Stream(Arc<Stream<D>>),
    /// `SOCK_DGRAM`.
    Datagram(Arc<Datagram<D>>),
}

impl<D: DataPath> Descriptor<D> {
    /// The socket.
    pub fn socket(&self) -> Result<&Socket<D>> {
        match &self.object {
            Object::Socket(socket) => Ok(socket),
            Object::Epoll(_) => Err(Error::new(Errno::EBADF, "the descriptor is a repoll set")),
        }
    }

    /// The socket, for a call that only streams have.
    pub fn stream(&self) -> Result<&Arc<Stream<D>>> {
        match self.socket()? {
            Socket::Stream(stream) => Ok(stream),
            Socket::Datagram(_) => {
                Err(Error::new(Errno::EOPNOTSUPP, "the rsocket is not a stream"))
            }
        }
    }

    /// How long a call with these `MSG_*` flags waits.
    pub fn timeout(&self, flags: c_int) -> Timeout {
        let waits = flags & libc::MSG_DONTWAIT == 0
            && self.status_flags.load(Relaxed) & libc::O_NONBLOCK == 0;
        if waits { Timeout::Never } else { Timeout::Zero }
    }
}

impl<D: DataPath> Default for Sockets<D> {
    fn default() -> Self {
        Self { table: RwLock::default(), service: Mutex::default() }
    }
}

impl<D: DataPath> Sockets<D> {
    /// `socket`.
    pub fn open(&self, family: c_int, kind: c_int, protocol: c_int) -> Result<RawFd> {
        // This comes before any lock: `librspreload.so` sends the library's own sockets here too.
        let is_stream = match (kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK), protocol) {
            (SOCK_STREAM, 0 | IPPROTO_TCP) => Some(true),
            (SOCK_DGRAM, 0 | IPPROTO_UDP) if family != AF_IB => Some(false),
            _ => None,
        };
        let Some((is_stream, any)) = is_stream.zip(Address::any(family)) else {
            return Err(Error::new(Errno::EOPNOTSUPP, "rsockets stand in only for TCP and UDP"));
        };
        let (service, number) = (self.service()?, reserve_number()?);
        let socket = match is_stream {
            true => Socket::Stream(Stream::new(service, any)?),
            false => Socket::Datagram(Datagram::new(service, any)?),
        };
        Ok(self.insert(number, Object::Socket(socket), kind))
    }

    /// `accept`. The new socket blocks, whatever the listener does.
    pub async fn accept(&self, listener: &Descriptor<D>) -> Result<(RawFd, Option<Address>)> {
        let (stream, number) = listener.stream()?.accept(listener.timeout(0)).await?;
        let peer = stream.peer_address().ok();
        Ok((self.insert(number, Object::Socket(Socket::Stream(stream)), 0), peer))
    }

    /// The rsocket or set with this number.
    pub fn get(&self, fd: RawFd) -> Result<Arc<Descriptor<D>>> {
        self.find(fd).ok_or_else(|| not_ours(fd))
    }

    /// `close`. The number stays taken while another thread is in a call on it.
    pub fn close(&self, fd: RawFd) -> Result<()> {
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        let closed =
            table.get_mut(fd as usize).and_then(Option::take).ok_or_else(|| not_ours(fd))?;
        drop(table);
        closed.is_closed.store(true, Relaxed);
        match &closed.object {
            Object::Socket(Socket::Stream(stream)) => return stream.close(),
            Object::Socket(Socket::Datagram(datagram)) => datagram.close(),
            Object::Epoll(_) => {}
        }
        Ok(())
    }

    fn find(&self, fd: RawFd) -> Option<Arc<Descriptor<D>>> {
        self.table.read().unwrap_or_else(PoisonError::into_inner).get(fd as usize)?.clone()
    }

    fn insert(&self, number: OwnedFd, object: Object<D>, flags: c_int) -> RawFd {
        let (fd, flag) = (number.as_raw_fd(), |given, kept| {
            AtomicI32::new(if flags & given != 0 { kept } else { 0 })
        });
        let (status_flags, descriptor_flags) =
            (flag(SOCK_NONBLOCK, libc::O_NONBLOCK), flag(SOCK_CLOEXEC, libc::FD_CLOEXEC));
        let descriptor = Arc::new(Descriptor {
            object,
            status_flags,
            descriptor_flags,
            is_closed: false.into(),
            fd: number,
        });
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        let size = table.len().max(fd as usize + 1);
        table.resize(size, None);
        // A program that used `close` on an rsocket has left one here, and dropping that would close
        // the number again.
        std::mem::forget(table[fd as usize].replace(descriptor));
        fd
    }

    fn service(&self) -> Result<Arc<Service<D>>> {
        match &mut *lock(&self.service) {
            Some(service) if service.check().is_ok() => Ok(service.clone()),
            other => Ok(other.insert(Service::start()?).clone()),
        }
    }
}

/// What a program prints to a standard descriptor that was closed would fill an eventfd, and block.
fn reserve_number() -> Result<OwnedFd> {
    let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC);
    fd.and_then(|fd| above_standard(fd.into())).doing("reserve a descriptor")
}

fn new_epoll() -> Result<OwnedFd> {
    epoll_create().and_then(above_standard).doing("make an epoll")
}

fn not_ours(fd: RawFd) -> Error {
    Error::new(Errno::EBADF, format!("descriptor {fd} is not an rsocket of this process"))
}

fn closed() -> Error {
    Error::new(Errno::EBADF, "the rsocket has been closed")
}
