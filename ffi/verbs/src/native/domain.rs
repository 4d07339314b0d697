//! Thread domains, and the parent domains that join one to a PD.

use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicPtr, Ordering::Relaxed},
    },
};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{Allocator, Errno, Error, Extended, ParentDomain, Result};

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
        let (mask, own) = (get!(attr.comp_mask), Arc::<AtomicPtr<ibv_pd>>::default());
        let has = |bit: u32| mask & bit != 0;
        // The last only allows something, which matters in a confidential guest.
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
            | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
            | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
        if has(!known) {
            return Err(Error::unsupported(format_args!("the comp_mask {mask:#x}")));
        }
        let allocator = has(IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS).then(|| {
            let functions = get!(attr.alloc).zip(get!(attr.free));
            let (alloc, free) = functions.ok_or(Error::invalid("alloc or free is NULL"))?;
            let user = has(IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT).then(|| get!(attr.pd_context));
            let (domain, user) = (own.clone(), user.unwrap_or_default().into());
            Ok::<Box<dyn Allocator>, Error>(Box::new(Callbacks { alloc, free, domain, user }))
        });
        // SAFETY: ibv_alloc_parent_domain(3) makes both NULL or live, and has the application promise what
        // the provider asks.
        let (pd, parent) = unsafe {
            let (pd, td) = (Pd::<P>::named(context, get!(attr.pd))?, get!(attr.td));
            let td = (!td.is_null()).then(|| Td::<P>::named(context, td)).transpose()?;
            let parent = ParentDomain {
                thread: td.map(|td| td.inner.clone()),
                allocator: allocator.transpose()?,
            };
            (pd.public(), provider.parent_domain(&pd.inner, parent)?)
        };
        let parent = Pd::wrap(
            provider,
            ibv_pd { context: context.as_ptr(), handle: get!(pd.handle) },
            parent,
        );
        own.store(parent.as_ptr(), Relaxed);
        Ok(parent)
    })
}

/// A parent domain's functions for memory, with the first two of their arguments.
#[derive(Debug)]
struct Callbacks {
    alloc: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    free: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, *mut c_void, u64),
    domain: Arc<AtomicPtr<ibv_pd>>,
    user: AtomicPtr<c_void>,
}

// SAFETY: ibv_alloc_parent_domain(3) asks that of the functions.
unsafe impl Allocator for Callbacks {
    fn alloc(&self, size: usize, alignment: usize, kind: u64) -> Result<Option<NonNull<u8>>> {
        const USE_DEFAULT: usize = usize::MAX;

        // SAFETY: the domain is live, as a queue is being made in it.
        let memory = unsafe {
            (self.alloc)(self.domain.load(Relaxed), self.user.load(Relaxed), size, alignment, kind)
        };
        let memory = NonNull::new(memory.cast::<u8>());
        let memory = memory
            .ok_or(Error::new(Errno::ENOMEM, "the parent domain's allocator has returned NULL"))?;
        match memory.addr().get() {
            USE_DEFAULT => Ok(None),
            address if address.is_multiple_of(alignment) => Ok(Some(memory)),
            address => {
                // SAFETY: it has just come from there.
                unsafe { self.free(memory, kind) };
                Err(Error::invalid(format!(
                    "the allocator has returned {address:#x}, which is not aligned to {alignment}"
                )))
            }
        }
    }

    unsafe fn free(&self, memory: NonNull<u8>, kind: u64) {
        // SAFETY: the domain is live, as a queue has kept it busy.
        unsafe {
            (self.free)(
                self.domain.load(Relaxed),
                self.user.load(Relaxed),
                memory.as_ptr().cast(),
                kind,
            )
        }
    }
}
