//! A device that moves nothing, checks each request, and completes what it is told to.

#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io::{Stdin, stdin},
    mem::MaybeUninit,
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, MutexGuard},
};

use ibvrs_abi::verbs::*;
use ibvrs_cm::{Ece, TransportKind, verbs::*};
use ibvrs_core::{Error, Result, lock};

use crate::verbs::*;

#[derive(Default)]
pub struct Queued {
    cap: ibv_qp_cap,
    regions: Vec<Range<usize>>,
    pub receives: VecDeque<(u64, ibv_sge)>,
    /// An entry stays taken until the completion of a later, signalled one has been polled.
    pub sends: VecDeque<Option<u64>>,
    pub completions: VecDeque<ibv_wc>,
    pub posted: usize,
}

impl Queued {
    fn check(&self, sge: &ibv_sge) {
        let (start, end) = (sge.addr as usize, sge.addr as usize + sge.length as usize);
        let inside = |region: &Range<usize>| region.start <= start && end <= region.end;
        assert!(
            sge.length == 0 || self.regions.iter().any(inside),
            "an SGE is outside the regions"
        );
    }

    /// Writes as the peer would, to a region of a connection that is still there.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.check(&ibv_sge { addr: address, length: bytes.len() as u32, lkey: 0 });
        let to = std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
        // SAFETY: the range is registered, which lets the device write to it.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }
}

#[derive(Clone)]
pub struct Mock(Arc<(DeviceAttributes, Mutex<Queued>, Stdin)>);

impl Mock {
    pub fn new(transport: ibv_transport_type) -> Self {
        let attributes = DeviceAttributes {
            transport,
            max_qp_wr: 1000,
            max_initiator_depth: 1,
            max_responder_resources: 1,
            is_kernels: true,
            ethernet: vec![false],
        };
        Self(Arc::new((attributes, Mutex::default(), stdin())))
    }

    pub fn queued(&self) -> MutexGuard<'_, Queued> {
        lock(&self.0.1)
    }
}

fn unused<T>() -> Result<T> {
    Err(Error::unsupported("anything but a stream's data path"))
}

impl Device for Mock {
    type Registry = ();

    fn transport_kind((): &()) -> Result<TransportKind> {
        unused()
    }

    fn find((): &(), _: DeviceKey) -> Result<Self> {
        unused()
    }

    fn attributes(&self) -> &DeviceAttributes {
        &self.0.0
    }

    fn set_removed(&self) {}
}

impl DataPath for Mock {
    type Queues = Self;
    type Region = Self;
    type AddressHandle = ();

    fn create_queues(&self, _: ibv_qp_type, cap: &mut ibv_qp_cap) -> Result<Self> {
        self.queued().cap = *cap;
        Ok(self.clone())
    }

    unsafe fn register(&self, start: *mut u8, length: usize, _: ibv_access_flags) -> Result<Self> {
        self.queued().regions.push(start.expose_provenance()..start.addr() + length);
        Ok(self.clone())
    }

    fn create_address(&self, _: u8, _: &ibv_sa_path_rec) -> Result<()> {
        unused()
    }
}

impl Region for Mock {
    fn lkey(&self) -> u32 {
        1
    }

    fn rkey(&self) -> u32 {
        1
    }
}

impl AsFd for Mock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.2.as_fd()
    }
}

impl Queues for Mock {
    type AddressHandle = ();

    fn qp(&self) -> impl QueuePair {
        self.clone()
    }

    fn send(&self, first: SendWr<'_, ()>, second: Option<SendWr<'_, ()>>) -> Result<()> {
        let mut queued = self.queued();
        for SendWr { id, payload, .. } in [first].into_iter().chain(second) {
            match payload {
                Payload::Inline(bytes) => {
                    assert!(bytes.len() <= queued.cap.max_inline_data as usize)
                }
                Payload::Registered(sges) => sges.iter().for_each(|sge| queued.check(sge)),
            }
            queued.sends.push_back(id);
            queued.posted += 1;
            assert!(
                queued.sends.len() <= queued.cap.max_send_wr as usize,
                "the send queue overflows"
            );
        }
        Ok(())
    }

    fn receive(&self, id: u64, into: ibv_sge) -> Result<()> {
        let mut queued = self.queued();
        queued.check(&into);
        queued.receives.push_back((id, into));
        assert!(
            queued.receives.len() <= queued.cap.max_recv_wr as usize,
            "the receive queue overflows"
        );
        Ok(())
    }

    fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>]) -> Result<&'a [ibv_wc]> {
        let mut queued = self.queued();
        let count = room.len().min(queued.completions.len());
        Ok(room[..count].write_copy_of_slice(&Vec::from_iter(queued.completions.drain(..count))))
    }

    fn arm(&self) -> Result<()> {
        unused()
    }

    fn take_event(&self) -> Result<()> {
        unused()
    }
}

impl QueuePair for Mock {
    fn number(&self) -> u32 {
        1
    }

    fn has_srq(&self) -> bool {
        false
    }

    fn modify(&self, _: &ibv_qp_attr, _: ibv_qp_attr_mask) -> Result<()> {
        unused()
    }

    fn ece(&self) -> Result<Ece> {
        unused()
    }

    fn set_ece(&self, _: Ece) -> Result<()> {
        unused()
    }

    fn attach(&self, _: &ibv_gid, _: u16) -> Result<()> {
        unused()
    }

    fn detach(&self, _: &ibv_gid, _: u16) -> Result<()> {
        unused()
    }
}
