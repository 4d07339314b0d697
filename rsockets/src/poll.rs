//! `poll`, for rsockets and ordinary descriptors together.

use std::{
    os::fd::{AsFd, RawFd},
    sync::Arc,
};

use ibvrs_core::Result;
use libc::pollfd;

use super::{
    Descriptor, Socket, Sockets, Timeout,
    monitor::{Spin, Wakeup, Watch, readable},
    readiness::Readiness,
};
use crate::verbs::DataPath;

impl<D: DataPath> Socket<D> {
    fn readiness(&self) -> Readiness {
        match self {
            Self::Stream(stream) => stream.monitor.readiness(),
            Self::Datagram(datagram) => datagram.monitor.readiness(),
        }
    }

    fn watch(&self, wakeup: &Arc<Wakeup>) -> (Readiness, Vec<Watch<D::Queues>>) {
        match self {
            Self::Stream(stream) => stream.monitor.watch(wakeup),
            Self::Datagram(datagram) => datagram.monitor.watch(wakeup),
        }
    }

    fn unwatch(&self, wakeup: &Arc<Wakeup>, watches: &[Watch<D::Queues>]) {
        match self {
            Self::Stream(stream) => stream.monitor.unwatch(wakeup, watches),
            Self::Datagram(datagram) => datagram.monitor.unwatch(wakeup, watches),
        }
    }
}

/// One call's queries, sorted into the two kinds.
pub(super) struct PollSet<'a, D: DataPath> {
    queries: &'a mut [pollfd],
    ours: Vec<Query<D>>,
    /// Indices of `queries`.
    kernel_fds: Vec<usize>,
}

/// A query about an rsocket.
struct Query<D: DataPath> {
    index: usize,
    descriptor: Arc<Descriptor<D>>,
    /// What the caller knows already. Only a change since then is an answer.
    reported: Readiness,
    found: Readiness,
}

impl<D: DataPath> Query<D> {
    fn socket(&self) -> &Socket<D> {
        self.descriptor.socket().expect("a query is made only for a socket")
    }

    fn answer(&mut self, found: Readiness, queries: &mut [pollfd]) {
        let query = &mut queries[self.index];
        (self.found, query.revents) = (found, found.answer_since(self.reported, query.events));
    }
}

impl<D: DataPath> Sockets<D> {
    /// `poll`. Returns how many queries have an answer.
    pub async fn poll(&self, queries: &mut [pollfd], timeout: Timeout) -> Result<usize> {
        let mut poll_set = PollSet::new(self, queries, |_| Readiness::NOTHING);
        if poll_set.ours.is_empty() {
            return timeout.poll(queries).await;
        }
        let mut spin = Spin::default();
        poll_set.look().await?;
        while poll_set.answered() == 0 && !timeout.has_expired() {
            if spin.goes_on() {
                poll_set.look().await?;
            } else {
                let wakeup = Wakeup::take()?;
                let slept = poll_set.sleep(&wakeup, timeout).await;
                wakeup.give_back().and(slept)?;
            }
        }
        Ok(poll_set.answered())
    }
}

impl<'a, D: DataPath> PollSet<'a, D> {
    pub fn new(
        sockets: &Sockets<D>,
        queries: &'a mut [pollfd],
        reported: impl Fn(RawFd) -> Readiness,
    ) -> Self {
        let (mut ours, mut kernel_fds) = (Vec::new(), Vec::new());
        for (index, query) in queries.iter_mut().enumerate() {
            query.revents = 0;
            match sockets.find(query.fd).filter(|found| found.socket().is_ok()) {
                Some(descriptor) => ours.push(Query {
                    index,
                    descriptor,
                    reported: reported(query.fd),
                    found: Readiness::NOTHING,
                }),
                None if query.fd >= 0 => kernel_fds.push(index),
                None => {}
            }
        }
        Self { queries, ours, kernel_fds }
    }

    fn answered(&self) -> usize {
        self.queries.iter().filter(|query| query.revents != 0).count()
    }

    /// The descriptors that have an answer, in order, and the status of each that is an rsocket.
    pub fn answers(&self) -> impl Iterator<Item = (RawFd, Option<Readiness>)> {
        let mut ours = self.ours.iter().peekable();
        self.queries.iter().enumerate().filter_map(move |(index, query)| {
            let found = ours.next_if(|it| it.index == index).map(|it| it.found);
            (query.revents != 0).then_some((query.fd, found))
        })
    }

    fn look_at_ours(&mut self) {
        self.ours
            .iter_mut()
            .for_each(|query| query.answer(query.socket().readiness(), self.queries));
    }

    /// Answers the queries as things are, and returns how many have an answer.
    pub async fn look(&mut self) -> Result<usize> {
        self.look_at_ours();
        if !self.kernel_fds.is_empty() {
            self.ask_kernel(Timeout::Zero, Vec::new()).await?;
        }
        Ok(self.answered())
    }

    /// Polls the ordinary descriptors after those in `fds`, and gives them all back.
    async fn ask_kernel(&mut self, timeout: Timeout, mut fds: Vec<pollfd>) -> Result<Vec<pollfd>> {
        let others = fds.len();
        fds.extend(self.kernel_fds.iter().map(|&index| self.queries[index]));
        timeout.poll(&mut fds).await?;
        self.kernel_fds
            .iter()
            .zip(&fds[others..])
            .for_each(|(&index, fd)| self.queries[index] = *fd);
        Ok(fds)
    }

    /// Answers the queries, after sleeping until something may have changed.
    pub async fn sleep(&mut self, wakeup: &Arc<Wakeup>, timeout: Timeout) -> Result<()> {
        let mut watches = Vec::with_capacity(self.ours.len());
        for query in &mut self.ours {
            let (status, its) = query.socket().watch(wakeup);
            query.answer(status, self.queries);
            watches.push(its);
        }
        let channels = watches.iter().flatten().map(|watch| watch.queues.as_fd());
        let slept = match self.answered() {
            0 => {
                self.ask_kernel(timeout, channels.chain([wakeup.as_fd()]).map(readable).collect())
                    .await
            }
            _ => Ok(Vec::new()),
        };
        let answers = slept.as_deref().unwrap_or_default();
        watches.iter_mut().flatten().zip(answers).for_each(|(watch, fd)| watch.note(fd));
        self.ours.iter().zip(&watches).for_each(|(query, its)| query.socket().unwatch(wakeup, its));
        if !slept?.is_empty() {
            self.look_at_ours();
        }
        Ok(())
    }
}
