//! The layer's verbs that make objects, and taking up those that a vendor's library has made.

use std::{
    ffi::{c_int, c_void},
    ptr::{self, NonNull},
};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{Errno, Result};
use ibvrs_layers::{QpShape, Queue, RegionShape};

use super::{Layer, address, builder, call::pass, poll};
use crate::{
    args::Live,
    attributes::{described_region, named_fields},
    call::already_explained,
    context::InContext,
    ops::Ops,
};

pub(super) fn wrap(ops: &mut Ops, below: &verbs_context_ops) {
    let table = &mut ops.verbs;
    wrap!(table, below: alloc_pd alloc_parent_domain import_pd alloc_mw create_ah);
    wrap!(table, below: reg_mr reg_mr_ex reg_dmabuf_mr reg_dm_mr alloc_null_mr);
    wrap!(table, below: create_cq create_cq_ex create_srq create_srq_ex create_qp create_qp_ex);
    ops.create_comp_channel = create_comp_channel;
}

/// Defines operations that make an object, each with the other objects that it uses, and what is to be recorded.
macro_rules! making {
    ($(
        $name:ident: fn $op:ident($first:ident: $first_type:ty $(, $argument:ident: $type:ty)*) -> $kind:ident
            $([$($other:expr),*])? $(|$layer:ident, $made:ident| $record:block)?
    )*) => {$(
        unsafe extern "C" fn $op($first: Live<$first_type> $(, $argument: $type)*) -> *mut $kind {
            // SAFETY: as the module requires. What the provider returns is NULL, or an object that it has just made.
            unsafe {
                pass(stringify!($name), $first, &[$($($other as u64),*)?], |layer, is_recorded| {
                    let made = below!(layer.below.verbs, $op($first $(, $argument)*) -> *mut $kind);
                    if let Some(live) = NonNull::new(made).filter(|_| is_recorded).map(|it| Live::at(it)) {
                        layer.context.made(stringify!($kind), address(live));
                        $(let ($layer, $made) = (layer, live); $record)?
                    }
                    made
                })
            }
        }
    )*};
}

making! {
    ibv_alloc_pd: fn alloc_pd(context: ibv_context) -> ibv_pd
    ibv_alloc_parent_domain: fn alloc_parent_domain(context: ibv_context, attr: *mut c_void) -> ibv_pd
    ibv_import_pd: fn import_pd(context: ibv_context, handle: u32) -> ibv_pd |layer, _pd| { layer.context.imported() }
    ibv_alloc_mw: fn alloc_mw(pd: ibv_pd, kind: ibv_mw_type) -> ibv_mw

    ibv_reg_mr: fn reg_mr(pd: ibv_pd, start: u64, length: u64, iova: u64, access: ibv_access_flags) -> ibv_mr
        |layer, mr| { layer.add_region(mr, pd, Some(start), (iova, length), access) }
    ibv_reg_dmabuf_mr: fn reg_dmabuf_mr(pd: ibv_pd, offset: u64, length: u64, iova: u64, fd: c_int, access: ibv_access_flags) -> ibv_mr
        |layer, mr| { layer.add_region(mr, pd, None, (iova, length), access) }
    ibv_reg_dm_mr: fn reg_dm_mr(pd: ibv_pd, dm: *mut ibv_dm, offset: u64, length: u64, access: ibv_access_flags) -> ibv_mr
        |layer, mr| { layer.add_region(mr, pd, None, (0, length), access) }
    ibv_alloc_null_mr: fn alloc_null_mr(pd: ibv_pd) -> ibv_mr
        |layer, mr| { layer.add_region(mr, pd, None, (0, u64::MAX), IBV_ACCESS_LOCAL_WRITE) }
    ibv_reg_mr_ex: fn reg_mr_ex(pd: ibv_pd, attr: Live<ibv_mr_init_attr>) -> ibv_mr |layer, mr| {
        let (dmabuf, it) = described_region(&named_fields(attr));
        layer.add_region(mr, pd, dmabuf.is_none().then_some(it.start), (it.iova, it.length), it.access);
    }

    ibv_create_ah: fn create_ah(pd: ibv_pd, attr: &ibv_ah_attr) -> ibv_ah
        |layer, ah| { layer.context.add_ah(address(ah), attr, |port| Layer::port(pd.context(), port)) }
    ibv_create_cq: fn create_cq(context: ibv_context, cqe: u32, channel: *mut ibv_comp_channel, vector: u32) -> ibv_cq
        [channel] |layer, cq| { layer.add_cq(cq, channel, true); }
    ibv_create_srq: fn create_srq(pd: ibv_pd, init: *mut ibv_srq_init_attr) -> ibv_srq
        |layer, srq| { layer.add_srq(srq, pd.as_ptr(), &(*init).attr) }
    ibv_create_srq_ex: fn create_srq_ex(context: ibv_context, init: *mut ibv_srq_init_attr_ex) -> ibv_srq |layer, srq| {
        // A tag-matching SRQ's completions are not those of its receives.
        if (*init).comp_mask.contains(IBV_SRQ_INIT_ATTR_PD) && !(*init).comp_mask.contains(IBV_SRQ_INIT_ATTR_TM) {
            layer.add_srq(srq, (*init).pd, &(*init).attr);
        }
    }
    ibv_create_qp: fn create_qp(pd: ibv_pd, init: *mut ibv_qp_init_attr) -> ibv_qp
        [(*init).send_cq, (*init).recv_cq, (*init).srq] |layer, qp| { layer.add_qp(qp, pd.as_ptr(), &*init); }
    ibv_create_qp_ex: fn create_qp_ex(context: ibv_context, init: *mut ibv_qp_init_attr_ex) -> ibv_qp
        [(*init).send_cq, (*init).recv_cq, (*init).srq] |layer, qp| {
        let pd = if (*init).comp_mask.contains(IBV_QP_INIT_ATTR_PD) { (*init).pd } else { ptr::null_mut() };
        layer.add_qp(qp, pd, &*init.cast());
    }
}

