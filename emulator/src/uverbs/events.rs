//! Completion channels and files of asynchronous events. Each is a pipe, whose other end the program has.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fs::File,
    io::{Read, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    rc::Rc,
};

use ibvrs_abi::{kernel::write::ib_uverbs_async_event_desc, verbs::ibv_event_type};
use ibvrs_core::Errno;
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    unistd::pipe,
};
use zerocopy::IntoBytes;

use super::{Call, Result};

/// Each is the size of its events.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Completion = 8,
    Asynchronous = 16,
}

pub struct EventFile {
    pipe: File,
    kind: Kind,
}

impl EventFile {
    fn is_open(&self) -> bool {
        poll(&mut [PollFd::new(self.pipe.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(0)
    }
}

/// By their inodes.
#[derive(Default)]
pub struct EventFiles(RefCell<HashMap<u64, Rc<EventFile>>>);

impl EventFiles {
    /// Returns the program's descriptor too.
    pub fn open(&self, call: &Call<'_>, kind: Kind) -> Result<(Rc<EventFile>, u32)> {
        self.0.borrow_mut().retain(|_, file| file.is_open());
        let (theirs, ours) = pipe()?;
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let file = Rc::new(EventFile { pipe: ours.into(), kind });
        let inode = file.pipe.metadata().map_err(|_| Errno::EIO)?.ino();
        let fd = call.caller.give(theirs.as_fd(), None)?;
        self.0.borrow_mut().insert(inode, file.clone());
        Ok((file, fd.cast_unsigned()))
    }

    pub fn find(&self, call: &Call<'_>, fd: i32, kind: Kind) -> Result<Rc<EventFile>> {
        let inode = call.caller.thread.descriptor(fd).ok_or(Errno::EBADF)?.ino();
        self.0.borrow().get(&inode).filter(|file| file.kind == kind).cloned().ok_or(Errno::EBADF)
    }

    /// Where a new object's asynchronous events go: to this descriptor, or to the context's first file.
    pub fn source(&self, call: &Call<'_>, fd: Option<u64>, cookie: u64) -> Result<EventSource> {
        let file = fd.map(|fd| self.find(call, fd as i32, Kind::Asynchronous)).transpose()?;
        Ok(EventSource::new(file.or_else(|| call.context.events.get().cloned()), cookie))
    }
}

/// One object's events in one file.
pub struct EventSource {
    file: Option<Rc<EventFile>>,
    cookie: u64,
    written: Cell<u32>,
}

impl EventSource {
    pub fn new(file: Option<Rc<EventFile>>, cookie: u64) -> Self {
        Self { file, cookie, written: Cell::new(0) }
    }

    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    fn write(&self, event: &[u8]) {
        if self.file.as_ref().is_some_and(|file| (&file.pipe).write_all(event).is_ok()) {
            self.written.set(self.written.get().wrapping_add(1));
        }
    }

    pub fn raise(&self, kind: ibv_event_type) {
        trace!("event {kind:?}\n");
        let event =
            ib_uverbs_async_event_desc { element: self.cookie, event_type: kind.0, reserved: 0 };
        self.write(event.as_bytes());
    }

    pub fn notify(&self) {
        self.write(self.cookie.as_bytes());
    }

    /// Takes the unread events out of the file, as destroying an object does, and counts the others.
    pub fn withdraw(&self) -> u32 {
        let Some(file) = self.file.as_ref().filter(|_| self.written.get() != 0) else { return 0 };
        let (path, mut unread) = (format!("/proc/self/fd/{}", file.pipe.as_raw_fd()), Vec::new());
        let end = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        // The reading ends with an error, when the pipe is empty.
        let _ = end.as_ref().map(|mut end| end.read_to_end(&mut unread));
        let events = unread.chunks(file.kind as usize);
        let (ours, others): (Vec<_>, Vec<_>) =
            events.partition(|it| it.starts_with(self.cookie.as_bytes()));
        let _ = (&file.pipe).write_all(&others.concat());
        self.written.get().wrapping_sub(ours.len() as u32)
    }
}
