//! `epoll`, for rsockets and ordinary descriptors together.
//!
//! The ordinary ones are in a real `epoll`, which counts as one more member. A wait takes time in
//! proportion to the number of rsockets.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
    sync::{Arc, Mutex, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use ibvrs_cm::syscall::{epoll_ctl, epoll_wait};
use ibvrs_core::{Doing, Errno, Error, Result, lock};
use libc::{EPOLLET, EPOLLONESHOT, c_int, pollfd};
use nix::sys::epoll::{EpollFlags, EpollOp};

use super::{
    Descriptor, Object, Sockets, Timeout,
    monitor::{Spin, WaitQueue, Wakeup, readable},
    new_epoll,
    poll::PollSet,
    readiness::Readiness,
};
use crate::verbs::DataPath;

/// C's `struct epoll_event`.
#[derive(Clone, Copy, Debug)]
pub struct EpollEvent {
    /// `EPOLL*` flags, of which the low ones are `poll`'s.
    pub events: u32,
    /// The caller's word.
    pub data: u64,
}

/// What `epoll_ctl` does with a descriptor.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Change {
    Add(EpollEvent),
    Modify(EpollEvent),
    Delete,
}

pub(super) struct Epoll<D: DataPath>(Mutex<Set<D>>);

struct Set<D: DataPath> {
    sockets: BTreeMap<RawFd, Member<D>>,
    /// Where the next wait starts, so that a caller with little room starves no descriptor.
    next: RawFd,
    waiters: WaitQueue,
}

struct Member<D: DataPath> {
    interest: EpollEvent,
    /// It is `EPOLLONESHOT`, and has been reported.
    spent: bool,
    /// What was last reported, if it is `EPOLLET`.
    reported: Readiness,
    socket: Weak<Descriptor<D>>,
}

impl<D: DataPath> Member<D> {
    /// Another thread may have reported the same, or changed the interest, since the look.
    fn report(&mut self, found: Readiness) -> Option<EpollEvent> {
        let EpollEvent { events, data } = self.interest;
        let answer = found.answer_since(self.reported, events as i16);
        if answer == 0 || self.spent || !self.is_open() {
            return None;
        }
        self.spent = events & EPOLLONESHOT as u32 != 0;
        if events & EPOLLET as u32 != 0 {
            self.reported = found;
        }
        Some(EpollEvent { events: answer.cast_unsigned().into(), data })
    }

    /// A closed one has left the set, and its word may point to freed memory.
    fn is_open(&self) -> bool {
        self.socket.upgrade().is_some_and(|socket| !socket.is_closed.load(Relaxed))
    }
}

impl<D: DataPath> Set<D> {
    fn queries(&mut self, kernel_set: &OwnedFd) -> Vec<pollfd> {
        self.sockets.retain(|_, member| member.is_open());
        let wanted = self.sockets.iter().filter(|(_, member)| !member.spent);
        let query = |(&fd, member): (_, &Member<D>)| pollfd {
            fd,
            events: member.interest.events as i16,
            revents: 0,
        };
        let mut queries: Vec<_> = wanted.map(query).chain([readable(kernel_set.as_fd())]).collect();
        queries.sort_by_key(|query| (query.fd < self.next, query.fd));
        queries
    }

    fn poll_set<'a>(
        &mut self,
        all: &Sockets<D>,
        kernel_set: &OwnedFd,
        room: &'a mut Vec<pollfd>,
    ) -> PollSet<'a, D> {
        *room = self.queries(kernel_set);
        PollSet::new(all, room, |fd| {
            self.sockets.get(&fd).map_or(Readiness::NOTHING, |it| it.reported)
        })
    }

    fn report(
        &mut self,
        kernel_set: &OwnedFd,
        poll_set: &PollSet<'_, D>,
        most: usize,
    ) -> Vec<EpollEvent> {
        let mut ready = Vec::new();
        for (fd, found) in poll_set.answers() {
            if ready.len() == most {
                break;
            } else if fd == kernel_set.as_raw_fd() {
                let events = epoll_wait(kernel_set, most - ready.len(), Some(Duration::ZERO));
                ready.extend(
                    events.iter().map(|event| EpollEvent { events: event.events, data: event.u64 }),
                );
            } else if let Some((member, found)) = self.sockets.get_mut(&fd).zip(found) {
                ready.extend(member.report(found));
            }
            self.next = fd.saturating_add(1);
        }
        ready
    }
}