impl Layer {
    fn add_region(
        &self,
        mr: Live<ibv_mr>,
        pd: Live<ibv_pd>,
        start: Option<u64>,
        (iova, length): (u64, u64),
        access: ibv_access_flags,
    ) {
        let (address, pd, lkey, rkey) =
            (address(mr), get!(pd.handle), get!(mr.lkey), get!(mr.rkey));
        self.context.add_region(&RegionShape {
            address,
            pd,
            lkey,
            rkey,
            start,
            iova,
            length,
            access,
        });
    }

    /// # Safety
    ///
    /// The channel is NULL or live.
    unsafe fn add_cq(
        &self,
        cq: Live<ibv_cq>,
        channel: *mut ibv_comp_channel,
        can_overrun: bool,
    ) -> Option<ibvrs_layers::CompletionQueue<'_>> {
        // SAFETY: by this function's contract.
        let channel = (!channel.is_null()).then(|| (channel as u64, unsafe { (*channel).fd }));
        self.context.add_cq(
            address(cq),
            if can_overrun { get!(cq.cqe).cast_unsigned() } else { 0 },
            channel,
        )
    }

    /// # Safety
    ///
    /// The PD is live.
    unsafe fn add_srq(&self, srq: Live<ibv_srq>, pd: *mut ibv_pd, attr: &ibv_srq_attr) {
        let cap = ibv_qp_cap {
            max_recv_wr: attr.max_wr,
            max_recv_sge: attr.max_sge,
            ..Default::default()
        };
        self.context.add_queue(&QpShape {
            address: address(srq),
            // SAFETY: by this function's contract.
            pd: unsafe { (*pd).handle },
            cap,
            ..Default::default()
        });
    }

    /// # Safety
    ///
    /// The PD is NULL or live.
    unsafe fn add_qp(
        &self,
        qp: Live<ibv_qp>,
        pd: *mut ibv_pd,
        init: &ibv_qp_init_attr,
    ) -> Option<Queue<'_>> {
        let queue = self.context.add_queue(&QpShape {
            address: address(qp),
            qp: Some((get!(qp.qp_num), init.qp_type)),
            // SAFETY: by this function's contract.
            pd: if pd.is_null() { 0 } else { unsafe { (*pd).handle } },
            send_cq: init.send_cq as u64,
            recv_cq: init.recv_cq as u64,
            srq: init.srq as u64,
            cap: init.cap,
            sq_sig_all: init.sq_sig_all != 0,
        })?;
        builder::wrap(qp, queue);
        Some(queue)
    }

    /// The record of a QP, unless that is of an earlier one at its address.
    pub(super) fn qp(&self, qp: Live<ibv_qp>) -> Option<Queue<'_>> {
        self.context.qp(get!(qp.qp_num), Some(address(qp))).filter(|it| it.is_live())
    }

    /// What the provider says of a QP.
    pub(super) fn query(&self, qp: Live<ibv_qp>) -> Option<(ibv_qp_attr, ibv_qp_init_attr)> {
        let (query, (mut attr, mut init)) = (self.below.verbs.query_qp?, Default::default());
        // SAFETY: the QP is live and the provider's, and there is room for both results.
        (unsafe { query(qp.as_ptr(), &raw mut attr, IBV_QP_STATE | IBV_QP_CAP, &raw mut init) }
            == 0)
            .then_some((attr, init))
    }

    /// Records a QP that a vendor's library has made.
    pub(super) fn adopt_qp(&self, qp: Live<ibv_qp>) -> Option<Queue<'_>> {
        let (attr, queried) = self.query(qp)?;
        let mut init =
            crate::attributes::initial_attributes(qp, queried.cap, queried.sq_sig_all != 0);
        init.cap.max_send_wr = queried.cap.max_send_wr.max(attr.cap.max_send_wr);
        self.context.made("ibv_qp", address(qp));
        // SAFETY: a QP's PD outlives it.
        unsafe { self.add_qp(qp, get!(qp.pd), &init) }
    }
}

