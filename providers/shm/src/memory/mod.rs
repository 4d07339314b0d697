//! Regions and windows, and taking back the memory that they gave.

mod region;
mod window;

use std::sync::{Arc, atomic::Ordering::SeqCst};

use ibvrs_core::Pd;

pub use self::{
    region::Registration,
    window::{Binding, Window},
};
use crate::{
    node::{Node, Tables},
    qp::Qp,
    shared::{Standing, Waiter},
};

/// One visit of a peer's, as it was found.
struct Ongoing {
    record: u32,
    lane: usize,
    holding: u64,
}

impl Node {
    /// Ends a key of `pd`. Once this returns, nothing touches memory through it.
    fn retire(&self, index: u32, pd: Pd, doing: &'static str) {
        // No new request can use the key now. Those that have begun are waited for, and the messages
        // that were accepted for it are put in place.
        self.segment.keys.set_standing(index, Standing::Revoked);
        let in_pd = |qp: &&Arc<Qp>| qp.uses(pd);
        let (qps, srqs, datagram_qps): (Vec<_>, Vec<_>, Vec<_>) = {
            let tables = self.tables();
            let busy = self.busy(&tables);
            let srqs = busy.iter().filter_map(|index| tables.srqs.get(index));
            (
                busy.iter()
                    .filter_map(|index| tables.qps.get(index))
                    .filter(in_pd)
                    .cloned()
                    .collect(),
                srqs.filter(|srq| srq.pd == pd).cloned().collect(),
                tables.datagram_qps.values().filter(in_pd).cloned().collect(),
            )
        };
        let waiter = &mut Waiter::new(&self.member, doing);
        qps.iter().for_each(|qp| qp.settle(self, waiter));
        srqs.iter().for_each(|srq| srq.receiver.settle(self, waiter));
        // Datagrams are accepted without a look at the key, and are placed by a harvest. The second
        // waits for any that began while the key was still good.
        datagram_qps.iter().for_each(|qp| _ = qp.harvest(self));
        self.segment.keys.set_standing(index, Standing::Gone);
        datagram_qps.iter().for_each(|qp| _ = qp.harvest(self));
    }

    /// The indices of the QPs and SRQs that may still be using a key that has just been revoked. The
    /// others leave the set until they are next [noted](crate::shared::Control::note_busy).
    fn busy(&self, tables: &Tables) -> Vec<u32> {
        let in_use = |index| {
            tables.qps.get(&index).is_some_and(|qp| qp.is_busy(self))
                || tables.srqs.get(&index).is_some_and(|srq| srq.receiver.is_busy(self))
        };
        let stays = |&index: &u32| self.segment.stays_busy(index, || in_use(index));
        self.segment.busy.iter().filter(stays).collect()
    }

    /// The peers' visits that are at work on memory of `pd` now.
    fn visits_in_progress(&self, pd: Pd) -> Vec<Ongoing> {
        let mut busy = self.busy(&self.tables());
        busy.retain(|&record| self.segment.qp(record).settings.pd.load(SeqCst) == pd.0);
        let visits_to = |record| {
            let claims = self.segment.qp(record).arrivals.visits().enumerate();
            claims.filter_map(move |(lane, it)| {
                Some(Ongoing { record, lane, holding: it.holding()? })
            })
        };
        busy.into_iter().flat_map(visits_to).collect()
    }

    fn passes_soon(&self, visit: &Ongoing) -> bool {
        let claim = self.segment.qp(visit.record).arrivals.visits().nth(visit.lane);
        claim.is_none_or(|claim| claim.passes_soon(visit.holding, &self.member))
    }
}
