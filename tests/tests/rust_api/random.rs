//! Random programs in safe code, which drop, forget, panic, cancel and fail at any point.
//!
//! Whatever memory comes back to a program is filled with `OURS`, and watched from then on. So is memory that
//! the crate frees. No message holds that byte, so the device has touched what it no longer had if the byte is
//! gone from there, or turns up in a message.

use std::future::poll_fn;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use libibverbs_rs::*;
use tokio::runtime::Runtime;

use crate::rig::*;

const OURS: u8 = 0xee;
const SIZE: usize = 96;
const STEPS: usize = 250;
const MOMENT: Duration = Duration::from_micros(300);

type Graveyard = Arc<Mutex<Vec<Vec<u8>>>>;

/// Memory that goes to a graveyard in place of the allocator.
struct Mortal(Vec<u8>, Graveyard);

impl AsMut<[u8]> for Mortal {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Mortal {
    fn drop(&mut self) {
        self.0.fill(OURS);
        ibvrs_core::lock(&self.1).push(mem::take(&mut self.0));
    }
}

#[expect(clippy::large_enum_variant, reason = "there are few")]
enum Queues {
    Polled(QueuePair<Rc>, Option<CompletionQueue>),
    Dispatched(AsyncQueuePair<Rc>, Dispatcher),
    /// The QP is gone.
    Left(Option<CompletionQueue>),
}

struct Program {
    random: Rng,
    runtime: Runtime,
    pds: [ProtectionDomain; 2],
    /// Those of a connection are side by side, in the order of their domains.
    ends: Vec<Queues>,
    exposed: Vec<ExposedRegion>,
    /// Of either domain. Some have ended.
    remotes: [Vec<Remote>; 2],
    watched: Vec<Box<dyn AsRef<[u8]>>>,
    graveyard: Graveyard,
    successes: usize,
}

impl Program {
    fn region(&mut self, side: usize) -> Region {
        let bytes = vec![self.random.u8(..OURS); SIZE];
        self.pds[side].register(Mortal(bytes, self.graveyard.clone())).unwrap()
    }

    fn buffer(&mut self, side: usize) -> Buffer {
        self.region(side).into_buffers(SIZE as u32).next().unwrap()
    }

    /// Mostly a recent one, since a key that has ended fails its QP.
    fn remote(&mut self, side: usize) -> Remote {
        let all = &self.remotes[side];
        all[all.len() - 1 - self.random.usize(..all.len()) * usize::from(self.random.u8(..8) == 0)]
    }

    fn request(&mut self, side: usize) -> Request<Rc, Buffer> {
        let (buffer, remote) = (self.buffer(side), self.remote(1 - side));
        let request = match self.random.u8(..4) {
            0 => Request::send(buffer),
            1 => Request::write(buffer, remote),
            2 => Request::write(buffer, remote).immediate(0),
            _ => Request::read(buffer, remote),
        };
        if self.random.bool() { request } else { request.unsignalled() }
    }

    fn watch(&mut self, mut buffer: Buffer) {
        assert!(!buffer.contains(&OURS), "a message has come from memory that was ours again");
        buffer.clear();
        buffer.set_len(SIZE);
        buffer.fill(OURS);
        match self.random.u8(..8) {
            0 => mem::forget(buffer),
            1..4 => drop(buffer),
            _ => self.watched.push(Box::new(buffer)),
        }
    }

    fn watch_region(&mut self, mut region: Region) {
        assert!(!region.contains(&OURS), "a write has come from memory that was ours again");
        region.fill(OURS);
        self.watched.push(Box::new(region));
    }

    fn finish(&mut self, mut completion: Completion) {
        self.successes += usize::from(completion.failure().is_none());
        completion.take_buffer().into_iter().for_each(|buffer| self.watch(buffer));
    }

    fn connect(&mut self) {
        let [a, b] = self.pds.each_ref().map(|pd| {
            let cq = pd.context().create_cq(16).unwrap();
            // A peer that has gone is noticed soon.
            let path = PathOptions::new().timeout(Duration::from_millis(4)).retries(1);
            (
                pd.qp_builder::<Rc>(&cq)
                    .send_depth(8)
                    .receive_depth(4)
                    .pieces(2)
                    .path(path)
                    .build()
                    .unwrap(),
                cq,
            )
        });
        a.0.connect(&b.0.endpoint()).and_then(|()| b.0.connect(&a.0.endpoint())).unwrap();
        for (qp, cq) in [a, b] {
            let _inside = self.runtime.enter();
            self.ends.push(match self.random.u8(..3) {
                0 => {
                    let dispatcher = Dispatcher::spawn(cq).unwrap();
                    Queues::Dispatched(dispatcher.adopt(qp).unwrap(), dispatcher)
                }
                _ => Queues::Polled(qp, Some(cq)),
            });
        }
    }

