//! A listener's work, for either way of waiting.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    os::fd::AsFd,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use ibvrs_abi::{rdmacm::*, verbs::IBV_QPT_RC};
use ibvrs_cm::Address;

use crate::{
    ConnectRequest, Error, Options, Result,
    connection::Engine,
    id::{Id, private_data_of, removed},
    runtime::{Deadline, Runtime},
};

/// The kernel takes this for the most that it allows.
const BACKLOG: i32 = 0;

pub(crate) struct Acceptor<R: Runtime> {
    watch: R::Watch,
    turn: R::Turn,
    pub id: Id,
    options: Options,
    removed: AtomicBool,
}

impl<R: Runtime> Acceptor<R> {
    pub async fn bind(address: SocketAddr, options: &Options) -> Result<Self> {
        let listen = || {
            let id = Id::new(options.devices()?, RDMA_PS_TCP, IBV_QPT_RC)?;
            id.raw.bind(&Address::Ip(address))?;
            id.raw.listen(BACKLOG)?;
            let (watch, turn) = (id.watch::<R>()?, R::Turn::default());
            Ok(Self { watch, turn, id, options: options.clone(), removed: false.into() })
        };
        listen().map_err(Error::of("bind"))
    }

    pub async fn next_request(&self, deadline: Deadline) -> Result<ConnectRequest> {
        self.hear(deadline).await.map_err(Error::of("accept"))
    }

    async fn hear(&self, deadline: Deadline) -> ibvrs_core::Result<ConnectRequest> {
        let _turn = R::take(&self.turn, deadline).await?;
        while !self.removed.load(Relaxed) {
            match self.id.try_event()? {
                Some(event) if event.kind == RDMA_CM_EVENT_CONNECT_REQUEST => {
                    let (id, private_data) =
                        (self.id.adopt(&event)?, private_data_of(&event).into());
                    let (device, options) = (id.device()?, self.options.clone());
                    return Ok(ConnectRequest { id, device, private_data, options });
                }
                Some(event) => {
                    self.removed.store(event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL, Relaxed)
                }
                None => R::readable((self.id.as_fd(), &self.watch), None, deadline).await?,
            }
        }
        Err(removed())
    }

    /// Passes over the peers that have given up.
    pub async fn accept(&self, deadline: Deadline) -> Result<Engine<R>> {
        loop {
            match self.next_request(deadline).await?.open(&[]) {
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                outcome => return outcome,
            }
        }
    }
}
