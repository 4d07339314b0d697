//! Events, queued behind a descriptor that behaves like the kernel's event files.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, BorrowedFd},
    sync::Mutex,
};

use crate::{Cookie, Doing, Errno, Error, Result, event_fd::EventFd, lock};

/// Events that say a `T` about the object with some cookie.
///
/// It has one descriptor, in the program's table, which is readable just while there are events. So
/// a thread that has the [`Keeper`](crate::Keeper)'s table cannot use it.
pub struct Events<T> {
    fd: EventFd,
    queue: Mutex<Queue<T>>,
}

/// Counts the events that were ever raised.
type Serial = u64;

struct Queue<T> {
    unread: BTreeMap<Serial, Entry<T>>,
    objects: BTreeMap<Cookie, Object>,
    last: Serial,
    is_readable: bool,
}

struct Entry<T> {
    cookie: Cookie,
    event: T,
    /// The object's event before this one. The chain finds an object's events among any number.
    previous: Serial,
}

#[derive(Default)]
struct Object {
    /// How many of its events have been read.
    read: u32,
    last: Serial,
}

impl<T> Events<T> {
    /// An empty queue.
    pub fn new() -> Result<Self> {
        let fd = EventFd::new().doing("make a descriptor for events")?;
        let (unread, objects) = Default::default();
        Ok(Self { fd, queue: Mutex::new(Queue { unread, objects, last: 0, is_readable: false }) })
    }

    /// Adds an event. It never blocks.
    #[cold]
    pub fn raise(&self, cookie: Cookie, event: T) {
        let queue = &mut *lock(&self.queue);
        queue.last += 1;
        let object = queue.objects.entry(cookie).or_default();
        let previous = std::mem::replace(&mut object.last, queue.last);
        queue.unread.insert(queue.last, Entry { cookie, event, previous });
        queue.is_readable = self.fd.set(queue.is_readable);
    }

    /// Takes the next event, waiting for one unless the descriptor is `O_NONBLOCK`.
    pub fn next(&self) -> Result<(Cookie, T)> {
        let mut was_readable = false;
        loop {
            if let Some(event) = self.pop(was_readable)? {
                return Ok(event);
            }
            match self.fd.wait() {
                Err(Errno::EAGAIN) => return Err(Error::new(Errno::EAGAIN, "nothing is ready")),
                waited => waited.doing("wait for an event")?,
            }
            was_readable = true;
        }
    }

    fn pop(&self, was_readable: bool) -> Result<Option<(Cookie, T)>> {
        let queue = &mut *lock(&self.queue);
        let Some((_, Entry { cookie, event, .. })) = queue.unread.pop_first() else {
            // Another thread took the event, or the program has written to the descriptor.
            if was_readable && !self.fd.clear() {
                return Err(Error::new(
                    Errno::EBADF,
                    "the descriptor is not this process's any more",
                ));
            }
            return Ok(None);
        };
        queue.objects.entry(cookie).and_modify(|object| object.read = object.read.wrapping_add(1));
        self.clear_if_empty(queue);
        Ok(Some((cookie, event)))
    }

    /// Drops the unread events of an object that raises no more, and returns how many were read.
    pub fn forget(&self, cookie: Cookie) -> u32 {
        self.withdraw(cookie).1
    }

    /// As [`forget`](Self::forget), and returns the unread events too.
    pub fn withdraw(&self, cookie: Cookie) -> (Vec<T>, u32) {
        let queue = &mut *lock(&self.queue);
        let Object { read, mut last } = queue.objects.remove(&cookie).unwrap_or_default();
        let mut unread = Vec::new();
        while let Some(entry) = queue.unread.remove(&last) {
            unread.push(entry.event);
            last = entry.previous;
        }
        unread.reverse();
        self.clear_if_empty(queue);
        (unread, read)
    }

    fn clear_if_empty(&self, queue: &mut Queue<T>) {
        if queue.unread.is_empty() && std::mem::take(&mut queue.is_readable) {
            self.fd.clear();
        }
    }
}

impl<T> AsFd for Events<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        os::{fd::AsRawFd, unix::net::UnixStream},
    };

    use nix::{
        fcntl::{FcntlArg, OFlag, fcntl},
        libc,
        poll::{PollFd, PollFlags, PollTimeout, poll},
        sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
        unistd::write,
    };

    use super::*;

    fn nonblocking() -> Events<u32> {
        let events = Events::new().unwrap();
        fcntl(&events, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        events
    }

    fn readable(fd: &impl AsFd) -> bool {
        poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    #[test]
    fn forgetting_an_object_counts_its_read_events_and_drops_the_rest() {
        let events = nonblocking();
        (0..8).for_each(|n| events.raise(u64::from(n % 2), n));
        assert_eq!([(); 3].map(|()| events.next().unwrap()), [(0, 0), (1, 1), (0, 2)]);

        assert_eq!(events.withdraw(0), (vec![4, 6], 2));
        assert!(readable(&events));
        assert_eq!(events.next().unwrap(), (1, 3));
        assert_eq!(events.forget(1), 2);
        assert!(!readable(&events));
        assert_eq!(events.next().unwrap_err().errno(), Errno::EAGAIN);
    }

    #[test]
    fn each_event_is_an_edge_however_many_are_unread() {
        let (events, epoll) = (nonblocking(), Epoll::new(EpollCreateFlags::empty()).unwrap());
        epoll.add(&events, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0)).unwrap();
        let edges = || epoll.wait(&mut [EpollEvent::empty()], PollTimeout::ZERO).unwrap();
        for n in 0..2000 {
            events.raise(1, n);
            assert_eq!([edges(), edges()], [1, 0]);
        }
    }

    #[test]
    fn writing_to_the_descriptor_makes_no_event() {
        let events = nonblocking();
        (0..3).for_each(|_| _ = write(&events, b"text").unwrap());
        assert_eq!(events.next().unwrap_err().errno(), Errno::EAGAIN);
        assert!(!readable(&events));
    }

    #[test]
    #[allow(unsafe_code)]
    fn a_file_that_takes_the_number_is_not_written_read_or_closed() {
        let (events, (mut near, mut far)) = (nonblocking(), UnixStream::pair().unwrap());
        let number = events.as_fd().as_raw_fd();
        events.raise(1, 1);
        // SAFETY: the number stays open, which is all that its owner needs.
        assert_eq!(unsafe { libc::dup2(near.as_raw_fd(), number) }, number);
        far.write_all(b"x").unwrap();

        events.raise(1, 2);
        assert_eq!(events.forget(1), 0);
        assert_eq!(events.next().unwrap_err().errno(), Errno::EBADF);
        drop(events);
        assert!(!readable(&far) && readable(&near));
        assert_eq!(near.read(&mut [0; 2]).unwrap(), 1);
        // SAFETY: the queue has left the number to this test.
        assert_eq!(unsafe { libc::close(number) }, 0);
    }
}
