//! A descriptor that is made readable and unreadable at will, in a table that the program may tidy.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};

use nix::sys::{
    socket::{
        AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, bind, connect, getsockname, recv,
        send, socket,
    },
    stat::fstat,
};

use crate::{Errno, above_standard, cancellable_peek, generation, uncancellable};

/// A datagram socket that is connected to itself, so that it needs no second end and takes nothing
/// from anyone else.
///
/// Unlike an eventfd, it can be waited on without being emptied, it can be emptied without blocking
/// whatever its `O_NONBLOCK` says, and its inode tells it from a file that has taken its number.
pub struct EventFd {
    /// `None` only while it is dropped.
    socket: Option<OwnedFd>,
    identity: Identity,
    generation: u32,
}

type Identity = (nix::libc::dev_t, nix::libc::ino_t);

fn identify(fd: BorrowedFd<'_>) -> Result<Identity, Errno> {
    fstat(fd).map(|status| (status.st_dev, status.st_ino))
}

impl EventFd {
    /// One that is not readable.
    pub fn new() -> Result<Self, Errno> {
        uncancellable(|| {
            let socket =
                socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
            // It moves before it is connected, while writing to it still fails.
            let socket = above_standard(socket)?;
            let fd = socket.as_raw_fd();
            // The kernel chooses a name, which is in no folder.
            bind(fd, &UnixAddr::new_unnamed())?;
            connect(fd, &getsockname::<UnixAddr>(fd)?)?;
            let identity = identify(socket.as_fd())?;
            Ok(Self { socket: Some(socket), identity, generation: generation() })
        })
    }

    /// Whether the number still means the socket. The program may have closed it, and opened a file.
    pub fn is_open(&self) -> bool {
        identify(self.as_fd()) == Ok(self.identity)
    }

    /// A forked child shares the socket, whose state is the parent's.
    fn may_change(&self) -> bool {
        self.generation == generation() && self.is_open()
    }

    fn take(&self) -> bool {
        recv(self.as_fd().as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT).is_ok()
    }

    /// Makes it readable. If it `was_set`, this is a new edge for `EPOLLET`, and wakes another
    /// thread. Returns whether it is set now.
    pub fn set(&self, was_set: bool) -> bool {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        uncancellable(|| {
            let sent = self.may_change() && send(self.as_fd().as_raw_fd(), &[0], flags).is_ok();
            // One datagram is enough, so the socket never fills.
            if sent && was_set {
                self.take();
            }
            sent || was_set
        })
    }

    /// Makes it unreadable. Returns whether the descriptor is still there to wait on.
    pub fn clear(&self) -> bool {
        let may_change = self.may_change();
        if may_change {
            uncancellable(|| self.take());
        }
        may_change
    }

    /// Waits as `read` would, obeying `O_NONBLOCK` and `SA_RESTART`. It is a cancellation point.
    pub fn wait(&self) -> Result<(), Errno> {
        cancellable_peek(self.as_fd())
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_ref().expect("it is there until it is dropped").as_fd()
    }
}

impl Drop for EventFd {
    fn drop(&mut self) {
        if !self.is_open() {
            let _ = self.socket.take().map(IntoRawFd::into_raw_fd);
        }
    }
}
