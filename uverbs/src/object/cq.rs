//! Completion queues.

use std::{mem::MaybeUninit, os::fd::RawFd};

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Cookie, Errno, EventCounts, convert};
use zerocopy::{FromBytes, IntoBytes};

use super::{Destroy, EventFile};
use crate::{Encoding, Udata, Uverbs, transport::Method};

/// How many completions one `POLL_CQ` asks for, at most.
const POLL_BATCH: usize = 8;

/// What to make a CQ of.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct CqRequest {
    pub entries: u32,
    pub vector: u32,
    /// A completion channel, or -1.
    pub channel: RawFd,
    pub cookie: Cookie,
    pub events: EventFile,
    pub ignore_overrun: bool,
    pub timestamps: bool,
    /// Whether the device stamps completions even if the kernel is not asked to.
    pub always_stamps: bool,
    pub buffer: Option<CqBuffer>,
}

/// Memory that the application gives a CQ.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum CqBuffer {
    Mapped { address: u64, length: u64 },
    DmaBuf { fd: RawFd, offset: u64, length: u64 },
}

impl Uverbs {
    /// `CQ_CREATE`.
    pub fn create_cq(
        &self,
        spec: &CqRequest,
        udata: Udata<'_>,
    ) -> Result<ib_uverbs_create_cq_resp, Errno> {
        let flags = (u32::from(spec.ignore_overrun) * IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN)
            | (u32::from(spec.timestamps) * IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION);
        let mut udata = udata
            .needing(
                spec.ignore_overrun || spec.timestamps && !spec.always_stamps,
                Encoding::Extended,
            )
            .needing(spec.events.is_later || spec.buffer.is_some(), Encoding::Native);
        let mut cqe = 0u32;
        let mut method = Method::<13>::new(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE);
        method
            .creates(UVERBS_ATTR_CREATE_CQ_HANDLE)
            .output(UVERBS_ATTR_CREATE_CQ_RESP_CQE, &mut cqe)
            .value(UVERBS_ATTR_CREATE_CQ_CQE, spec.entries)
            .value(UVERBS_ATTR_CREATE_CQ_USER_HANDLE, spec.cookie)
            .value(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, spec.vector)
            .fd(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, spec.channel)
            .fd(UVERBS_ATTR_CREATE_CQ_EVENT_FD, spec.events.fd);
        // The method is older than this attribute.
        if spec.events.fd != -1 && !spec.events.is_later {
            method.optional();
        }
        if flags != 0 {
            method.value(UVERBS_ATTR_CREATE_CQ_FLAGS, flags);
        }
        match spec.buffer {
            None => &mut method,
            Some(CqBuffer::Mapped { address, length }) => method
                .value(UVERBS_ATTR_CREATE_CQ_BUFFER_VA, address)
                .value(UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH, length),
            Some(CqBuffer::DmaBuf { fd, offset, length }) => method
                .fd(UVERBS_ATTR_CREATE_CQ_BUFFER_FD, fd)
                .value(UVERBS_ATTR_CREATE_CQ_BUFFER_OFFSET, offset)
                .value(UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH, length),
        };
        if self.try_method(method.udata(&mut udata))? {
            return Ok(ib_uverbs_create_cq_resp { cq_handle: method.created(), cqe });
        }

        let request = ib_uverbs_create_cq {
            user_handle: spec.cookie,
            cqe: spec.entries,
            comp_vector: spec.vector,
            comp_channel: spec.channel,
            ..Default::default()
        };
        if udata.needs == Encoding::Classic {
            return self.command(IB_USER_VERBS_CMD_CREATE_CQ, &request, udata);
        }
        let request = convert!(request => ib_uverbs_ex_create_cq {
            user_handle, cqe, comp_vector, comp_channel;
            flags: flags,
        });
        self.extended(IB_USER_VERBS_EX_CMD_CREATE_CQ, &request, udata)
            .map(|reply: ib_uverbs_ex_create_cq_resp| reply.base)
    }

