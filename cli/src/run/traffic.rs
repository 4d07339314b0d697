//! `ibvrs run --require-traffic`: counting what the program and its descendants move.

use std::{
    env,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixListener,
    },
    path::Path,
    process::Command,
};

use anyhow::Result;
use ibvrs_shm::{Meter, Traffic};

use super::{
    say,
    supervisor::{Observer, listen},
};

pub struct Counter {
    listener: UnixListener,
    open: Vec<Meter>,
    closed: Traffic,
}

impl Counter {
    pub fn new(folder: &Path, command: &mut Command) -> Result<Self> {
        let socket = folder.join("traffic");
        let (listener, outer) =
            (listen(&socket)?, env::var_os(Meter::VARIABLE).filter(|list| !list.is_empty()));
        command.env(
            Meter::VARIABLE,
            env::join_paths(outer.iter().flat_map(env::split_paths).chain([socket]))?,
        );
        Ok(Self { listener, open: Vec::new(), closed: Traffic::default() })
    }
}

impl Observer for Counter {
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.listener.as_fd())
    }

    /// Devices that have been closed are let go, since their files hold memory.
    fn attend(&mut self) {
        for meter in self.open.extract_if(.., |meter| !meter.is_running()) {
            self.closed = self.closed + meter.traffic();
        }
        self.open.extend(
            self.listener.incoming().map_while(Result::ok).filter_map(|it| Meter::receive(&it)),
        );
    }

    fn finish(self: Box<Self>) -> bool {
        let Traffic { sent, sent_bytes, received, received_bytes } =
            self.open.iter().fold(self.closed, |sum, meter| sum + meter.traffic());
        say(format_args!(
            "over RDMA the job sent {sent_bytes} bytes in {sent} messages, and received {received_bytes} bytes in {received} messages"
        ));
        let has_traffic = sent_bytes != 0 || received_bytes != 0;
        if !has_traffic {
            say("--require-traffic: the job moved no byte over RDMA");
        }
        has_traffic
    }
}
