//! Queue pairs and their states.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::{Rc, Weak},
};

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{
    Errno, convert,
    rules::{check_transition, merge_attributes},
};
use zerocopy::IntoBytes;

use super::{
    Adapter, Call, Cq, Device, Number, Pd, Result, Srq,
    call::zero_extended,
    events::EventSource,
    xrc::{Xrcd, XrcdHandle},
};
use crate::{
    process::Memory,
    report::{self, Hex, not_modelled},
};

pub struct Qp<A: Adapter> {
    pub number: Number<Self>,
    pub kind: ibv_qp_type,
    /// The target of XRC has a domain, and neither a PD, a CQ nor a process of its own.
    pub xrcd: Option<Rc<Xrcd>>,
    pub pd: Option<Rc<Pd>>,
    pub send_cq: Option<Rc<Cq<A>>>,
    pub recv_cq: Option<Rc<Cq<A>>>,
    pub srq: Option<Rc<Srq<A>>>,
    pub memory: Rc<Memory>,
    pub signals_all: bool,
    /// With the PSNs as they advance.
    pub attr: Cell<ibv_qp_attr>,
    pub groups: RefCell<BTreeSet<([u8; 16], u16)>>,
    handles: RefCell<Vec<Weak<QpHandle<A>>>>,
    pub queues: A::Qp,
}

/// One context's hold on a QP. Only the target of XRC can have several.
pub(super) struct QpHandle<A: Adapter> {
    pub qp: Rc<Qp<A>>,
    events: EventSource,
    _domain: Option<Rc<XrcdHandle>>,
}

/// What a driver is told of a QP that it is to make.
pub struct NewQp {
    pub number: u32,
    pub kind: ibv_qp_type,
    pub cap: ibv_qp_cap,
    pub has_srq: bool,
}

impl<A: Adapter> QpHandle<A> {
    pub fn new(qp: Rc<Qp<A>>, events: EventSource, domain: Option<Rc<XrcdHandle>>) -> Rc<Self> {
        let handle = Rc::new(Self { qp, events, _domain: domain });
        let mut handles = handle.qp.handles.take();
        handles.retain(|it| it.strong_count() != 0);
        handles.push(Rc::downgrade(&handle));
        handle.qp.handles.replace(handles);
        handle
    }
}

impl<A: Adapter> Qp<A> {
    pub fn state(&self) -> ibv_qp_state {
        self.attr.get().qp_state
    }

    pub fn change(&self, change: impl FnOnce(&mut ibv_qp_attr)) {
        let mut attr = self.attr.get();
        change(&mut attr);
        self.attr.set(attr);
    }

    /// For any state but RESET, which only a command can bring about.
    pub fn enter(&self, state: ibv_qp_state) {
        if state == IBV_QPS_ERR && self.state() != IBV_QPS_ERR && self.srq.is_some() {
            self.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
        self.change(|attr| attr.qp_state = state);
    }

    pub fn raise(&self, event: ibv_event_type) {
        self.handles
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|it| it.events.raise(event));
    }

    /// Goes to the error state for a cause that no completion shows.
    pub fn fail(&self, event: ibv_event_type) {
        if self.state() != IBV_QPS_ERR {
            self.raise(event);
        }
        self.enter(IBV_QPS_ERR);
    }

    pub fn can_receive(&self) -> bool {
        (IBV_QPS_RTR.0..IBV_QPS_ERR.0).contains(&self.state().0)
            && (self.xrcd.is_some() || !self.memory.is_gone())
    }

    /// Whether the adapter takes requests from its send queue, if only to flush them.
    pub fn is_sending(&self) -> bool {
        [IBV_QPS_RTS, IBV_QPS_SQE, IBV_QPS_ERR].contains(&self.state())
    }

    /// What its own keys are checked against.
    pub fn domain(&self) -> (&Rc<Pd>, u32) {
        (
            self.pd
                .as_ref()
                .expect("only the target of XRC has no PD, and it uses no key of its own"),
            self.number.get(),
        )
    }
}

