//! The open device: its attributes, protection domains and regions.

use std::{
    mem::ManuallyDrop,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    AsyncEvent, Device, Errno, Error, Keys, Pd, Queries, Region, Result, WorkError, c_text, rules,
};

use crate::{
    Fabric,
    fabric::Greeter,
    limits::*,
    node::Node,
    os,
    progress::Progress,
    shared::{Standing, Waiter},
};

/// An open shm0: a member of a fabric.
///
/// It belongs to the process that opened it. In a forked child its verbs fail, and destroying its
/// objects only frees the child's copies.
pub struct Shm {
    pub(crate) node: Arc<Node>,
    threads: Option<(Progress, Greeter)>,
}

impl Shm {
    /// Joins `fabric`, which comes into being if this is its first member.
    pub fn open(fabric: &Fabric) -> Result<Self> {
        let node = Arc::new(Node::new(fabric)?);
        let greeter = Greeter::start(&node.member, node.segment.clone())?;
        Ok(Self { threads: Some((Progress::start(node.clone())?, greeter)), node })
    }

    /// The node, in the process that it belongs to.
    #[inline(always)]
    pub(crate) fn node(&self) -> Result<&Node, WorkError> {
        self.node.home.is_here().then_some(&*self.node).ok_or(WorkError::Forked)
    }

    /// Ends an object, unless it is a forked child's copy.
    pub(crate) fn end<T: Default>(&self, end: impl FnOnce(&Node) -> Result<T>) -> Result<T> {
        self.node().map_or(Ok(T::default()), end)
    }

    pub(crate) fn limits(&self) -> ibv_device_attr {
        let guid = self.node.member.fabric().guid().to_be();
        ibv_device_attr {
            fw_ver: c_text(format!("{VERSION}.0.0").as_bytes()),
            node_guid: guid,
            sys_image_guid: guid,
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
                | IBV_DEVICE_SYS_IMAGE_GUID
                | IBV_DEVICE_RC_RNR_NAK_GEN,
            max_qp: MAX_QP as i32,
            max_qp_wr: MAX_WR as i32,
            max_sge: MAX_SGE as i32,
            max_sge_rd: MAX_SGE as i32,
            max_cq: MAX_CQ as i32,
            max_cqe: MAX_CQE as i32,
            max_mr: MAX_MR as i32,
            max_pd: MAX_PD as i32,
            max_qp_rd_atom: MAX_RD_ATOMIC,
            max_qp_init_rd_atom: MAX_RD_ATOMIC,
            max_res_rd_atom: MAX_RD_ATOMIC * MAX_QP as i32,
            atomic_cap: IBV_ATOMIC_HCA,
            max_pkeys: 1,
            phys_port_cnt: 1,
            ..Default::default()
        }
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        let threads = self.threads.take();
        let Ok(node) = self.node() else {
            // The threads, the socket and the membership are the parent's.
            let _ = ManuallyDrop::new((threads, self.node.clone()));
            return;
        };
        // Peers reach memory only through QPs, so after this they touch none.
        let qps: Vec<_> = node.tables().qps.values().cloned().collect();
        qps.iter().for_each(|qp| _ = qp.destroy(node));
    }
}

impl Queries for Shm {
    fn query_device(&self) -> Result<ibv_device_attr_ex> {
        let orig_attr = self.limits();
        let device_cap_flags_ex = orig_attr.device_cap_flags.0.into();
        Ok(ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex,
            phys_port_cnt_ex: 1,
            ..Default::default()
        })
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        rules::check_port(port.into(), 1)?;
        Ok(ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_4096,
            gid_tbl_len: 1,
            max_msg_sz: MAX_MESSAGE,
            pkey_tbl_len: 1,
            lid: LID,
            sm_lid: LID,
            max_vl_num: 1,
            // A link that is up, of four lanes at 25 Gb/s: about what a copy between processes does.
            phys_state: 5,
            active_width: 2,
            active_speed: 32,
            link_layer: IBV_LINK_LAYER_INFINIBAND,
            ..Default::default()
        })
    }

    fn query_gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
        rules::check_port(port, 1)?;
        rules::at_most("the GID index", index, 0)?;
        Ok(Some(ibv_gid_entry {
            gid: self.node.member.fabric().gid(),
            port_num: port,
            gid_type: IBV_GID_TYPE_IB,
            ..Default::default()
        }))
    }

    fn query_gids(&self) -> Result<Vec<ibv_gid_entry>> {
        Ok(Vec::from_iter(self.query_gid(1, 0)?))
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16> {
        match (port, index) {
            (1, 0) => Ok(0xffff),
            _ => Err(Error::new(Errno::ENOENT, format!("port {port} has no P_Key index {index}"))),
        }
    }
}

