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
    Descriptor, Object, Patience, Sockets,
    monitor::{Bell, Sleepers, Spin, readable},
    new_epoll,
    poll::Round,
    status::Status,
};
use crate::verbs::DataPath;

/// C's `struct epoll_event`.
#[derive(Clone, Copy, Debug)]
pub struct Interest {
    /// `EPOLL*` flags, of which the low ones are `poll`'s.
    pub events: u32,
    /// The caller's word.
    pub data: u64,
}

/// What `epoll_ctl` does with a descriptor.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Change {
    Add(Interest),
    Modify(Interest),
    Delete,
}

pub(super) struct Epoll<D: DataPath>(Mutex<Set<D>>);

struct Set<D: DataPath> {
    sockets: BTreeMap<RawFd, Member<D>>,
    /// Where the next wait starts, so that a caller with little room starves no descriptor.
    next: RawFd,
    sleepers: Sleepers,
}

struct Member<D: DataPath> {
    interest: Interest,
    /// It is `EPOLLONESHOT`, and has been reported.
    spent: bool,
    /// What was last reported, if it is `EPOLLET`.
    reported: Status,
    socket: Weak<Descriptor<D>>,
}

impl<D: DataPath> Member<D> {
    /// Another thread may have reported the same, or changed the interest, since the look.
    fn report(&mut self, found: Status) -> Option<Interest> {
        let Interest { events, data } = self.interest;
        let answer = found.answer_since(self.reported, events as i16);
        if answer == 0 || self.spent || !self.is_open() {
            return None;
        }
        self.spent = events & EPOLLONESHOT as u32 != 0;
        if events & EPOLLET as u32 != 0 {
            self.reported = found;
        }
        Some(Interest { events: answer.cast_unsigned().into(), data })
    }

    /// A closed one has left the set, and its word may point to freed memory.
    fn is_open(&self) -> bool {
        self.socket.upgrade().is_some_and(|socket| !socket.is_closed.load(Relaxed))
    }
}

impl<D: DataPath> Set<D> {
    fn queries(&mut self, kernels: &OwnedFd) -> Vec<pollfd> {
        self.sockets.retain(|_, member| member.is_open());
        let wanted = self.sockets.iter().filter(|(_, member)| !member.spent);
        let query = |(&fd, member): (_, &Member<D>)| pollfd {
            fd,
            events: member.interest.events as i16,
            revents: 0,
        };
        let mut queries: Vec<_> = wanted.map(query).chain([readable(kernels.as_fd())]).collect();
        queries.sort_by_key(|query| (query.fd < self.next, query.fd));
        queries
    }

    fn round<'a>(
        &mut self,
        all: &Sockets<D>,
        kernels: &OwnedFd,
        room: &'a mut Vec<pollfd>,
    ) -> Round<'a, D> {
        *room = self.queries(kernels);
        Round::new(all, room, |fd| self.sockets.get(&fd).map_or(Status::NOTHING, |it| it.reported))
    }

    fn report(&mut self, kernels: &OwnedFd, round: &Round<'_, D>, most: usize) -> Vec<Interest> {
        let mut ready = Vec::new();
        for (fd, found) in round.answers() {
            if ready.len() == most {
                break;
            } else if fd == kernels.as_raw_fd() {
                let events = epoll_wait(kernels, most - ready.len(), Some(Duration::ZERO));
                ready.extend(
                    events.iter().map(|event| Interest { events: event.events, data: event.u64 }),
                );
            } else if let Some((member, found)) = self.sockets.get_mut(&fd).zip(found) {
                ready.extend(member.report(found));
            }
            self.next = fd.saturating_add(1);
        }
        ready
    }
}

fn change_kernels(kernels: &OwnedFd, fd: RawFd, change: Change) -> Result<()> {
    if fd < 0 {
        return Err(super::not_ours(fd));
    }
    let (operation, Interest { events, data }) = match change {
        Change::Add(interest) => (EpollOp::EpollCtlAdd, interest),
        Change::Modify(interest) => (EpollOp::EpollCtlMod, interest),
        Change::Delete => (EpollOp::EpollCtlDel, Interest { events: 0, data: 0 }),
    };
    epoll_ctl(kernels, operation, fd, EpollFlags::from_bits_retain(events.cast_signed()), data)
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
        let set = Set { sockets: BTreeMap::new(), next: 0, sleepers: Sleepers::default() };
        let kernels = new_epoll()?;
        Ok(self.insert(kernels, Object::Epoll(Epoll(set.into())), flags))
    }

    /// `epoll_ctl`.
    pub fn change_set(&self, set: &Descriptor<D>, fd: RawFd, change: Change) -> Result<()> {
        let members = set.set()?;
        let Some(socket) = self.find(fd) else { return change_kernels(&set.fd, fd, change) };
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
                    reported: Status::NOTHING,
                    socket: Arc::downgrade(&socket),
                },
            ),
        };
        set.sleepers.wake();
        Ok(())
    }

    /// `epoll_wait`.
    pub async fn wait_for_set(
        &self,
        set: &Descriptor<D>,
        most: usize,
        patience: Patience,
    ) -> Result<Vec<Interest>> {
        let (set, kernels, mut spin) = (set.set()?, &set.fd, Spin::default());
        let mut queries = Vec::new();
        loop {
            let mut round = lock(set).round(self, kernels, &mut queries);
            if round.look().await? == 0 && !patience.is_over() && !spin.goes_on() {
                let bell = Bell::take()?;
                // A change after the first of these rings the bell.
                lock(set).sleepers.add(&bell);
                round = lock(set).round(self, kernels, &mut queries);
                let slept = round.sleep(&bell, patience).await;
                lock(set).sleepers.remove(&bell);
                bell.give_back().and(slept)?;
            }
            let ready = lock(set).report(kernels, &round, most);
            if !ready.is_empty() || patience.is_over() {
                return Ok(ready);
            }
        }
    }
}
