//! Completion queues.

use std::ffi::c_int;

use ibvrs_abi::{kernel::write::*, private::*, verbs::*};
use ibvrs_core::{Cookie, Errno, Result};
use ibvrs_uverbs::{CqBuffer, CqRequest, Udata};

use super::{ask, buffers::*, host, method::Chain, within};
use crate::args::{Handle, In, Live};

type Request = Extended<ib_uverbs_ex_create_cq>;
type Reply = ib_uverbs_ex_create_cq_resp;

/// A CQ with no options.
fn plain(
    context: Live<ibv_context>,
    cq: Live<ibv_cq>,
    entries: u32,
    channel: &Handle<ibv_comp_channel>,
    vector: u32,
) -> Result<CqRequest> {
    // A provider may read this while it cleans up after a failure.
    set!(cq.context = context.as_ptr());
    Ok(CqRequest {
        entries,
        vector,
        channel: channel.optional().map_or(-1, |channel| get!(channel.fd)),
        cookie: cq.as_ptr() as Cookie,
        events: host(&context)?.events(),
        ignore_overrun: false,
        timestamps: false,
        always_stamps: false,
        buffer: None,
    })
}

fn create(cq: Live<ibv_cq>, request: &CqRequest, udata: Udata<'_>, chain: Chain) -> Result<()> {
    let made = ask(cq, |uverbs| chain.with(udata, |udata| uverbs.create_cq(request, udata)))?;
    set!(cq { handle: made.cq_handle, cqe: made.cqe.cast_signed() });
    Ok(())
}

pub extern "C" fn ibv_cmd_create_cq(
    context: Handle<ibv_context>,
    entries: u32,
    channel: Handle<ibv_comp_channel>,
    vector: u32,
    cq: Handle<ibv_cq>,
    cmd: Buffer<Classic<ib_uverbs_create_cq>>,
    size: Size<Classic<ib_uverbs_create_cq>>,
    reply: Buffer<ib_uverbs_create_cq_resp>,
    room: Size<ib_uverbs_create_cq_resp>,
) -> c_int {
    call!(ibv_cmd_create_cq(context, entries, channel, vector)).or_errno(|| {
        let request = plain(context.get()?, cq.get()?, entries, &channel, vector)?;
        create(cq.get()?, &request, cmd.either(size, reply, room), Chain::default())
    })
}

pub extern "C" fn ibv_cmd_create_cq_ex2(
    context: Handle<ibv_context>,
    attr: Handle<ibv_cq_init_attr_ex>,
    memory: In<'_, verbs_create_cq_prov_attr>,
    cq: Handle<ibv_cq>,
    cmd: Buffer<Request>,
    size: Size<Request>,
    reply: Buffer<Reply>,
    room: Size<Reply>,
    flags: create_cq_cmd_flags,
    chain: Chain,
) -> c_int {
    call!(ibv_cmd_create_cq_ex(context, attr, flags)).or_errno(|| {
        let (context, attr, cq) = (context.get()?, attr.get()?, cq.get()?);
        let mask = get!(attr.comp_mask);
        within(mask, ibv_cq_init_attr_mask::all(), Errno::EOPNOTSUPP)?;
        let plain =
            plain(context, cq, get!(attr.cqe), &follow!(attr.channel), get!(attr.comp_vector))?;
        let stamps =
            IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        let buffer = if flags.contains(CREATE_CQ_CMD_FLAGS_WITH_MEM_VA) {
            Some(memory.get().map(|it| CqBuffer::Mapped { address: it.start, length: it.length })?)
        } else if flags.contains(CREATE_CQ_CMD_FLAGS_WITH_MEM_DMABUF) {
            let &verbs_create_cq_prov_attr { fd, start: offset, length } = memory.get()?;
            Some(CqBuffer::DmaBuf { fd, offset, length })
        } else {
            None
        };
        let request = CqRequest {
            ignore_overrun: mask.contains(IBV_CQ_INIT_ATTR_MASK_FLAGS)
                && get!(attr.flags).contains(IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN),
            timestamps: get!(attr.wc_flags).intersects(stamps),
            always_stamps: flags.contains(CREATE_CQ_CMD_FLAGS_TS_IGNORED_EX),
            buffer,
            ..plain
        };
        create(cq, &request, cmd.either(size, reply, room), chain)
    })
}

/// The same without a chain, and before ABI 59 without the provider's memory.
macro_rules! shorter {
    ($($name:ident($($memory:ident)?; $($chain:ident)?);)*) => {$(
        pub extern "C" fn $name(
            context: Handle<ibv_context>,
            attr: Handle<ibv_cq_init_attr_ex>,
            $($memory: In<'_, verbs_create_cq_prov_attr>,)?
            cq: Handle<ibv_cq>,
            cmd: Buffer<Request>,
            size: Size<Request>,
            reply: Buffer<Reply>,
            room: Size<Reply>,
            flags: create_cq_cmd_flags,
            $($chain: Chain,)?
        ) -> c_int {
            let (memory, chain) = (($($memory,)? In::<verbs_create_cq_prov_attr>::NULL,).0, ($($chain,)? Chain::default(),).0);
            ibv_cmd_create_cq_ex2(context, attr, memory, cq, cmd, size, reply, room, flags, chain)
        }
    )*};
}

shorter! {
    ibv_cmd_create_cq_ex(memory;);
    create_cq_ex2_34(; chain);
    create_cq_ex_34(;);
}

pub extern "C" fn ibv_cmd_resize_cq(
    cq: Handle<ibv_cq>,
    entries: u32,
    cmd: Buffer<Classic<ib_uverbs_resize_cq>>,
    size: Size<Classic<ib_uverbs_resize_cq>>,
    reply: Buffer<ib_uverbs_resize_cq_resp>,
    room: Size<ib_uverbs_resize_cq_resp>,
) -> c_int {
    call!(ibv_cmd_resize_cq(cq, entries)).or_errno(|| {
        let (cq, udata) = (cq.get()?, cmd.fixed(size, reply, room));
        let granted = ask(cq, |uverbs| uverbs.resize_cq(get!(cq.handle), entries, udata))?;
        set!(cq.cqe = granted.cast_signed());
        Ok(())
    })
}

pub extern "C" fn ibv_cmd_modify_cq(
    cq: Handle<ibv_cq>,
    attr: In<'_, ibv_modify_cq_attr>,
    cmd: Buffer<Extended<ib_uverbs_ex_modify_cq>>,
    size: Size<Extended<ib_uverbs_ex_modify_cq>>,
) -> c_int {
    call!(ibv_cmd_modify_cq(cq, attr)).or_errno(|| {
        let (cq, attr) = (cq.get()?, attr.get()?);
        ask(cq, |uverbs| uverbs.modify_cq(get!(cq.handle), attr, cmd.alone(size)))
    })
}
