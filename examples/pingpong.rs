//! A ping-pong between two threads, which times it and checks every byte.
//!
//! Each side opens the device for itself, and they exchange nothing but their endpoints, so they could
//! as well be on two machines. It runs on the first adapter, or on shm0 if there is none.

#![forbid(unsafe_code)]

use std::{
    io::{Read, Result, Write},
    os::unix::net::UnixStream,
    thread,
    time::Instant,
};

use libibverbs_rs::{
    Buffer, CompletionQueue, Discovery, Endpoint, Operation, Pool, QueuePair, Rc, Request,
};

const ROUNDS: u32 = 1000;
const SIZE: u32 = 64;

struct Side {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
    pool: Pool,
}

impl Side {
    /// Connects to whoever is at the other end of `socket`.
    fn connect(mut socket: UnixStream) -> Result<Self> {
        let context = Discovery::new().shm(true).open()?;
        let (pd, cq) = (context.create_pd()?, context.create_cq(32)?);
        let mut side = Self { qp: pd.create_qp(&cq)?, cq, pool: pd.pool(32, SIZE)? };
        side.qp.receive(0, side.buffer())?;

        let mut peer = [0; Endpoint::BYTES];
        socket.write_all(&side.qp.endpoint().to_bytes())?;
        socket.read_exact(&mut peer)?;
        side.qp.connect(&Endpoint::from_bytes(peer)?)?;
        // Neither sends before both are connected.
        socket.write_all(&[0])?;
        socket.read_exact(&mut [0])?;
        Ok(side)
    }

    fn buffer(&self) -> Buffer {
        self.pool.take().expect("the pool has more buffers than the queues hold")
    }

    /// Waits for a message. The buffers of sends that finish meanwhile drop back into the pool.
    fn next_message(&mut self) -> Result<Buffer> {
        loop {
            let completion = self.cq.wait()?;
            let (operation, buffer) = (completion.operation(), completion.into_buffer()?);
            if operation == Operation::Receive {
                self.qp.receive(0, self.buffer())?;
                return Ok(buffer);
            }
        }
    }
}

fn echo(socket: UnixStream) -> Result<Side> {
    let mut side = Side::connect(socket)?;
    for _ in 0..ROUNDS {
        let message = side.next_message()?;
        side.qp.post(Request::send(message).unsignalled())?;
    }
    // The last send may still be on its way, so the QP must outlive this thread.
    Ok(side)
}

fn main() -> Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    let server = thread::spawn(|| echo(theirs));
    let mut side = Side::connect(ours)?;

    let start = Instant::now();
    for round in 0..ROUNDS {
        let mut ping = side.buffer();
        ping.fill(round as u8);
        side.qp.post(Request::send(ping).unsignalled())?;
        assert_eq!(side.next_message()?[..], [round as u8; SIZE as usize]);
    }
    let (each, device) = (start.elapsed() / ROUNDS, side.qp.pd().context().device().name());
    println!("{ROUNDS} round trips of {SIZE} bytes on {device}, {each:?} each");
    server.join().expect("the server does not panic").map(drop)
}
