//! Other members, as this one reaches them.

#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    fs::{self, File},
    io::IoSliceMut,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{Arc, Mutex, Weak, atomic::Ordering::SeqCst},
    time::Duration,
};

use arrayvec::ArrayVec;
use ibvrs_abi::verbs::IBV_EVENT_SRQ_LIMIT_REACHED;
use ibvrs_core::{Doing, Errno, Result};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{
        AddressFamily, SockFlag, SockType, UnixAddr, connect, getsockopt, socket, sockopt,
    },
};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use zerocopy::IntoBytes;

use super::{Fabric, Member, greeter::Hello};
use crate::{
    limits::MAX_SGE,
    lock,
    os::{self, Direction, Remote, Span, View},
    shared::{Pool, Segment},
};

/// A member that has introduced itself. All the QPs that are connected to it share this.
pub struct Peer {
    pub id: u64,
    /// As this PID namespace sees it, or 0 if it does not.
    pub process: i32,
    pub segment: Segment,
    memory: Remote,
    view: Option<View>,
    /// Its pools that are in use here, by number.
    pools: Mutex<HashMap<u32, Weak<SharedPool>>>,
}

/// A pool of a peer's.
pub struct SharedPool {
    pub pool: Pool,
    pub number: u32,
    pub generation: u32,
}

impl Peer {
    /// [`Remote::copy`], by plain loads and stores if the remote spans are `shared`. It fails if the
    /// peer has ended: its process id may be another's by now.
    ///
    /// # Safety
    ///
    /// As for that, and the local spans are mapped.
    #[inline(always)]
    pub unsafe fn copy(
        &self,
        way: Direction,
        local: &[Span],
        remote: &[Span],
        shared: bool,
    ) -> Result<usize, Errno> {
        if !self.segment.pulse.beats() {
            return Err(Errno::ESRCH);
        }
        let mut mapped = ArrayVec::<Span, { 2 * MAX_SGE as usize }>::new();
        let mut map = |view: &View| {
            remote.iter().all(|&span| view.find(span).map(|it| mapped.push(it)).is_some())
        };
        // SAFETY: the caller's promise.
        unsafe {
            if !(shared && self.view.as_ref().is_some_and(&mut map)) {
                return self.memory.copy(way, local, remote);
            }
            match way {
                Direction::ToPeer => os::copy_lists(local, &mapped, 0),
                Direction::FromPeer => os::copy_lists(&mapped, local, 0),
            }
        }
        Ok(remote.iter().map(|span| span.length).sum())
    }

    /// [`copy`](Self::copy) for two spans of the same length. Returns whether all of it was copied.
    ///
    /// # Safety
    ///
    /// As for that, and the caller has just seen the peer's pulse.
    #[inline(always)]
    pub unsafe fn copy_one(&self, way: Direction, local: Span, remote: Span, shared: bool) -> bool {
        let mapped = self.view.as_ref().filter(|_| shared).and_then(|view| view.find(remote));
        // SAFETY: the caller's promise.
        unsafe {
            let (from, to) = match (mapped, way) {
                (None, _) => return self.memory.copy(way, &[local], &[remote]) == Ok(local.length),
                (Some(mapped), Direction::ToPeer) => (local, mapped),
                (Some(mapped), Direction::FromPeer) => (mapped, local),
            };
            os::copy_in_order(from.address as *const u8, to.address as *mut u8, local.length);
        }
        true
    }

    /// The pool of the record with this number, as it is now.
    #[cold]
    pub fn pool(&self, number: u32) -> Result<Arc<SharedPool>> {
        let (settings, mut pools) = (&self.segment.qp(number).settings, lock(&self.pools));
        let generation = settings.generation.load(SeqCst);
        let known = pools.get(&number).and_then(Weak::upgrade);
        if let Some(pool) = known.filter(|pool| pool.generation == generation) {
            return Ok(pool);
        }
        let pool = Arc::new(SharedPool {
            pool: self.segment.pool(number, settings.shape())?,
            number,
            generation,
        });
        remember(&mut pools, number, &pool);
        Ok(pool)
    }

    /// Takes a receive of one of its pools, for a message to `qp`.
    #[inline]
    pub fn take_receive(&self, from: &SharedPool, me: &Member, qp: u32) -> Option<u16> {
        let Some(taken) = from.pool.take(from.generation, me.id(), qp) else {
            // The owner may find some that dead senders held.
            self.segment.call_attention(from.number);
            return None;
        };
        if taken.reached_limit {
            self.segment.raise(from.number, IBV_EVENT_SRQ_LIMIT_REACHED);
        }
        Some(taken.index)
    }

    /// Gives up a receive that was taken.
    #[cold]
    pub fn return_receive(&self, to: &SharedPool, index: u16) {
        to.pool.give_back(index);
        self.segment.call_attention(to.number);
    }
}

/// The peers that are in use, by slot.
#[derive(Default)]
pub struct Peers(Mutex<HashMap<u32, Weak<Peer>>>);

/// A connection to a member that has not answered yet, perhaps because it is stopped.
#[derive(Default)]
pub struct Dial(Option<OwnedFd>);

impl Dial {
    /// The process that has not answered.
    pub fn process(&self) -> Option<i32> {
        Some(getsockopt(self.0.as_ref()?, sockopt::PeerCredentials).ok()?.pid())
    }

    /// Whether the call has got through, to a process that is not known to be stopped.
    pub fn is_ringing(&self) -> bool {
        self.process().is_some_and(|process| {
            // The state follows the command's name, which may hold any bytes.
            let status = fs::read(format!("/proc/{process}/stat")).unwrap_or_default();
            let after_name = status.rsplit(|&byte| byte == b')').next();
            !matches!(after_name, Some([b' ', b'T' | b't', ..]))
        })
    }
}