    fn expose(&mut self, side: usize) {
        let exposed = self.region(side).expose(everything()).unwrap();
        self.remotes[side].push(exposed.remote());
        self.exposed.push(exposed);
    }

    fn withdraw(&mut self) {
        let exposed = self.exposed.remove(0);
        match self.random.u8(..5) {
            0 => mem::forget(exposed),
            1 => drop(exposed),
            _ => self.watch_region(exposed.revoke().unwrap()),
        }
    }

    fn post(&mut self, side: usize, qp: &mut QueuePair<Rc>) {
        let refused = match self.random.u8(..6) {
            0 | 1 => qp.receive(0, self.buffer(side)).err().map(Refused::into_inner),
            2 => qp.post(self.request(side)).err().map(Refused::into_inner),
            3 => {
                let mut batch = Vec::from_iter((0..3).map(|_| self.request(side)));
                let _ = qp.post_all(&mut batch);
                batch.pop().map(Request::into_data)
            }
            4 => {
                let parts = [(); 2].map(|()| self.region(side).freeze().part(..SIZE / 2));
                qp.post(Request::send(&parts[..]).unsignalled()).ok().and(None)
            }
            _ => qp.post(Request::send(self.buffer(1 - side))).err().map(Refused::into_inner),
        };
        refused.into_iter().for_each(|buffer| self.watch(buffer));
    }

    fn poll(&mut self, cq: &mut CompletionQueue) {
        let mut spare = Vec::new();
        while let Some(completion) =
            if self.random.bool() { cq.poll() } else { cq.poll_reclaiming(&mut spare) }.unwrap()
        {
            self.finish(completion);
        }
        spare.into_iter().for_each(|buffer| self.watch(buffer));
    }

    fn lend(&mut self, side: usize, qp: &mut QueuePair<Rc>, cq: &mut CompletionQueue) {
        let (mut inbox, mut plain) = (self.region(side), vec![0; SIZE]);
        let (remote, pd) = (self.remote(1 - side), &self.pds[side]);
        let [receives, ending] = [4, 8].map(|ways| self.random.u8(..ways));
        let run = || {
            cq.scope(|scope| {
                let (front, back) = scope.register_mut(pd, &mut plain)?.split_at(SIZE / 2);
                let mut batch = vec![Request::read(front, remote), Request::write(back, remote)];
                scope.post_all(qp, &mut batch)?;
                if receives == 0 {
                    scope.receive(qp, 0, inbox.slice_mut(..))?;
                }
                match ending {
                    0 => resume_unwind(Box::new(())),
                    1 => Err(Error::custom("body", 1, "it gives up")),
                    _ => std::iter::from_fn(|| scope.wait_timeout(4 * MOMENT).transpose())
                        .try_for_each(|completion| completion?.check()),
                }
            })
        };
        self.successes += usize::from(matches!(catch_unwind(AssertUnwindSafe(run)), Ok(Ok(()))));
        self.watch_region(inbox);
        plain.fill(OURS);
        self.watched.push(Box::new(plain));
    }

    fn await_briefly(&mut self, side: usize, qp: &AsyncQueuePair<Rc>, dispatcher: &Dispatcher) {
        let (mut own, mut other) =
            (Box::pin(qp.post(self.request(side))), Box::pin(dispatcher.next()));
        let mut polls = self.random.u8(..6);
        let outcome = self.runtime.block_on(poll_fn(|task| {
            if let Poll::Ready(done) = own.as_mut().poll(task) {
                return Poll::Ready(done.ok());
            } else if let Poll::Ready(done) = other.as_mut().poll(task) {
                return Poll::Ready(done.ok());
            } else if polls == 0 {
                return Poll::Ready(None);
            }
            polls -= 1;
            // This lets the dispatcher run.
            let _ = std::pin::pin!(tokio::task::yield_now()).poll(task);
            Poll::Pending
        }));
        if self.random.u8(..16) == 0 {
            mem::forget(own);
        }
        outcome.into_iter().for_each(|completion| self.finish(completion));
    }