    /// `RESIZE_CQ`. Returns the entries granted.
    pub fn resize_cq(&self, cq_handle: u32, cqe: u32, udata: Udata<'_>) -> Result<u32, Errno> {
        let request = ib_uverbs_resize_cq { response: 0, cq_handle, cqe };
        self.command(IB_USER_VERBS_CMD_RESIZE_CQ, &request, udata)
            .map(|reply: ib_uverbs_resize_cq_resp| reply.cqe)
    }

    /// `EX_MODIFY_CQ`.
    pub fn modify_cq(
        &self,
        handle: u32,
        attr: &ibv_modify_cq_attr,
        udata: Udata<'_>,
    ) -> Result<(), Errno> {
        ibv_cq_attr_mask::from_bits(attr.attr_mask.0).ok_or(Errno::EINVAL)?;
        let request = convert!(attr => ib_uverbs_ex_modify_cq {
            cq_count, cq_period;
            cq_handle: handle,
            attr_mask: attr.attr_mask.0,
        });
        self.extended(IB_USER_VERBS_EX_CMD_MODIFY_CQ, &request, udata)
    }

    /// `REQ_NOTIFY_CQ`.
    pub fn arm_cq(&self, cq_handle: u32, solicited_only: bool) -> Result<(), Errno> {
        let request = ib_uverbs_req_notify_cq { cq_handle, solicited_only: solicited_only.into() };
        self.command(IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, &request, Udata::default())
    }

    /// `POLL_CQ`, repeated until `out` is full or the queue is empty. Returns the number polled.
    pub fn poll_cq(&self, cq_handle: u32, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, Errno> {
        #[derive(Default, FromBytes, IntoBytes)]
        #[repr(C)]
        struct Reply(ib_uverbs_poll_cq_resp, [ib_uverbs_wc; POLL_BATCH]);

        let mut polled = 0;
        for out in out.chunks_mut(POLL_BATCH) {
            let request = ib_uverbs_poll_cq { response: 0, cq_handle, ne: out.len() as u32 };
            let mut reply = Reply::default();
            let room = size_of_val(&reply.0) + out.len() * size_of::<ib_uverbs_wc>();
            let (request, bytes) = (request.as_bytes(), &mut reply.as_mut_bytes()[..room]);
            match self.command_bytes(
                IB_USER_VERBS_CMD_POLL_CQ,
                request,
                bytes,
                &mut Udata::default(),
            ) {
                Ok(()) => {}
                // Completions already taken must not be lost. The next poll meets the error again.
                Err(_) if polled > 0 => break,
                Err(errno) => return Err(errno),
            }
            let count = out.len().min(reply.0.count as usize);
            for (to, wc) in out.iter_mut().zip(&reply.1[..count]) {
                to.write(convert!(wc => ibv_wc {
                    wr_id, vendor_err, byte_len, imm_data, qp_num, src_qp, pkey_index, slid, sl,
                    dlid_path_bits;
                    status: ibv_wc_status(wc.status),
                    opcode: ibv_wc_opcode(wc.opcode),
                    wc_flags: ibv_wc_flags(wc.wc_flags),
                }));
            }
            polled += count;
            if count < POLL_BATCH {
                break;
            }
        }
        Ok(polled)
    }

    /// `CQ_DESTROY`.
    pub fn destroy_cq(&self, cq_handle: u32) -> Result<EventCounts, Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_CQ,
            method: UVERBS_METHOD_CQ_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_CQ_HANDLE,
            reply_attribute: Some(UVERBS_ATTR_DESTROY_CQ_RESP),
            command: IB_USER_VERBS_CMD_DESTROY_CQ,
        };
        let request = ib_uverbs_destroy_cq { cq_handle, ..Default::default() };
        let reply: ib_uverbs_destroy_cq_resp = self.destroy(ids, cq_handle, &request)?;
        Ok(EventCounts {
            completion: reply.comp_events_reported,
            asynchronous: reply.async_events_reported,
        })
    }
}
