//! Queue pairs.

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Cookie, Errno, EventCounts, QpGrant, convert};

use super::{Destroy, EventFile, byte};
use crate::{Encoding, Pd, Udata, Uverbs, transport::Method};

/// What a QP belongs to.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum QpOwner {
    Pd(Pd),
    Xrcd(u32),
}

/// What to make a QP of. The objects are named by their handles.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct QpRequest {
    pub kind: ibv_qp_type,
    pub owner: QpOwner,
    pub send_cq: Option<u32>,
    pub recv_cq: Option<u32>,
    pub srq: Option<u32>,
    /// An indirection table, in place of a receive queue.
    pub table: Option<u32>,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    /// With the source QP number, which counts if the flags say so.
    pub flags: Option<(ibv_qp_create_flags, u32)>,
    pub cookie: Cookie,
    pub events: EventFile,
}

impl Uverbs {
    /// `QP_CREATE`. Returns the QP's handle.
    pub fn create_qp(&self, spec: &QpRequest, udata: Udata<'_>) -> Result<(u32, QpGrant), Errno> {
        let mut udata = udata
            .needing(spec.flags.is_some() || spec.table.is_some(), Encoding::Extended)
            .needing(spec.events.is_later, Encoding::Native);
        let qp_type = byte(spec.kind.0)?;
        let (flags, source) = spec.flags.unwrap_or_default();
        let source = flags.contains(IBV_QP_CREATE_SOURCE_QPN).then_some(source);
        let (owner_attribute, owner) = match spec.owner {
            QpOwner::Pd(Pd(handle)) => (UVERBS_ATTR_CREATE_QP_PD_HANDLE, handle),
            QpOwner::Xrcd(handle) => (UVERBS_ATTR_CREATE_QP_XRCD_HANDLE, handle),
        };

        let (mut cap, mut number) = (spec.cap, 0u32);
        let mut method = Method::<16>::new(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE);
        method
            .creates(UVERBS_ATTR_CREATE_QP_HANDLE)
            .handle(owner_attribute, owner)
            .handle_if(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, spec.send_cq)
            .handle_if(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, spec.recv_cq)
            .handle_if(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, spec.srq)
            .handle_if(UVERBS_ATTR_CREATE_QP_IND_TABLE_HANDLE, spec.table)
            .value(UVERBS_ATTR_CREATE_QP_TYPE, u64::from(qp_type))
            .value(UVERBS_ATTR_CREATE_QP_USER_HANDLE, spec.cookie)
            .input(UVERBS_ATTR_CREATE_QP_CAP, &spec.cap)
            .fd(UVERBS_ATTR_CREATE_QP_EVENT_FD, spec.events.fd)
            .output(UVERBS_ATTR_CREATE_QP_RESP_CAP, &mut cap)
            .output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, &mut number);
        // In this encoding the source has no flag, and signalling has one.
        let method_flags = (flags - IBV_QP_CREATE_SOURCE_QPN).0
            | (u32::from(spec.signal_all) * IB_UVERBS_QP_CREATE_SQ_SIG_ALL);
        if method_flags != 0 {
            method.value(UVERBS_ATTR_CREATE_QP_FLAGS, method_flags);
        }
        if let Some(source) = source {
            method.value(UVERBS_ATTR_CREATE_QP_SOURCE_QPN, source);
        }
        if self.try_method(method.udata(&mut udata))? {
            return Ok((method.created(), QpGrant { number, cap }));
        }

