//! Other endpoints, as this one reaches them. That takes nothing of theirs but their files.

use std::{
    os::fd::AsFd,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::*},
    },
};

use ibvrs_core::{Doing, Errno, Error, Kept, PrivateFd, Result, lock, log};
use ibvrs_shareable::{Locator, View};
use nix::fcntl::OFlag;
use rustc_hash::FxHashMap;

use super::{Endpoint, slot_of};
use crate::{
    context::Context,
    os::{self, Growing, Part, ThreadState},
    shared::{CatchUp, Segment},
    subnet::Port,
};

/// An endpoint that was alive when it was found. All the QPs that send to it share this.
pub struct Peer {
    pub id: u64,
    pub segment: Segment,
    pub port: Part<Port>,
    /// Whether each of us can look up the other's threads. Only then may ours take its lanes: it could
    /// not tell otherwise whether they have stopped or died.
    pub is_near: bool,
    /// Its shareable pages, if the host lets us map them.
    pub view: Option<Arc<View>>,
}

impl Peer {
    #[inline(always)]
    pub fn is_alive(&self) -> bool {
        self.segment.liveness.is_alive()
    }

    /// Whether it is the one that requests to its slot are for.
    #[inline]
    fn is_current(&self, context: &Context) -> bool {
        self.is_alive() && context.endpoint.is_occupant(self.id)
    }

    /// Whether it is known to be. This allocates nothing.
    pub fn is_stopped(&self) -> bool {
        let process = self.segment.identity.process.load(Relaxed);
        self.is_near
            && os::thread_state(Some(process), self.segment.liveness.thread())
                == ThreadState::Stopped
    }
}

/// Follows the growth of a file of the fabric. No descriptor is kept, so a process can have any number of peers.
pub(super) fn follow(folder: Arc<Kept<PrivateFd>>, name: String, inode: u64) -> CatchUp {
    Box::new(move |memory: &Growing| {
        let is_same = |file: &_| os::inspect(file).is_ok_and(|found| found.st_ino == inode);
        let covered = folder.with(|folder| {
            let file = os::open_in(folder, &*name, OFlag::O_RDWR).ok().filter(is_same);
            file.map(|file| memory.cover(file.as_fd()))
        });
        if let Some(Err(error)) = covered {
            log::warn(format_args!(
                "the fabric's newer ports, keys or queues cannot be reached: {error}"
            ));
        }
    })
}

/// Maps the segment of the endpoint in a slot. `ENOENT` means that there is none.
pub fn open_segment(me: &Endpoint, slot: u32) -> Result<Segment> {
    let (folder, name) = (me.folder().clone(), slot.to_string());
    let path = me.fabric().file(&name);
    let (memory, inode) = folder.with(|folder| -> Result<_> {
        let doing = format_args!("open {}", path.display());
        let file = os::open_in(folder, &*name, OFlag::O_RDWR).doing(doing)?;
        Ok((Growing::new(file.as_fd())?, os::inspect(&file).doing(doing)?.st_ino))
    })?;
    let segment = Segment::new(memory.into(), follow(folder, name, inode));
    let is_ours = |it: &Segment| {
        it.identity.fabric.load(Relaxed) == me.fabric_id()
            && me.is_occupant(it.identity.id.load(Relaxed))
    };
    segment.filter(|it| it.liveness.is_alive() && is_ours(it)).ok_or_else(|| {
        Error::new(Errno::ENOENT, format!("no process has the fabric's slot {slot}"))
    })
}

/// The peers that are in use, by slot.
#[derive(Default)]
pub struct Peers {
    by_slot: Mutex<FxHashMap<u32, Weak<Peer>>>,
    /// Whether a [`PeerCache`] may have another endpoint.
    pub are_cached: AtomicBool,
    /// Whether one may have a dead endpoint that is no longer listed, since its slot has been reused.
    was_replaced: AtomicBool,
}

