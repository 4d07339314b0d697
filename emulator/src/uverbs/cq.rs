//! Completion queues and their channels.

use std::cell::Cell;

use ibvrs_abi::kernel::{ioctl::*, write::*};
use ibvrs_core::Errno;

use super::{
    Adapter, Call, Device, Number, Result,
    device::VECTORS,
    events::{EventSource, Kind},
};

pub struct Cq<A: Adapter> {
    pub number: Number<Self>,
    pub events: EventSource,
    channel: EventSource,
    notifications: Cell<u32>,
    pub ring: A::Cq,
}

impl<A: Adapter> Cq<A> {
    pub fn has_channel(&self) -> bool {
        self.channel.has_file()
    }

    /// What a request to arm must carry: the number of events so far, modulo 4.
    pub fn sequence(&self) -> u32 {
        self.notifications.get() % 4
    }

    pub fn notify(&self) {
        self.notifications.set(self.notifications.get().wrapping_add(1));
        self.channel.notify();
    }
}

impl<A: Adapter> Device<A> {
    pub(super) fn create_channel(
        &self,
        call: &Call<'_>,
    ) -> Result<ib_uverbs_create_comp_channel_resp> {
        let (_, fd) = self.event_files.open(call, Kind::Completion)?;
        Ok(ib_uverbs_create_comp_channel_resp { fd: fd.cast_signed() })
    }

    fn check_entries(&self, entries: u32) -> Result<()> {
        (1..=self.identity.device.max_cqe.cast_unsigned())
            .contains(&entries)
            .then_some(())
            .ok_or(Errno::EINVAL)
    }

    pub(super) fn create_cq(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_ex_create_cq,
        event_fd: Option<u64>,
    ) -> Result<ib_uverbs_create_cq_resp> {
        call.check_reserved(request.comp_mask | request.reserved == 0)?;
        let channel = (request.comp_channel >= 0)
            .then(|| self.event_files.find(call, request.comp_channel, Kind::Completion));
        let channel = EventSource::new(channel.transpose()?, request.user_handle);
        let events = self.event_files.source(call, event_fd, request.user_handle)?;
        self.check_entries(request.cqe)?;
        if request.comp_vector >= VECTORS {
            return Err(Errno::EINVAL);
        }
        let mut cqe = 0;
        let cq = self.cqs.add(|number| {
            let ring;
            (ring, cqe) = self.adapter.create_cq(call, number.get(), &request)?;
            Ok(Cq { number, events, channel, notifications: Cell::new(0), ring })
        })?;
        Ok(ib_uverbs_create_cq_resp { cq_handle: call.context.add(cq), cqe })
    }

    pub(super) fn create_cq_by_method(&self, call: &Call<'_>) -> Result<()> {
        let request = ib_uverbs_ex_create_cq {
            cqe: call.number(UVERBS_ATTR_CREATE_CQ_CQE)? as u32,
            user_handle: call.number(UVERBS_ATTR_CREATE_CQ_USER_HANDLE)?,
            comp_channel: call
                .optional(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL)?
                .map_or(-1, |fd| fd as i32),
            comp_vector: call.number(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR)? as u32,
            flags: call.optional(UVERBS_ATTR_CREATE_CQ_FLAGS)?.unwrap_or(0) as u32,
            ..Default::default()
        };
        call.create(UVERBS_ATTR_CREATE_CQ_HANDLE, || {
            let made =
                self.create_cq(call, request, call.optional(UVERBS_ATTR_CREATE_CQ_EVENT_FD)?)?;
            call.reply(UVERBS_ATTR_CREATE_CQ_RESP_CQE, &made.cqe).map(|()| made.cq_handle)
        })
    }

    pub(super) fn resize_cq(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_resize_cq,
    ) -> Result<ib_uverbs_resize_cq_resp> {
        let cq = call.context.find::<Cq<A>>(request.cq_handle)?;
        self.check_entries(request.cqe)?;
        A::resize_cq(call, &cq, request.cqe)
            .map(|cqe| ib_uverbs_resize_cq_resp { cqe, reserved: 0 })
    }

    pub(super) fn destroy_cq(call: &Call<'_>, handle: u64) -> Result<ib_uverbs_destroy_cq_resp> {
        let cq = call.context.remove::<Cq<A>>(handle)?;
        A::retire_cq(&cq);
        Ok(ib_uverbs_destroy_cq_resp {
            comp_events_reported: cq.channel.withdraw(),
            async_events_reported: cq.events.withdraw(),
        })
    }
}