impl<A: Adapter> Device<A> {
    pub(super) fn create_qp(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_ex_create_qp,
        event_fd: Option<u64>,
    ) -> Result<ib_uverbs_create_qp_resp> {
        if request.comp_mask | request.create_flags != 0 {
            return Err(not_modelled("creation flags of a QP"));
        }
        let (context, kind) = (call.context, ibv_qp_type(request.qp_type.into()));
        let (sends, receives) =
            (kind != IBV_QPT_XRC_RECV, ![IBV_QPT_XRC_RECV, IBV_QPT_XRC_SEND].contains(&kind));
        let domain = (!sends).then(|| context.find::<XrcdHandle>(request.pd_handle)).transpose()?;
        let pd = sends.then(|| context.find(request.pd_handle)).transpose()?;
        let send_cq = sends.then(|| context.find(request.send_cq_handle)).transpose()?;
        let recv_cq = receives.then(|| context.find(request.recv_cq_handle)).transpose()?;
        let srq = (receives && request.is_srq != 0)
            .then(|| context.find::<Srq<A>>(request.srq_handle))
            .transpose()?;
        if srq.as_ref().is_some_and(|srq| srq.xrc.is_some()) {
            return Err(Errno::EINVAL);
        }
        let events = self.event_files.source(call, event_fd, request.user_handle)?;
        let cap = convert!(request => ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data; });
        let qp = self.qps.add(|number| {
            let new = NewQp { number: number.get(), kind, cap, has_srq: srq.is_some() };
            let (queues, cap) = self.adapter.create_qp(call, &new)?;
            Ok(Qp {
                number,
                kind,
                xrcd: domain.as_ref().map(|it| it.0.clone()),
                pd,
                send_cq,
                recv_cq,
                srq,
                memory: call.memory.clone(),
                signals_all: request.sq_sig_all != 0,
                attr: ibv_qp_attr { cap, ..Default::default() }.into(),
                groups: RefCell::default(),
                handles: RefCell::default(),
                queues,
            })
        })?;
        A::reset_qp(self, &qp);
        Ok(convert!(cap => ib_uverbs_create_qp_resp {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
            qpn: qp.number.get(),
            qp_handle: context.add(QpHandle::new(qp, events, domain)),
        }))
    }

    pub(super) fn create_qp_by_method(&self, call: &Call<'_>) -> Result<()> {
        let handle = |id| Ok::<_, Errno>(call.optional(id)?.map(|it| it as u32));
        let cap: ibv_qp_cap = zero_extended(&call.bytes(UVERBS_ATTR_CREATE_QP_CAP)?);
        trace!(" cap={}", Hex(cap.as_bytes(), None));
        let flags = handle(UVERBS_ATTR_CREATE_QP_FLAGS)?.unwrap_or(0);
        let owner =
            handle(UVERBS_ATTR_CREATE_QP_XRCD_HANDLE)?.or(handle(UVERBS_ATTR_CREATE_QP_PD_HANDLE)?);
        let srq = handle(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE)?;
        let request = convert!(cap => ib_uverbs_ex_create_qp {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
            qp_type: call.number(UVERBS_ATTR_CREATE_QP_TYPE)? as u8,
            user_handle: call.number(UVERBS_ATTR_CREATE_QP_USER_HANDLE)?,
            pd_handle: owner.unwrap_or(u32::MAX),
            send_cq_handle: handle(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE)?.unwrap_or(u32::MAX),
            recv_cq_handle: handle(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE)?.unwrap_or(u32::MAX),
            srq_handle: srq.unwrap_or(0),
            is_srq: srq.is_some().into(),
            sq_sig_all: (flags & IB_UVERBS_QP_CREATE_SQ_SIG_ALL != 0).into(),
            create_flags: flags & !IB_UVERBS_QP_CREATE_SQ_SIG_ALL,
        });
        call.create(UVERBS_ATTR_CREATE_QP_HANDLE, || {
            let made =
                self.create_qp(call, request, call.optional(UVERBS_ATTR_CREATE_QP_EVENT_FD)?)?;
            call.reply(UVERBS_ATTR_CREATE_QP_RESP_CAP, &cap)?;
            call.reply(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, &made.qpn).map(|()| made.qp_handle)
        })
    }

    fn check_values(&self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        let (device, port) = (&self.identity.device, &self.identity.port);
        if mask.contains(IBV_QP_AV) {
            self.check_route(&attr.ah_attr)?;
        }
        let faults = [
            (IBV_QP_PORT, attr.port_num != 1),
            (IBV_QP_PKEY_INDEX, attr.pkey_index >= port.pkey_tbl_len),
            (IBV_QP_PATH_MTU, !(IBV_MTU_256.0..=IBV_MTU_4096.0).contains(&attr.path_mtu.0)),
            (IBV_QP_MAX_QP_RD_ATOMIC, i32::from(attr.max_rd_atomic) > device.max_qp_init_rd_atom),
            (IBV_QP_MAX_DEST_RD_ATOMIC, i32::from(attr.max_dest_rd_atomic) > device.max_qp_rd_atom),
        ];
        let is_wrong = faults.iter().any(|&(bit, is_wrong)| is_wrong && mask.contains(bit));
        if is_wrong { Err(Errno::EINVAL) } else { Ok(()) }
    }

    pub(super) fn modify_qp(&self, call: &Call<'_>, request: &ib_uverbs_modify_qp) -> Result<()> {
        let qp = &call.context.find::<QpHandle<A>>(request.qp_handle)?.qp;
        let (new, mask) = (attributes_of(request), ibv_qp_attr_mask(request.attr_mask));
        let unchecked = A::check_modify(call, qp, mask)?;
        if mask.contains(IBV_QP_CUR_STATE) && new.cur_qp_state != qp.state()
            || new.qp_state.0 > IBV_QPS_ERR.0
        {
            return Err(Errno::EINVAL);
        }
        // SRD has the transitions of UD.
        let kind = if qp.kind == IBV_QPT_DRIVER { IBV_QPT_UD } else { qp.kind };
        let state =
            check_transition(kind, qp.state(), &new, mask - unchecked).map_err(|it| it.errno())?;
        self.check_values(&new, mask)?;
        qp.change(|attr| {
            *attr = merge_attributes(*attr, &new, mask - IBV_QP_STATE);
            (attr.sq_psn, attr.rq_psn) = (attr.sq_psn & 0xff_ffff, attr.rq_psn & 0xff_ffff);
        });
        if state == IBV_QPS_RESET {
            qp.attr.set(ibv_qp_attr { cap: qp.attr.get().cap, ..Default::default() });
            A::reset_qp(self, qp);
        }
        qp.enter(state);
        if mask.contains(IBV_QP_EN_SQD_ASYNC_NOTIFY) && new.en_sqd_async_notify != 0 {
            qp.raise(IBV_EVENT_SQ_DRAINED);
        }
        Ok(())
    }

    pub(super) fn query_qp(call: &Call<'_>, handle: u32) -> Result<ib_uverbs_query_qp_resp> {
        let qp = &call.context.find::<QpHandle<A>>(handle)?.qp;
        if report::is_tracing() {
            A::trace_doorbells(qp);
        }
        let attr = qp.attr.get();
        Ok(convert!(attr => ib_uverbs_query_qp_resp {
            qkey, rq_psn, sq_psn, dest_qp_num, pkey_index, alt_pkey_index, max_rd_atomic,
            max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry, alt_port_num,
            alt_timeout;
            dest: destination_of(&attr.ah_attr),
            alt_dest: destination_of(&attr.alt_ah_attr),
            max_send_wr: attr.cap.max_send_wr,
            max_recv_wr: attr.cap.max_recv_wr,
            max_send_sge: attr.cap.max_send_sge,
            max_recv_sge: attr.cap.max_recv_sge,
            max_inline_data: attr.cap.max_inline_data,
            qp_access_flags: attr.qp_access_flags.0,
            qp_state: attr.qp_state.0 as u8,
            cur_qp_state: attr.qp_state.0 as u8,
            path_mtu: attr.path_mtu.0 as u8,
            path_mig_state: attr.path_mig_state as u8,
            sq_sig_all: qp.signals_all.into(),
        }))
    }

    /// Returns how many of its events have been read.
    pub(super) fn destroy_qp(&self, call: &Call<'_>, handle: u64) -> Result<u32> {
        if !call.context.find_to_destroy::<QpHandle<A>>(handle)?.qp.groups.borrow().is_empty() {
            return Err(Errno::EBUSY);
        }
        let handle = call.context.remove::<QpHandle<A>>(handle)?;
        A::retire_qp(self, &handle.qp);
        Ok(handle.events.withdraw())
    }
}

