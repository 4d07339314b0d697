//! The rules about memory: keys, bounds, rights, and what happens to a buffer while the device has it.

use std::{
    hash::Hasher,
    ops::Range,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use ibvrs_abi::verbs::*;
use ibvrs_shareable::{Watcher, read_memory};
use rustc_hash::FxHasher;

use super::{
    Moment, Target, Verdict, Work,
    connection::Peer,
    found,
    work::{Pending, Posted},
};
use crate::{
    Context, Queue,
    board::{Key, QueueRecord, Record},
    finding::Finding,
};

/// The room that a UD receive needs before the payload.
pub const GRH: u64 = size_of::<ibv_grh>() as u64;
/// Of a longer buffer, only so much at each end is read.
const DIGESTED: u64 = 512 << 10;

/// How often registered memory has been unmapped.
pub static LOSSES: AtomicU32 = AtomicU32::new(0);

impl Watcher for Key {
    fn lose(&self, bytes: Range<usize>) {
        let (mut start, mut end) = (bytes.start as u64, bytes.end as u64);
        // One range is kept, which must not cover what is still there.
        if start <= self.lost[1].get() && self.lost[0].get() <= end {
            (start, end) = (start.min(self.lost[0].get()), end.max(self.lost[1].get()));
        }
        self.lost[1].set(0_u64);
        self.lost[0].set(start);
        self.lost[1].set(end);
        LOSSES.fetch_add(1, Relaxed);
    }
}

/// Checks each SGE against the region that its lkey names.
#[inline(always)]
pub(super) fn local(queue: Queue<'_>, work: &Work, moment: Moment) -> Verdict {
    for (place, sge) in work.buffers() {
        let key = queue.context.lkey(sge.lkey).map(|(_, key)| key);
        let is_sound = |key: &&Key| {
            key.entry().is_live()
                && key.pd.get() == queue.record.pd.get()
                && (!work.is_written() || key.access().contains(IBV_ACCESS_LOCAL_WRITE))
                && key
                    .offset_of(sge.addr, sge.length.into())
                    .is_some_and(|at| !key.has_lost(at, sge.length.into()))
        };
        match key.filter(is_sound) {
            Some(key) if key.user.get() == queue.index + 1 => {}
            Some(key) => key.user.set(queue.index + 1),
            None => unsound(queue, work, place, key, moment)?,
        }
    }
    Ok(())
}

#[cold]
fn unsound(
    queue: Queue<'_>,
    work: &Work,
    place: usize,
    key: Option<&Key>,
    moment: Moment,
) -> Verdict {
    let ibv_sge { addr, length, lkey } = work.sges[place];
    let sge = format_args!("sg_list[{place}]");
    let Some(key) = key else {
        if moment != Moment::Failure(IBV_WC_LOC_PROT_ERR) && !queue.context.knows_all_keys() {
            return Ok(());
        }
        let elsewhere = queue.context.board.find(lkey.into(), |it: &Key| it.entry().is_live());
        return Err(match elsewhere {
            Some((_, it)) if it.context.get() != queue.context.number => found!(
                UnknownLkey,
                "the lkey {lkey:#x} of {sge} is that of {it} on another context"
            )
            .about("the region", it.region.get()),
            Some((_, it)) => {
                found!(UnknownLkey, "{sge} has the rkey of {it}, {lkey:#x}, for its lkey")
                    .about("the region", it.region.get())
            }
            None => found!(UnknownLkey, "no region has the lkey {lkey:#x} of {sge}"),
        });
    };
    let outside = format_args!("{sge}, {length} bytes at {addr:#x}, is not all within {key}");
    let finding = if !key.entry().is_live() {
        found!(StaleLkey, "the lkey {lkey:#x} of {sge} is stale: {key} has been deregistered")
    } else if key.pd.get() != queue.record.pd.get() {
        found!(WrongPd, "{sge} is in {key}, which is of another PD than {}", queue.name())
    } else if key.offset_of(addr, length.into()).is_none() {
        match work.opcode.is_none() && moment == Moment::Posting {
            true => found!(ReceiveOutsideRegion, "{outside}"),
            false => found!(SgeOutsideRegion, "{outside}"),
        }
    } else if work.is_written() && !key.access().contains(IBV_ACCESS_LOCAL_WRITE) {
        found!(
            MissingLocalWrite,
            "{sge} is to be written, but the access of {key} is {:?}",
            key.access()
        )
    } else {
        found!(RegionUnmapped, "{sge} is in {key}, {}", unmapped(key))
    };
    Err(finding.about("the region", key.region.get()))
}

fn unmapped(key: &Key) -> String {
    let (start, end) = (key.lost[0].get(), key.lost[1].get());
    format!(
        "whose memory from {start:#x} to {end:#x} has been unmapped or freed since it was registered, so the key still names the old pages"
    )
}

/// Checks that no buffer was unmapped while the device had it.
#[cold]
pub(super) fn still_mapped(queue: Queue<'_>, work: &Work) -> Verdict {
    local(queue, work, Moment::Posting)
        .or_else(|it| if it.id() == crate::finding::Id::RegionUnmapped { Err(it) } else { Ok(()) })
}

#[inline(always)]
pub(super) fn alignment(work: &Work) -> Verdict {
    match work.target {
        Target::Memory { remote_addr, .. }
            if remote_addr % 8 != 0
                && (work.is_atomic() || work.opcode == Some(IBV_WR_ATOMIC_WRITE)) =>
        {
            Err(found!(MisalignedAtomic, "its remote_addr is not a multiple of 8"))
        }
        _ => Ok(()),
    }
}

/// Checks a write, a read or an atomic against the peer's QP and region.
#[inline(always)]
pub(super) fn remote(work: &Work, peer: &Peer<'_>, moment: Moment) -> Verdict {
    let (Target::Memory { remote_addr, rkey }, needed) = (work.target, work.remote_access()) else {
        return Ok(());
    };
    // The key of no bytes is not looked at.
    if needed.is_empty() || work.length == 0 {
        return Ok(());
    }
    let allowed = ibv_access_flags(peer.qp.path.qp_access_flags.get());
    if !allowed.contains(needed) {
        return Err(found!(
            MissingQpAccess,
            "the qp_access_flags of {peer} are {allowed:?}, which lack {needed:?}"
        ));
    }
    // An XRC request's memory is that of the SRQ, which may be anywhere.
    if peer.qp.kind() == IBV_QPT_XRC_RECV {
        return Ok(());
    }
    let key = peer.held.rkey(rkey);
    let is_sound = |key: &Key| {
        key.entry().is_live()
            && key.pd.get() == peer.qp.pd.get()
            && key.access().contains(needed)
            && key
                .offset_of(remote_addr, work.length)
                .is_some_and(|at| !key.has_lost(at, work.length))
    };
    if key.is_some_and(is_sound) {
        Ok(())
    } else {
        unsound_remote(work, remote_addr, peer, key, moment)
    }
}

#[cold]
fn unsound_remote(
    work: &Work,
    remote_addr: u64,
    peer: &Peer<'_>,
    key: Option<&Key>,
    moment: Moment,
) -> Verdict {
    let is_refused = moment == Moment::Failure(IBV_WC_REM_ACCESS_ERR);
    // A key that is not recorded may be a window's, or a vendor's.
    let (has_windows, needed) = (peer.board.header().has_windows.get() != 0, work.remote_access());
    let Some(key) = key else {
        return match is_refused && !has_windows {
            true => Err(found!(StaleRkey, "no region of the context of {peer} has that rkey")),
            false => Ok(()),
        };
    };
    let finding = if !key.entry().is_live() {
        if has_windows && !is_refused {
            return Ok(());
        }
        found!(StaleRkey, "the rkey is stale: the process of {peer} has deregistered {key}")
    } else if key.pd.get() != peer.qp.pd.get() {
        found!(WrongPd, "the rkey names {key}, which is of another PD than {peer}")
    } else if !key.access().contains(needed) {
        found!(
            MissingRemoteAccess,
            "the rkey names {key} at {peer}, whose access {:?} lacks {needed:?}",
            key.access()
        )
    } else if key.offset_of(remote_addr, work.length).is_none() {
        found!(
            RemoteOutsideRegion,
            "its remote bytes are not all within {key}, which the rkey names at {peer}"
        )
    } else {
        found!(RegionUnmapped, "the rkey names {key} at {peer}, {}", unmapped(key))
    };
    Err(finding.about("the region", if peer.is_in_this_process() { key.region.get() } else { 0 }))
}

/// Checks that a UD receive can take any datagram at all.
#[inline(always)]
pub(super) fn room_for_grh(queue: Queue<'_>, work: &Work) -> Verdict {
    match queue.record.kind() == IBV_QPT_UD && work.length < GRH {
        true => Err(found!(
            NoRoomForGrh,
            "a UD receive starts with {GRH} bytes for the GRH, and this one is shorter"
        )),
        false => Ok(()),
    }
}

/// Checks the newest receive against those that are posted before it.
pub(super) fn overlap(context: &Context, work: &Work, pending: &Pending) -> Verdict {
    // Programs send the GRHs of all their receives to one place.
    let data = |work: &'_ Work| {
        let buffers = work.buffers().filter(|&(place, sge)| {
            place != 0 || work.sges.len() == 1 || u64::from(sge.length) != GRH
        });
        buffers.map(|(_, sge)| *sge).collect::<smallvec::SmallVec<[_; 2]>>()
    };
    // Two regions may have the same addresses for different memory.
    let is_plain = |sge: &ibv_sge| {
        context
            .lkey(sge.lkey)
            .is_some_and(|(_, key)| key.start.get() == key.iova.get() && key.start.get() != 0)
    };
    let meet = |a: &ibv_sge, b: &ibv_sge| {
        (a.addr.wrapping_sub(b.addr) < b.length.into()
            || b.addr.wrapping_sub(a.addr) < a.length.into())
            && (a.lkey == b.lkey || is_plain(a) && is_plain(b))
    };
    let own = data(work);
    let overlaps = |earlier: &&Posted| {
        let any = |theirs: &[ibv_sge]| theirs.iter().any(|a| own.iter().any(|b| meet(a, b)));
        any(&earlier.work.sges) && any(&data(&earlier.work))
    };
    match pending.work.iter().rev().skip(1).find(overlaps) {
        Some(earlier) => Err(found!(
            ReceivesOverlap,
            "its buffer overlaps that of {}, which is still posted",
            earlier.work
        )
        .with_site("the other was posted at", earlier.site())),
        None => Ok(()),
    }
}

