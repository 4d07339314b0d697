//! The commands that are fixed structs. They come by `write()`, or inside the method `INVOKE_WRITE`.

use ibvrs_abi::kernel::{ioctl::*, write::*};
use ibvrs_core::{Errno, convert};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    Adapter, Ah, Call, Device, Pd, Result,
    call::{Room, zero_extended},
    device::VECTORS,
    xrc::XrcdHandle,
};
use crate::report::{Hex, not_modelled};

const LONGEST: u64 = 1024;

/// A command, without its header.
struct Fixed<'a, 'call> {
    call: &'a mut Call<'call>,
    number: u32,
    bytes: &'a [u8],
    /// Whether the driver's data follows the core's, in both directions.
    is_packed: bool,
}

impl Fixed<'_, '_> {
    fn run<Request: FromBytes + IntoBytes, Reply: IntoBytes + Immutable>(
        self,
        name: &'static str,
        body: impl FnOnce(&Call<'_>, Request) -> Result<Reply>,
    ) -> Result<()> {
        let Self { call, number, mut bytes, is_packed } = self;
        let (size, reply_size) = (size_of::<Request>(), size_of::<Reply>());
        call.name = name;
        trace!(" {name}");
        if is_packed {
            call.driver_data =
                bytes.split_off(bytes.len().min(size)..).unwrap_or_default().to_vec();
            let length = if reply_size == 0 { 0 } else { call.room.length };
            call.room = Room { address: zero_extended(bytes), length: length.min(reply_size) };
            let address = call.room.address.wrapping_add(reply_size as u64);
            call.driver_room = Room { address, length: length - call.room.length };
            call.trace_driver_data();
        }
        // Only an extended command may be shorter than its struct. The others begin with the address of
        // their reply, which only `write()` uses.
        let is_extended = number & IB_USER_VERBS_CMD_FLAG_EXTENDED != 0;
        if bytes.is_empty() || !is_extended && (bytes.len() < size || call.room.length < reply_size)
        {
            return Err(Errno::ENOSPC);
        }
        let skipped = if is_extended || reply_size == 0 { 0 } else { 8 };
        trace!(" request={}", Hex(&bytes[skipped..], Some(&call.memory)));
        if bytes.iter().skip(size).any(|&byte| byte != 0) {
            call.malformed(format_args!("is longer than the {size} bytes known"));
            return Err(Errno::EOPNOTSUPP);
        }
        if call.context.driver.get().is_none() && number != IB_USER_VERBS_CMD_GET_CONTEXT {
            return Err(call.malformed("comes before GET_CONTEXT"));
        }
        let mut reply = body(call, zero_extended(bytes))?.as_bytes().to_vec();
        reply.resize(reply.len().max(call.room.length), 0);
        call.send("reply", call.room, &reply)
    }
}

impl<A: Adapter> Device<A> {
    /// A command by `write()`.
    pub fn write(&self, call: &mut Call<'_>, address: u64, length: u64) -> Result<()> {
        trace!("context {} write", call.context.number);
        let mut message = vec![0; length.min(LONGEST) as usize];
        call.memory.read(address, &mut message).then_some(()).ok_or(Errno::EFAULT)?;
        let (header, mut bytes) =
            ib_uverbs_cmd_hdr::read_from_prefix(&message).map_err(|_| Errno::EINVAL)?;
        let (words, room) = (usize::from(header.in_words), usize::from(header.out_words));
        let is_packed = header.command & IB_USER_VERBS_CMD_FLAG_EXTENDED == 0;
        let mut stated = 4 * words;
        call.room.length = 4 * room;
        if !is_packed {
            let (more, rest) =
                ib_uverbs_ex_cmd_hdr::read_from_prefix(bytes).map_err(|_| Errno::EINVAL)?;
            let (core, driver) = rest.split_at(rest.len().min(8 * words));
            stated = size_of_val(&header)
                + size_of_val(&more)
                + 8 * (words + usize::from(more.provider_in_words));
            call.room = Room { address: more.response, length: 8 * room };
            let address = more.response.wrapping_add(8 * room as u64);
            call.driver_room = Room { address, length: 8 * usize::from(more.provider_out_words) };
            (bytes, call.driver_data) = (core, driver.to_vec());
            call.trace_driver_data();
        }
        if stated as u64 != length || length > LONGEST {
            let number = header.command;
            return Err(call.malformed(format_args!(
                "numbered {number:#x} is {length} bytes long, and its header says {stated}"
            )));
        }
        self.run_fixed(Fixed { call, number: header.command, bytes, is_packed })
    }

