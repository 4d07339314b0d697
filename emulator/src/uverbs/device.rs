//! The device: its tables of objects, and the commands that concern none of them.

use std::cell::Cell;

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::Errno;

use super::{
    Adapter, Ah, Call, Cq, Identity, Key, Pd, Qp, Result, Srq, Table,
    events::{EventFiles, Kind},
    xrc::Xrcd,
};

pub(super) const VECTORS: u32 = 4;

pub struct Device<A: Adapter> {
    pub adapter: A,
    pub identity: Identity,
    pub(super) pds: Table<Pd>,
    /// Regions and windows.
    pub keys: Table<Key>,
    pub cqs: Table<Cq<A>>,
    pub srqs: Table<Srq<A>>,
    pub qps: Table<Qp<A>>,
    pub ahs: Table<Ah>,
    pub(super) xrcds: Table<Xrcd>,
    pub(super) event_files: EventFiles,
    /// The low byte of the latest key.
    pub(super) variant: Cell<u8>,
}

impl<A: Adapter> Device<A> {
    pub fn new(adapter: A) -> Self {
        let identity = adapter.identity();
        let numbers = &identity.numbers;
        let qps = if numbers.reuses_qps { Table::lowest_first } else { Table::cyclic };
        Self {
            pds: Table::cyclic(numbers.pds.clone()),
            keys: Table::cyclic(numbers.keys.clone()),
            cqs: Table::cyclic(numbers.cqs.clone()),
            srqs: Table::cyclic(numbers.srqs.clone()),
            qps: qps(numbers.qps.clone()),
            ahs: Table::cyclic(0..identity.device.max_ah.cast_unsigned()),
            xrcds: Table::cyclic(0..1 << 24),
            event_files: EventFiles::default(),
            variant: Cell::new(0),
            adapter,
            identity,
        }
    }

    /// Whether a doorbell could mean anything now.
    pub fn may_have_work(&self) -> bool {
        self.qps.len() > 256 || self.qps.all().iter().any(|qp| qp.state().0 >= IBV_QPS_RTR.0)
    }

    pub(super) fn start_context(&self, call: &Call<'_>) -> Result<()> {
        if call.context.driver.get().is_some() { Err(Errno::EINVAL) } else { A::open(self, call) }
    }

    pub(super) fn open_async_file(&self, call: &Call<'_>) -> Result<u32> {
        let (file, fd) = self.event_files.open(call, Kind::Asynchronous)?;
        call.context.events.get_or_init(|| file);
        Ok(fd)
    }

    pub(super) fn query_device_ex(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_ex_query_device,
    ) -> Result<ib_uverbs_ex_query_device_resp> {
        call.check_reserved(request.comp_mask | request.reserved == 0)?;
        let mut reply = ib_uverbs_ex_query_device_resp {
            base: self.identity.device,
            device_cap_flags_ex: self.identity.device.device_cap_flags.into(),
            response_length: call.room.length.min(size_of::<ib_uverbs_ex_query_device_resp>())
                as u32,
            ..Default::default()
        };
        self.adapter.describe(call, &mut reply).map(|()| reply)
    }

    pub(super) fn query_port(&self, port: u64) -> Result<ib_uverbs_query_port_resp> {
        (port == 1).then_some(self.identity.port).ok_or(Errno::EINVAL)
    }

    /// The kernel's `ib_uverbs_gid_entry`.
    fn gid_entry(&self, index: u32) -> [u32; 8] {
        let [a, b, c, d] = zerocopy::transmute!(self.identity.gid());
        // Ethernet has an entry of RoCE v1 and one of v2, on the loopback interface.
        let (kind, interface) = if self.identity.is_ethernet() { (1 + index, 1) } else { (0, 0) };
        [a, b, c, d, index, 1, kind, interface]
    }

    pub(super) fn query_gid(&self, call: &Call<'_>) -> Result<()> {
        let port = self.query_port(call.number(UVERBS_ATTR_QUERY_GID_ENTRY_PORT)?)?;
        let index = call.number(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)?;
        if call.number(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)? != 0 || index >= port.gid_tbl_len as u64
        {
            return Err(Errno::EINVAL);
        }
        if index >= self.identity.gids().into() {
            return Err(Errno::ENODATA);
        }
        call.reply(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &self.gid_entry(index as u32))
    }

    pub(super) fn query_gids(&self, call: &Call<'_>) -> Result<()> {
        let entries = Vec::from_iter((0..self.identity.gids()).map(|index| self.gid_entry(index)));
        if call.number(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)? != size_of_val(&entries[0]) as u64
            || call.optional(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)?.unwrap_or(0) != 0
            || call.output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES).length
                < size_of_val(&entries[..])
        {
            return Err(Errno::EINVAL);
        }
        call.reply(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, &entries[..])?;
        call.reply(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &(entries.len() as u64))
    }
}
