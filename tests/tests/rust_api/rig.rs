//! Two ends that are connected to each other.

use std::fmt::Display;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libibverbs_rs::service::{Connected, Service};
use libibverbs_rs::shm::Fabric;
use libibverbs_rs::*;
use nix::poll::{PollFd, PollFlags, poll};

/// Names a device to use in place of a private fabric.
pub const DEVICE_VARIABLE: &str = "IBVRS_TESTS_DEVICE";
pub const PATIENCE: Duration = Duration::from_secs(20);
pub const DEPTH: u32 = 16;
pub const BUFFERS: usize = 64;
pub const CAPACITY: u32 = 256;

pub fn everything() -> Access {
    Access::READ | Access::WRITE | Access::ATOMIC
}

/// Contexts that reach each other.
pub fn contexts<const N: usize>() -> [Context; N] {
    match std::env::var(DEVICE_VARIABLE) {
        Ok(name) => [(); N].map(|()| {
            let context = Discovery::new().open_named(&name).unwrap();
            let hosted = std::env::var("IBVRS_PROVIDERS").is_ok_and(|it| it == "hosted");
            assert_eq!(context.device().is_hosted(), hosted);
            context
        }),
        Err(_) => {
            let fabric = Fabric::private().unwrap();
            [(); N].map(|()| fabric.open().unwrap())
        }
    }
}

/// Memory whose owner can be seen to be alive.
struct Watched(Vec<u8>, #[expect(dead_code, reason = "its count is the sign")] Arc<()>);

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl AsRef<[u8]> for Watched {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn watched_source(pd: &ProtectionDomain, bytes: &[u8], sign: &Arc<()>) -> SharedRegion {
    pd.register_shared(Watched(bytes.into(), sign.clone()), Access::READ).unwrap()
}

pub fn watched(pd: &ProtectionDomain, sign: &Arc<()>) -> Region {
    pd.register(Watched(vec![0; 64], sign.clone())).unwrap()
}

pub struct End<T = Rc> {
    pub qp: QueuePair<T>,
    pub cq: CompletionQueue,
    pub pool: Pool,
    pub pd: ProtectionDomain,
}

impl<T: Service> End<T> {
    pub fn new(context: &Context) -> Self {
        Self::with(context, |builder| builder)
    }

    pub fn with(context: &Context, adjust: impl FnOnce(QpBuilder<T>) -> QpBuilder<T>) -> Self {
        let (pd, cq) = (context.create_pd().unwrap(), context.create_cq(128).unwrap());
        let qp = adjust(pd.qp_builder(&cq).pieces(2)).build().unwrap();
        Self { qp, cq, pool: pd.pool(BUFFERS, CAPACITY).unwrap(), pd }
    }

    pub fn take(&self) -> Buffer {
        self.pool.take().unwrap()
    }

    pub fn holding(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.take();
        buffer.assign(bytes);
        buffer
    }

    pub fn expose(&self, length: usize, access: Access) -> ExposedRegion {
        self.pd.allocate(length).unwrap().expose(access).unwrap()
    }

    #[track_caller]
    pub fn next(&mut self) -> Completion {
        next(&mut self.cq)
    }
}

impl<T: Connected> End<T> {
    pub fn connected(self, other: Self) -> (Self, Self) {
        self.qp.connect(&other.qp.endpoint()).unwrap();
        other.qp.connect(&self.qp.endpoint()).unwrap();
        (self, other)
    }

    /// Posts a request, and returns how it ended.
    #[track_caller]
    pub fn execute(&mut self, request: Request<T, impl data::Owned>) -> Completion {
        self.qp.post(request).unwrap();
        self.next()
    }
}

/// A new end on `context`, which is connected to `qp`.
pub fn peer_of(qp: &QueuePair<Rc>, context: &Context) -> End {
    let peer = End::<Rc>::new(context);
    qp.connect(&peer.qp.endpoint()).and_then(|()| peer.qp.connect(&qp.endpoint())).unwrap();
    peer
}

pub fn pair() -> (End, End) {
    let [a, b] = contexts().map(|context| End::new(&context));
    a.connected(b)
}

/// A pair on a fabric whose faults the test controls.
pub fn faulty_pair() -> (Fabric, End, End) {
    let fabric = Fabric::private().unwrap();
    let [a, b] = [(); 2].map(|()| End::new(&fabric.open().unwrap()));
    let (a, b) = a.connected(b);
    (fabric, a, b)
}

#[track_caller]
pub fn next(cq: &mut CompletionQueue) -> Completion {
    cq.wait_timeout(PATIENCE).unwrap().expect("a completion")
}

/// Waits for this event, and passes over others.
#[track_caller]
pub fn await_event(context: &Context, event: Event) {
    let start = Instant::now();
    while context.try_next_event().unwrap() != Some(event) {
        assert!(start.elapsed() < PATIENCE, "no {event:?}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub fn assert_says<T, E: Display>(result: Result<T, E>, words: &str) -> E {
    let error = result.err().expect("a failure");
    assert!(error.to_string().contains(words), "{error}");
    error
}

pub fn is_readable_within(fd: impl AsFd, milliseconds: u16) -> bool {
    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], milliseconds) == Ok(1)
}
