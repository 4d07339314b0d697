//! A key-value store whose server does nothing: its clients read, write and lock its memory by RDMA.
//!
//! The table is an array of buckets. Each starts with a version, which is odd while a writer has
//! the bucket. A writer takes it by compare-and-swap. A reader needs no lock: it reads the version,
//! the entry and the version again, and repeats that if they differ.
//!
//! It runs on the first adapter, or on shm0 if there is none.

#![forbid(unsafe_code)]

use std::thread;

use libibverbs_rs::{
    Access, Buffer, CompletionQueue, Discovery, Endpoint, QueuePair, Rc, Region, Remote, Request,
    Result,
};

const BUCKETS: usize = 64;
/// A bucket is a version and an entry, which is a key and a value. Key 0 stands for none.
const WORD: usize = 8;
const ENTRY: usize = 2 * WORD;
const BUCKET: usize = WORD + ENTRY;

const CLIENTS: u64 = 3;
const KEYS: [u64; 4] = [1, 2, 65, 129];
const ROUNDS: u64 = 25;

struct Client {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
    table: Remote,
    /// Lent to reads: a version, an entry and a version.
    scratch: Region,
    /// Moved into atomics, and back.
    word: Option<Buffer>,
}

impl Client {
    fn new(table: Remote) -> Result<Self> {
        let context = Discovery::new().shm(true).open()?;
        let (pd, cq) = (context.create_pd()?, context.create_cq(32)?);
        let (scratch, word) = (pd.allocate(BUCKET + WORD)?, Some(pd.buffer(WORD as u32)?));
        Ok(Self { qp: pd.create_qp(&cq)?, cq, table, scratch, word })
    }

    /// The version and the entry of the buckets in which `key` may be, in the order to try them.
    fn buckets(&self, key: u64) -> impl Iterator<Item = (Remote, Remote)> + use<> {
        let (table, first) = (self.table, key as usize % BUCKETS);
        (first..BUCKETS).chain(0..first).map(move |index| {
            let part =
                |start, length| table.get(index * BUCKET + start..index * BUCKET + start + length);
            part(0, WORD).zip(part(WORD, ENTRY)).expect("the table has that many buckets")
        })
    }

    /// The version, key and value of a bucket, as they were at one moment.
    fn snapshot(&mut self, (version, entry): (Remote, Remote)) -> Result<[u64; 3]> {
        loop {
            let (before, rest) = self.scratch.slice_mut(..).split_at(WORD);
            let (middle, after) = rest.split_at(ENTRY);
            self.cq.scope(|scope| {
                scope.post(&mut self.qp, Request::read(before, version))?;
                scope.post(&mut self.qp, Request::read(middle, entry).fenced())?;
                scope.post(&mut self.qp, Request::read(after, version).fenced())?;
                Ok(())
            })?;
            let [before, key, value, after] =
                [0, 1, 2, 3].map(|at| word(&self.scratch[at * WORD..]));
            if before == after && before % 2 == 0 {
                return Ok([before, key, value]);
            }
        }
    }

    /// Changes a version from `old` to the next. Returns whether it was `old`.
    fn advance(&mut self, version: Remote, old: u64) -> Result<bool> {
        let buffer = self.word.take().expect("the last atomic gave it back");
        self.qp.post(Request::compare_swap(buffer, version, old, old + 1))?;
        let found = word(self.word.insert(self.cq.wait()?.into_buffer()?));
        Ok(found == old)
    }

    fn get(&mut self, key: u64) -> Result<Option<u64>> {
        for bucket in self.buckets(key) {
            match self.snapshot(bucket)? {
                [_, 0, _] => break,
                [_, found, value] if found == key => return Ok(Some(value)),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Replaces the value of `key`, which is 0 at first, with what `change` makes of it.
    fn update(&mut self, key: u64, change: impl Fn(u64) -> u64) -> Result<()> {
        for bucket @ (version, entry) in self.buckets(key) {
            while let [seen, found, value] = self.snapshot(bucket)?
                && (found == key || found == 0)
            {
                if self.advance(version, seen)? {
                    let new = [key, change(value)].map(u64::to_ne_bytes);
                    self.qp.post(Request::write(new.as_flattened(), entry))?;
                    self.cq.wait()?.check()?;
                    return self.advance(version, seen + 1).map(drop);
                }
            }
        }
        panic!("the table is full");
    }
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(*bytes.first_chunk().expect("a whole word"))
}

fn main() -> Result<()> {
    let context = Discovery::new().shm(true).open()?;
    let (pd, cq) = (context.create_pd()?, context.create_cq(128)?);
    let table =
        pd.allocate(BUCKETS * BUCKET)?.expose(Access::READ | Access::WRITE | Access::ATOMIC)?;

    // All that the server does for a client. The endpoints and `table.remote()` could cross a network.
    let mut connections = Vec::new();
    let mut accept = |client: &Endpoint| -> Result<Endpoint> {
        let qp = connections.push_mut(pd.create_qp::<Rc>(&cq)?);
        qp.connect(client).map(|()| qp.endpoint())
    };
    let mut connect = || -> Result<Client> {
        let client = Client::new(table.remote())?;
        client.qp.connect(&accept(&client.qp.endpoint())?).map(|()| client)
    };

    let mut workers = Vec::new();
    for _ in 0..CLIENTS {
        let mut client = connect()?;
        let mut keys = (0..ROUNDS).flat_map(|_| KEYS);
        workers.push(thread::spawn(move || keys.try_for_each(|key| client.update(key, |n| n + 1))));
    }
    workers.into_iter().try_for_each(|worker| worker.join().expect("no client panics"))?;

    let mut reader = connect()?;
    for key in KEYS {
        assert_eq!(reader.get(key)?, Some(CLIENTS * ROUNDS), "an update of key {key} was lost");
    }
    assert_eq!(reader.get(193)?, None);
    let (updates, device) = (CLIENTS * ROUNDS * KEYS.len() as u64, context.device().name());
    println!("{CLIENTS} clients made {updates} updates on {device}, and lost none");
    Ok(())
}
