//! A view of a port.

use std::{fmt, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Error, Queries, Result, log};
use ibvrs_devices::{PKeyTable, Tables};

use crate::{GidEntry, GidFilter, PKey};

/// A port and its tables, as they were when [`Context::port`](crate::Context::port) gave this.
/// Only its P_Keys may be newer: each is read when it is first needed, and then stays.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_port_attr")]
pub struct Port {
    number: u8,
    attr: ibv_port_attr,
    gids: Vec<GidEntry>,
    tables: Arc<Tables>,
}

impl Port {
    pub(crate) fn query(
        device: &dyn Queries,
        number: u8,
        attr: ibv_port_attr,
        tables: Arc<Tables>,
    ) -> Result<Self> {
        let gids = tables.gids(device)?.iter().filter_map(GidEntry::from_raw).collect();
        Ok(Self { number, attr, gids, tables })
    }

    pub(crate) fn attr(&self) -> &ibv_port_attr {
        &self.attr
    }

    pub(crate) fn pkey_table(&self) -> &PKeyTable {
        self.tables.pkeys()
    }

    /// Its number, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// Its logical state.
    pub fn state(&self) -> PortState {
        match self.attr.state {
            IBV_PORT_INIT => PortState::Init,
            IBV_PORT_ARMED => PortState::Armed,
            IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
            _ => PortState::Down,
        }
    }

    /// The kind of its link.
    pub fn link_layer(&self) -> LinkLayer {
        match self.attr.link_layer {
            IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            IBV_LINK_LAYER_INFINIBAND => LinkLayer::InfiniBand,
            _ => LinkLayer::Unspecified,
        }
    }

    /// Its base LID; 0 on Ethernet, and before a subnet manager has given it one.
    pub fn lid(&self) -> u16 {
        self.attr.lid
    }

    /// The LID of its subnet's manager; 0 on Ethernet, and before one has configured it.
    #[doc(alias = "sm_lid")]
    pub fn subnet_manager_lid(&self) -> u16 {
        self.attr.sm_lid
    }

    /// Its active MTU, in bytes.
    #[doc(alias("ibv_mtu", "active_mtu"))]
    pub fn mtu(&self) -> u32 {
        128 << self.attr.active_mtu.0.min(IBV_MTU_4096.0)
    }

    /// The nominal rate of its link in bits per second, over all lanes. `None` if the device gives none that is known.
    #[doc(alias("active_speed", "active_width", "ibv_query_port_speed"))]
    pub fn speed(&self) -> Option<u64> {
        /// By the bit of `active_speed`, from SDR to XDR.
        const LANE_MEGABITS: [u64; 9] =
            [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
        /// By the bit of `active_width`.
        const LANES: [u64; 5] = [1, 4, 8, 12, 2];

        let ibv_port_attr { active_speed, active_speed_ex, active_width, .. } = self.attr;
        let speed = if active_speed_ex == 0 { active_speed.into() } else { active_speed_ex };
        let (lane, lanes) = (
            LANE_MEGABITS.get(speed.checked_ilog2()? as usize)?,
            LANES.get(active_width.checked_ilog2()? as usize)?,
        );
        Some(lane * lanes * 1_000_000)
    }

    /// Its GIDs in the order of their indices. Holes in the table are left out, as is an
    /// InfiniBand subnet prefix without a GUID.
    #[doc(alias("ibv_query_gid", "ibv_query_gid_ex", "ibv_query_gid_table"))]
    pub fn gids(&self) -> &[GidEntry] {
        &self.gids
    }

    /// The first GID that `filter` matches.
    pub fn find_gid(&self, filter: &GidFilter) -> Option<&GidEntry> {
        self.gids().iter().find(|entry| filter.matches(entry))
    }

    /// Of the GIDs that `filter` matches, the one that peers are most likely to reach.
    ///
    /// That is the first on InfiniBand. On Ethernet, the GIDs of this network namespace's interfaces
    /// come first. Then RoCE v2 is preferred to v1, an address that can be routed to one that is
    /// link-local or loopback, and IPv4 to IPv6.
    pub fn routable_gid(&self, filter: &GidFilter) -> Option<&GidEntry> {
        self.gids()
            .iter()
            .filter(|entry| filter.matches(entry))
            .min_by_key(|entry| entry.remoteness())
    }

    /// Its P_Key table by index, holes included. iWARP has none. It is empty too while it cannot
    /// be read, as after the removal of the device.
    #[doc(alias = "ibv_query_pkey")]
    pub fn pkeys(&self) -> &[PKey] {
        self.pkey_table().all().inspect_err(warn).unwrap_or_default()
    }

    /// As [`pkeys`](Self::pkeys), but it fails if the table cannot be read.
    #[doc(alias = "ibv_query_pkey")]
    pub fn try_pkeys(&self) -> crate::Result<&[PKey]> {
        self.pkey_table().all().map_err(crate::Error::of("query port"))
    }

    /// The index and the entry to use for the partition of `key`, whose membership bit is ignored.
    /// A full member is preferred to a limited one.
    #[doc(alias = "ibv_get_pkey_index")]
    pub fn find_pkey(&self, key: impl Into<PKey>) -> Option<(u16, PKey)> {
        self.pkey_table().find(key.into()).inspect_err(warn).ok()?
    }
}

fn warn(error: &Error) {
    log::warn(format_args!("{error}"));
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_port_state", "ibv_port_state_str"))]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, and no subnet manager has configured it.
    Init,
    /// Configured, and about to be active.
    Armed,
    /// It carries traffic.
    Active,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Init => "init",
            Self::Armed => "armed",
            Self::Active => "active",
        })
    }
}

/// The kind of a port's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Addressed by LID.
    InfiniBand,
    /// RoCE or iWARP.
    Ethernet,
    /// Neither of those, as on EFA.
    Unspecified,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
            Self::Unspecified => "Unspecified",
        })
    }
}
