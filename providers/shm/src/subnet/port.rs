//! A port, as all of its fabric sees it: whose it is, its tables, its faults and its links.
//!
//! Beyond its identity, all zeros is a port as it starts: up, with its default GID and the P_Key 0xffff.

use std::{
    net::{IpAddr, Ipv6Addr},
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::*;

use super::{
    Host, InterfaceAddress, Interfaces, Link, PortCounters, Shape,
    addresses::{AddressTable, mapped},
    host::device_name,
};
use crate::{fabric::digest, limits::*};

const DOWN: u32 = 1;
const REMOVED: u32 = 2;
/// Its requests count towards a failure on demand.
const COUNTED: u32 = 4;

/// On Ethernet each address has two GIDs, of RoCE v1 and then v2. The default GID has the first two.
const ROCE_GIDS: usize = 2 * (1 + MAX_ADDRESSES);
const _: () = assert!(ROCE_GIDS <= u64::BITS as usize);

/// A name of up to 64 bytes, padded with zeros.
type Text = [AtomicU64; 8];

crate::shared_struct! {
    /// The one port of an adapter.
    #[repr(align(64))]
    pub struct Port {
        flags: AtomicU32,
        /// How many links from it or to it are not sound.
        impaired_links: AtomicU32,
        /// Its host's [`Shape`]. This is stored last, and is zero until then.
        shape: AtomicU32,
        lid: AtomicU32,
        guid: AtomicU64,
        namespace: AtomicU64,
        /// Each is kept as its difference from the first state.
        pkeys: [AtomicU32; TABLE_LENGTH],
        /// How often each of [`Change`] has happened.
        changes: [AtomicU32; 4],
        /// A bit for each entry of `gids` that a fault has set.
        replaced_gids: AtomicU64,
        addresses: AddressTable,
        /// That of `--host`, and what `gethostname` gave the host's first process.
        name: Text,
        node_name: Text,
        gids: [[AtomicU64; 2]; ROCE_GIDS],
        pub(crate) counters: PortCounters,
        /// What the loss of its next datagram is drawn from.
        seed: AtomicU64,
        /// The [`Link`] to the port of each LID, from 1 on.
        links: [AtomicU64; MAX_PORTS],
    }
}

/// What endpoints raise events for.
#[derive(Clone, Copy)]
pub enum Change {
    /// Down and up, by turns.
    Link,
    Gid,
    PKey,
    Removal,
}

impl Change {
    pub const ALL: [Self; 4] = [Self::Link, Self::Gid, Self::PKey, Self::Removal];

    /// The event for the change that follows `count` of its kind.
    pub fn event(self, count: u32) -> ibv_event_type {
        match self {
            Self::Link if count.is_multiple_of(2) => IBV_EVENT_PORT_ERR,
            Self::Link => IBV_EVENT_PORT_ACTIVE,
            Self::Gid => IBV_EVENT_GID_CHANGE,
            Self::PKey => IBV_EVENT_PKEY_CHANGE,
            Self::Removal => IBV_EVENT_DEVICE_FATAL,
        }
    }
}

/// Its identity.
impl Port {
    /// Several processes may do so at once, and all write the same. The first decides the shape.
    pub(super) fn describe(&self, host: &Host, index: u8, lid: u16, shape: Shape) {
        if self.is_described() {
            return;
        }
        self.lid.store(lid.into(), SeqCst);
        self.guid.store(host.guid(index), SeqCst);
        self.namespace.store(host.namespace, SeqCst);
        store_text(&self.name, host.name.as_deref().unwrap_or_default().as_bytes());
        let node_name = nix::unistd::gethostname().unwrap_or_default();
        store_text(&self.node_name, node_name.as_encoded_bytes());
        self.counters.resume(&host.fabric, self.guid());
        let shape = u32::from(shape.link_layer.0) << 8 | u32::from(shape.devices);
        let _ = self.shape.compare_exchange(0, shape, SeqCst, SeqCst);
    }

    pub(super) fn is_described(&self) -> bool {
        self.shape.load(SeqCst) != 0
    }

    /// That of its host.
    #[inline]
    pub fn shape(&self) -> Shape {
        let word = self.shape.load(Relaxed);
        let link_layer = ibv_link_layer((word >> 8) as u8);
        Shape { devices: (word as u8).clamp(1, MAX_DEVICES), link_layer }
    }

    /// Whether it is RoCE.
    #[inline]
    pub fn is_ethernet(&self) -> bool {
        self.shape().link_layer == IBV_LINK_LAYER_ETHERNET
    }

    /// Its place in the fabric, from 1 on. On InfiniBand that is its LID.
    #[inline]
    pub fn number(&self) -> u16 {
        self.lid.load(Relaxed) as u16
    }

    /// As programs see it, which on Ethernet is 0.
    #[inline]
    pub fn lid(&self) -> u16 {
        if self.is_ethernet() { 0 } else { self.number() }
    }

    /// That of its adapter too.
    pub fn guid(&self) -> u64 {
        self.guid.load(Relaxed)
    }

    /// What the ports of one host have in common.
    pub fn host(&self) -> u64 {
        self.guid() >> 8
    }

    /// Which of its host's adapters has it.
    pub fn device(&self) -> u8 {
        self.guid() as u8
    }

    /// Such as `shm0`.
    pub fn device_name(&self) -> &'static str {
        device_name(self.device())
    }

    /// What identifies its host's network namespace.
    pub fn namespace(&self) -> u64 {
        self.namespace.load(Relaxed)
    }

    pub(super) fn given_name(&self) -> Option<String> {
        Some(load_text(&self.name)).filter(|name| !name.is_empty())
    }

    /// Whether its host was made with `--host`.
    pub fn is_named(&self) -> bool {
        self.name[0].load(Relaxed) != 0
    }

    /// The name that its host was given, or else that of the namespace.
    pub fn host_name(&self) -> String {
        self.given_name().unwrap_or_else(|| format!("net:{}", self.namespace()))
    }

    /// What `hostname` prints on its host.
    pub fn node_name(&self) -> String {
        load_text(&self.node_name)
    }
}

