//! The event files: a device's asynchronous events, and completion channels.

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};

use ibvrs_abi::{kernel::write::*, verbs::ibv_event_type};
use ibvrs_core::{AsyncEvent, Cookie, Errno, cancellable_read};

use crate::{Udata, Uverbs, Wire};

/// The file that a new object's asynchronous events go to.
#[derive(Clone, Copy, Debug)]
pub struct EventFile {
    /// -1 leaves the choice to the kernel, which takes the context's first file.
    pub fd: RawFd,
    /// Whether it is a later one, as that of an imported context is. Only a native method can
    /// name it.
    pub is_later: bool,
}

/// Takes ownership of a descriptor that a command has just made.
#[allow(unsafe_code)]
pub(super) fn adopt(fd: RawFd) -> OwnedFd {
    // SAFETY: the callers pass a new descriptor from the kernel's reply, which nothing else knows.
    unsafe { OwnedFd::from_raw_fd(fd) }
}

impl Uverbs {
    /// `CREATE_COMP_CHANNEL`.
    pub fn create_channel(&self) -> Result<OwnedFd, Errno> {
        let request = ib_uverbs_create_comp_channel::default();
        self.command(IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, &request, Udata::default())
            .map(|reply: ib_uverbs_create_comp_channel_resp| adopt(reply.fd))
    }
}

fn read<Event: Wire>(fd: BorrowedFd<'_>) -> Result<Event, Errno> {
    let mut event = Event::default();
    let length = cancellable_read(fd, event.as_mut_bytes())?;
    (length == size_of::<Event>()).then_some(event).ok_or(Errno::EIO)
}

/// Takes the next event of a device. The thread may be cancelled while it waits.
pub fn read_async_event(fd: BorrowedFd<'_>) -> Result<AsyncEvent, Errno> {
    let event: ib_uverbs_async_event_desc = read(fd)?;
    Ok(AsyncEvent { kind: ibv_event_type(event.event_type), element: event.element })
}

/// Takes the next event of a completion channel, likewise.
pub fn read_cq_event(fd: BorrowedFd<'_>) -> Result<Cookie, Errno> {
    read(fd).map(|event: ib_uverbs_comp_event_desc| event.cq_handle)
}
