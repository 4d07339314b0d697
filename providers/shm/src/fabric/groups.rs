//! Which QPs are attached to which multicast groups, in the whole fabric.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use ibvrs_abi::verbs::ibv_gid;
use ibvrs_core::{Errno, Error, Result};

use super::Member;
use crate::limits::MAX_ATTACHMENTS;

/// The LIDs of groups.
pub const MULTICAST_LIDS: std::ops::RangeInclusive<u16> = 0xc000..=0xfffe;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    pub gid: [u8; 16],
    pub lid: u16,
}

impl Group {
    pub fn new(gid: &ibv_gid, lid: u16) -> Option<Self> {
        (gid.raw[0] == 0xff && MULTICAST_LIDS.contains(&lid)).then_some(Self { gid: gid.raw, lid })
    }
}

crate::shared_struct! {
    pub struct Groups {
        /// No entry from this one on has ever been used.
        used: AtomicU32,
        entries: [Attachment; MAX_ATTACHMENTS],
    }

    pub struct Attachment {
        /// The id of the member that has the entry, or 0. It is taken over from one that is gone.
        owner: AtomicU64,
        /// The group's LID above the QP's number, or 0. It is stored last.
        target: AtomicU64,
        gid: [AtomicU64; 2],
    }
}

impl Groups {
    /// Returns the entry to detach with.
    pub fn attach(&self, me: &Member, group: Group, qp: u32) -> Result<usize> {
        let take = |entry: &Attachment, from| {
            entry.owner.compare_exchange(from, me.id(), SeqCst, SeqCst).is_ok()
        };
        let abandoned =
            |entry: &Attachment| Some(entry.owner.load(SeqCst)).filter(|&id| me.is_gone(id));
        let index = (self.entries.iter())
            .position(|entry| take(entry, 0) || abandoned(entry).is_some_and(|id| take(entry, id)));
        let index = index.ok_or_else(|| {
            Error::new(
                Errno::ENOMEM,
                format!("the fabric has its limit of {MAX_ATTACHMENTS} attachments"),
            )
        })?;
        let (entry, halves): (_, [u64; 2]) =
            (&self.entries[index], zerocopy::transmute!(group.gid));
        entry.target.store(0, SeqCst);
        entry.gid.iter().zip(halves).for_each(|(to, half)| to.store(half, SeqCst));
        self.used.fetch_max(index as u32 + 1, SeqCst);
        entry.target.store(u64::from(group.lid) << 32 | u64::from(qp), SeqCst);
        Ok(index)
    }

    pub fn detach(&self, index: usize) {
        self.entries[index].target.store(0, SeqCst);
        self.entries[index].owner.store(0, SeqCst);
    }

    /// The QPs in a group, each with its member's id, which tells an entry that a dead one left.
    pub fn members(&self, group: Group) -> impl Iterator<Item = (u64, u32)> {
        let halves: [u64; 2] = zerocopy::transmute!(group.gid);
        self.entries.iter().take(self.used.load(SeqCst) as usize).filter_map(move |entry| {
            let target =
                Some(entry.target.load(SeqCst)).filter(|it| it >> 32 == group.lid.into())?;
            let (gid, owner) =
                (entry.gid.each_ref().map(|half| half.load(SeqCst)), entry.owner.load(SeqCst));
            (gid == halves && entry.target.load(SeqCst) == target).then_some((owner, target as u32))
        })
    }
}