/// Its state.
impl Port {
    /// Whether it passes packets.
    #[inline]
    pub fn is_up(&self) -> bool {
        self.flags.load(SeqCst) & (DOWN | REMOVED) == 0
    }

    /// Whether its adapter is gone.
    pub fn is_removed(&self) -> bool {
        self.flags.load(SeqCst) & REMOVED != 0
    }

    pub(crate) fn is_counted(&self) -> bool {
        self.flags.load(SeqCst) & COUNTED != 0
    }

    pub(crate) fn count(&self, change: Change) -> u32 {
        self.changes[change as usize].load(SeqCst)
    }

    fn note(&self, change: Change) {
        self.changes[change as usize].fetch_add(1, SeqCst);
    }

    /// Returns whether that has changed it.
    fn set_flag(&self, flag: u32, is_set: bool) -> bool {
        let before = match is_set {
            true => self.flags.fetch_or(flag, SeqCst),
            false => self.flags.fetch_and(!flag, SeqCst),
        };
        (before & flag != 0) != is_set
    }

    pub(crate) fn set_up(&self, is_up: bool) {
        if self.set_flag(DOWN, !is_up) {
            self.note(Change::Link);
        }
    }

    /// Those who had the device open before its removal stay without.
    pub(crate) fn set_removed(&self, is_removed: bool) {
        if self.set_flag(REMOVED, is_removed) && is_removed {
            self.note(Change::Removal);
        }
    }

    pub(crate) fn set_counted(&self, is_counted: bool) {
        self.set_flag(COUNTED, is_counted);
    }

