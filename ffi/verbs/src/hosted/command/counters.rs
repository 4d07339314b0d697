//! Counters of flows, and of completions.

use std::ffi::c_int;

use ibvrs_abi::{kernel::ioctl::*, private::verbs_counters, verbs::*};
use ibvrs_core::Error;

use super::{ask, method::Chain};
use crate::args::{Handle, In, Out};

pub extern "C" fn ibv_cmd_create_counters(
    context: Handle<ibv_context>,
    attr: In<'_, ibv_counters_init_attr>,
    counters: Handle<verbs_counters>,
    chain: Chain,
) -> c_int {
    call!(ibv_cmd_create_counters(context, attr)).or_errno(|| {
        let (context, counters) = (context.get()?, counters.get()?);
        if attr.get()?.comp_mask != 0 {
            return Err(Error::unsupported("a comp_mask for counters"));
        }
        let handle = ask(context, |uverbs| chain.alone(|udata| uverbs.create_counters(udata)))?;
        set!(counters { counters.context: context.as_ptr(), handle: handle });
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_cmd_read_counters(
    counters: Handle<verbs_counters>,
    values: Handle<u64>,
    count: u32,
    flags: u32,
    chain: Chain,
) -> c_int {
    call!(ibv_cmd_read_counters(counters, count, flags)).or_errno(|| {
        let (counters, values) = (counters.get()?, values.get()?.as_ptr());
        // SAFETY: ibv_read_counters(3) requires room for that many values.
        let values = unsafe { std::slice::from_raw_parts_mut(values, count as usize) };
        ask(counters, |uverbs| {
            chain.alone(|udata| uverbs.read_counters(get!(counters.handle), values, flags, udata))
        })
    })
}

pub extern "C" fn ibv_cmd_query_comp_cntr_caps(
    context: Handle<ibv_context>,
    caps: Out<'_, ibv_comp_cntr_caps>,
    size: usize,
) -> c_int {
    call!(ibv_cmd_query_comp_cntr_caps(context, size)).or_errno(|| {
        if size < size_of::<ibv_comp_cntr_caps>() {
            return Err(Error::invalid("the size is less than that of ibv_comp_cntr_caps"));
        }
        caps.fill(|| ask(context.get()?, |uverbs| uverbs.query_comp_cntr_caps()))
    })
}

pub extern "C" fn ibv_cmd_create_comp_cntr(
    context: Handle<ibv_context>,
    counter: Handle<ibv_comp_cntr>,
    chain: Chain,
) -> c_int {
    call!(ibv_cmd_create_comp_cntr(context)).or_errno(|| {
        let (context, counter) = (context.get()?, counter.get()?);
        set!(counter.context = context.as_ptr());
        set!(
            counter.handle = ask(context, |uverbs| chain.alone(|it| uverbs.create_comp_cntr(it)))?
        );
        Ok(())
    })
}

pub extern "C" fn ibv_cmd_qp_attach_comp_cntr(
    qp: Handle<ibv_qp>,
    counter: Handle<ibv_comp_cntr>,
    attr: In<'_, ibv_qp_attach_comp_cntr_attr>,
) -> c_int {
    call!(ibv_cmd_qp_attach_comp_cntr(qp, counter, attr)).or_errno(|| {
        let (qp, counter, operations) = (qp.get()?, counter.get()?, attr.get()?.op_mask);
        ask(qp, |uverbs| uverbs.attach_comp_cntr(get!(qp.handle), get!(counter.handle), operations))
    })
}

/// A counter has two entries, with three functions for each.
macro_rules! entries {
    ($($entry:ident: $read:ident $($modify:ident $op:ident)+;)*) => {$(
        pub extern "C" fn $read(counter: Handle<ibv_comp_cntr>, value: Out<'_, u64>) -> c_int {
            call!($read(counter)).or_errno(|| {
                let counter = counter.get()?;
                value.fill(|| ask(counter, |uverbs| uverbs.read_comp_cntr(get!(counter.handle), $entry)))
            })
        }

        $(pub extern "C" fn $modify(counter: Handle<ibv_comp_cntr>, value: u64) -> c_int {
            call!($modify(counter, value)).or_errno(|| {
                let counter = counter.get()?;
                ask(counter, |uverbs| uverbs.modify_comp_cntr(get!(counter.handle), $entry, $op, value))
            })
        })+
    )*};
}

entries! {
    IB_UVERBS_COMP_CNTR_ENTRY_COMP: ibv_cmd_read_comp_cntr
        ibv_cmd_set_comp_cntr IB_UVERBS_COMP_CNTR_MODIFY_OP_SET
        ibv_cmd_inc_comp_cntr IB_UVERBS_COMP_CNTR_MODIFY_OP_INC;
    IB_UVERBS_COMP_CNTR_ENTRY_ERR: ibv_cmd_read_err_comp_cntr
        ibv_cmd_set_err_comp_cntr IB_UVERBS_COMP_CNTR_MODIFY_OP_SET
        ibv_cmd_inc_err_comp_cntr IB_UVERBS_COMP_CNTR_MODIFY_OP_INC;
}
