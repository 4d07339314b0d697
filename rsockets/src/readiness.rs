//! What a socket is ready for, and what in that is new to a caller that has asked for edges.

use libc::{POLLERR, POLLHUP};
use nix::sys::epoll::EpollFlags;

/// A socket at one moment. Its counts show an edge even if the flags are the same at each look.
#[derive(Clone, Copy)]
pub struct Readiness {
    /// `poll`'s flags, which have the same values as `epoll`'s.
    pub flags: EpollFlags,
    /// How often something has come for the application to read or accept.
    pub arrivals: u64,
    /// How often sending has found no room.
    pub stalls: u64,
}

impl Readiness {
    /// Beside this, whatever a socket is ready for is new.
    pub const NOTHING: Self = Self { flags: EpollFlags::empty(), arrivals: 0, stalls: 0 };

    /// What `poll` answers a query for `events`.
    pub fn answer(self, events: i16) -> i16 {
        let mut flags = self.flags;
        flags.set(EpollFlags::EPOLLRDNORM, flags.contains(EpollFlags::EPOLLIN));
        flags.set(EpollFlags::EPOLLWRNORM, flags.contains(EpollFlags::EPOLLOUT));
        flags.bits() as i16 & (events | POLLERR | POLLHUP)
    }

    /// The same if something has happened since `reported`, and otherwise nothing. As with TCP, that
    /// is more data, room after a lack of it, or a change in the state of the connection.
    pub fn answer_since(self, reported: Self, events: i16) -> i16 {
        let mut changed = self.flags - reported.flags;
        if self.arrivals > reported.arrivals {
            changed |= self.flags & EpollFlags::EPOLLIN;
        }
        if self.stalls > reported.stalls {
            changed |= self.flags & EpollFlags::EPOLLOUT;
        }
        let is_edge = changed.contains(EpollFlags::EPOLLRDHUP)
            || Self { flags: changed, ..self }.answer(events) != 0;
        if is_edge { self.answer(events) } else { 0 }
    }
}