    /// What `ibv_query_port` gives.
    pub(crate) fn attributes(&self) -> ibv_port_attr {
        const IP_BASED_GIDS: u32 = 1 << 26;

        // The physical states are "link up" and "polling".
        let (state, phys_state) =
            if self.is_up() { (IBV_PORT_ACTIVE, 5) } else { (IBV_PORT_DOWN, 2) };
        let (sm_lid, port_cap_flags, flags) =
            if self.is_ethernet() { (0, IP_BASED_GIDS, IBV_QPF_GRH_REQUIRED) } else { (1, 0, 0) };
        ibv_port_attr {
            state,
            phys_state,
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_4096,
            gid_tbl_len: self.shape().gid_table_length() as i32,
            port_cap_flags,
            max_msg_sz: MAX_MESSAGE,
            pkey_tbl_len: TABLE_LENGTH as u16,
            lid: self.lid(),
            sm_lid,
            max_vl_num: 1,
            // Four lanes at 25 Gb/s: about what a copy between processes does.
            active_width: 2,
            active_speed: 32,
            link_layer: self.shape().link_layer,
            flags,
            ..Default::default()
        }
    }
}

impl Shape {
    pub(crate) fn gid_table_length(self) -> u32 {
        (if self.link_layer == IBV_LINK_LAYER_ETHERNET { ROCE_GIDS } else { TABLE_LENGTH }) as u32
    }
}

/// Its tables.
impl Port {
    /// An entry of the P_Key table. Zero is a hole.
    #[inline]
    pub(crate) fn pkey(&self, index: u32) -> Option<u16> {
        Some(self.pkeys.get(index as usize)?.load(SeqCst) as u16 ^ first_pkey(index))
    }

    pub(crate) fn set_pkey(&self, index: u32, pkey: u16) {
        self.pkeys[index as usize].store((pkey ^ first_pkey(index)).into(), SeqCst);
        self.note(Change::PKey);
    }

    /// Whether a QP with this index takes packets with `theirs`: of its partition, if either is a full member.
    #[inline]
    pub(crate) fn admits(&self, index: u32, theirs: u16) -> bool {
        self.pkey(index)
            .is_some_and(|it| it << 1 == theirs << 1 && it << 1 != 0 && (it | theirs) >> 15 == 1)
    }

    /// An entry of the GID table, unless it is a hole.
    pub fn gid(&self, index: u32) -> Option<Ipv6Addr> {
        let [high, low] = self.gids.get(index as usize)?;
        let gid = match (self.is_ethernet(), index) {
            _ if self.replaced_gids.load(SeqCst) >> index & 1 != 0 => {
                u128::from(high.load(SeqCst)) << 64 | u128::from(low.load(SeqCst))
            }
            (_, 0) | (true, 1) => 0xfe80 << 112 | u128::from(self.guid()),
            (true, _) => mapped(self.addresses.get(index as usize / 2 - 1)?.ip),
            (false, _) => 0,
        };
        (gid != 0).then(|| Ipv6Addr::from_bits(gid))
    }

    /// The type of the GIDs at this index.
    pub fn gid_type(&self, index: u32) -> ibv_gid_type {
        match (self.is_ethernet(), index % 2) {
            (false, _) => IBV_GID_TYPE_IB,
            (true, 0) => IBV_GID_TYPE_ROCE_V1,
            (true, _) => IBV_GID_TYPE_ROCE_V2,
        }
    }

    /// Where its table has this GID.
    pub fn find_gid(&self, gid: Ipv6Addr, kind: ibv_gid_type) -> Option<u32> {
        let mut indices = 0..self.shape().gid_table_length();
        indices.find(|&index| self.gid_type(index) == kind && self.gid(index) == Some(gid))
    }

    /// The address whose interface a GID belongs to. A default GID belongs to the port's first.
    pub(crate) fn interface_of_gid(&self, index: u32) -> Option<InterfaceAddress> {
        let own = (index as usize / 2).checked_sub(1).filter(|_| self.is_ethernet());
        let first =
            || self.addresses().find(InterfaceAddress::is_global).or(self.addresses().next());
        own.and_then(|place| self.addresses.get(place)).or_else(first)
    }

