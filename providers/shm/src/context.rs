//! An open device's objects, which its program's threads and its progress thread share.

use std::sync::{
    Arc, Mutex, MutexGuard, Weak,
    atomic::{AtomicBool, Ordering::*},
};

use ibvrs_abi::verbs::ibv_event_type;
use ibvrs_core::{Errno, Error, Events, PerProcess, Result, log};
use ibvrs_shareable::{Accessors, Locator, Membership, View};
use rustc_hash::FxHashMap;

use crate::{
    cq::Cq,
    fabric::{Endpoint, Heap, Peers},
    limits::*,
    lock,
    memory::KeyTable,
    os::{self, Home, Part, Posters},
    qp::Qp,
    shared::{Holding, Segment},
    slots::{Lease, Slots},
    srq::Srq,
    subnet::{Adapter, Change, Interfaces, Port},
    xrcd::Domain,
};

/// A protection domain: its index in the context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pd(pub(crate) u32);

pub struct Context {
    pub home: Home,
    pub heap: Arc<Heap>,
    pub port: Part<Port>,
    pub posters: &'static Posters,
    pub events: Events<ibv_event_type>,
    pub peers: Peers,
    /// This process's own shareable pages, which no `mprotect` or `munmap` of the program's can reach.
    pub view: Arc<View>,
    pub locator: Locator,
    /// Whether some pages can be shared only from inside a verb.
    pub wants_program_thread: AtomicBool,
    /// For the QPs that complete nothing.
    pub no_cq: Arc<Cq>,
    record_slots: Arc<Mutex<Slots>>,
    tables: Mutex<Tables>,
    /// How often the port had seen each [`Change`] when the endpoint joined.
    pub joined_at: [u32; 4],
    _membership: Membership,
    pub endpoint: Endpoint,
}

/// Which objects exist. Handles are indices from the `Slots`.
pub struct Tables {
    pub pd_slots: Slots,
    pub cq_slots: Slots,
    /// For each PD, how many objects are in it.
    pub pds: FxHashMap<u32, usize>,
    pub domains: FxHashMap<u32, Domain>,
    pub keys: KeyTable,
    pub qps: FxHashMap<u32, Arc<Qp>>,
    pub srqs: FxHashMap<u32, Arc<Srq>>,
}

impl Tables {
    /// The count of a PD's objects.
    pub fn users(&mut self, pd: Pd) -> Result<&mut usize> {
        self.pds.get_mut(&pd.0).ok_or_else(|| Error::new(Errno::ENOENT, "the PD does not exist"))
    }
}

/// Those who copy this process's private pages through the kernel: requesters, and our own threads.
struct Copiers(Arc<Heap>, &'static Posters);

impl Accessors for Copiers {
    fn quiesce(&self) {
        self.0.segment().lanes.wait_out(Holding::is_copying);
        self.1.wait_out(|poster| &poster.copying);
    }
}

/// Tells this process's endpoints that they may have the same memory, if they are several.
fn meet_siblings(heap: &Arc<Heap>) -> Result<()> {
    static HEAPS: PerProcess<Mutex<Vec<Weak<Heap>>>> = PerProcess::new();

    let mut all = lock(HEAPS.get_or_make(|| Ok(Mutex::default()))?);
    all.retain(|other| other.strong_count() != 0);
    // If there are more, they know already.
    if let Some(other) = all.iter().find_map(Weak::upgrade) {
        heap.segment().has_siblings.store(1, SeqCst);
        if other.segment().has_siblings.swap(1, SeqCst) == 0 {
            other.segment().lanes.wait_out(Holding::writes);
        }
    }
    all.push(Arc::downgrade(heap));
    Ok(())
}

/// Brings the host's addresses up to date. In a sandbox that hides them, only those are lacking.
pub fn publish_addresses(endpoint: &Endpoint, port: &Port) {
    match Interfaces::list() {
        Ok(interfaces) => endpoint.subnet().publish(port.host(), &interfaces),
        Err(error) => log::warn(format_args!("{} has no IP address: {error}", port.device_name())),
    }
}

impl Context {
    pub fn new(adapter: &Adapter) -> Result<Self> {
        let (endpoint, fabric) = (Endpoint::on(adapter)?, adapter.fabric());
        let number = endpoint.subnet().port_of_slot(endpoint.slot());
        let port = endpoint.subnet().keep_port(number as u16);
        let port = port.ok_or(Error::new(Errno::EPROTO, "the fabric's ports are damaged"))?;
        publish_addresses(&endpoint, &port);
        let joined_at = Change::ALL.map(|change| port.count(change));
        if port.is_removed() {
            return Err(Error::new(Errno::ENODEV, "the device has been removed"));
        }
        let heap = Heap::create(endpoint.keeper(), fabric, endpoint.slot())?;
        meet_siblings(&heap)?;
        let posters = Posters::get();
        // A thread's entry is allocated when it is first needed, which for this one need not be a post.
        posters.current();
        let membership = ibvrs_shareable::join(Arc::new(Copiers(heap.clone(), posters)))?;

        let (identity, locator) = (&heap.segment().identity, membership.locator());
        identity.id.store(endpoint.id(), Relaxed);
        identity.fabric.store(endpoint.fabric_id(), Relaxed);
        identity.pid_namespace.store(os::pid_namespace(), Relaxed);
        identity.port.store(number, Relaxed);
        identity.process.store(std::process::id(), Relaxed);
        identity.has_procfs.store(os::has_own_procfs().into(), Relaxed);
        identity.locator.iter().zip(locator.0).for_each(|(to, word)| to.store(word, Relaxed));

        // The slot's last endpoint may have peers that still use its QP numbers and keys.
        let salt = (endpoint.id() >> SLOT_BITS) as u32;
        let (pds, domains, qps, srqs) = Default::default();
        let tables = Tables {
            pd_slots: Slots::new("max_pd", MAX_PD, 0),
            cq_slots: Slots::new("max_cq", MAX_CQ - 1, 0),
            keys: KeyTable::new(salt),
            pds,
            domains,
            qps,
            srqs,
        };
        Ok(Self {
            home: Home::new()?,
            posters,
            events: Events::new()?,
            peers: Peers::default(),
            view: View::open(locator)?.into(),
            locator,
            wants_program_thread: false.into(),
            no_cq: Cq::unused(&heap)?.into(),
            record_slots: Arc::new(Slots::new("max_qp", MAX_QP, salt as usize).into()),
            tables: tables.into(),
            joined_at,
            heap,
            port,
            _membership: membership,
            endpoint,
        })
    }

    #[inline(always)]
    pub fn segment(&self) -> &Segment {
        self.heap.segment()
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

    /// An index for a QP or an SRQ, and its number in the fabric.
    pub fn lease_record(&self) -> Result<(Lease, u32)> {
        let lease = Lease::take(&self.record_slots)?;
        let number = self.endpoint.slot() << QP_INDEX_BITS | lease.index();
        Ok((lease, number))
    }

    pub fn is_removed(&self) -> bool {
        self.port.count(Change::Removal) != self.joined_at[Change::Removal as usize]
    }
}
