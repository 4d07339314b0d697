//! One reliable connection, made through the C interface of `libibverbs.so.1`.
//!
//! All of the demo's `unsafe` is here. It rests on three facts: the library implements
//! `<infiniband/verbs.h>`; an [`Endpoint`] destroys its objects children first and frees their
//! memory last; and that memory is atomic words, which the device may change at any time.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Context, Result, bail, ensure};
use ibvrs_abi::verbs::*;
use ibvrs_bindings::{DataOps, Owned, Symbols, done};
use serde::{Deserialize, Serialize};

const PORT: u8 = 1;
const ACCESS: ibv_access_flags = IBV_ACCESS_LOCAL_WRITE
    .union(IBV_ACCESS_REMOTE_WRITE)
    .union(IBV_ACCESS_REMOTE_READ)
    .union(IBV_ACCESS_REMOTE_ATOMIC);

/// What a peer needs to connect to an endpoint and to reach its memory.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Address {
    lid: u16,
    qp_num: u32,
    memory: u64,
    rkey: u32,
}

/// A work request. Each index is that of a word in the peer's memory.
#[derive(Clone, Copy)]
pub enum Operation {
    Send,
    Write {
        to: usize,
    },
    Read {
        from: usize,
    },
    /// Adds one, and fetches the value from before.
    Increment {
        at: usize,
    },
}

/// An RC queue pair with its registered memory, which is addressed in words.
pub struct Endpoint {
    // Fields are dropped in this order.
    qp: Owned<ibv_qp>,
    send_cq: Owned<ibv_cq>,
    recv_cq: Owned<ibv_cq>,
    _mr: Owned<ibv_mr>,
    _pd: Owned<ibv_pd>,
    _context: Owned<ibv_context>,
    memory: Vec<AtomicU64>,
    verbs: Symbols,

    ops: DataOps,
    lkey: u32,
    address: Address,
    peer: Address,
}

