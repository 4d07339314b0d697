//! A member's objects, which its application's threads and its progress thread share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
};

use ibvrs_abi::verbs::ibv_event_type;
use ibvrs_core::{Error, Events, Pd, Result};

use crate::{
    Fabric,
    fabric::{Member, Peers},
    limits::*,
    lock,
    os::Home,
    qp::Qp,
    shared::Segment,
    slots::Slots,
};

pub struct Node {
    pub home: Home,
    pub segment: Arc<Segment>,
    pub events: Events<ibv_event_type>,
    pub peers: Peers,
    pub qp_slots: Arc<Mutex<Slots>>,
    tables: Mutex<Tables>,
    pub member: Member,
}

/// Which objects exist. Handles are indices from the `Slots`.
pub struct Tables {
    pub pd_slots: Slots,
    pub mr_slots: Slots,
    pub cq_slots: Slots,
    /// For each PD, how many regions and QPs are in it.
    pub pds: HashMap<u32, usize>,
    /// For each region, its PD.
    pub regions: HashMap<u32, Pd>,
    pub qps: HashMap<u32, Arc<Qp>>,
}

impl Tables {
    /// The count of a PD's regions and QPs.
    pub fn users(&mut self, pd: Pd) -> Result<&mut usize> {
        self.pds.get_mut(&pd.0).ok_or_else(|| Error::invalid("the PD does not exist"))
    }
}

impl Node {
    pub fn new(fabric: &Fabric) -> Result<Self> {
        let member = Member::join(fabric)?;
        let tables = Tables {
            pd_slots: Slots::new("max_pd", MAX_PD, 0),
            mr_slots: Slots::new("max_mr", MAX_MR, 0),
            cq_slots: Slots::new("max_cq", MAX_CQ, 0),
            pds: HashMap::new(),
            regions: HashMap::new(),
            qps: HashMap::new(),
        };
        Ok(Self {
            home: Home::new()?,
            segment: Arc::new(Segment::create()?),
            events: Events::new()?,
            peers: Peers::default(),
            // The slot's last member may have peers that still use its QP numbers.
            qp_slots: Arc::new(
                Slots::new("max_qp", MAX_QP, (member.id() >> SLOT_BITS) as usize).into(),
            ),
            tables: Mutex::new(tables),
            member,
        })
    }

    pub fn tables(&self) -> MutexGuard<'_, Tables> {
        lock(&self.tables)
    }

    pub fn qp(&self, index: u32) -> Option<Arc<Qp>> {
        self.tables().qps.get(&index).cloned()
    }
}