fn change_kernel_set(kernel_set: &OwnedFd, fd: RawFd, change: Change) -> Result<()> {
    if fd < 0 {
        return Err(super::not_ours(fd));
    }
    let (operation, EpollEvent { events, data }) = match change {
        Change::Add(interest) => (EpollOp::EpollCtlAdd, interest),
        Change::Modify(interest) => (EpollOp::EpollCtlMod, interest),
        Change::Delete => (EpollOp::EpollCtlDel, EpollEvent { events: 0, data: 0 }),
    };
    epoll_ctl(kernel_set, operation, fd, EpollFlags::from_bits_retain(events.cast_signed()), data)
        .doing(format_args!("change descriptor {fd} in the set"))
}

impl<D: DataPath> Descriptor<D> {
    fn set(&self) -> Result<&Mutex<Set<D>>> {
        match &self.object {
            Object::Epoll(Epoll(set)) => Ok(set),
            Object::Socket(_) => Err(Error::invalid("the descriptor is not a repoll set")),
        }
    }
}

impl<D: DataPath> Sockets<D> {
    /// `epoll_create1`.
    pub fn create_set(&self, flags: c_int) -> Result<RawFd> {
        let set = Set { sockets: BTreeMap::new(), next: 0, waiters: WaitQueue::default() };
        let kernel_set = new_epoll()?;
        Ok(self.insert(kernel_set, Object::Epoll(Epoll(set.into())), flags))
    }

    /// `epoll_ctl`.
    pub fn change_set(&self, set: &Descriptor<D>, fd: RawFd, change: Change) -> Result<()> {
        let members = set.set()?;
        let Some(socket) = self.find(fd) else { return change_kernel_set(&set.fd, fd, change) };
        if socket.set().is_ok() {
            return Err(Error::invalid("a repoll set cannot be a member of one"));
        }
        let mut set = lock(members);
        match (change, set.sockets.get(&fd).is_some_and(Member::is_open)) {
            (Change::Add(_), true) => {
                return Err(Error::new(Errno::EEXIST, format!("the set has {fd} already")));
            }
            (Change::Modify(_) | Change::Delete, false) => {
                return Err(Error::new(Errno::ENOENT, format!("the set does not have {fd}")));
            }
            (Change::Delete, true) => set.sockets.remove(&fd),
            (Change::Add(interest) | Change::Modify(interest), _) => set.sockets.insert(
                fd,
                Member {
                    interest,
                    spent: false,
                    reported: Readiness::NOTHING,
                    socket: Arc::downgrade(&socket),
                },
            ),
        };
        set.waiters.wake();
        Ok(())
    }

    /// `epoll_wait`.
    pub async fn wait_for_set(
        &self,
        set: &Descriptor<D>,
        most: usize,
        timeout: Timeout,
    ) -> Result<Vec<EpollEvent>> {
        let (set, kernel_set, mut spin) = (set.set()?, &set.fd, Spin::default());
        let mut queries = Vec::new();
        loop {
            let mut poll_set = lock(set).poll_set(self, kernel_set, &mut queries);
            if poll_set.look().await? == 0 && !timeout.has_expired() && !spin.goes_on() {
                let wakeup = Wakeup::take()?;
                // A change after the first of these signals the wakeup.
                lock(set).waiters.add(&wakeup);
                poll_set = lock(set).poll_set(self, kernel_set, &mut queries);
                let slept = poll_set.sleep(&wakeup, timeout).await;
                lock(set).waiters.remove(&wakeup);
                wakeup.give_back().and(slept)?;
            }
            let ready = lock(set).report(kernel_set, &poll_set, most);
            if !ready.is_empty() || timeout.has_expired() {
                return Ok(ready);
            }
        }
    }
}
