//! Thread domains, and the parent domains that join one to a PD.

use std::{ffi::c_int, sync::Arc};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{Errno, Error, Extended};

use super::object::{Pd, Td};
use crate::{
    args::{Handle, In, Live},
    context::InContext,
};

pub fn set_ops<P: Extended>(table: &mut verbs_context_ops) {
    set_ops!(table: alloc_td dealloc_td alloc_parent_domain);
}

extern "C" fn alloc_td<P: Extended>(
    context: Live<ibv_context>,
    attr: In<'_, ibv_td_init_attr>,
) -> *mut ibv_td {
    call!(ibv_alloc_td(context, attr)).or_null(|| {
        let provider = context.private().provider::<P>()?;
        match (provider.alloc_td()?, attr.get()?.comp_mask) {
            (td, 0) => Ok(Td::wrap(provider, ibv_td { context: context.as_ptr() }, td)),
            (_, mask) => Err(Error::invalid(format!("comp_mask is {mask:#x}, and must be 0"))),
        }
    })
}

unsafe extern "C" fn dealloc_td<P: Extended>(td: Live<ibv_td>) -> c_int {
    let end = |_: &P, td: &_| match Arc::strong_count(td) {
        1 => Ok(()),
        _ => Err(Error::new(Errno::EBUSY, "a parent domain still has the thread domain")),
    };
    // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
    call!(ibv_dealloc_td(td)).or_errno(|| unsafe { Td::<P>::destroy(td, end) })
}

/// The struct may be an older, shorter one, which has the fields that its `comp_mask` names.
unsafe extern "C" fn alloc_parent_domain<P: Extended>(
    context: Live<ibv_context>,
    attr: Handle<ibv_parent_domain_init_attr>,
) -> *mut ibv_pd {
    call!(ibv_alloc_parent_domain(context, attr)).or_null(|| {
        let (attr, provider) = (attr.get()?, context.private().provider::<P>()?);
        // That context is only for the allocators.
        if get!(attr.comp_mask) & !IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT != 0 {
            return Err(Error::unsupported("allocators in a parent domain"));
        }
        // SAFETY: ibv_alloc_parent_domain(3) makes both NULL or live, and has the application promise what
        // the provider asks.
        let (pd, parent) = unsafe {
            let (pd, td) = (Pd::<P>::named(context, get!(attr.pd))?, get!(attr.td));
            let td = (!td.is_null()).then(|| Td::<P>::named(context, td)).transpose()?;
            (pd.public(), provider.parent_domain(&pd.inner, td.map(|td| td.inner.clone()))?)
        };
        Ok(Pd::wrap(
            provider,
            ibv_pd { context: context.as_ptr(), handle: get!(pd.handle) },
            parent,
        ))
    })
}
