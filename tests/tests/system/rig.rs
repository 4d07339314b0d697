//! A device with a region, and QPs that talk to each other through it.
//!
//! Every post and poll made here is checked to allocate nothing, but for [`Rig::succeed_allocating`].

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use ibvrs_abi::verbs::*;
use ibvrs_core::*;
use nix::poll::{PollFd, PollFlags, poll};

use crate::allocations::without_allocating;

pub const ACCESS: ibv_access_flags = IBV_ACCESS_LOCAL_WRITE
    .union(IBV_ACCESS_REMOTE_WRITE)
    .union(IBV_ACCESS_REMOTE_READ)
    .union(IBV_ACCESS_REMOTE_ATOMIC);
pub const CAP: ibv_qp_cap = ibv_qp_cap {
    max_send_wr: 63,
    max_recv_wr: 63,
    max_send_sge: 2,
    max_recv_sge: 2,
    max_inline_data: 64,
};
pub const QKEY: u32 = 0x1234;
/// The cookie of [`Rig::qp`]'s QPs. It needs all 64 bits.
pub const QP_COOKIE: Cookie = 0xfeed_0000_0000_0001;
pub const PATIENCE: Duration = Duration::from_secs(10);

pub type Qp<P> = Created<<P as Provider>::Qp, QpGrant>;

pub struct Rig<P: Provider> {
    pub device: P,
    pub pd: P::Pd,
    /// For the completions of sends.
    pub cq: P::Cq,
    pub region: Region,
    pub mr: P::Mr,
    pub keys: Keys,
    /// Word `n` starts as `n`. It is dropped after the device.
    memory: Box<[AtomicU64]>,
}

impl<P: Provider> Rig<P> {
    pub fn new(device: P) -> Self {
        let memory: Box<[_]> = (0..256).map(AtomicU64::new).collect();
        let (start, length) = (memory.as_ptr() as u64, size_of_val(&*memory) as u64);
        let mut region = Region { start, length, iova: start, access: ACCESS };
        region
            .access
            .set(IBV_ACCESS_MW_BIND, device.device().query_device().unwrap().orig_attr.max_mw > 0);
        let pd = device.alloc_pd().unwrap().object;
        // SAFETY: the memory is atomic, and outlives the device.
        let (mr, keys) = unsafe { device.reg_mr(&pd, &region) }.unwrap();
        let cq = device.create_cq(&cq_spec(256, None, 0)).unwrap().object;
        Self { device, pd, cq, region, mr, keys, memory }
    }

    pub fn cq(&self, entries: u32, channel: Option<&P::Channel>, cookie: Cookie) -> P::Cq {
        self.device.create_cq(&cq_spec(entries, channel, cookie)).unwrap().object
    }

    pub fn qp_spec<'a>(&'a self, recv_cq: &'a P::Cq) -> QpSpec<'a, P::Pd, P::Cq, P::Srq> {
        let (kind, pd, send_cq, cookie) = (IBV_QPT_RC, &self.pd, &self.cq, QP_COOKIE);
        QpSpec {
            kind,
            driver: Default::default(),
            operations: None,
            pd,
            send_cq,
            recv_cq,
            srq: None,
            cap: CAP,
            signal_all: true,
            cookie,
        }
    }

    /// A QP in RTS that is its own peer.
    pub fn qp(&self, spec: &QpSpec<'_, P::Pd, P::Cq, P::Srq>) -> Qp<P> {
        let qp = self.device.create_qp(spec).unwrap();
        self.connect(&qp.object, spec.kind, qp.granted.number);
        qp
    }