/// A digest of the bytes that the device is to read. The kernel reads them, since they may be protected, gone
/// or a GPU's.
pub(super) fn digest(context: &Context, work: &Work) -> Option<u64> {
    let mut buffers = work.buffers().filter(|_| !work.is_written()).peekable();
    buffers.peek()?;
    let (mut hasher, mut bytes) =
        (FxHasher::default(), vec![0; work.length.min(32 << 10) as usize]);
    for (_, sge) in buffers {
        let (key, length) = (context.lkey(sge.lkey)?.1, u64::from(sge.length));
        let offset = key
            .offset_of(sge.addr, length)
            .filter(|&at| key.entry().is_live() && !key.has_lost(at, length))?;
        let start = Some(key.start.get()).filter(|&start| start != 0)? + offset;
        let head = length.min(DIGESTED);
        for part in [0..head, head.max(length.saturating_sub(DIGESTED))..length] {
            for at in part.clone().step_by(bytes.len()) {
                let count = bytes.len().min((part.end - at) as usize);
                read_memory((start + at) as usize, &mut bytes[..count])
                    .ok()
                    .filter(|&read| read == count)?;
                hasher.write(&bytes[..count]);
            }
        }
    }
    Some(hasher.finish())
}

/// Checks that a buffer is as it was when it was posted. `answers` is the present count of what has come from the peer.
pub(super) fn unchanged(context: &Context, posted: &Posted, answers: u64) -> Verdict {
    // An answer may have told the program that its data has arrived.
    let before =
        posted.inspection.as_ref().filter(|it| it.answers == answers).and_then(|it| it.digest);
    if before.is_none() || digest(context, &posted.work).is_none_or(|after| Some(after) == before) {
        return Ok(());
    }
    Err(match posted.is_signalled {
        true => found!(
            SendBufferChanged,
            "its buffer was changed before its completion was polled, and the device may read it until then"
        ),
        false => found!(
            UnsignalledBufferChanged,
            "its buffer was changed before any later request's completion was polled, and the device may read it until then"
        ),
    })
}