#[allow(unsafe_code)]
impl Device for Shm {
    fn command_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        self.node.events.as_fd()
    }

    fn async_event(&self) -> Result<AsyncEvent> {
        let (element, kind) = self.node()?.events.next()?;
        Ok(AsyncEvent { kind, element })
    }

    fn completion_vectors(&self) -> u32 {
        1
    }

    fn alloc_pd(&self) -> Result<Pd> {
        let mut tables = self.node()?.tables();
        let handle = tables.pd_slots.take()?;
        tables.pds.insert(handle, 0);
        Ok(Pd(handle))
    }

    fn dealloc_pd(&self, pd: Pd) -> Result<()> {
        self.end(|node| {
            let mut tables = node.tables();
            if let users @ 1.. = *tables.users(pd)? {
                return Err(Error::new(
                    Errno::EBUSY,
                    format!("{users} regions and QPs still use the PD"),
                ));
            }
            tables.pds.remove(&pd.0);
            tables.pd_slots.free(pd.0);
            Ok(())
        })
    }

    unsafe fn reg_mr(&self, pd: Pd, region: &Region) -> Result<Keys> {
        let (node, Region { start, length, access, .. }) = (self.node()?, *region);
        rules::check_region(&self.limits(), region)?;
        let lacking = access
            & (IBV_ACCESS_ZERO_BASED
                | IBV_ACCESS_ON_DEMAND
                | IBV_ACCESS_FLUSH_GLOBAL
                | IBV_ACCESS_FLUSH_PERSISTENT);
        if !lacking.is_empty() {
            return Err(Error::unsupported(format_args!("{lacking:?}")));
        }
        if length == 0 {
            return Err(Error::invalid("the region is empty"));
        }
        os::populate(start as usize, length as usize, access.contains(IBV_ACCESS_LOCAL_WRITE))
            .map_err(|_| rules::unmapped(start, length, access))?;

        let mut tables = node.tables();
        tables.users(pd)?;
        let handle = tables.mr_slots.take()?;
        *tables.users(pd)? += 1;
        tables.regions.insert(handle, pd);
        let key =
            node.segment.keys.publish(handle, (node.member.id() >> SLOT_BITS) as u32, pd.0, region);
        Ok(Keys { handle, lkey: key, rkey: key })
    }

    fn dereg_mr(&self, handle: u32) -> Result<()> {
        self.end(|node| {
            let mut tables = node.tables();
            let pd = tables
                .regions
                .remove(&handle)
                .ok_or(Error::invalid("the region does not exist"))?;
            // No new request can use the key now. Those that have begun are waited for, and the
            // messages that were accepted for it are put in place.
            node.segment.keys.set_standing(handle, Standing::Revoked);
            let busy = tables.qps.values().filter(|qp| qp.pd == pd && qp.is_busy(node));
            let busy: Vec<_> = busy.cloned().collect();
            drop(tables);
            let mut waiter = Waiter::new(&node.member, "deregistering a region");
            busy.iter().for_each(|qp| qp.settle(node, &mut waiter));
            node.segment.keys.set_standing(handle, Standing::Gone);

            let mut tables = node.tables();
            tables.mr_slots.free(handle);
            *tables.users(pd)? -= 1;
            Ok(())
        })
    }
}
