//! Counting a job's traffic, for `ibvrs run --require-traffic`.
//!
//! Each endpoint of the job sends a descriptor of its segment to the job's socket. So the count covers any
//! fabric that a child chooses, and a process that is killed, and costs a request nothing.

use std::{
    env,
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, RawFd},
        unix::net::UnixStream,
    },
    path::Path,
};

use ibvrs_core::{log, secure_env};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use crate::{
    context::Context,
    os::Growing,
    shared::{Segment, Traffic},
};

/// The counts of one endpoint, which stay when it has gone.
pub struct Meter(Segment);

impl Meter {
    /// Lists the sockets of the jobs that a process is part of, as `PATH` does folders.
    pub const VARIABLE: &str = "IBVRS_TRAFFIC";

    /// Takes what an endpoint has sent on a connection to such a socket.
    #[allow(unsafe_code)]
    pub fn receive(endpoint: &UnixStream) -> Option<Self> {
        let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
        let (mut data, flags) = ([IoSliceMut::new(&mut byte)], MsgFlags::MSG_CMSG_CLOEXEC);
        let message =
            recvmsg::<()>(endpoint.as_raw_fd(), &mut data, Some(&mut space), flags).ok()?;
        let ControlMessageOwned::ScmRights(files) = message.cmsgs().ok()?.next()? else {
            return None;
        };
        // SAFETY: the descriptor has just arrived, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(*files.first()?) };
        let memory = Growing::new(file.as_fd()).ok()?.into();
        Segment::new(memory, Box::new(move |memory| _ = memory.cover(file.as_fd()))).map(Self)
    }

    /// Whether the device is still open.
    pub fn is_running(&self) -> bool {
        self.0.liveness.is_alive()
    }

    /// What it has sent and received so far.
    pub fn traffic(&self) -> Traffic {
        self.0.traffic()
    }
}

/// Has the jobs that this process is part of count an endpoint.
pub fn announce(context: &Context) {
    let send = |socket: &Path| -> io::Result<()> {
        let segment = context.endpoint.fabric().file(&context.endpoint.slot().to_string());
        let (segment, job) =
            (File::options().read(true).write(true).open(segment)?, UnixStream::connect(socket)?);
        let rights = [ControlMessage::ScmRights(&[segment.as_raw_fd()])];
        sendmsg::<()>(
            job.as_raw_fd(),
            &[IoSlice::new(&[0])],
            &rights,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        Ok(())
    };
    let sockets = secure_env(Meter::VARIABLE).filter(|list| !list.is_empty());
    for socket in sockets.iter().flat_map(env::split_paths) {
        if let Err(error) = send(&socket) {
            log::warn(format_args!(
                "--require-traffic misses this process: {}: {error}",
                socket.display()
            ));
        }
    }
}
