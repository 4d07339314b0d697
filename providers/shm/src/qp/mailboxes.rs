//! The UD QPs and XRC SRQs that one QP sends to, which may be in any member.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, atomic::Ordering::*},
    time::{Duration, Instant},
};

use ibvrs_abi::verbs::ibv_qp_type;
use ibvrs_core::{Errno, uncancellable};

use super::Obstacle;
use crate::{
    fabric::{Dial, Peer, SharedPool},
    limits::QP_INDEX_BITS,
    node::Node,
    os::Span,
    shared::{Envelope, GRH, Message, QpRecord},
};

/// How often a post that waits for a member which it has not met looks whether that is stopped.
const GLANCE: Duration = Duration::from_millis(2);
/// After this, a member that has not answered holds up no more requests.
const PATIENCE: Duration = Duration::from_millis(450);

#[derive(Default)]
pub struct Mailboxes {
    known: BTreeMap<u32, Addressee>,
    /// By slot, the members that have not answered yet, and since when.
    dials: BTreeMap<u32, (Dial, Instant)>,
}

/// A queue that was ready when it was found.
pub struct Addressee {
    pub peer: Arc<Peer>,
    pub pool: Arc<SharedPool>,
    pub number: u32,
    generation: u32,
}

impl Addressee {
    pub fn record(&self) -> &QpRecord {
        self.peer.segment.qp(self.number)
    }

    /// Whether it is still that queue, and ready.
    pub fn is_ready(&self) -> bool {
        let settings = &self.record().settings;
        self.peer.segment.pulse.beats()
            && settings.generation.load(SeqCst) == self.generation
            && settings.is_ready()
    }

    /// Takes one of its receives.
    pub fn take_receive(&self, node: &Node) -> Option<u16> {
        self.peer.take_receive(&self.pool, &node.member, self.number)
    }

    /// Delivers the message for a receive that was taken.
    ///
    /// # Safety
    ///
    /// As for [`Pool::write`](crate::shared::Pool::write).
    #[allow(unsafe_code)]
    pub unsafe fn deliver(
        &self,
        message: Message,
        envelope: Envelope,
        grh: [u64; GRH / 8],
        data: Option<&[Span]>,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.pool.pool.write(message, envelope, grh, data) };
        match self.record().arrivals.mailbox.deliver(
            &self.pool.pool,
            message.receive,
            self.generation,
        ) {
            true => self.peer.segment.announce(self.number, message.urgency()),
            false => self.peer.return_receive(&self.pool, message.receive),
        }
    }
}

impl Mailboxes {
    /// The queue of this kind and number, if it is ready.
    #[inline]
    pub fn find(
        &mut self,
        node: &Node,
        kind: ibv_qp_type,
        number: u32,
    ) -> Result<&Addressee, Obstacle> {
        if !self.known.get(&number).is_some_and(Addressee::is_ready) {
            let found = self.look_up(node, kind, number);
            // The dead are let go here, so that their memory is not kept for ever.
            self.known.retain(|&other, it| other != number && it.peer.segment.pulse.beats());
            self.known.insert(number, found?);
        }
        Ok(&self.known[&number])
    }

    #[cold]
    fn look_up(
        &mut self,
        node: &Node,
        kind: ibv_qp_type,
        number: u32,
    ) -> Result<Addressee, Obstacle> {
        const NOBODY: Obstacle = Obstacle::Silence("no queue of that number is ready");

        let slot = number >> QP_INDEX_BITS;
        let (wait, (dial, since)) = match self.dials.entry(slot) {
            Entry::Occupied(entry) => (Duration::ZERO, entry.into_mut()),
            Entry::Vacant(entry) => (GLANCE, entry.insert((Dial::default(), Instant::now()))),
        };
        // An adapter sends at once, so a program may post a datagram and end without polling. The
        // first try therefore waits for a member that only lacks a processor.
        let (reached, is_silent) = uncancellable(|| {
            loop {
                let reached = node.peers.reach(&node.member, slot, dial, wait);
                let is_silent = reached.as_ref().is_err_and(|it| it.errno() == Errno::EAGAIN);
                if !is_silent || wait.is_zero() || since.elapsed() >= PATIENCE || !dial.is_ringing()
                {
                    break (reached, is_silent);
                }
            }
        });
        if is_silent {
            let why = "the queue's process does not answer";
            return Err(if since.elapsed() < PATIENCE {
                Obstacle::Busy(why)
            } else {
                Obstacle::Silence(why)
            });
        }
        self.dials.remove(&slot);
        let peer = reached.map_err(|_| NOBODY)?;
        let settings = &peer.segment.qp(number).settings;
        let generation = settings.generation.load(SeqCst);
        if !settings.is_ready() || settings.kind() != kind {
            return Err(NOBODY);
        }
        let pool = peer.pool(settings.source.load(Relaxed)).map_err(|_| NOBODY)?;
        Some(Addressee { peer, pool, number, generation }).filter(Addressee::is_ready).ok_or(NOBODY)
    }
}