/// Checks a region that is about to end against the work of the queue that used it last.
pub fn deregistering(context: &Context, call: &str, key: &Key) {
    let user = key
        .user
        .get()
        .checked_sub(1)
        .and_then(|index| Some((index, context.board.at::<QueueRecord>(index)?)));
    let is_working = |it: &QueueRecord| it.entry().is_live() && it.state() != IBV_QPS_ERR;
    let Some((index, record)) =
        user.filter(|(_, it)| is_working(it) && it.context.get() == context.number)
    else {
        return;
    };
    let (queue, in_flight) = (Queue { context, index, record }, context.process.in_flight(index));
    let uses = |it: &&Posted| {
        (it.is_signalled || it.work.is_written())
            && it.work.buffers().any(|(_, sge)| u64::from(sge.lkey) == key.entry().key())
    };
    let describe = |it: &Posted| -> Box<Finding> {
        found!(
            DeregisteredInFlight,
            "{call} ends {key} while {} on {queue} is in flight and uses it",
            it.work
        )
        .with_site("posted at", it.site())
    };
    let finding = [&in_flight.sends, &in_flight.receives]
        .iter()
        .find_map(|pending| pending.lock().work.iter().find(uses).map(describe));
    if let Some(finding) = finding {
        finding.about("the region", key.region.get()).report();
    }
}
