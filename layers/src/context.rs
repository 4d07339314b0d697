//! An open device: what is recorded when its objects are made, changed and destroyed.

use std::{
    hash::{BuildHasher, Hash},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Result, generation, lock};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{
    CompletionQueue, Mode, Queue,
    board::{AhRecord, Board, CqRecord, Key, QueueRecord, Record, SRQ},
    finding::{Finding, Id},
    now, objects,
    process::Process,
    shared::Shortcuts,
};

/// What a layer needs to know of a device.
#[derive(Clone)]
pub struct Device {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Equal for devices whose LIDs and GIDs mean the same.
    pub network: u64,
    /// Whether its provider is one in C, which gives no reason for refusing a post.
    pub is_hosted: bool,
    /// Whether keys can come from elsewhere than the ops table, as from `mlx5dv_create_mkey`.
    pub has_other_keys: bool,
}

/// What it needs to know of a port.
#[derive(Clone)]
pub struct Port {
    /// `None` where GIDs are the addresses.
    pub lid: Option<u16>,
    /// Its active MTU.
    pub mtu: ibv_mtu,
    /// Its GIDs with their indices.
    pub gids: Vec<(u32, ibv_gid)>,
}

/// A QP or an SRQ, as it was made. Objects are given by their addresses, and 0 is none.
#[derive(Default)]
#[allow(missing_docs, reason = "they are the fields of `ibv_qp` and `ibv_qp_init_attr`")]
pub struct QpShape {
    pub address: u64,
    /// `None` for an SRQ.
    pub qp: Option<(u32, ibv_qp_type)>,
    /// The PD's handle, which its parent domains share.
    pub pd: u32,
    pub send_cq: u64,
    pub recv_cq: u64,
    pub srq: u64,
    pub cap: ibv_qp_cap,
    pub sq_sig_all: bool,
}

/// The layers' part of an `ibv_context`.
pub struct Context {
    pub(crate) process: &'static Process,
    /// The process's, at hand.
    pub(crate) board: &'static Board,
    pub(crate) mode: Mode,
    generation: u32,
    pub(crate) number: u32,
    address: u64,
    device: Device,
    has_imports: AtomicBool,
    ports: Mutex<FxHashMap<u8, Port>>,
    queues: Shortcuts<QueueRecord>,
    cqs: Shortcuts<CqRecord>,
    pub(crate) keys: Shortcuts<Key>,
}

impl Context {
    /// Records the context at this address, which has just been opened.
    pub fn new(address: u64, device: Device) -> Result<Self> {
        let process = Process::get()?;
        let number = process.contexts.fetch_add(1, Relaxed) + 1;
        objects::made("ibv_context", address, number);
        Ok(Self::with(process, number, address, device))
    }

    /// For the watchdog, which may outlive the context that a record is of, and sets `number` to that one's.
    pub(crate) fn stand_in(process: &'static Process) -> Self {
        let device =
            Device { name: String::new(), network: 0, is_hosted: true, has_other_keys: true };
        Self::with(process, 0, 0, device)
    }

    fn with(process: &'static Process, number: u32, address: u64, device: Device) -> Self {
        let (board, mode, generation) = (&*process.board, process.mode, process.generation);
        let (has_imports, ports, queues, cqs, keys) = Default::default();
        Self {
            process,
            board,
            mode,
            generation,
            number,
            address,
            device,
            has_imports,
            ports,
            queues,
            cqs,
            keys,
        }
    }

    pub(crate) fn is_hosted(&self) -> bool {
        self.device.is_hosted
    }