    pub(super) fn invoke_write(&self, call: &mut Call<'_>) -> Result<()> {
        let (number, bytes) =
            (call.number(UVERBS_ATTR_WRITE_CMD)? as u32, &call.bytes(UVERBS_ATTR_CORE_IN)?);
        call.room = call.output(UVERBS_ATTR_CORE_OUT);
        self.run_fixed(Fixed { call, number, bytes, is_packed: false })
    }

    fn run_fixed(&self, command: Fixed<'_, '_>) -> Result<()> {
        if command.number & IB_USER_VERBS_CMD_FLAG_EXTENDED != 0 {
            return self.run_extended(command);
        }
        match command.number {
            IB_USER_VERBS_CMD_GET_CONTEXT => command.run("GET_CONTEXT", |call, _: ib_uverbs_get_context| {
                self.start_context(call)?;
                Ok(ib_uverbs_get_context_resp { async_fd: self.open_async_file(call)?, num_comp_vectors: VECTORS })
            }),
            IB_USER_VERBS_CMD_QUERY_DEVICE => command.run("QUERY_DEVICE", |_, _: ib_uverbs_query_device| Ok(self.identity.device)),
            IB_USER_VERBS_CMD_QUERY_PORT => command.run("QUERY_PORT", |_, it: ib_uverbs_query_port| self.query_port(it.port_num.into())),
            IB_USER_VERBS_CMD_ALLOC_PD => command.run("ALLOC_PD", |call, _: ib_uverbs_alloc_pd| self.alloc_pd(call)),
            IB_USER_VERBS_CMD_DEALLOC_PD => command.run("DEALLOC_PD", |call, it: u32| call.context.remove::<Pd>(it.into()).map(drop)),
            IB_USER_VERBS_CMD_REG_MR => command.run("REG_MR", |call, it| self.reg_mr(call, it)),
            IB_USER_VERBS_CMD_REREG_MR => command.run("REREG_MR", |call, it| self.rereg_mr(call, it)),
            IB_USER_VERBS_CMD_DEREG_MR => command.run("DEREG_MR", |call, it: u32| Self::destroy_key(call, it.into(), false)),
            IB_USER_VERBS_CMD_ALLOC_MW => command.run("ALLOC_MW", |call, it| self.alloc_mw(call, it)),
            IB_USER_VERBS_CMD_DEALLOC_MW => command.run("DEALLOC_MW", |call, it: u32| Self::destroy_key(call, it.into(), true)),
            IB_USER_VERBS_CMD_CREATE_AH => command.run("CREATE_AH", |call, it| self.create_ah(call, it)),
            IB_USER_VERBS_CMD_DESTROY_AH => command.run("DESTROY_AH", |call, it: u32| call.context.remove::<Ah>(it.into()).map(drop)),
            IB_USER_VERBS_CMD_OPEN_XRCD => command.run("OPEN_XRCD", |call, it| self.open_xrcd(call, it)),
            IB_USER_VERBS_CMD_CLOSE_XRCD => command.run("CLOSE_XRCD", |call, it: u32| call.context.remove::<XrcdHandle>(it.into()).map(drop)),
            IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => command.run("CREATE_COMP_CHANNEL", |call, _: ib_uverbs_create_comp_channel| self.create_channel(call)),
            IB_USER_VERBS_CMD_CREATE_CQ => command.run("CREATE_CQ", |call, it: ib_uverbs_create_cq| {
                self.create_cq(call, convert!(it => ib_uverbs_ex_create_cq { user_handle, cqe, comp_vector, comp_channel; }), None)
            }),
            IB_USER_VERBS_CMD_RESIZE_CQ => command.run("RESIZE_CQ", |call, it| self.resize_cq(call, it)),
            IB_USER_VERBS_CMD_DESTROY_CQ => command.run("DESTROY_CQ", |call, it: ib_uverbs_destroy_cq| Self::destroy_cq(call, it.cq_handle.into())),
            IB_USER_VERBS_CMD_CREATE_QP => command.run("CREATE_QP", |call, it: ib_uverbs_create_qp| {
                // The extended struct goes on where this one ends.
                self.create_qp(call, zero_extended(&it.as_bytes()[size_of_val(&it.response)..]), None)
            }),
            IB_USER_VERBS_CMD_OPEN_QP => command.run("OPEN_QP", |call, it| self.open_qp(call, it)),
            IB_USER_VERBS_CMD_MODIFY_QP => command.run("MODIFY_QP", |call, it| self.modify_qp(call, &it)),
            IB_USER_VERBS_CMD_QUERY_QP => command.run("QUERY_QP", |call, it: ib_uverbs_query_qp| Self::query_qp(call, it.qp_handle)),
            IB_USER_VERBS_CMD_DESTROY_QP => command.run("DESTROY_QP", |call, it: ib_uverbs_destroy_qp| self.destroy_qp(call, it.qp_handle.into())),
            IB_USER_VERBS_CMD_ATTACH_MCAST => command.run("ATTACH_MCAST", |call, it| self.set_multicast(call, it, true)),
            IB_USER_VERBS_CMD_DETACH_MCAST => command.run("DETACH_MCAST", |call, it| self.set_multicast(call, it, false)),
            IB_USER_VERBS_CMD_CREATE_SRQ => command.run("CREATE_SRQ", |call, it: ib_uverbs_create_srq| {
                self.create_srq(call, convert!(it => ib_uverbs_create_xsrq { user_handle, pd_handle, max_wr, max_sge, srq_limit; }), None)
            }),
            IB_USER_VERBS_CMD_CREATE_XSRQ => command.run("CREATE_XSRQ", |call, it| self.create_srq(call, it, None)),
            IB_USER_VERBS_CMD_MODIFY_SRQ => command.run("MODIFY_SRQ", Self::modify_srq),
            IB_USER_VERBS_CMD_QUERY_SRQ => command.run("QUERY_SRQ", |call, it: ib_uverbs_query_srq| Self::query_srq(call, it.srq_handle)),
            IB_USER_VERBS_CMD_DESTROY_SRQ => command.run("DESTROY_SRQ", |call, it: ib_uverbs_destroy_srq| Self::destroy_srq(call, it.srq_handle.into())),
            // Among those are the posts and polls of drivers that have no queues in user space.
            number => Err(unknown(number)),
        }
    }