    fn act(&mut self, side: usize, end: Queues) -> Queues {
        match (end, self.random.u8(..100)) {
            (Queues::Polled(qp, cq), 0) => (drop(qp), Queues::Left(cq)).1,
            (Queues::Polled(qp, cq), 1) if self.random.bool() => {
                (mem::forget(qp), Queues::Left(cq)).1
            }
            (Queues::Polled(qp, cq), 1) => (mem::forget(cq), Queues::Polled(qp, None)).1,
            (Queues::Polled(qp, _), 2) => Queues::Polled(qp, None),
            (Queues::Polled(mut qp, mut cq), choice) => {
                match (choice, &mut cq) {
                    (3, _) => qp.shutdown().unwrap(),
                    (4..12, Some(cq)) => self.lend(side, &mut qp, cq),
                    (12..40, Some(cq)) => self.poll(cq),
                    _ => self.post(side, &mut qp),
                }
                Queues::Polled(qp, cq)
            }
            (Queues::Dispatched(..), 0 | 1) => Queues::Left(None),
            (Queues::Dispatched(qp, dispatcher), choice) => {
                match choice {
                    ..40 => self.post(side, &mut qp.lock()),
                    _ => self.await_briefly(side, &qp, &dispatcher),
                }
                Queues::Dispatched(qp, dispatcher)
            }
            (Queues::Left(Some(mut cq)), ..50) => (self.poll(&mut cq), Queues::Left(Some(cq))).1,
            (Queues::Left(_), _) => Queues::Left(None),
        }
    }

    fn step(&mut self) {
        match self.random.u8(..50) {
            0 | 1 => self.connect(),
            2 | 3 => (0..2).for_each(|side| self.expose(side)),
            4 | 5 if self.exposed.len() > 2 => self.withdraw(),
            6 => std::thread::sleep(MOMENT),
            _ => {
                // Older connections are mostly broken.
                let at = self.random.usize(self.ends.len().saturating_sub(4)..self.ends.len());
                let end = mem::replace(&mut self.ends[at], Queues::Left(None));
                self.ends[at] = self.act(at % 2, end);
            }
        }
    }

    fn check(&self) {
        let graveyard = self.graveyard.lock().unwrap();
        let mut all =
            self.watched.iter().map(|it| (**it).as_ref()).chain(graveyard.iter().map(|it| &it[..]));
        assert!(
            all.all(|bytes| bytes == [OURS; SIZE]),
            "the device has written memory that was ours again"
        );
    }
}

/// Returns how many requests have succeeded.
fn run(seed: u64, contexts: &[Context; 2]) -> usize {
    let mut program = Program {
        random: Rng::with_seed(seed),
        runtime: tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap(),
        pds: contexts.each_ref().map(|context| context.create_pd().unwrap()),
        ends: Vec::new(),
        exposed: Vec::new(),
        remotes: Default::default(),
        watched: Vec::new(),
        graveyard: Graveyard::default(),
        successes: 0,
    };
    program.connect();
    (0..2).for_each(|side| program.expose(side));
    for _ in 0..STEPS {
        program.step();
    }
    // Each end goes while its peer still pushes at it, and frees all that is waiting for a receive.
    while let Some(end) = program.ends.pop() {
        let side = program.ends.len() % 2;
        match end {
            Queues::Polled(mut qp, _) => (0..8).for_each(|_| program.post(side, &mut qp)),
            Queues::Dispatched(qp, _) => (0..8).for_each(|_| program.post(side, &mut qp.lock())),
            Queues::Left(_) => {}
        }
    }
    std::thread::sleep(4 * MOMENT);
    program.check();
    program.successes
}

/// `SEEDS=FIRST..END` takes others.
#[test]
fn no_byte_is_touched_that_the_program_owns_again() {
    let usual = if std::env::var(DEVICE_VARIABLE).is_ok() { "0..3" } else { "0..40" };
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| usual.into());
    let (first, end) = seeds.split_once("..").expect("FIRST..END");
    let (seeds, contexts) = (first.parse().unwrap()..end.parse().unwrap(), contexts());
    let successes: usize =
        seeds.clone().map(|seed: u64| (println!("seed {seed}"), run(seed, &contexts)).1).sum();
    assert!(successes > 5 * seeds.count(), "{successes}");
}
