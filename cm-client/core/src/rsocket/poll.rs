//! `poll`, for rsockets and ordinary descriptors together.

use std::{os::fd::AsFd, sync::Arc};

use ibvrs_core::Result;
use libc::{POLLERR, POLLHUP, pollfd};
use rustix::event::PollFlags;

use super::{
    Descriptor, Patience, Socket, Sockets,
    monitor::{Bell, Spin, Watch, readable},
};
use crate::verbs::DataPath;

/// Gives a query about an rsocket its answer.
fn answer(query: &mut pollfd, mut readiness: PollFlags) {
    for (flag, synonym) in [(PollFlags::IN, PollFlags::RDNORM), (PollFlags::OUT, PollFlags::WRNORM)]
    {
        readiness.set(synonym, readiness.contains(flag));
    }
    query.revents = readiness.bits().cast_signed() & (query.events | POLLERR | POLLHUP);
}

impl<D: DataPath> Socket<D> {
    fn readiness(&self) -> PollFlags {
        match self {
            Self::Stream(stream) => stream.monitor.readiness(),
            Self::Datagram(datagram) => datagram.monitor.readiness(),
        }
    }

    fn watch(&self, bell: &Arc<Bell>) -> (PollFlags, Vec<Watch<D::Queues>>) {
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

/// One call's queries, sorted into the two kinds. Both lists hold indices of queries.
pub(super) struct Round<'a, D: DataPath> {
    queries: &'a mut [pollfd],
    ours: Vec<(usize, Arc<Descriptor<D>>)>,
    kernels: Vec<usize>,
}

impl<D: DataPath> Sockets<D> {
    /// `poll`. Returns how many queries have an answer.
    pub async fn poll(&self, queries: &mut [pollfd], patience: Patience) -> Result<usize> {
        let mut round = Round::new(self, queries);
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
    pub fn new(sockets: &Sockets<D>, queries: &'a mut [pollfd]) -> Self {
        let (mut ours, mut kernels) = (Vec::new(), Vec::new());
        for (index, query) in queries.iter_mut().enumerate() {
            query.revents = 0;
            match sockets.find(query.fd).filter(|found| found.socket().is_ok()) {
                Some(descriptor) => ours.push((index, descriptor)),
                None if query.fd >= 0 => kernels.push(index),
                None => {}
            }
        }
        Self { queries, ours, kernels }
    }

    fn answered(&self) -> usize {
        self.queries.iter().filter(|query| query.revents != 0).count()
    }

    fn sockets(ours: &[(usize, Arc<Descriptor<D>>)]) -> impl Iterator<Item = (usize, &Socket<D>)> {
        ours.iter().filter_map(|(index, descriptor)| Some((*index, descriptor.socket().ok()?)))
    }

    fn look_at_ours(&mut self) {
        Self::sockets(&self.ours)
            .for_each(|(index, socket)| answer(&mut self.queries[index], socket.readiness()));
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
        for (index, socket) in Self::sockets(&self.ours) {
            let (readiness, its) = socket.watch(bell);
            answer(&mut self.queries[index], readiness);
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
        Self::sockets(&self.ours)
            .zip(&watches)
            .for_each(|((_, socket), its)| socket.unwatch(bell, its));
        if !slept?.is_empty() {
            self.look_at_ours();
        }
        Ok(())
    }
}
