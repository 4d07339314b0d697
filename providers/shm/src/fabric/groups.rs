//! Which QPs are attached to which multicast groups, in the whole fabric.

use std::{
    net::Ipv6Addr,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::ibv_gid;
use ibvrs_core::{Errno, Error, Result};

use crate::limits::MAX_ATTACHMENTS;

/// The LIDs of groups.
const MULTICAST_LIDS: std::ops::RangeInclusive<u16> = 0xc000..=0xfffe;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    pub gid: [u8; 16],
    pub lid: u16,
}

impl Group {
    /// RoCE ignores the LID, and has IPv4's groups too. Its groups get a LID that InfiniBand's cannot.
    pub fn new(gid: &ibv_gid, lid: u16, is_ethernet: bool) -> Option<Self> {
        let address = Ipv6Addr::from(gid.raw);
        let (is_group, lid) = match is_ethernet {
            true => (address.to_canonical().is_multicast(), u16::MAX),
            false => (address.is_multicast() && MULTICAST_LIDS.contains(&lid), lid),
        };
        is_group.then_some(Self { gid: gid.raw, lid })
    }
}

crate::shared_struct! {
    pub struct Groups {
        /// No entry from this one on has ever been used.
        used: AtomicU32,
        entries: [Attachment; MAX_ATTACHMENTS],
    }

    pub struct Attachment {
        /// The id of the endpoint that has the entry, or 0. It is taken over from one that is gone.
        owner: AtomicU64,
        /// The group's LID above the QP's number, or 0. It is stored last.
        target: AtomicU64,
        gid: [AtomicU64; 2],
    }
}

impl Groups {
    /// Returns the entry to detach with. `me` is an endpoint's id, and `is_gone` judges others.
    pub fn attach(
        &self,
        me: u64,
        group: Group,
        qp: u32,
        is_gone: impl Fn(u64) -> bool,
    ) -> Result<usize> {
        let take = |entry: &Attachment, from| {
            entry.owner.compare_exchange(from, me, SeqCst, SeqCst).is_ok()
        };
        let take_over = |entry: &Attachment| {
            let owner = entry.owner.load(SeqCst);
            is_gone(owner) && take(entry, owner)
        };
        let index = self.entries.iter().position(|entry| take(entry, 0));
        let index = index.or_else(|| self.entries.iter().position(take_over));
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

    /// Frees an entry if it is still that of an endpoint that is gone.
    pub fn forget(&self, index: usize, owner: u64, me: u64) {
        if self.entries[index].owner.compare_exchange(owner, me, SeqCst, SeqCst).is_ok() {
            self.detach(index);
        }
    }

    /// The first entry of a group from the index `first` on: its index, its endpoint's id and its QP.
    pub fn member(&self, group: Group, first: usize) -> Option<(usize, u64, u32)> {
        let halves: [u64; 2] = zerocopy::transmute!(group.gid);
        let used = self.entries.iter().enumerate().take(self.used.load(SeqCst) as usize);
        used.skip(first).find_map(|(index, entry)| {
            let target =
                Some(entry.target.load(SeqCst)).filter(|it| it >> 32 == group.lid.into())?;
            let (gid, owner) =
                (entry.gid.each_ref().map(|half| half.load(SeqCst)), entry.owner.load(SeqCst));
            let is_whole = gid == halves && entry.target.load(SeqCst) == target;
            is_whole.then_some((index, owner, target as u32))
        })
    }
}
