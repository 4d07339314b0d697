//! Events, queued behind a descriptor that behaves like the kernel's event files.

use std::{
    collections::{HashMap, VecDeque},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::Mutex,
};

use nix::sys::socket::{MsgFlags, recv, send};

use crate::{Cookie, Doing, Errno, Error, Result, cancellable_peek, lock, uncancellable};

/// Events that say a `T` about the object with some cookie.
///
/// The descriptor is a socket that holds bytes just while there are events. Waiting on it obeys
/// `O_NONBLOCK` and `SA_RESTART` as reading the kernel's files does, and emptying it never blocks.
pub struct Events<T> {
    reader: UnixStream,
    writer: UnixStream,
    queue: Mutex<Queue<T>>,
}

struct Queue<T> {
    unread: VecDeque<(Cookie, T)>,
    /// How many events of each object have been read.
    read: HashMap<Cookie, u32>,
}

impl<T> Events<T> {
    /// An empty queue.
    pub fn new() -> Result<Self> {
        let (reader, writer) = UnixStream::pair().doing("make a descriptor for events")?;
        let queue = Queue { unread: VecDeque::with_capacity(16), read: HashMap::new() };
        Ok(Self { reader, writer, queue: Mutex::new(queue) })
    }

    /// Adds an event.
    #[cold]
    pub fn raise(&self, cookie: Cookie, event: T) {
        let mut queue = lock(&self.queue);
        queue.unread.push_back((cookie, event));
        // A byte for each event, for the sake of edge-triggered polling. If there is no room, the
        // socket is readable already.
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let _ = uncancellable(|| send(self.writer.as_raw_fd(), &[0], flags));
    }

    /// Takes the next event, waiting for one unless the descriptor is `O_NONBLOCK`.
    pub fn next(&self) -> Result<(Cookie, T)> {
        loop {
            if let Some(event) = self.pop() {
                return Ok(event);
            }
            match cancellable_peek(self.reader.as_fd()) {
                Err(Errno::EAGAIN) => return Err(Error::new(Errno::EAGAIN, "nothing is ready")),
                waited => waited.doing("wait for an event")?,
            }
        }
    }

    fn pop(&self) -> Option<(Cookie, T)> {
        let mut queue = lock(&self.queue);
        let event = queue.unread.pop_front()?;
        let read = queue.read.entry(event.0).or_default();
        *read = read.wrapping_add(1);
        self.quieten(&queue);
        Some(event)
    }

    /// Drops the unread events of an object that raises no more, and returns how many were read.
    pub fn forget(&self, cookie: Cookie) -> u32 {
        self.withdraw(cookie).1
    }

    /// As [`forget`](Self::forget), and returns the unread events too.
    pub fn withdraw(&self, cookie: Cookie) -> (Vec<T>, u32) {
        let mut queue = lock(&self.queue);
        let mut unread = Vec::new();
        for _ in 0..queue.unread.len() {
            match queue.unread.pop_front() {
                Some((about, event)) if about == cookie => unread.push(event),
                other => queue.unread.extend(other),
            }
        }
        self.quieten(&queue);
        (unread, queue.read.remove(&cookie).unwrap_or(0))
    }

    fn quieten(&self, queue: &Queue<T>) {
        let mut bytes = [0; 256];
        let mut take = || recv(self.reader.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT);
        if queue.unread.is_empty() {
            uncancellable(|| while take() == Ok(256) {});
        }
    }
}

impl<T> AsFd for Events<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

    use super::*;

    fn readable(events: &Events<u32>) -> bool {
        poll(&mut [PollFd::new(events.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    #[test]
    fn forgetting_an_object_counts_its_read_events_and_drops_the_rest() {
        let events = Events::new().unwrap();
        events.reader.set_nonblocking(true).unwrap();
        // More than the socket has room for.
        (0..2000).for_each(|n| events.raise(u64::from(n % 2), n));
        assert_eq!([(); 3].map(|()| events.next().unwrap()), [(0, 0), (1, 1), (0, 2)]);

        assert_eq!(events.forget(0), 2);
        assert!(readable(&events));
        assert_eq!(events.next().unwrap(), (1, 3));
        assert_eq!(events.forget(1), 2);
        assert!(!readable(&events));
        assert_eq!(events.next().unwrap_err().errno(), Errno::EAGAIN);
    }
}
