//! The two ways to post that `tests/bench/rust-api` compares, each with the memory that it needs.

use libibverbs_rs::{
    Buffer, Completion, CompletionQueue, ProtectionDomain, QueuePair, Rc, Region, Remote, Request,
    Result, data::Source, raw::Sge,
};

/// The length of each message.
pub const BYTES: usize = size_of::<u64>();
/// Each message has a cache line, as a pool gives it.
const STRIDE: usize = 64;

/// A way to post, with places for some messages. Each method panics if it fails.
///
/// A place is used by one request at a time, and the value outlives the QP.
pub trait Path: Sized {
    /// Registers that many places.
    fn new(pd: &ProtectionDomain, places: usize) -> Result<Self>;
    /// Posts a receive, with its place as its id.
    fn receive(&mut self, qp: &mut QueuePair<Rc>, place: usize);
    /// Posts a signalled send of what is in a place, with that as its id.
    fn send(&mut self, qp: &mut QueuePair<Rc>, place: usize);
    /// Posts a message that holds its own id: as a write if there is somewhere `to` write it.
    fn post_number(
        &mut self,
        qp: &mut QueuePair<Rc>,
        place: usize,
        id: u64,
        to: Option<Remote>,
        is_signalled: bool,
    );
    /// Polls for a completion, and frees the places of the unsignalled requests before it.
    fn poll(&mut self, cq: &mut CompletionQueue) -> Result<Option<Completion>>;
    /// Checks a completion, frees its place, and returns its id.
    fn finish(&mut self, completion: Completion) -> u64;
    /// Checks a receive, posts it again, and returns the number that it held.
    fn read_and_repost(&mut self, qp: &mut QueuePair<Rc>, completion: Completion) -> u64;
}

#[inline(always)]
fn request<D: Source>(data: D, id: u64, to: Option<Remote>, is_signalled: bool) -> Request<Rc, D> {
    let request = match to {
        Some(to) => Request::write(data, to),
        None => Request::send(data),
    };
    if is_signalled { request.id(id) } else { request.id(id).unsignalled() }
}

/// Safe posts. It has the buffers that are in no queue.
pub struct Owned(Vec<Buffer>);

impl Path for Owned {
    fn new(pd: &ProtectionDomain, places: usize) -> Result<Self> {
        let pool = pd.pool(places, BYTES as u32)?;
        Ok(Self(std::iter::from_fn(|| pool.take()).collect()))
    }

    #[inline(always)]
    fn receive(&mut self, qp: &mut QueuePair<Rc>, place: usize) {
        qp.receive(place as u64, self.0.pop().unwrap()).unwrap();
    }

    #[inline(always)]
    fn send(&mut self, qp: &mut QueuePair<Rc>, place: usize) {
        qp.post(Request::send(self.0.pop().unwrap()).id(place as u64)).unwrap();
    }

    #[inline(always)]
    fn post_number(
        &mut self,
        qp: &mut QueuePair<Rc>,
        _: usize,
        id: u64,
        to: Option<Remote>,
        is_signalled: bool,
    ) {
        let mut buffer = self.0.pop().unwrap();
        buffer.copy_from_slice(&id.to_ne_bytes());
        qp.post(request(buffer, id, to, is_signalled)).unwrap();
    }

    #[inline(always)]
    fn poll(&mut self, cq: &mut CompletionQueue) -> Result<Option<Completion>> {
        cq.poll_reclaiming(&mut self.0)
    }

    #[inline(always)]
    fn finish(&mut self, completion: Completion) -> u64 {
        let id = completion.id();
        self.0.push(completion.into_buffer().unwrap());
        id
    }

    #[inline(always)]
    fn read_and_repost(&mut self, qp: &mut QueuePair<Rc>, completion: Completion) -> u64 {
        let (id, buffer) = (completion.id(), completion.into_buffer().unwrap());
        let number = u64::from_ne_bytes(buffer[..].try_into().unwrap());
        qp.receive(id, buffer).unwrap();
        number
    }
}

/// Raw posts.
pub struct Raw {
    /// The bytes of each place, and their name for the device.
    places: Vec<(Region, Sge)>,
}

#[allow(unsafe_code)]
impl Path for Raw {
    fn new(pd: &ProtectionDomain, places: usize) -> Result<Self> {
        let mut region = pd.allocate(places * STRIDE)?;
        let last = |place| {
            let mut bytes = region.split_off(place * STRIDE);
            let piece = bytes.slice_mut(..BYTES).into();
            (bytes, piece)
        };
        Ok(Self { places: (0..places).rev().map(last).collect() })
    }

    #[inline(always)]
    fn receive(&mut self, qp: &mut QueuePair<Rc>, place: usize) {
        // SAFETY: the place outlives the QP, and is this request's until it completes.
        unsafe { qp.receive_raw(place as u64, &[self.places[place].1]) }.unwrap();
    }

    #[inline(always)]
    fn send(&mut self, qp: &mut QueuePair<Rc>, place: usize) {
        let pieces = [self.places[place].1];
        // SAFETY: as for a receive.
        unsafe { qp.post_raw(&Request::send(&pieces[..]).id(place as u64)) }.unwrap();
    }

    #[inline(always)]
    fn post_number(
        &mut self,
        qp: &mut QueuePair<Rc>,
        place: usize,
        id: u64,
        to: Option<Remote>,
        is_signalled: bool,
    ) {
        let (bytes, piece) = &mut self.places[place];
        bytes[..BYTES].copy_from_slice(&id.to_ne_bytes());
        // SAFETY: as for a receive.
        unsafe { qp.post_raw(&request(&[*piece][..], id, to, is_signalled)) }.unwrap();
    }

    #[inline(always)]
    fn poll(&mut self, cq: &mut CompletionQueue) -> Result<Option<Completion>> {
        cq.poll()
    }

    #[inline(always)]
    fn finish(&mut self, completion: Completion) -> u64 {
        completion.check().unwrap();
        completion.id()
    }

    #[inline(always)]
    fn read_and_repost(&mut self, qp: &mut QueuePair<Rc>, completion: Completion) -> u64 {
        let (length, place) = (completion.length(), self.finish(completion) as usize);
        let number = u64::from_ne_bytes(self.places[place].0[..length].try_into().unwrap());
        self.receive(qp, place);
        number
    }
}
