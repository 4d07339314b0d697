//! What the initiator and the target agree on: their messages, their memory and its contents.

use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::verbs::Endpoint;

/// The size of a message whose latency is measured.
pub const WORD_BYTES: usize = size_of::<u64>();
/// The size of a message whose bandwidth is measured.
pub const BLOCK_BYTES: usize = 64 << 10;
/// How many blocks are in flight at once.
pub const WINDOW: usize = 8;

// Each side's registered memory, as indices of words.
const BLOCK_WORDS: usize = BLOCK_BYTES / WORD_BYTES;
pub const BULK: Range<usize> = 0..WINDOW * BLOCK_WORDS;
pub const INCOMING: usize = BULK.end;
pub const OUTGOING: usize = INCOMING + 16; // on another cache line
/// shm0 shares only whole pages, so the last one that is used ends inside the region.
const MEMORY_WORDS: usize = OUTGOING + BLOCK_WORDS;

/// The word that ends an echo.
pub const LAST: u64 = u64::MAX;

/// What the initiator asks of the target, which answers each request with `()`.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answer, then return each word that is sent, up to [`LAST`].
    EchoSends,
    /// Answer, then write back each word that is written to [`INCOMING`], up to [`LAST`].
    EchoWrites,
    /// Post a receive for each block.
    PostReceives,
    /// Wait for those receives.
    AwaitReceives,
    /// Put the [`pattern`] of this seed into [`BULK`].
    Fill(u64),
    /// Check that [`BULK`] holds the [`pattern`] of this seed.
    Verify(u64),
    Finish,
}

/// A socket between the two that carries a JSON value a line.
pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.0.get_mut().write_all(line.as_bytes()).context("the other process has left")
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = (&mut self.0).lines().next().and_then(|line| line.ok());
        Ok(serde_json::from_str(&line.context("the other process has left")?)?)
    }

    /// Opens shm0 and connects to the endpoint that the other side opens likewise.
    pub fn connect(&mut self) -> Result<Endpoint> {
        let mut endpoint = Endpoint::open("shm0", MEMORY_WORDS, WINDOW as u32)?;
        self.send(&endpoint.address())?;
        endpoint.connect(self.receive()?)?;
        Ok(endpoint)
    }
}

/// The blocks that make up [`BULK`].
pub fn blocks() -> impl Iterator<Item = Range<usize>> {
    BULK.step_by(BLOCK_WORDS).map(|start| start..start + BLOCK_WORDS)
}

/// The one word at `index`.
pub fn word(index: usize) -> Range<usize> {
    index..index + 1
}

/// A value that differs for each seed and place, so that stale and misplaced data both show.
pub fn pattern(seed: u64, index: usize) -> u64 {
    ((seed << 32) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn fill(memory: &[AtomicU64], seed: u64) {
    for (index, word) in memory[BULK].iter().enumerate() {
        word.store(pattern(seed, index), Relaxed);
    }
}

pub fn verify(memory: &[AtomicU64], seed: u64) -> Result<()> {
    memory[BULK].iter().enumerate().try_for_each(|(index, word)| {
        expect(word.load(Relaxed), pattern(seed, index))
            .with_context(|| format!("at byte {}", index * WORD_BYTES))
    })
}

pub fn expect(found: u64, wanted: u64) -> Result<()> {
    ensure!(found == wanted, "wrong data: {found:#018x} instead of {wanted:#018x}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_and_stale_data_are_both_noticed() {
        let memory: Vec<_> = BULK.map(|_| AtomicU64::new(0)).collect();
        assert!(verify(&memory, 0).is_err());
        fill(&memory, 1);
        verify(&memory, 1).unwrap();
        assert!(verify(&memory, 2).is_err());

        memory[BULK.end - 1].fetch_xor(1 << 63, Relaxed);
        let error = verify(&memory, 1).unwrap_err();
        assert_eq!(error.to_string(), format!("at byte {}", WINDOW * BLOCK_BYTES - WORD_BYTES));
    }
}
