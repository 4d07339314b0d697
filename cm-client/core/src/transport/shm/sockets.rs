//! The sockets in the fabric's folder, and the one descriptor that watches them and the clock.

use std::{
    fs,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use ibvrs_core::Result;
use ibvrs_shm::Fabric;
use rustix::{
    event::epoll::{self, EventData, EventFlags},
    io::Errno,
    net::{
        self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
        SocketType,
    },
    time::{
        Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
        timerfd_settime,
    },
};
use zerocopy::IntoBytes;

use super::{
    message::{Message, Wire},
    ports::Span,
};
use crate::{
    os::{Trying, epoll_wait},
    transport::Handle,
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// What [`Watcher::wait`] gives for the timer. No id has it.
pub const TIMER: Handle = 0;

fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        .trying("make a socket")
}

fn name(fabric: &Fabric, span: &Span) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new(fabric.listener(span.key())).trying("name a listener's socket")
}

/// The caller has the span to itself, so a socket of that name is a dead listener's.
pub fn listen(fabric: &Fabric, span: &Span) -> Result<OwnedFd> {
    let socket = socket()?;
    unlist(fabric, span);
    net::bind(&socket, &name(fabric, span)?).trying("put a listener's socket in the fabric")?;
    net::listen(&socket, i32::MAX).trying("listen").map(|()| socket)
}

pub fn unlist(fabric: &Fabric, span: &Span) {
    // One that stays refuses connections, which is the same.
    let _ = fs::remove_file(fabric.listener(span.key()));
}

/// Connects to the first of these that has a listener.
pub fn call(fabric: &Fabric, spans: &[Span]) -> Result<Option<OwnedFd>> {
    let socket = socket()?;
    for span in spans {
        match net::connect(&socket, &name(fabric, span)?) {
            Err(Errno::NOENT | Errno::CONNREFUSED) => {}
            called => return called.trying("reach the listener").map(|()| Some(socket)),
        }
    }
    Ok(None)
}

pub fn answer(listener: &OwnedFd) -> Result<Option<OwnedFd>> {
    match net::accept_with(listener, FLAGS) {
        Err(Errno::AGAIN) => Ok(None),
        answered => answered.trying("take a connection request").map(Some),
    }
}

/// An end sends two messages at most, so there is always room. If the peer is gone, the end of the
/// socket says so.
pub fn send(socket: &OwnedFd, message: &Message) {
    let _ = net::send(socket, message.encode().as_bytes(), SendFlags::NOSIGNAL);
}

pub enum Heard {
    Nothing,
    Message(Box<Message>),
    Garbage(&'static str),
    End,
}

pub fn receive(socket: &OwnedFd, datagram: bool) -> Heard {
    // One byte more shows a message that is too long.
    let mut bytes = [0; size_of::<Wire>() + 1];
    loop {
        return match net::recv(socket, &mut bytes, RecvFlags::empty()) {
            Err(Errno::AGAIN) => Heard::Nothing,
            // The peer left something unread. What it sent before is still to come.
            Err(Errno::CONNRESET) => continue,
            Ok((0, _)) | Err(_) => Heard::End,
            Ok((length, _)) => Message::parse(&bytes[..length], datagram)
                .map_or_else(Heard::Garbage, |message| Heard::Message(message.into())),
        };
    }
}

pub fn end_sending(socket: &OwnedFd) {
    // It fails only if the socket has ended already.
    let _ = net::shutdown(socket, Shutdown::Write);
}

/// An `epoll` of sockets, each named by its id's handle, and a timer.
pub struct Watcher {
    epoll: OwnedFd,
    timer: OwnedFd,
}

impl Watcher {
    pub fn new() -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).trying("make an epoll")?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .trying("make a timer")?;
        let watcher = Self { epoll, timer };
        watcher.watch(&watcher.timer, TIMER).map(|()| watcher)
    }

    /// Reports the descriptor whenever something arrives on it, but not while that stays unread.
    pub fn watch(&self, fd: &OwnedFd, handle: Handle) -> Result<()> {
        let data = EventData::new_u64(handle.into());
        epoll::add(&self.epoll, fd, data, EventFlags::IN | EventFlags::ET).trying("watch a socket")
    }

    /// Closing alone would do neither of these while a forked child has the socket too.
    pub fn close(&self, socket: OwnedFd) {
        let _ = epoll::delete(&self.epoll, &socket);
        let _ = net::shutdown(&socket, Shutdown::Both);
    }

    pub fn wake_at(&self, deadline: Instant) {
        // Zero would stop the timer.
        let left = deadline.saturating_duration_since(Instant::now()) + Duration::from_nanos(1);
        let time = Itimerspec {
            it_interval: Timespec::default(),
            it_value: left.try_into().unwrap_or_default(),
        };
        // The descriptor and the time are valid, so it cannot fail.
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time);
    }

    pub fn wait(&self) -> impl Iterator<Item = Handle> {
        epoll_wait(&self.epoll, 64, None).into_iter().map(|event| event.u64 as Handle)
    }
}