/// Records an extended CQ that a vendor's library has made.
pub fn adopt_cq(cq: Live<ibv_cq>) {
    if let Some(layer) = cq.private().layer.as_ref().filter(|it| !it.context.is_inherited()) {
        layer.context.made("ibv_cq", address(cq));
        // SAFETY: a CQ's channel outlives it, and those libraries make only extended CQs.
        unsafe {
            layer
                .add_cq(cq, get!(cq.channel), false)
                .into_iter()
                .for_each(|record| poll::wrap_cq(cq.cast(), record))
        };
    }
}

unsafe extern "C" fn create_cq_ex(
    context: Live<ibv_context>,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq {
    // SAFETY: as the module requires. The struct may be an older, shorter one, whose mask says so.
    unsafe {
        let given = attr.cast_const();
        let has = |bit| (*given).comp_mask.contains(bit);
        let ibv_cq_init_attr_ex {
            cqe, cq_context, channel, comp_vector, wc_flags, comp_mask, ..
        } = *given;
        let mut own = ibv_cq_init_attr_ex {
            cqe,
            cq_context,
            channel,
            comp_vector,
            wc_flags,
            comp_mask,
            ..Default::default()
        };
        own.flags = if has(IBV_CQ_INIT_ATTR_MASK_FLAGS) { (*given).flags } else { own.flags };
        own.parent_domain =
            if has(IBV_CQ_INIT_ATTR_MASK_PD) { (*given).parent_domain } else { own.parent_domain };
        // Every provider has these, and a completion cannot be placed without them.
        own.wc_flags |= IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_BYTE_LEN;
        pass("ibv_create_cq_ex", context, &[channel as u64], |layer, is_recorded| {
            let made =
                below!(layer.below.verbs, create_cq_ex(context, &raw mut own) -> *mut ibv_cq);
            if let Some(cq) = NonNull::new(made).filter(|_| is_recorded).map(|it| Live::at(it)) {
                layer.context.made("ibv_cq", address(cq));
                let can_overrun = !own.flags.contains(IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN);
                layer
                    .add_cq(cq, channel, can_overrun)
                    .into_iter()
                    .for_each(|record| poll::wrap_cq(cq.cast(), record));
            }
            made
        })
    }
}

fn create_comp_channel(context: Live<ibv_context>) -> Result<Live<ibv_comp_channel>> {
    let mut made = Err(already_explained(Errno::EINVAL));
    pass("ibv_create_comp_channel", context, &[], |layer, is_recorded| {
        made = (layer.below.create_comp_channel)(context);
        made.iter()
            .filter(|_| is_recorded)
            .for_each(|&it| layer.context.made("ibv_comp_channel", address(it)));
        0
    });
    made
}
