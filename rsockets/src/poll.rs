//! `poll`, for rsockets and ordinary descriptors together.

use std::{
    os::fd::{AsFd, RawFd},
    sync::Arc,
};

use ibvrs_core::Result;
use libc::pollfd;

use super::{
    Descriptor, Patience, Socket, Sockets,
    monitor::{Bell, Spin, Watch, readable},
    status::Status,
};
use crate::verbs::DataPath;

impl<D: DataPath> Socket<D> {
    fn status(&self) -> Status {
        match self {
            Self::Stream(stream) => stream.monitor.status(),
            Self::Datagram(datagram) => datagram.monitor.status(),
        }
    }

    fn watch(&self, bell: &Arc<Bell>) -> (Status, Vec<Watch<D::Queues>>) {
        match self {
            Self::Stream(stream) => stream.monitor.watch(bell),
            Self::Datagram(datagram) => datagram.monitor.watch(bell),
        }
    }

    fn unwatch(&self, bell: &Arc<Bell>, watches: &[Watch<D::Queues>]) {
        match self {
            Self::Stream(stream) => stream.monitor.unwatch(bell, watches),
            Self::Datagram(datagram) => datagram.monitor.unwatch(bell, watches),
        }
    }
}

/// One call's queries, sorted into the two kinds.
pub(super) struct Round<'a, D: DataPath> {
    queries: &'a mut [pollfd],
    ours: Vec<Query<D>>,
    /// Indices of `queries`.
    kernels: Vec<usize>,
}

/// A query about an rsocket.
struct Query<D: DataPath> {
    index: usize,
    descriptor: Arc<Descriptor<D>>,
    /// What the caller knows already. Only news since then is an answer.
    reported: Status,
    found: Status,
}

impl<D: DataPath> Query<D> {
    fn socket(&self) -> &Socket<D> {
        self.descriptor.socket().expect("a query is made only for a socket")
    }

    fn answer(&mut self, found: Status, queries: &mut [pollfd]) {
        let query = &mut queries[self.index];
        (self.found, query.revents) = (found, found.answer_since(self.reported, query.events));
    }
}

impl<D: DataPath> Sockets<D> {
    /// `poll`. Returns how many queries have an answer.
    pub async fn poll(&self, queries: &mut [pollfd], patience: Patience) -> Result<usize> {
        let mut round = Round::new(self, queries, |_| Status::NOTHING);
        if round.ours.is_empty() {
            return patience.poll(queries).await;
        }
        let mut spin = Spin::default();
        round.look().await?;
        while round.answered() == 0 && !patience.is_over() {
            if spin.goes_on() {
                round.look().await?;
            } else {
                let bell = Bell::take()?;
                let slept = round.sleep(&bell, patience).await;
                bell.give_back().and(slept)?;
            }
        }
        Ok(round.answered())
    }
}

impl<'a, D: DataPath> Round<'a, D> {
    pub fn new(
        sockets: &Sockets<D>,
        queries: &'a mut [pollfd],
        reported: impl Fn(RawFd) -> Status,
    ) -> Self {
        let (mut ours, mut kernels) = (Vec::new(), Vec::new());
        for (index, query) in queries.iter_mut().enumerate() {
            query.revents = 0;
            match sockets.find(query.fd).filter(|found| found.socket().is_ok()) {
                Some(descriptor) => ours.push(Query {
                    index,
                    descriptor,
                    reported: reported(query.fd),
                    found: Status::NOTHING,
                }),
                None if query.fd >= 0 => kernels.push(index),
                None => {}
            }
        }
        Self { queries, ours, kernels }
    }

    fn answered(&self) -> usize {
        self.queries.iter().filter(|query| query.revents != 0).count()
    }

    /// The descriptors that have an answer, in order, and the status of each that is an rsocket.
    pub fn answers(&self) -> impl Iterator<Item = (RawFd, Option<Status>)> {
        let mut ours = self.ours.iter().peekable();
        self.queries.iter().enumerate().filter_map(move |(index, query)| {
            let found = ours.next_if(|it| it.index == index).map(|it| it.found);
            (query.revents != 0).then_some((query.fd, found))
        })
    }

    fn look_at_ours(&mut self) {
        self.ours.iter_mut().for_each(|query| query.answer(query.socket().status(), self.queries));
    }

    /// Answers the queries as things are, and returns how many have an answer.
    pub async fn look(&mut self) -> Result<usize> {
        self.look_at_ours();
        if !self.kernels.is_empty() {
            self.ask_kernel(Patience::None, Vec::new()).await?;
        }
        Ok(self.answered())
    }

    /// Polls the ordinary descriptors after those in `fds`, and gives them all back.
    async fn ask_kernel(
        &mut self,
        patience: Patience,
        mut fds: Vec<pollfd>,
    ) -> Result<Vec<pollfd>> {
        let others = fds.len();
        fds.extend(self.kernels.iter().map(|&index| self.queries[index]));
        patience.poll(&mut fds).await?;
        self.kernels.iter().zip(&fds[others..]).for_each(|(&index, fd)| self.queries[index] = *fd);
        Ok(fds)
    }

    /// Answers the queries, after sleeping until something may have changed.
    pub async fn sleep(&mut self, bell: &Arc<Bell>, patience: Patience) -> Result<()> {
        let mut watches = Vec::with_capacity(self.ours.len());
        for query in &mut self.ours {
            let (status, its) = query.socket().watch(bell);
            query.answer(status, self.queries);
            watches.push(its);
        }
        let channels = watches.iter().flatten().map(|watch| watch.queues.as_fd());
        let slept = match self.answered() {
            0 => {
                self.ask_kernel(patience, channels.chain([bell.as_fd()]).map(readable).collect())
                    .await
            }
            _ => Ok(Vec::new()),
        };
        let answers = slept.as_deref().unwrap_or_default();
        watches.iter_mut().flatten().zip(answers).for_each(|(watch, fd)| watch.note(fd));
        self.ours.iter().zip(&watches).for_each(|(query, its)| query.socket().unwatch(bell, its));
        if !slept?.is_empty() {
            self.look_at_ours();
        }
        Ok(())
    }
}
