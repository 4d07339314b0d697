//! Queue pairs.

use std::os::fd::BorrowedFd;

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Errno, EventCounts, QpGrant, QpSpec, convert};

use super::Destroy;
use crate::{Udata, Uverbs, transport::Method};

impl Uverbs {
    /// `QP_CREATE`, with the queues in `spec` named by their handles. Returns the QP's handle.
    pub fn create_qp(
        &self,
        spec: &QpSpec<'_, u32, u32>,
        events: BorrowedFd<'_>,
        mut udata: Udata<'_>,
    ) -> Result<(u32, QpGrant), Errno> {
        let qp_type = u8::try_from(spec.kind.0).map_err(|_| Errno::EINVAL)?;
        let (mut cap, mut number) = (ibv_qp_cap::default(), 0u32);
        let mut method = Method::<14>::new(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE);
        method
            .creates(UVERBS_ATTR_CREATE_QP_HANDLE)
            .handle(UVERBS_ATTR_CREATE_QP_PD_HANDLE, spec.pd.0)
            .handle(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, *spec.send_cq)
            .handle(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, *spec.recv_cq)
            .value(UVERBS_ATTR_CREATE_QP_TYPE, u64::from(qp_type))
            .value(UVERBS_ATTR_CREATE_QP_USER_HANDLE, spec.cookie)
            .input(UVERBS_ATTR_CREATE_QP_CAP, &spec.cap)
            .fd(UVERBS_ATTR_CREATE_QP_EVENT_FD, events)
            .output(UVERBS_ATTR_CREATE_QP_RESP_CAP, &mut cap)
            .output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, &mut number);
        if spec.signal_all {
            method.value(UVERBS_ATTR_CREATE_QP_FLAGS, IB_UVERBS_QP_CREATE_SQ_SIG_ALL);
        }
        if let Some(&srq) = spec.srq {
            method.handle(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, srq);
        }
        if self.try_method(method.udata(&mut udata))? {
            return Ok((method.created(), QpGrant { number, cap }));
        }

        let request = convert!(spec.cap => ib_uverbs_create_qp {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
            user_handle: spec.cookie,
            pd_handle: spec.pd.0,
            send_cq_handle: *spec.send_cq,
            recv_cq_handle: *spec.recv_cq,
            srq_handle: spec.srq.copied().unwrap_or(0),
            is_srq: spec.srq.is_some().into(),
            sq_sig_all: spec.signal_all.into(),
            qp_type: qp_type,
        });
        let reply: ib_uverbs_create_qp_resp =
            self.command(IB_USER_VERBS_CMD_CREATE_QP, &request, udata)?;
        let cap = convert!(reply => ibv_qp_cap {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
        });
        Ok((reply.qp_handle, QpGrant { number: reply.qpn, cap }))
    }

    /// `MODIFY_QP`.
    pub fn modify_qp(
        &self,
        qp: u32,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<(), Errno> {
        // The enumerations shrink to a byte, and a value past that must not wrap into a valid one.
        let byte = |value: u32| u8::try_from(value).map_err(|_| Errno::EINVAL);
        let request = convert!(attr => ib_uverbs_modify_qp {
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
        });
        self.command(IB_USER_VERBS_CMD_MODIFY_QP, &request, Udata::default())
    }

    /// `QUERY_QP`. Also returns whether every send is signalled.
    pub fn query_qp(&self, qp: u32, mask: ibv_qp_attr_mask) -> Result<(ibv_qp_attr, bool), Errno> {
        // The reply has no room for the rate limit or anything newer.
        if mask.0 >= IBV_QP_RATE_LIMIT.0 {
            return Err(Errno::EOPNOTSUPP);
        }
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
