//! A member's objects, which its application's threads and its progress thread share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, atomic::Ordering::SeqCst},
};

use ibvrs_abi::verbs::ibv_event_type;
use ibvrs_core::{Errno, Error, Events, Pd, Result, Subject};

use crate::{
    Fabric,
    cq::Cq,
    fabric::{Change, Member, Peers},
    limits::*,
    lock,
    memory::{Registration, Window},
    os::Home,
    qp::Qp,
    shared::Segment,
    slots::{Lease, Slots},
    srq::Srq,
    xrcd::Domain,
};

pub struct Node {
    pub home: Home,
    pub segment: Arc<Segment>,
    pub events: Events<ibv_event_type>,
    pub peers: Peers,
    /// For the QPs that complete nothing.
    pub no_cq: Arc<Cq>,
    record_slots: Arc<Mutex<Slots>>,
    tables: Mutex<Tables>,
    /// How often the port had seen each [`Change`] when the member joined.
    pub joined_at: [u32; 4],
    pub member: Member,
}

/// Which objects exist. Handles are indices from the `Slots`.
pub struct Tables {
    pub pd_slots: Slots,
    pub key_slots: Slots,
    pub cq_slots: Slots,
    /// For each PD, how many objects are in it.
    pub pds: HashMap<u32, usize>,
    pub domains: HashMap<u32, Domain>,
    pub regions: HashMap<u32, Registration>,
    pub windows: HashMap<u32, Window>,
    pub qps: HashMap<u32, Arc<Qp>>,
    /// Those of the QPs that are UD.
    pub datagram_qps: HashMap<u32, Arc<Qp>>,
    pub srqs: HashMap<u32, Arc<Srq>>,
}

impl Tables {
    /// The count of a PD's objects.
    pub fn users(&mut self, pd: Pd) -> Result<&mut usize> {
        self.pds.get_mut(&pd.0).ok_or_else(|| Error::invalid("the PD does not exist"))
    }
}

impl Node {
    pub fn new(fabric: &Fabric) -> Result<Self> {
        let member = Member::join(fabric)?;
        let joined_at = Change::ALL.map(|change| member.port().count(change));
        if member.port().is_removed() {
            return Err(Error::new(Errno::ENODEV, "the device has been removed"));
        }
        let (pds, domains, regions, windows, qps, datagram_qps, srqs) = Default::default();
        let tables = Tables {
            pd_slots: Slots::new("max_pd", MAX_PD, 0),
            key_slots: Slots::new("max_mr", MAX_MR, 0),
            cq_slots: Slots::new("max_cq", MAX_CQ - 1, 0),
            pds,
            domains,
            regions,
            windows,
            qps,
            datagram_qps,
            srqs,
        };
        // The slot's last member may have peers that still use its QP numbers.
        let record_slots = Slots::new("max_qp", MAX_QP, (member.id() >> SLOT_BITS) as usize);
        Ok(Self {
            home: Home::new()?,
            segment: Arc::new(Segment::create()?),
            events: Events::new()?,
            peers: Peers::default(),
            no_cq: Arc::new(Cq::unused(MAX_CQ as u32 - 1)),
            record_slots: Arc::new(record_slots.into()),
            tables: Mutex::new(tables),
            joined_at,
            member,
        })
    }

    pub fn tables(&self) -> MutexGuard<'_, Tables> {
        lock(&self.tables)
    }

    pub fn qp(&self, index: u32) -> Option<Arc<Qp>> {
        self.tables().qps.get(&index).cloned()
    }

    pub fn srq(&self, index: u32) -> Option<Arc<Srq>> {
        self.tables().srqs.get(&index).cloned()
    }

    /// A record for a QP or an SRQ, and its number in the fabric.
    pub fn lease_record(&self) -> Result<(Lease, u32)> {
        let lease = Lease::take(&self.record_slots)?;
        let number = self.member.slot() << QP_INDEX_BITS | lease.index();
        Ok((lease, number))
    }

    pub fn is_removed(&self) -> bool {
        self.member.port().count(Change::Removal) != self.joined_at[Change::Removal as usize]
    }

    /// Takes the events that peers have asked for on a record. Any about another kind of object would
    /// give the application a wrong pointer.
    pub fn take_events(
        &self,
        number: u32,
        about: Subject,
    ) -> impl Iterator<Item = ibv_event_type> + use<> {
        let asked = self.segment.qp(number).settings.events.swap(0, SeqCst);
        let kinds = (0..u32::BITS).filter(move |bit| asked >> bit & 1 != 0).map(ibv_event_type);
        kinds.filter(move |&kind| Subject::of(kind) == about)
    }
}
