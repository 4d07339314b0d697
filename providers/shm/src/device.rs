//! The open device: its attributes, its port and its events.

use std::{
    mem::ManuallyDrop,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{AsyncEvent, Device, Errno, Error, Queries, Result, WorkError, c_text, rules};

use crate::{
    context::{Context, publish_addresses},
    limits::*,
    meter, os,
    progress::Progress,
    subnet::Adapter,
};

/// An open shm0: an endpoint of a fabric.
///
/// It belongs to the process that opened it. In a forked child its verbs fail, and destroying its
/// objects only frees the child's copies.
pub struct Shm {
    pub(crate) context: Arc<Context>,
    progress: Option<Progress>,
}

impl Shm {
    /// Joins the adapter's fabric, which comes into being if this is its first endpoint.
    pub fn open(adapter: &Adapter) -> Result<Self> {
        let context = Arc::new(Context::new(adapter)?);
        let progress = Some(Progress::start(context.clone())?);
        meter::announce(&context);
        Ok(Self { progress, context })
    }

    /// The context, in the process that it belongs to.
    #[inline(always)]
    pub(crate) fn context(&self) -> Result<&Context, WorkError> {
        self.context.home.is_here().then_some(&*self.context).ok_or(WorkError::Forked)
    }

    /// The context, for a call that needs the device to be there too.
    pub(crate) fn present(&self) -> Result<&Context> {
        let removed = || Error::new(Errno::EIO, "the device has been removed");
        Some(self.context()?).filter(|context| !context.is_removed()).ok_or_else(removed)
    }

    /// Ends an object, unless it is a forked child's copy.
    pub(crate) fn end<T: Default>(&self, end: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
        self.context().map_or(Ok(T::default()), end)
    }

    pub(crate) fn limits(&self) -> ibv_device_attr {
        let guid = self.context.port.guid().to_be();
        ibv_device_attr {
            fw_ver: c_text(format!("{VERSION}.0.0").as_bytes()),
            node_guid: guid,
            sys_image_guid: guid,
            // A locally administered OUI, as the GUID is.
            vendor_id: 0x02_0000,
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
                | IBV_DEVICE_SYS_IMAGE_GUID
                | IBV_DEVICE_PORT_ACTIVE_EVENT
                | IBV_DEVICE_RC_RNR_NAK_GEN
                | IBV_DEVICE_SRQ_RESIZE
                | IBV_DEVICE_MEM_WINDOW
                | IBV_DEVICE_MEM_WINDOW_TYPE_2B
                | IBV_DEVICE_XRC,
            max_qp: MAX_QP as i32,
            max_qp_wr: MAX_WR as i32,
            max_sge: MAX_SGE as i32,
            max_sge_rd: MAX_SGE as i32,
            max_cq: MAX_CQ as i32 - 1,
            max_cqe: MAX_CQE as i32,
            max_mr: MAX_MR as i32,
            max_pd: MAX_PD as i32,
            max_qp_rd_atom: MAX_RD_ATOMIC,
            max_qp_init_rd_atom: MAX_RD_ATOMIC,
            max_res_rd_atom: MAX_RD_ATOMIC * MAX_QP as i32,
            atomic_cap: IBV_ATOMIC_HCA,
            max_mw: MAX_MR as i32,
            max_ah: MAX_AH as i32,
            max_srq: MAX_QP as i32,
            max_srq_wr: MAX_WR as i32,
            max_srq_sge: MAX_SGE as i32,
            max_mcast_grp: MAX_ATTACHMENTS as i32,
            max_mcast_qp_attach: MAX_ATTACHMENTS as i32,
            max_total_mcast_qp_attach: MAX_ATTACHMENTS as i32,
            max_pkeys: TABLE_LENGTH as u16,
            phys_port_cnt: 1,
            ..Default::default()
        }
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        let progress = self.progress.take();
        let Ok(context) = self.context() else {
            // The thread and the endpoint are the parent's.
            let _ = ManuallyDrop::new((progress, self.context.clone()));
            return;
        };
        // Peers reach memory only through QPs and SRQs, so after this they touch none.
        let qps: Vec<_> = context.tables().qps.values().cloned().collect();
        qps.iter().for_each(|qp| _ = qp.destroy(context));
        let srqs: Vec<_> = context.tables().srqs.values().cloned().collect();
        srqs.iter().for_each(|srq| _ = srq.destroy(context));
    }
}

impl Queries for Shm {
    fn query_device(&self) -> Result<ibv_device_attr_ex> {
        self.present()?;
        let (orig_attr, all) = (self.limits(), ibv_odp_transport_cap_bits::all());
        let datagram = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
        let device_cap_flags_ex = orig_attr.device_cap_flags.0.into();
        Ok(ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex,
            odp_caps: ibv_odp_caps {
                general_caps: ibv_odp_general_caps::all().0,
                rc_odp_caps: all.0,
                uc_odp_caps: (datagram | IBV_ODP_SUPPORT_WRITE).0,
                ud_odp_caps: datagram.0,
            },
            xrc_odp_caps: (all - IBV_ODP_SUPPORT_RECV).0,
            completion_timestamp_mask: u64::MAX,
            // In kHz.
            hca_core_clock: 1_000_000,
            phys_port_cnt_ex: 1,
            ..Default::default()
        })
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        rules::check_port(port.into(), 1)?;
        Ok(self.present()?.port.attributes())
    }

    fn query_port_speed(&self, port: u32) -> Result<u64> {
        /// What the port's width and speed come to.
        const FULL_SPEED: u64 = 1000;

        rules::check_port(port, 1)?;
        Ok(if self.present()?.port.is_up() { FULL_SPEED } else { 0 })
    }

    fn query_gid(&self, port_num: u32, gid_index: u32) -> Result<Option<ibv_gid_entry>> {
        rules::check_port(port_num, 1)?;
        rules::at_most(
            "the GID index",
            gid_index,
            self.context.port.shape().gid_table_length() - 1,
        )?;
        let port = &self.present()?.port;
        let interface = || port.is_ethernet().then(|| port.interface_of_gid(gid_index)).flatten();
        Ok(port.gid(gid_index).map(|gid| ibv_gid_entry {
            gid: ibv_gid { raw: gid.octets() },
            gid_index,
            port_num,
            gid_type: port.gid_type(gid_index),
            ndev_ifindex: interface().map_or(0, |it| it.interface),
        }))
    }

    fn query_gids(&self) -> Result<Vec<ibv_gid_entry>> {
        let Context { endpoint, port, .. } = self.present()?;
        if port.is_ethernet() {
            publish_addresses(endpoint, port);
        }
        let indices = 0..port.shape().gid_table_length();
        indices.filter_map(|index| self.query_gid(1, index).transpose()).collect()
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16> {
        let pkey = self.present()?.port.pkey(index).filter(|_| port == 1);
        pkey.ok_or_else(|| {
            Error::new(Errno::ENOENT, format!("port {port} has no P_Key index {index}"))
        })
    }
}

impl Device for Shm {
    fn command_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        self.context.events.as_fd()
    }

    fn async_event(&self) -> Result<AsyncEvent> {
        let (element, kind) = self.context()?.events.next()?;
        Ok(AsyncEvent { kind, element })
    }

    fn completion_vectors(&self) -> u32 {
        1
    }

    fn wants_shareable_buffers(&self) -> bool {
        true
    }

    fn clock(&self) -> Result<u64> {
        self.present().map(|_| os::clock())
    }
}