impl Context {
    /// The endpoint that is now in a slot, which may be this one. `ENOENT` means that there is none.
    pub fn peer(&self, slot: u32) -> Result<Arc<Peer>> {
        let known = lock(&self.peers.by_slot).get(&slot).and_then(Weak::upgrade);
        if let Some(peer) = known.filter(|peer| peer.is_current(self)) {
            return Ok(peer);
        }
        // Each of its files is opened there, and going there is what takes the time.
        let peer = Arc::new(self.endpoint.keeper().run(|| self.map_peer(slot))?);
        let replaced = lock(&self.peers.by_slot).insert(slot, Arc::downgrade(&peer));
        if replaced.is_some_and(|old| old.strong_count() != 0) {
            self.peers.was_replaced.store(true, SeqCst);
        }
        Ok(peer)
    }

    fn map_peer(&self, slot: u32) -> Result<Peer> {
        let segment = open_segment(&self.endpoint, slot)?;
        let (ours, theirs) = (&self.segment().identity, &segment.identity);
        let (id, locator) =
            (theirs.id.load(Relaxed), theirs.locator.each_ref().map(|it| it.load(Relaxed)));
        let is_here = id == self.endpoint.id() || locator == self.locator.0;
        let have_procfs = ours.has_procfs.load(Relaxed) & theirs.has_procfs.load(Relaxed) != 0;
        let namespace = theirs.pid_namespace.load(Relaxed);
        let is_near = is_here || have_procfs && namespace == ours.pid_namespace.load(Relaxed);
        let view = match is_here {
            true => Some(self.view.clone()),
            false => is_near.then(|| View::open(Locator(locator)).ok().map(Arc::new)).flatten(),
        };
        let port = self.endpoint.subnet().keep_port(theirs.port.load(Relaxed) as u16);
        let port = port.ok_or(Error::new(Errno::ENOMEM, "the peer's port cannot be mapped"))?;
        Ok(Peer { id, segment, port, is_near, view })
    }

    /// Lets go of the dead peers of the QPs that have stopped sending, since their files hold memory.
    pub fn drop_dead_peers(&self) {
        self.peers.are_cached.store(false, SeqCst);
        let peers = Vec::from_iter(lock(&self.peers.by_slot).values().filter_map(Weak::upgrade));
        if peers.iter().any(|peer| peer.id != self.endpoint.id()) {
            self.peers.are_cached.store(true, SeqCst);
        }
        if self.peers.was_replaced.swap(false, SeqCst) || peers.iter().any(|peer| !peer.is_alive())
        {
            let qps = Vec::from_iter(self.tables().qps.values().cloned());
            qps.iter().for_each(|qp| qp.drop_dead_peers());
        }
    }

    /// Whether the endpoint with this id has closed the device, or died.
    pub fn is_gone(&self, id: u64) -> bool {
        match self.peer(slot_of(id)) {
            Ok(peer) => peer.id != id,
            Err(error) => error.errno() == Errno::ENOENT,
        }
    }
}

const MISS: usize = 64;

/// The peers of one who has many: a UD or XRC QP, or the progress thread.
#[derive(Default)]
pub struct PeerCache {
    peers: FxHashMap<u32, Arc<Peer>>,
    /// The work since the dead were last let go, whose files hold memory. A miss counts for [`MISS`] hits.
    work: usize,
}

impl PeerCache {
    /// [`Context::peer`], with no lock.
    #[inline]
    pub fn get(&mut self, context: &Context, slot: u32) -> Result<&Arc<Peer>> {
        self.count(1);
        if !self.peers.get(&slot).is_some_and(|peer| peer.is_current(context)) {
            self.fill(context, slot)?;
        }
        Ok(&self.peers[&slot])
    }

    #[inline]
    fn count(&mut self, work: usize) {
        self.work += work;
        if self.work > MISS * (self.peers.len() / 8 + 1) {
            self.drop_dead();
        }
    }

    pub fn drop_dead(&mut self) {
        self.work = 0;
        self.peers.retain(|_, peer| peer.is_alive());
    }

    #[cold]
    fn fill(&mut self, context: &Context, slot: u32) -> Result<()> {
        self.peers.remove(&slot);
        self.count(MISS);
        self.peers.insert(slot, context.peer(slot)?);
        if slot != context.endpoint.slot() && !context.peers.are_cached.swap(true, SeqCst) {
            context.segment().doorbell.ring();
        }
        Ok(())
    }
}
