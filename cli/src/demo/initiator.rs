//! The demo's active side, which holds the clock.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::protocol::{
    self, BLOCK_BYTES, BULK, Channel, INCOMING, LAST, OUTGOING, Request, WINDOW, blocks, expect,
    pattern, word,
};
use super::verbs::{Endpoint, Operation};

/// How long each figure is measured for.
const DURATION: Duration = Duration::from_millis(200);

/// A row of results.
#[derive(Serialize, Deserialize)]
pub struct Measurement {
    pub name: String,
    /// As in perftest: half a round trip for a send or write, a whole one for a read or atomic.
    pub microseconds: f64,
    pub mib_per_second: Option<f64>,
}

/// Connects to the target and measures each operation.
pub fn measure(mut channel: Channel) -> Result<Vec<Measurement>> {
    type Test = fn(&mut Initiator) -> Result<Duration>;
    let tests: [(&str, Test, Option<Test>); 4] = [
        ("send", Initiator::send_word, Some(Initiator::send_window)),
        ("RDMA write", Initiator::write_word, Some(Initiator::write_window)),
        ("RDMA read", Initiator::read_word, Some(Initiator::read_window)),
        ("fetch and add", Initiator::add_to_word, None),
    ];
    let mut initiator = Initiator { endpoint: channel.connect()?, channel, seed: 0 };
    let window_mib = (WINDOW * BLOCK_BYTES) as f64 / f64::from(1 << 20);

    let mut measurements = Vec::new();
    for (name, word, window) in tests {
        let mut time = |test: Test| test(&mut initiator).context(name);
        measurements.push(Measurement {
            name: name.to_owned(),
            microseconds: time(word)?.as_secs_f64() * 1e6,
            mib_per_second: window.map(time).transpose()?.map(|t| window_mib / t.as_secs_f64()),
        });
    }
    initiator.ask(Request::Finish)?;
    Ok(measurements)
}

/// Each test returns the median time to move one word or one window of blocks. The data is
/// prepared and checked while the clock stands still.
struct Initiator {
    endpoint: Endpoint,
    channel: Channel,
    seed: u64,
}

impl Initiator {
    fn send_word(&mut self) -> Result<Duration> {
        self.ask(Request::EchoSends)?;
        self.ping_pong(|endpoint, _| {
            endpoint.post_receive(word(INCOMING))?;
            timed(|| {
                endpoint.execute(Operation::Send, word(OUTGOING))?;
                endpoint.await_receives(1)
            })
        })
    }

    fn write_word(&mut self) -> Result<Duration> {
        self.ask(Request::EchoWrites)?;
        self.ping_pong(|endpoint, value| {
            timed(|| {
                endpoint.execute(Operation::Write { to: INCOMING }, word(OUTGOING))?;
                endpoint.await_word(INCOMING, |found| found == value).map(drop)
            })
        })
    }

    /// `round_trip` takes a value from our `OUTGOING` word to the target, and back to `INCOMING`.
    fn ping_pong(&self, round_trip: fn(&Endpoint, u64) -> Result<Duration>) -> Result<Duration> {
        let memory = self.endpoint.memory();
        memory[INCOMING].store(0, Relaxed);
        let exchange = |value| {
            memory[OUTGOING].store(value, Relaxed);
            let time = round_trip(&self.endpoint, value)?;
            expect(memory[INCOMING].load(Relaxed), value).map(|()| time)
        };
        let time = median(|round| exchange(round + 1))?;
        exchange(LAST)?;
        Ok(time / 2)
    }

    fn read_word(&mut self) -> Result<Duration> {
        let seed = self.fill_target()?;
        median(|round| {
            let from = round as usize % BULK.end;
            self.fetch(Operation::Read { from }, pattern(seed, from))
        })
    }

    fn add_to_word(&mut self) -> Result<Duration> {
        let at = BULK.end - 1;
        let first = pattern(self.fill_target()?, at);
        median(|round| self.fetch(Operation::Increment { at }, first.wrapping_add(round)))
    }

    fn fetch(&self, operation: Operation, wanted: u64) -> Result<Duration> {
        let time = timed(|| self.endpoint.execute(operation, word(INCOMING)))?;
        expect(self.endpoint.memory()[INCOMING].load(Relaxed), wanted).map(|()| time)
    }

    fn send_window(&mut self) -> Result<Duration> {
        median(|_| {
            let seed = self.fill_own();
            self.ask(Request::PostReceives)?;
            let time = self.move_window(|_| Operation::Send)?;
            self.ask(Request::AwaitReceives)?;
            self.ask(Request::Verify(seed)).map(|()| time)
        })
    }

    fn write_window(&mut self) -> Result<Duration> {
        median(|_| {
            let seed = self.fill_own();
            let time = self.move_window(|to| Operation::Write { to })?;
            self.ask(Request::Verify(seed)).map(|()| time)
        })
    }

    fn read_window(&mut self) -> Result<Duration> {
        median(|_| {
            let seed = self.fill_target()?;
            let time = self.move_window(|from| Operation::Read { from })?;
            protocol::verify(self.endpoint.memory(), seed).map(|()| time)
        })
    }

    /// Posts for each block the operation that its first index gives, and waits for them all.
    fn move_window(&self, operation: fn(usize) -> Operation) -> Result<Duration> {
        timed(|| {
            blocks().try_for_each(|block| self.endpoint.post(operation(block.start), block))?;
            self.endpoint.await_sends(WINDOW)
        })
    }

    /// Puts a new pattern in our memory and returns its seed.
    fn fill_own(&mut self) -> u64 {
        self.seed += 1;
        protocol::fill(self.endpoint.memory(), self.seed);
        self.seed
    }

    /// Has the target put a new pattern in its memory and returns its seed.
    fn fill_target(&mut self) -> Result<u64> {
        self.seed += 1;
        self.ask(Request::Fill(self.seed)).map(|()| self.seed)
    }

    fn ask(&mut self, request: Request) -> Result<()> {
        self.channel.send(&request)?;
        self.channel.receive()
    }
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

/// Calls `round` with 0, 1, 2 and so on for [`DURATION`], and returns the median of its times.
fn median(mut round: impl FnMut(u64) -> Result<Duration>) -> Result<Duration> {
    let end = Instant::now() + DURATION;
    let mut times = vec![round(0)?];
    while Instant::now() < end {
        times.push(round(times.len() as u64)?);
    }
    let middle = times.len() / 2;
    Ok(*times.select_nth_unstable(middle).1)
}