        let request = convert!(spec.cap => ib_uverbs_create_qp {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
            user_handle: spec.cookie,
            pd_handle: owner,
            send_cq_handle: spec.send_cq.unwrap_or(0),
            recv_cq_handle: spec.recv_cq.unwrap_or(0),
            srq_handle: spec.srq.unwrap_or(0),
            is_srq: spec.srq.is_some().into(),
            sq_sig_all: spec.signal_all.into(),
            qp_type: qp_type,
        });
        let reply: ib_uverbs_create_qp_resp = if udata.needs == Encoding::Classic {
            self.command(IB_USER_VERBS_CMD_CREATE_QP, &request, udata)?
        } else {
            let request = convert!(request => ib_uverbs_ex_create_qp {
                user_handle, pd_handle, send_cq_handle, recv_cq_handle, srq_handle, max_send_wr,
                max_recv_wr, max_send_sge, max_recv_sge, max_inline_data, sq_sig_all, qp_type, is_srq;
                comp_mask: spec.table.map_or(0, |_| IB_UVERBS_CREATE_QP_MASK_IND_TABLE),
                rwq_ind_tbl_handle: spec.table.unwrap_or(0),
                create_flags: flags.0,
                source_qpn: source.unwrap_or(0),
            });
            self.extended(IB_USER_VERBS_EX_CMD_CREATE_QP, &request, udata)
                .map(|reply: ib_uverbs_ex_create_qp_resp| reply.base)?
        };
        let cap = convert!(reply => ibv_qp_cap {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
        });
        Ok((reply.qp_handle, QpGrant { number: reply.qpn, cap }))
    }

    /// `MODIFY_QP`. The attributes outside `mask` are zero.
    pub fn modify_qp(
        &self,
        qp: u32,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
        udata: Udata<'_>,
    ) -> Result<(), Errno> {
        check_classic(mask)?;
        self.command(IB_USER_VERBS_CMD_MODIFY_QP, &modification(qp, attr, mask)?, udata)
    }

    /// `EX_MODIFY_QP`, which has the rate limit and a private reply too.
    pub fn modify_qp_ex(
        &self,
        qp: u32,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
        udata: Udata<'_>,
    ) -> Result<(), Errno> {
        let base = modification(qp, attr, mask)?;
        let request = ib_uverbs_ex_modify_qp { base, rate_limit: attr.rate_limit, reserved: 0 };
        self.extended(IB_USER_VERBS_EX_CMD_MODIFY_QP, &request, udata)
            .map(|_: ib_uverbs_ex_modify_qp_resp| ())
    }

    /// `QUERY_QP`. Also returns whether every send is signalled.
    pub fn query_qp(&self, qp: u32, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool), Errno> {
        check_classic(mask)?;
        let request = ib_uverbs_query_qp { response: 0, qp_handle: qp, attr_mask: mask.0 };
        let reply: ib_uverbs_query_qp_resp =
            self.command(IB_USER_VERBS_CMD_QUERY_QP, &request, Udata::default())?;
        let attr = convert!(reply => ibv_qp_attr {
            qkey, rq_psn, sq_psn, dest_qp_num, pkey_index, alt_pkey_index, sq_draining,
            max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt,
            rnr_retry, alt_port_num, alt_timeout;
            qp_state: ibv_qp_state(reply.qp_state.into()),
            cur_qp_state: ibv_qp_state(reply.cur_qp_state.into()),
            path_mtu: ibv_mtu(reply.path_mtu.into()),
            path_mig_state: reply.path_mig_state.into(),
            qp_access_flags: ibv_access_flags(reply.qp_access_flags),
            ah_attr: from_destination(&reply.dest),
            alt_ah_attr: from_destination(&reply.alt_dest),
            cap: convert!(reply => ibv_qp_cap {
                max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
            }),
        });
        Ok((attr, reply.sq_sig_all != 0))
    }

    /// `QP_DESTROY`.
    pub fn destroy_qp(&self, qp_handle: u32) -> Result<EventCounts, Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_QP,
            method: UVERBS_METHOD_QP_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_QP_HANDLE,
            reply_attribute: Some(UVERBS_ATTR_DESTROY_QP_RESP),
            command: IB_USER_VERBS_CMD_DESTROY_QP,
        };
        let request = ib_uverbs_destroy_qp { qp_handle, ..Default::default() };
        let reply: ib_uverbs_destroy_qp_resp = self.destroy(ids, qp_handle, &request)?;
        Ok(EventCounts { completion: 0, asynchronous: reply.events_reported })
    }
}

/// The classic commands have no room for the rate limit or anything newer.
fn check_classic(mask: ibv_qp_attr_mask) -> Result<(), Errno> {
    (mask.0 < IBV_QP_RATE_LIMIT.0).then_some(()).ok_or(Errno::EOPNOTSUPP)
}

fn modification(
    qp: u32,
    attr: &ibv_qp_attr,
    mask: ibv_qp_attr_mask,
) -> Result<ib_uverbs_modify_qp, Errno> {
    Ok(convert!(attr => ib_uverbs_modify_qp {
        qkey, rq_psn, sq_psn, dest_qp_num, pkey_index, alt_pkey_index, en_sqd_async_notify,
        max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt,
        rnr_retry, alt_port_num, alt_timeout;
        qp_handle: qp,
        attr_mask: mask.0,
        dest: to_destination(&attr.ah_attr),
        alt_dest: to_destination(&attr.alt_ah_attr),
        qp_access_flags: attr.qp_access_flags.0,
        qp_state: byte(attr.qp_state.0)?,
        cur_qp_state: byte(attr.cur_qp_state.0)?,
        path_mtu: byte(attr.path_mtu.0)?,
        path_mig_state: byte(attr.path_mig_state)?,
    }))
}

fn to_destination(attr: &ibv_ah_attr) -> ib_uverbs_qp_dest {
    let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attr.grh;
    let local = convert!(attr => ib_uverbs_qp_dest {
        dlid, sl, src_path_bits, static_rate, is_global, port_num;
    });
    ib_uverbs_qp_dest { dgid: dgid.raw, flow_label, sgid_index, hop_limit, traffic_class, ..local }
}

fn from_destination(dest: &ib_uverbs_qp_dest) -> ibv_ah_attr {
    convert!(dest => ibv_ah_attr {
        dlid, sl, src_path_bits, static_rate, is_global, port_num;
        grh: convert!(dest => ibv_global_route {
            flow_label, sgid_index, hop_limit, traffic_class;
            dgid: ibv_gid { raw: dest.dgid },
        }),
    })
}
