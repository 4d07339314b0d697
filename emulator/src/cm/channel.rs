//! A queue of events. The program's descriptor is a pipe, which is readable while there are any.

use std::{
    collections::VecDeque,
    fs::{File, Metadata},
    io::{Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
};

use ibvrs_abi::kernel::ucma::rdma_ucm_event_resp;
use ibvrs_core::Errno;
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    unistd::pipe,
};

use crate::{sandbox::Notification, uverbs::Result};

pub struct Event {
    /// The id that counts it, which for a request is the listener.
    pub owner: u32,
    pub group: Option<u32>,
    pub body: rdma_ucm_event_resp,
}

pub struct Channel {
    pipe: File,
    device: u64,
    events: VecDeque<Event>,
}

impl Channel {
    /// Returns the pipe's inode too.
    pub fn open(caller: &Notification<'_>) -> Result<(u64, Self)> {
        let (theirs, ours) = pipe()?;
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        caller.give(theirs.as_fd(), Some(caller.fd))?;
        let pipe = File::from(ours);
        let identity = pipe.metadata().map_err(|_| Errno::EIO)?;
        Ok((identity.ino(), Self { pipe, device: identity.dev(), events: VecDeque::new() }))
    }

    /// Whether a file with its inode is on its file system.
    pub fn is(&self, file: &Metadata) -> bool {
        file.dev() == self.device
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }

    pub fn is_open(&self) -> bool {
        poll(&mut [PollFd::new(self.file(), PollFlags::empty())], PollTimeout::ZERO) == Ok(0)
    }

    pub fn push(&mut self, event: Event) {
        self.events.push_back(event);
        let _ = (&self.pipe).write(&[0]);
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn withdraw(&mut self, goes: impl Fn(&Event) -> bool) -> VecDeque<Event> {
        let gone;
        (gone, self.events) = self.events.drain(..).partition(goes);
        self.show_events();
        gone
    }

    /// Leaves the pipe readable if there are events, and only then. A thread that waits takes a byte out.
    pub fn show_events(&self) {
        let path = format!("/proc/self/fd/{}", self.pipe.as_raw_fd());
        if !self.events.is_empty() {
            let _ = (&self.pipe).write(&[0]);
        } else if let Ok(mut end) =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
        {
            // The reading ends with an error, when the pipe is empty.
            let _ = end.read_to_end(&mut Vec::new());
        }
    }
}