    fn run_extended(&self, command: Fixed<'_, '_>) -> Result<()> {
        let room = command.call.room.length;
        let filled = |size: usize| room.min(size) as u32;
        match command.number & !IB_USER_VERBS_CMD_FLAG_EXTENDED {
            IB_USER_VERBS_EX_CMD_QUERY_DEVICE => {
                command.run("EX_QUERY_DEVICE", |call, it| self.query_device_ex(call, it))
            }
            IB_USER_VERBS_EX_CMD_CREATE_CQ => command.run("EX_CREATE_CQ", |call, it| {
                let response_length = filled(size_of::<ib_uverbs_ex_create_cq_resp>());
                Ok(ib_uverbs_ex_create_cq_resp {
                    base: self.create_cq(call, it, None)?,
                    comp_mask: 0,
                    response_length,
                })
            }),
            IB_USER_VERBS_EX_CMD_CREATE_QP => command.run("EX_CREATE_QP", |call, it| {
                let response_length = filled(size_of::<ib_uverbs_ex_create_qp_resp>());
                Ok(ib_uverbs_ex_create_qp_resp {
                    base: self.create_qp(call, it, None)?,
                    comp_mask: 0,
                    response_length,
                })
            }),
            IB_USER_VERBS_EX_CMD_MODIFY_QP => {
                command.run("EX_MODIFY_QP", |call, it: ib_uverbs_ex_modify_qp| {
                    let response_length = filled(size_of::<ib_uverbs_ex_modify_qp_resp>());
                    self.modify_qp(call, &it.base)
                        .map(|()| ib_uverbs_ex_modify_qp_resp { comp_mask: 0, response_length })
                })
            }
            IB_USER_VERBS_EX_CMD_MODIFY_CQ => Err(not_modelled("CQ moderation")),
            IB_USER_VERBS_EX_CMD_CREATE_FLOW..IB_USER_VERBS_EX_CMD_MODIFY_CQ => {
                Err(not_modelled("flow steering, work queues and RSS"))
            }
            _ => Err(unknown(command.number)),
        }
    }
}

fn unknown(number: u32) -> Errno {
    violation!("unknown command {number:#x}");
    Errno::EOPNOTSUPP
}
