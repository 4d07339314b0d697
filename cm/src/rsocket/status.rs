//! What a socket is ready for, and what in that is news to a caller that has asked for edges.

use libc::{POLLERR, POLLHUP};
use rustix::event::PollFlags;

/// A socket at one moment. Its counts show an edge even if the flags are the same at each look.
#[derive(Clone, Copy)]
pub struct Status {
    pub flags: PollFlags,
    /// How often something has come for the application to read or accept.
    pub arrivals: u64,
    /// How often sending has found no room.
    pub stalls: u64,
}

impl Status {
    /// Beside this, whatever a socket is ready for is news.
    pub const NOTHING: Self = Self { flags: PollFlags::empty(), arrivals: 0, stalls: 0 };

    /// What `poll` answers a query for `events`.
    pub fn answer(self, events: i16) -> i16 {
        let mut flags = self.flags;
        flags.set(PollFlags::RDNORM, flags.contains(PollFlags::IN));
        flags.set(PollFlags::WRNORM, flags.contains(PollFlags::OUT));
        flags.bits().cast_signed() & (events | POLLERR | POLLHUP)
    }

    /// The same if something has happened since `reported`, and otherwise nothing. As with TCP, that
    /// is more data, room after a lack of it, or a change in the state of the connection.
    pub fn answer_since(self, reported: Self, events: i16) -> i16 {
        let mut news = self.flags - reported.flags;
        if self.arrivals > reported.arrivals {
            news |= self.flags & PollFlags::IN;
        }
        if self.stalls > reported.stalls {
            news |= self.flags & PollFlags::OUT;
        }
        let is_edge =
            news.contains(PollFlags::RDHUP) || Self { flags: news, ..self }.answer(events) != 0;
        if is_edge { self.answer(events) } else { 0 }
    }
}
