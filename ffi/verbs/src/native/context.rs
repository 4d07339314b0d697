//! Opening, querying and closing a device.

use std::{ffi::c_int, os::fd::AsRawFd, ptr::NonNull};

use ibvrs_abi::{private::*, verbs::*};
use ibvrs_core::{Device as _, Error, Extended, Queries, Result};
use ibvrs_devices::{Native, Opener};

use super::{address, cq, domain, memory, qp, srq};
use crate::{
    args::{In, InOut, Live, Out, Versioned},
    attributes::check_device_query,
    call::{Call, already_explained},
    context::{InContext, Private, extended},
    device::Device,
    layer::quarantine,
    ops::Ops,
    slots,
};

pub fn open(device: &Device, native: &Native) -> Result<Live<ibv_context>> {
    native.open(NewContext(device))
}

/// Makes a context of this device, around a provider of any type.
struct NewContext<'a>(&'a Device);

impl Opener for NewContext<'_> {
    type Output = Live<ibv_context>;

    fn take<P: Extended>(self, provider: P) -> Self::Output {
        let layout = &RELEASES[RELEASES.len() - 1];
        let mut whole = Box::new(slots::with_defaults(layout));
        whole.context.cmd_fd = provider.device().command_fd().map_or(-1, |fd| fd.as_raw_fd());
        whole.context.async_fd = provider.device().async_fd().as_raw_fd();
        whole.context.num_comp_vectors = provider.device().completion_vectors().cast_signed();
        let verbs = verbs_of(&provider);
        let private = Private {
            ops: Ops {
                verbs: Default::default(),
                create_comp_channel: cq::create_comp_channel::<P>,
                destroy_comp_channel: cq::destroy_comp_channel::<P>,
                get_cq_event: cq::get_cq_event::<P>,
                get_async_event: |context| {
                    context.private().provider::<P>()?.device().async_event()
                },
                queries: |private| Ok(private.provider::<P>()?.device()),
                explain: |_, errno, _| already_explained(errno),
            },
            layer: None,
            layout,
            pins_pages: provider.device().command_fd().is_some(),
            provider: Box::new(provider),
            device: self.0.clone(),
        };
        // SAFETY: the box is leaked until `free_context`, and no other thread has it yet. The
        // newest layout is that of our own `verbs_context` and `verbs_context_ops`.
        unsafe {
            let context =
                Live::at(NonNull::new_unchecked(&raw mut (*Box::into_raw(whole)).context));
            private.attach(context);
            Private::set_ops(context, (&raw const verbs).cast());
            context
        }
    }
}

fn verbs_of<P: Extended>(provider: &P) -> verbs_context_ops {
    let mut table = verbs_context_ops::default();
    set_ops!(table: free_context query_device_ex query_rt_values query_port query_port_speed);
    memory::set_ops(provider, &mut table);
    domain::set_ops::<P>(&mut table);
    cq::set_ops::<P>(&mut table);
    qp::set_ops::<P>(&mut table);
    srq::set_ops::<P>(&mut table);
    address::set_ops::<P>(&mut table);
    table
}

/// Objects that still exist on the context are leaked, as in rdma-core.
#[allow(clippy::extra_unused_type_parameters, reason = "`set_ops!` names each operation so")]
unsafe extern "C" fn free_context<P: Extended>(context: Live<ibv_context>) {
    Call("ibv_close_device").or_nothing(|| {
        // SAFETY: `take` leaked both parts, and by ibv_open_device(3) neither is used again.
        unsafe {
            Private::free(context);
            quarantine::release(Box::from_raw(extended(context)));
        }
        Ok(())
    });
}

unsafe extern "C" fn query_device_ex<P: Extended>(
    context: Live<ibv_context>,
    input: In<'_, ibv_query_device_ex_input>,
    attr: Versioned<ibv_device_attr_ex>,
    size: usize,
) -> c_int {
    call!(ibv_query_device_ex(context, input, size)).or_errno(|| {
        check_device_query(&input, size)?;
        let found = context.private().provider::<P>()?.device().query_device()?;
        // SAFETY: `verbs.h` and `ibv_query_device` pass the size of the struct at `attr`.
        unsafe { attr.write(&[found], size) }
    })
}

extern "C" fn query_rt_values<P: Extended>(
    context: Live<ibv_context>,
    values: InOut<'_, ibv_values_ex>,
) -> c_int {
    call!(ibv_query_rt_values_ex(context)).or_errno(|| {
        let (now, values) = (context.private().provider::<P>()?.device().clock()?, values.get()?);
        if !ibv_values_mask::all().contains(values.comp_mask) {
            return Err(Error::invalid(format!("comp_mask is {:?}", values.comp_mask)));
        }
        // As on adapters, the whole count is in the second field.
        if !values.comp_mask.is_empty() {
            (values.seconds, values.nanoseconds) = (0, now.cast_signed());
        }
        Ok(())
    })
}

extern "C" fn query_port<P: Extended>(
    context: Live<ibv_context>,
    port: u8,
    attr: Out<'_, ibv_port_attr>,
) -> c_int {
    Call("ibv_query_port")
        .or_errno(|| attr.fill(|| context.private().provider::<P>()?.device().query_port(port)))
}

extern "C" fn query_port_speed<P: Extended>(
    context: Live<ibv_context>,
    port: u32,
    speed: Out<'_, u64>,
) -> c_int {
    Call("ibv_query_port_speed").or_errno(|| {
        speed.fill(|| context.private().provider::<P>()?.device().query_port_speed(port))
    })
}