fn attributes_of(request: &ib_uverbs_modify_qp) -> ibv_qp_attr {
    let route = |to: &ib_uverbs_qp_dest| {
        convert!(to => ibv_ah_attr {
            dlid, sl, src_path_bits, static_rate, is_global, port_num;
            grh: convert!(to => ibv_global_route {
                flow_label, sgid_index, hop_limit, traffic_class;
                dgid: ibv_gid { raw: to.dgid },
            }),
        })
    };
    convert!(request => ibv_qp_attr {
        qkey, rq_psn, sq_psn, dest_qp_num, pkey_index, alt_pkey_index, en_sqd_async_notify,
        max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry,
        alt_port_num, alt_timeout;
        ah_attr: route(&request.dest),
        alt_ah_attr: route(&request.alt_dest),
        qp_access_flags: ibv_access_flags(request.qp_access_flags),
        qp_state: ibv_qp_state(request.qp_state.into()),
        cur_qp_state: ibv_qp_state(request.cur_qp_state.into()),
        path_mtu: ibv_mtu(request.path_mtu.into()),
        path_mig_state: request.path_mig_state.into(),
    })
}

fn destination_of(route: &ibv_ah_attr) -> ib_uverbs_qp_dest {
    convert!(route => ib_uverbs_qp_dest {
        dlid, sl, src_path_bits, static_rate, is_global, port_num;
        dgid: route.grh.dgid.raw,
        flow_label: route.grh.flow_label,
        sgid_index: route.grh.sgid_index,
        hop_limit: route.grh.hop_limit,
        traffic_class: route.grh.traffic_class,
    })
}
