//! Streams 8-byte messages between two members of a private shm0, and prints how many went in a
//! second. Each member is a pinned thread. A message is its own number, which the receiver checks.
//!
//!     rate owned|raw send|write SIGNAL_ONE_IN MESSAGES CPU CPU

use std::{
    error::Error,
    process,
    sync::{Barrier, atomic::Ordering::Acquire},
    thread,
    time::{Duration, Instant},
};

use ibvrs_bench::{Owned, Path, Raw};
use libibverbs_rs::{Access, CompletionQueue, QueuePair, Rc, Remote, shm::Fabric};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};

/// perftest's depths.
const SENDS: usize = 128;
const RECEIVES: usize = 512;

type Outcome<T> = Result<T, Box<dyn Error>>;

struct Stream {
    is_writes: bool,
    /// One request in so many is signalled. It is a power of two.
    period: u64,
    messages: u64,
    cpus: [usize; 2],
}

/// One member, on cache lines of its own.
#[repr(align(128))]
struct End<P> {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
    path: P,
}

impl<P: Path> End<P> {
    fn new(fabric: &Fabric, buffers: usize) -> Outcome<Self> {
        let context = fabric.open()?;
        let (pd, cq) = (context.create_pd()?, context.create_cq((SENDS + RECEIVES) as u32)?);
        let qp =
            pd.qp_builder(&cq).send_depth(SENDS as u32).receive_depth(RECEIVES as u32).build()?;
        Ok(Self { qp, cq, path: P::new(&pd, buffers)? })
    }

    /// Returns the time until the last request has completed.
    fn send(&mut self, stream: &Stream, to: Option<Remote>) -> Outcome<Duration> {
        let (start, mut posted, mut done) = (Instant::now(), 0, 0);
        while done < stream.messages {
            while posted < stream.messages.min(done + SENDS as u64) {
                let (place, id) = (posted as usize % SENDS, posted);
                let is_signalled = (id + 1) & (stream.period - 1) == 0;
                self.path.post_number(&mut self.qp, place, id, to, is_signalled);
                posted += 1;
            }
            while let Some(completion) = self.path.poll(&mut self.cq)? {
                done = self.path.finish(completion) + 1;
            }
        }
        Ok(start.elapsed())
    }

    fn receive(&mut self, messages: u64) -> Outcome<()> {
        let mut expected = 0;
        while expected < messages {
            if let Some(completion) = self.cq.poll()? {
                assert_eq!(self.path.read_and_repost(&mut self.qp, completion), expected);
                expected += 1;
            }
        }
        Ok(())
    }
}

fn pin(cpu: usize) -> Outcome<()> {
    let mut set = CpuSet::new();
    set.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

fn time<P: Path + Send>(stream: &Stream) -> Outcome<Duration> {
    let fabric = Fabric::private()?;
    let (mut sender, mut receiver) =
        (End::<P>::new(&fabric, SENDS)?, End::<P>::new(&fabric, RECEIVES)?);
    sender.qp.connect(&receiver.qp.endpoint())?;
    receiver.qp.connect(&sender.qp.endpoint())?;
    pin(stream.cpus[0])?;
    if stream.is_writes {
        let target = receiver.qp.pd().allocate(size_of::<u64>())?.expose(Access::WRITE)?;
        let time = sender.send(stream, Some(target.remote()))?;
        assert_eq!(target.words()[0].load(Acquire), stream.messages - 1);
        return Ok(time);
    }
    (0..RECEIVES).for_each(|id| receiver.path.receive(&mut receiver.qp, id));
    let ready = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            pin(stream.cpus[1]).unwrap();
            ready.wait();
            receiver.receive(stream.messages).unwrap();
        });
        ready.wait();
        sender.send(stream, None)
    })
}

fn main() -> Outcome<()> {
    // A thread that fails would leave the other spinning.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::exit(1);
    }));
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let [path @ ("owned" | "raw"), verb @ ("send" | "write"), period, messages, first, second] =
        arguments[..]
    else {
        return Err("usage: rate owned|raw send|write SIGNAL_ONE_IN MESSAGES CPU CPU".into());
    };
    let (period, messages): (u64, u64) = (period.parse()?, messages.parse()?);
    if !period.is_power_of_two()
        || period > SENDS as u64 / 2
        || messages == 0
        || messages % period != 0
    {
        return Err("SIGNAL_ONE_IN must be a power of two up to 64, and divide MESSAGES".into());
    }
    let cpus = [first.parse()?, second.parse()?];
    let stream = Stream { is_writes: verb == "write", period, messages, cpus };
    let time = if path == "owned" { time::<Owned>(&stream) } else { time::<Raw>(&stream) }?;
    println!("{:.0}", messages as f64 / time.as_secs_f64());
    Ok(())
}
