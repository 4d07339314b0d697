//! The demo's passive side.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::protocol::{self, Channel, INCOMING, LAST, OUTGOING, Request, WINDOW, blocks, word};
use super::verbs::{Endpoint, Operation};

/// Does as the initiator asks until it has finished.
pub fn serve(mut channel: Channel) -> Result<()> {
    let endpoint = channel.connect()?;
    loop {
        let request = channel.receive()?;
        match request {
            Request::EchoSends => endpoint.post_receive(word(INCOMING))?,
            Request::EchoWrites => endpoint.memory()[INCOMING].store(0, Relaxed),
            Request::PostReceives => blocks().try_for_each(|block| endpoint.post_receive(block))?,
            Request::AwaitReceives => endpoint.await_receives(WINDOW)?,
            Request::Fill(seed) => protocol::fill(endpoint.memory(), seed),
            Request::Verify(seed) => protocol::verify(endpoint.memory(), seed)?,
            Request::Finish => {}
        }
        channel.send(&())?;
        match request {
            Request::EchoSends => echo_sends(&endpoint)?,
            Request::EchoWrites => echo_writes(&endpoint)?,
            Request::Finish => return Ok(()),
            _ => {}
        }
    }
}

fn echo_sends(endpoint: &Endpoint) -> Result<()> {
    let mut value = 0;
    while value != LAST {
        endpoint.await_receives(1)?;
        value = endpoint.memory()[INCOMING].load(Relaxed);
        if value != LAST {
            endpoint.post_receive(word(INCOMING))?;
        }
        reply(endpoint, Operation::Send, value)?;
    }
    Ok(())
}

fn echo_writes(endpoint: &Endpoint) -> Result<()> {
    let mut value = 0;
    while value != LAST {
        // A write may land a byte at a time, so only a whole expected value counts.
        let next = value + 1;
        value = endpoint.await_word(INCOMING, |found| found == next || found == LAST)?;
        reply(endpoint, Operation::Write { to: INCOMING }, value)?;
    }
    Ok(())
}

fn reply(endpoint: &Endpoint, operation: Operation, value: u64) -> Result<()> {
    endpoint.memory()[OUTGOING].store(value, Relaxed);
    endpoint.execute(operation, word(OUTGOING))
}