impl Fabric {
    /// Makes the member in `slot` look at the port, now or when it next runs. Returns `false` if there
    /// is none.
    pub(crate) fn knock(&self, slot: u32) -> bool {
        matches!(call(self, slot), Ok(_) | Err(Errno::EAGAIN))
    }
}

impl Peers {
    /// The member now in `slot`. If it has not answered within `wait`, the error is `EAGAIN`, and
    /// the next call with the same `dial` goes on from there.
    pub fn reach(
        &self,
        me: &Member,
        slot: u32,
        dial: &mut Dial,
        wait: Duration,
    ) -> Result<Arc<Peer>> {
        let (known, pending) = (lock(&self.0).get(&slot).and_then(Weak::upgrade), dial.0.take());
        if let Some(peer) = known.filter(|peer| peer.segment.pulse.beats()) {
            return Ok(peer);
        }
        let doing = format_args!("reach the member in slot {slot}");
        let socket = pending.map_or_else(|| call(me.fabric(), slot), Ok).doing(doing)?;
        let wait = PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX);
        if poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], wait) != Ok(1) {
            dial.0 = Some(socket);
            return Err(Errno::EAGAIN).doing(doing);
        }
        let (hello, mut files) = listen(&socket).doing(doing)?;
        // It would be taken for dead in the middle of a copy. That is so if the fabric's folder was
        // deleted and made anew since one of us joined.
        if me.is_gone(hello.id) {
            return Err(Errno::ESTALE).doing(doing);
        }
        let process = getsockopt(&socket, sockopt::PeerCredentials).doing(doing)?.pid();
        let segment = Segment::open(files.next().ok_or(Errno::EPROTO).doing(doing)?)?;
        let view = (hello.has_shareable != 0).then(|| files.next()).flatten().map(View::new);
        // The id of the thread that keeps the pulse is the better one: it ends with the pulse, at
        // `exec` too, and outlives a main thread. But it is right only in the peer's own namespace.
        let by_id = [segment.pulse.thread(), process].map(|id| Some(Remote::Process(id)));
        let ways = by_id.into_iter().chain([files.next().map(Remote::File)]);
        let memory = ways.flatten().find(|way| works(way, &hello, &segment));

        let (memory, pools) = (memory.unwrap_or(Remote::Denied), Mutex::default());
        let peer = Arc::new(Peer { id: hello.id, process, segment, memory, view, pools });
        remember(&mut lock(&self.0), slot, &peer);
        Ok(peer)
    }
}

/// Adds to a table of what is in use, and sweeps it: a `Weak` keeps the memory of what has gone.
fn remember<T>(table: &mut HashMap<u32, Weak<T>>, key: u32, value: &Arc<T>) {
    table.retain(|_, other| other.strong_count() != 0);
    table.insert(key, Arc::downgrade(value));
}

fn call(fabric: &Fabric, slot: u32) -> Result<OwnedFd, Errno> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    connect(socket.as_raw_fd(), &UnixAddr::new(&fabric.socket(slot))?)?;
    Ok(socket)
}

/// Through rustix, which owns the descriptors that arrive even if there was no room for them all.
fn listen(socket: &OwnedFd) -> Result<(Hello, impl Iterator<Item = File> + use<>), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let (mut hello, mut control) = (Hello::default(), RecvAncillaryBuffer::new(&mut space));
    let mut data = [IoSliceMut::new(hello.as_mut_bytes())];
    let message = recvmsg(socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC)
        .map_err(|errno| Errno::from_raw(errno.raw_os_error()))?;
    let files: Vec<File> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(fds)) => fds.map(File::from).collect(),
        _ => Vec::new(),
    };
    if message.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::EMFILE);
    }
    (message.bytes == size_of::<Hello>())
        .then_some((hello, files.into_iter()))
        .ok_or(Errno::ECONNRESET)
}

/// Whether `way` leads to the member that said `hello`, for reading and for writing.
fn works(way: &Remote, hello: &Hello, segment: &Segment) -> bool {
    let mut word = 0u64;
    let (ours, theirs) =
        ([Span::of(&raw mut word, 8)], [Span { address: hello.sample as usize, length: 8 }]);
    // SAFETY: the first copy fills `word`. The second stores what it read where it read it, and only
    // once that has shown the process to be the member, which offers that word for this.
    unsafe {
        way.copy(Direction::FromPeer, &ours, &theirs) == Ok(8)
            && word == hello.id
            && segment.pulse.beats()
            && way.copy(Direction::ToPeer, &ours, &theirs) == Ok(8)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{IoSlice, Read, pipe},
        os::unix::net::UnixStream,
    };

    use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

    use super::*;

    #[test]
    fn descriptors_of_a_truncated_greeting_are_closed() {
        let ((theirs, ours), (mut reader, writer)) = (UnixStream::pair().unwrap(), pipe().unwrap());
        let (hello, too_many) = (Hello::default(), [writer.as_raw_fd(); 32]);
        let (data, rights) =
            ([IoSlice::new(hello.as_bytes())], [ControlMessage::ScmRights(&too_many)]);
        sendmsg::<()>(theirs.as_raw_fd(), &data, &rights, MsgFlags::empty(), None).unwrap();
        drop(writer);

        assert_eq!(listen(&ours.into()).err(), Some(Errno::EMFILE));
        assert_eq!(poll(&mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)], 5000_u16), Ok(1));
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    }
}