    pub(crate) fn set_gid(&self, index: u32, gid: Ipv6Addr) {
        let [high, low] = &self.gids[index as usize];
        high.store((gid.to_bits() >> 64) as u64, SeqCst);
        low.store(gid.to_bits() as u64, SeqCst);
        self.replaced_gids.fetch_or(1 << index, SeqCst);
        self.note(Change::Gid);
    }

    /// Its IP addresses, as its host last saw them.
    pub fn addresses(&self) -> impl Iterator<Item = InterfaceAddress> {
        (0..MAX_ADDRESSES).filter_map(|place| self.addresses.get(place))
    }

    /// Whether this is one of those.
    pub fn has_address(&self, ip: IpAddr) -> bool {
        self.addresses().any(|it| it.ip == ip)
    }

    /// Gives it its share of its namespace's addresses, and returns whether they have changed.
    pub(crate) fn publish(&self, interfaces: &Interfaces) -> bool {
        let share =
            || interfaces.of(self.given_name().as_deref(), self.device(), self.shape().devices);
        let has_changed =
            interfaces.namespace == self.namespace() && self.addresses.publish(&share());
        if has_changed && self.is_ethernet() {
            self.note(Change::Gid);
        }
        has_changed
    }
}

/// Its links.
impl Port {
    #[inline(always)]
    pub(crate) fn has_impaired_links(&self) -> bool {
        self.impaired_links.load(Relaxed) != 0
    }

    /// The faults of the way to another port, or back to itself. Either may be down besides.
    #[inline]
    pub fn link_to(&self, to: &Self) -> Link {
        match self.has_impaired_links() {
            true => Link::unpack(self.link_word(to).load(SeqCst)),
            false => Link::default(),
        }
    }

    fn link_word(&self, to: &Self) -> &AtomicU64 {
        &self.links[usize::from(to.number()).wrapping_sub(1) % MAX_PORTS]
    }

    pub(crate) fn change_link(&self, to: &Self, change: impl Fn(Link) -> Link) {
        let changed = |word| change(Link::unpack(word)).pack();
        let (Ok(before) | Err(before)) =
            self.link_word(to).fetch_update(SeqCst, SeqCst, |word| Some(changed(word)));
        let more = u32::from(changed(before) != 0).wrapping_sub((before != 0).into());
        [self, to].iter().for_each(|port| _ = port.impaired_links.fetch_add(more, SeqCst));
    }

    /// The ports of a fabric get different sequences from one seed, and each gets the same in every run.
    pub(crate) fn set_seed(&self, seed: u64) {
        let name = self.given_name().unwrap_or_default();
        self.seed.store(digest(&[&seed.to_le_bytes(), name.as_bytes(), &[self.device()]]), SeqCst);
    }

    /// Whether the link loses the datagram that is about to be sent.
    #[inline]
    pub(crate) fn loses_datagram(&self, to: &Self) -> bool {
        self.link_to(to).loses(|| digest(&[&self.seed.fetch_add(1, Relaxed).to_le_bytes()]))
    }
}

fn first_pkey(index: u32) -> u16 {
    if index == 0 { 0xffff } else { 0 }
}

fn store_text(to: &Text, text: &[u8]) {
    let words: [u64; 8] =
        zerocopy::transmute!(std::array::from_fn::<u8, 64, _>(|at| *text.get(at).unwrap_or(&0)));
    to.iter().zip(words).for_each(|(to, word)| to.store(word, SeqCst));
}

/// It goes into messages and onto terminals, so it keeps only what can be printed.
fn load_text(from: &Text) -> String {
    let bytes: [u8; 64] = zerocopy::transmute!(from.each_ref().map(|word| word.load(SeqCst)));
    bytes.into_iter().filter(u8::is_ascii_graphic).map(char::from).collect()
}