    /// Brings a QP to RTS, with the QP of that number on this port as its peer.
    pub fn connect(&self, qp: &P::Qp, kind: ibv_qp_type, peer: u32) {
        let (init, rtr, rts) = match kind {
            IBV_QPT_UD => (IBV_QP_QKEY, ibv_qp_attr_mask::empty(), IBV_QP_SQ_PSN),
            _ => (
                IBV_QP_ACCESS_FLAGS,
                (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
                    | (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
                (IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
                    | (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY),
            ),
        };
        let init = init | IBV_QP_PORT | IBV_QP_PKEY_INDEX;
        let all = ibv_qp_attr {
            port_num: 1,
            qkey: QKEY,
            qp_access_flags: ACCESS,
            ah_attr: self.own_address(),
            path_mtu: IBV_MTU_1024,
            dest_qp_num: peer,
            max_dest_rd_atomic: 4,
            max_rd_atomic: 4,
            min_rnr_timer: 12,
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        for (qp_state, mask) in [(IBV_QPS_INIT, init), (IBV_QPS_RTR, rtr), (IBV_QPS_RTS, rts)] {
            let mask = mask | IBV_QP_STATE;
            let attr = rules::merge_attributes(ibv_qp_attr::default(), &all, mask);
            self.device.modify_qp(qp, &ibv_qp_attr { qp_state, ..attr }, mask).unwrap();
        }
    }

    /// An RC QP, and the CQ of its receives.
    pub fn looped(&self) -> (P::Qp, P::Cq) {
        let cq = self.cq(256, None, 0);
        (self.qp(&self.qp_spec(&cq)).object, cq)
    }

    pub fn own_address(&self) -> ibv_ah_attr {
        let port = self.device.device().query_port(1).unwrap();
        let mut address = ibv_ah_attr { dlid: port.lid, port_num: 1, ..Default::default() };
        if port.link_layer == IBV_LINK_LAYER_ETHERNET {
            let dgid = self.device.device().query_gid(1, 1).unwrap().unwrap().gid;
            let grh = ibv_global_route { dgid, sgid_index: 1, hop_limit: 1, ..Default::default() };
            (address.is_global, address.grh) = (1, grh);
        }
        address
    }

    pub fn word(&self, index: usize) -> u64 {
        self.memory[index].load(SeqCst)
    }

    pub fn sge(&self, words: Range<usize>) -> ibv_sge {
        let words = &self.memory[words];
        let (addr, length) = (words.as_ptr() as u64, size_of_val(words) as u32);
        ibv_sge { addr, length, lkey: self.keys.lkey }
    }

    pub fn remote(&self, word: usize) -> Target<'static, P::Ah> {
        Target::Memory { address: self.sge(word..word).addr, rkey: self.keys.rkey }
    }

    /// Posts the requests as one batch, which allocates nothing.
    pub fn send(&self, qp: &P::Qp, requests: &[SendRequest<'_, P::Ah>]) {
        without_allocating(|| self.send_to_raise_an_event(qp, requests));
    }

    /// Queueing the event may allocate.
    pub fn send_to_raise_an_event(&self, qp: &P::Qp, requests: &[SendRequest<'_, P::Ah>]) {
        let mut batch = self.device.begin_sends(qp);
        // SAFETY: requests name only the rig's memory.
        requests.iter().for_each(|request| unsafe { batch.push(request) }.unwrap());
        batch.commit().unwrap();
    }

    /// Posts one request, and returns how it ended.
    pub fn execute(&self, qp: &P::Qp, request: SendRequest<'_, P::Ah>) -> ibv_wc_status {
        self.send(qp, &[request]);
        self.completions::<1>(&self.cq)[0].status
    }

    /// Carries out a request for which shm0 allocates: one on a window, or a QP's first to a UD QP
    /// or to an SRQ. Only XRC looks at the number `srq`.
    #[track_caller]
    pub fn succeed_allocating(&self, qp: &P::Qp, srq: u32, request: SendRequest<'_, P::Ah>) {
        let mut batch = self.device.begin_sends(qp);
        batch.aim_at_srq(srq);
        // SAFETY: requests name only the rig's memory.
        unsafe { batch.push(&request) }.unwrap();
        batch.commit().unwrap();
        assert_eq!(self.completions::<1>(&self.cq)[0].status, IBV_WC_SUCCESS);
    }

    /// Posts a receive for each range of words, with its start as its id.
    pub fn receive_into(
        &self,
        mut batch: P::Recvs<'_>,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) {
        without_allocating(|| {
            for range in ranges {
                // SAFETY: it is the rig's memory.
                unsafe { batch.push(range.start as u64, &[self.sge(range)]) }.unwrap();
            }
            batch.commit().unwrap();
        });
    }

    pub fn receive(&self, qp: &P::Qp, ranges: impl IntoIterator<Item = Range<usize>>) {
        self.receive_into(without_allocating(|| self.device.begin_recvs(qp).unwrap()), ranges);
    }

    /// Why the QP takes no receive. A provider may say so when a batch begins, or at its first push.
    pub fn refused_receive(&self, qp: &P::Qp) -> WorkError {
        // SAFETY: the receive names no memory.
        self.device.begin_recvs(qp).and_then(|mut batch| unsafe { batch.push(0, &[]) }).unwrap_err()
    }

    /// Waits for `N` completions.
    #[track_caller]
    pub fn completions<const N: usize>(&self, cq: &P::Cq) -> [ibv_wc; N] {
        let (mut room, mut count, start) = ([MaybeUninit::uninit(); N], 0, Instant::now());
        while count < N {
            count += without_allocating(|| self.device.poll_cq(cq, &mut room[count..]).unwrap());
            assert!(start.elapsed() < PATIENCE, "{count} of {N} completions");
            std::thread::yield_now();
        }
        // SAFETY: the polls have filled them all.
        room.map(|wc| unsafe { wc.assume_init() })
    }

    pub fn next_async_event(&self) -> AsyncEvent {
        await_readable(self.device.device().async_fd());
        self.device.device().async_event().unwrap()
    }
}

pub fn cq_spec<C>(entries: u32, channel: Option<&C>, cookie: Cookie) -> CqSpec<'_, C> {
    CqSpec { entries, channel, vector: 0, options: Default::default(), cookie }
}

pub fn request<'a, Ah>(
    opcode: ibv_wr_opcode,
    target: Target<'a, Ah>,
    sges: &'a [ibv_sge],
) -> SendRequest<'a, Ah> {
    SendRequest {
        id: opcode.0.into(),
        opcode,
        flags: IBV_SEND_SIGNALED,
        immediate: 0,
        target,
        sges,
    }
}

#[track_caller]
pub fn await_readable(fd: impl AsFd) {
    let mut fds = [PollFd::new(fd.as_fd(), PollFlags::POLLIN)];
    assert_eq!(poll(&mut fds, PATIENCE.as_millis() as u16), Ok(1), "no event");
}

/// The errno of a call, if it failed.
pub fn errno<T>(result: Result<T>) -> Option<Errno> {
    result.err().map(|error| error.errno())
}

#[track_caller]
pub fn assert_explained<T>(result: Result<T>, cause: &str) {
    let error = result.err().expect("a failure");
    assert!(error.cause().contains(cause), "{error}");
}