impl Endpoint {
    /// Opens `device`, registers `words` of ordinary memory, and creates queues of `depth`.
    pub fn open(device: &str, words: usize, depth: u32) -> Result<Self> {
        // `Fabric::start` has the loader find our library, and rdma-core's would not list shm0.
        let verbs = Symbols::load(None)?;
        let memory: Vec<_> = (0..words).map(|_| AtomicU64::new(0)).collect();
        let (start, length) = (memory.as_ptr().cast_mut().cast(), size_of_val(memory.as_slice()));
        let list = verbs.device_list().context("cannot list the devices")?;
        let device = list.find(device).with_context(|| format!("there is no device {device}"))?;

        // SAFETY: each call gets live objects and local structs. Each object is dropped before
        // those it is made from: as a local variable on failure, and as a field otherwise.
        unsafe {
            let context = (verbs.ibv_open_device)(device.as_ptr());
            let context = Owned::new(context, verbs.ibv_close_device, (), "open the device")?;
            let mut port = ibv_port_attr::default();
            done((verbs.ibv_query_port)(context.as_ptr(), PORT, &mut port), "query the port")?;
            let pd = (verbs.ibv_alloc_pd)(context.as_ptr());
            let pd = Owned::new(pd, verbs.ibv_dealloc_pd, (), "allocate a PD")?;
            let mr = (verbs.ibv_reg_mr)(pd.as_ptr(), start, length, ACCESS);
            let mr = Owned::new(mr, verbs.ibv_dereg_mr, (), "register memory")?;
            let create_cq = || {
                let (user_data, channel) = (ptr::null_mut(), ptr::null_mut());
                let cq =
                    (verbs.ibv_create_cq)(context.as_ptr(), depth as c_int, user_data, channel, 0);
                Owned::new(cq, verbs.ibv_destroy_cq, (), "create a CQ")
            };
            let (send_cq, recv_cq) = (create_cq()?, create_cq()?);
            let mut attr = ibv_qp_init_attr {
                send_cq: send_cq.as_ptr(),
                recv_cq: recv_cq.as_ptr(),
                cap: ibv_qp_cap {
                    max_send_wr: depth,
                    max_recv_wr: depth,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: IBV_QPT_RC,
                sq_sig_all: 1,
                ..Default::default()
            };
            let qp = (verbs.ibv_create_qp)(pd.as_ptr(), &mut attr);
            let qp = Owned::new(qp, verbs.ibv_destroy_qp, (), "create a QP")?;

            let (ibv_mr { lkey, rkey, .. }, qp_num) = (*mr.as_ptr(), (*qp.as_ptr()).qp_num);
            Ok(Self {
                ops: DataOps::of(&(*context.as_ptr()).ops)?,
                lkey,
                address: Address { lid: port.lid, qp_num, memory: start as u64, rkey },
                peer: Address::default(),
                qp,
                send_cq,
                recv_cq,
                _mr: mr,
                _pd: pd,
                _context: context,
                memory,
                verbs,
            })
        }
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn memory(&self) -> &[AtomicU64] {
        &self.memory
    }

    /// Takes the queue pair from RESET to RTS.
    pub fn connect(&mut self, peer: Address) -> Result<()> {
        self.peer = peer;
        let mut attr = ibv_qp_attr {
            port_num: PORT,
            qp_access_flags: ACCESS,
            ah_attr: ibv_ah_attr { dlid: peer.lid, port_num: PORT, ..Default::default() },
            path_mtu: IBV_MTU_4096,
            dest_qp_num: peer.qp_num,
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            min_rnr_timer: 12,
            timeout: 14,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        for (state, mask) in [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_RTR, path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            (IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
        ] {
            attr.qp_state = state;
            let mask = mask | IBV_QP_STATE;
            // SAFETY: the queue pair is live.
            let errno = unsafe { (self.verbs.ibv_modify_qp)(self.qp.as_ptr(), &mut attr, mask) };
            done(errno, "change the QP's state")?;
        }
        Ok(())
    }

    /// Posts an operation whose source or destination is the `local` words.
    pub fn post(&self, operation: Operation, local: Range<usize>) -> Result<()> {
        let Address { memory, rkey, .. } = self.peer;
        let remote = |index| memory + (index * size_of::<u64>()) as u64;
        let rdma = |index| ibv_send_rdma { remote_addr: remote(index), rkey };
        let mut sge = self.sge(local);
        let mut wr = ibv_send_wr { sg_list: &mut sge, num_sge: 1, ..Default::default() };
        match operation {
            Operation::Send => wr.opcode = IBV_WR_SEND,
            Operation::Write { to } => (wr.opcode, wr.wr.rdma) = (IBV_WR_RDMA_WRITE, rdma(to)),
            Operation::Read { from } => (wr.opcode, wr.wr.rdma) = (IBV_WR_RDMA_READ, rdma(from)),
            Operation::Increment { at } => {
                wr.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
                wr.wr.atomic =
                    ibv_send_atomic { remote_addr: remote(at), compare_add: 1, swap: 0, rkey };
            }
        }
        // SAFETY: the request is read during the call, and its memory outlives the queue pair.
        let errno =
            unsafe { (self.ops.post_send)(self.qp.as_ptr(), &mut wr, &mut ptr::null_mut()) };
        Ok(done(errno, "post a send")?)
    }

    /// Posts an operation and waits for its completion.
    pub fn execute(&self, operation: Operation, local: Range<usize>) -> Result<()> {
        self.post(operation, local)?;
        self.await_sends(1)
    }

    pub fn post_receive(&self, local: Range<usize>) -> Result<()> {
        let mut sge = self.sge(local);
        let mut wr = ibv_recv_wr { sg_list: &mut sge, num_sge: 1, ..Default::default() };
        // SAFETY: as in `post`.
        let errno =
            unsafe { (self.ops.post_recv)(self.qp.as_ptr(), &mut wr, &mut ptr::null_mut()) };
        Ok(done(errno, "post a receive")?)
    }

    pub fn await_sends(&self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| spin("a completion", || self.poll(&self.send_cq)))
    }

    pub fn await_receives(&self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| spin("a message", || self.poll(&self.recv_cq)))
    }

    /// Waits for the peer to write an acceptable value to the word at `index`, and returns it.
    pub fn await_word(&self, index: usize, accept: impl Fn(u64) -> bool) -> Result<u64> {
        spin("a write", || Ok(Some(self.memory[index].load(Acquire)).filter(|&word| accept(word))))
    }

    fn poll(&self, cq: &Owned<ibv_cq>) -> Result<Option<()>> {
        let mut wc = ibv_wc::default();
        // SAFETY: the queue is live, and there is room for the one completion asked for.
        match unsafe { (self.ops.poll_cq)(cq.as_ptr(), 1, &mut wc) } {
            0 => Ok(None),
            1 if wc.status == IBV_WC_SUCCESS => Ok(Some(())),
            1 => bail!("a work request ended with {:?}", wc.status),
            error => bail!("ibv_poll_cq returned {error}"),
        }
    }

    fn sge(&self, words: Range<usize>) -> ibv_sge {
        let words = &self.memory[words];
        ibv_sge { addr: words.as_ptr() as u64, length: size_of_val(words) as u32, lkey: self.lkey }
    }
}

/// Polls until there is a result. It yields now and then, as the peer may need this very CPU.
fn spin<T>(awaited: &str, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    const PATIENCE: Duration = Duration::from_secs(10);
    let mut waiting_since = None;
    loop {
        for _ in 0..256 {
            match poll()? {
                Some(result) => return Ok(result),
                None => hint::spin_loop(),
            }
        }
        let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
        ensure!(waited < PATIENCE, "waited {PATIENCE:?} for {awaited}");
        thread::yield_now();
    }
}