    /// What was asked for.
    #[inline(always)]
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether this is a forked child of the process that opened it. Records may then only be read.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation != generation()
    }

    /// Reports that `call` is made in such a child.
    #[cold]
    pub fn report_fork(&self, call: &str) {
        let (device, parent) = (&self.device.name, self.process.pid);
        let message = format_args!(
            "{call} in a forked child uses {device}, which process {parent} opened before the fork"
        );
        Finding::new(Id::UseAfterFork, message).report();
    }

    /// Records any of its objects.
    pub fn made(&self, kind: objects::Kind, address: u64) {
        objects::made(kind, address, self.number);
        if kind == "ibv_mw" {
            self.board.header().has_windows.set(true);
        }
    }

    /// Records that it has a PD of another context, and so keys that are not known here.
    pub fn imported(&self) {
        self.has_imports.store(true, Relaxed);
    }

    pub(crate) fn knows_all_keys(&self) -> bool {
        !self.device.has_other_keys && !self.has_imports.load(Relaxed)
    }

    /// Ends the records of what is left in it. `ibv_close_device` is about to be called. A copy is returned
    /// too, to answer for the closed context.
    pub fn close(&self) -> (objects::Destruction, Self) {
        let destruction = objects::destroying(self.address);
        objects::report_leaks(Some(self.number));
        let is_own = |number: u32| number == self.number;
        for (index, record) in
            self.board.live::<QueueRecord>().filter(|it| is_own(it.1.context.get()))
        {
            Queue { context: self, index, record }.destroyed();
        }
        self.board
            .live::<Key>()
            .filter(|it| is_own(it.1.context.get()))
            .for_each(|it| self.retire_key(it.0));
        self.board
            .live::<CqRecord>()
            .filter(|it| is_own(it.1.context.get()))
            .for_each(|it| self.board.retire::<CqRecord>(it.0));
        self.board
            .live::<AhRecord>()
            .filter(|it| is_own(it.1.context.get()))
            .for_each(|it| self.board.retire::<AhRecord>(it.0));
        (destruction, Self::with(self.process, self.number, self.address, self.device.clone()))
    }

    /// The record that was made last for the object at this address, unless that is gone.
    fn live<T: Record>(&self, address: u64) -> Option<(u32, &'static T)> {
        self.board.find(address, |_: &T| true).filter(|(_, record)| record.entry().is_live())
    }

    /// As [`Board::find`], for a record of this context's.
    #[inline(always)]
    pub(crate) fn find<T: Record>(
        &self,
        shortcuts: &Shortcuts<T>,
        key: u64,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<(u32, &'static T)> {
        match shortcuts.get(key) {
            Some(found) if found.entry().key() == key && wanted(found) => {
                Some((found.entry().index(), found))
            }
            _ => self.board.search(key, &wanted),
        }
    }

    /// The QP with this number. A destroyed one is found too, if it is at the `address` given.
    #[inline(always)]
    pub fn qp(&self, number: u32, address: Option<u64>) -> Option<Queue<'_>> {
        let is_it = |it: &QueueRecord| {
            it.context.get() == self.number
                && address.is_none_or(|address| it.address.get() == address)
        };
        let (index, record) = self.find(&self.queues, number.into(), is_it)?;
        Some(Queue { context: self, index, record })
    }

    /// The SRQ at this address, even if it has been destroyed.
    #[inline(always)]
    pub fn srq(&self, address: u64) -> Option<Queue<'_>> {
        let (index, record) = self.find(&self.queues, address, |it| it.kind() == SRQ)?;
        Some(Queue { context: self, index, record })
    }

    /// Records a QP or an SRQ.
    pub fn add_queue(&self, shape: &QpShape) -> Option<Queue<'_>> {
        let QpShape { address, qp, pd, cap, .. } = *shape;
        let (key, kind) = qp.map_or((address, SRQ), |(number, kind)| (number.into(), kind));
        let cq = |address| self.live::<CqRecord>(address).map_or(0, |(index, _)| index + 1);
        let (send_cq, recv_cq) = (cq(shape.send_cq), cq(shape.recv_cq));
        let srq = self.live::<QueueRecord>(shape.srq).filter(|_| shape.srq != 0);
        let (index, record) = self.board.insert(key, |_, it: &QueueRecord| {
            it.address.set(address);
            it.context.set(self.number);
            it.device.set(&self.device.name);
            it.kind.set(kind.0);
            it.state.set(if kind == SRQ { IBV_QPS_RTS.0 } else { IBV_QPS_RESET.0 });
            it.reset_at.set(now());
            it.pd.set(pd);
            it.send_cq.set(send_cq);
            it.recv_cq.set(recv_cq);
            it.srq.set(srq.map_or(0, |(index, _)| index + 1));
            it.signals_all.set(shape.sq_sig_all);
            it.max_send_wr.set(cap.max_send_wr);
            it.max_recv_wr.set(cap.max_recv_wr);
            it.max_send_sge.set(cap.max_send_sge);
            it.max_recv_sge.set(cap.max_recv_sge);
            it.max_inline_data.set(cap.max_inline_data);
        })?;
        self.queues.set(key, record);
        let queue = Queue { context: self, index, record };
        if let Some((index, record)) = srq.filter(|_| self.mode.tracks) {
            Queue { context: self, index, record }.attach(recv_cq);
        }
        Some(queue)
    }

    /// The CQ at this address, even if it has been destroyed.
    #[inline(always)]
    pub fn cq(&self, address: u64) -> Option<CompletionQueue<'_>> {
        let (index, record) = self.find(&self.cqs, address, |_| true)?;
        Some(CompletionQueue { context: self, index, record })
    }

    /// Records a CQ. `cqe` is 0 if it cannot overrun, and `channel` has that one's address and descriptor.
    pub fn add_cq(
        &self,
        address: u64,
        cqe: u32,
        channel: Option<(u64, i32)>,
    ) -> Option<CompletionQueue<'_>> {
        let (index, record) = self.board.insert(address, |_, it: &CqRecord| {
            let (channel, fd) = channel.unwrap_or((0, -1));
            it.context.set(self.number);
            it.cqe.set(cqe);
            it.channel.set(channel);
            it.channel_fd.set(fd.cast_unsigned());
        })?;
        self.cqs.set(address, record);
        Some(CompletionQueue { context: self, index, record })
    }

    /// Records an address handle.
    pub fn add_ah(&self, address: u64, attr: &ibv_ah_attr, query: impl FnOnce(u8) -> Option<Port>) {
        if self.mode.explains {
            let destination = self
                .port(attr.port_num, None, query)
                .map_or(0, |port| self.destination(&port, attr));
            self.board.insert(address, |_, it: &AhRecord| {
                it.context.set(self.number);
                it.destination.set(destination);
            });
        }
    }

    /// As [`removing_region`](Self::removing_region).
    pub fn removing_ah(&self, address: u64) -> impl FnOnce() {
        let found = self.live::<AhRecord>(address);
        move || found.into_iter().for_each(|(index, _)| self.board.retire::<AhRecord>(index))
    }

    /// The port as it was when it was last asked about. It is asked again if it then lacked the GID that is `needed`.
    pub(crate) fn port(
        &self,
        number: u8,
        needed: Option<u8>,
        query: impl FnOnce(u8) -> Option<Port>,
    ) -> Option<Port> {
        let is_enough = |port: &Port| {
            needed.is_none_or(|index| port.gids.iter().any(|it| it.0 == u32::from(index)))
        };
        let known = lock(&self.ports).get(&number).cloned().filter(is_enough);
        known.or_else(|| {
            query(number).inspect(|port| _ = lock(&self.ports).insert(number, port.clone()))
        })
    }

    /// A digest of a LID or a GID, which is never 0.
    pub(crate) fn digest(&self, address: impl Hash) -> u64 {
        FxBuildHasher.hash_one((self.device.network, address)) | 1
    }

    pub(crate) fn destination(&self, port: &Port, attr: &ibv_ah_attr) -> u64 {
        port.lid.map_or_else(|| self.digest(attr.grh.dgid.raw), |_| self.digest(attr.dlid))
    }
}
