//! Why an endpoint has refused a request. The requester's thread finds that out, so it leaves a note for the owner's log.

use std::{
    fmt,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

use ibvrs_abi::verbs::ibv_wr_opcode;
use ibvrs_core::log;

use super::Packet;

crate::shared_struct! {
    /// The latest one. Two at once may garble its text, and nothing else.
    pub struct Refusal {
        /// The number of the QP that has refused, or 0 once the note has been read.
        qp: AtomicU32,
        from: AtomicU32,
        opcode: AtomicU32,
        rkey: AtomicU32,
        length: AtomicU32,
        address: AtomicU64,
        /// In the requester's words.
        why: [AtomicU64; 12],
    }
}

impl Refusal {
    #[cold]
    pub fn note(&self, packet: &Packet, why: &str) {
        let mut bytes = why.bytes();
        for word in &self.why {
            word.store(
                u64::from_ne_bytes(std::array::from_fn(|_| bytes.next().unwrap_or(0))),
                Relaxed,
            );
        }
        let words = [
            (&self.from, packet.from),
            (&self.opcode, packet.opcode.0),
            (&self.rkey, packet.rkey),
            (&self.length, packet.length),
        ];
        words.iter().for_each(|(word, value)| word.store(*value, Relaxed));
        self.address.store(packet.address, Relaxed);
        self.qp.store(packet.to, Release);
    }

    /// Logs it once, if it is of this QP.
    pub fn tell(&self, qp: u32) {
        if self.qp.load(Relaxed) != qp || self.qp.compare_exchange(qp, 0, Acquire, Relaxed).is_err()
        {
            return;
        }
        log::warn(format_args!("QP {qp} has refused {self}"));
    }
}

/// It allocates, so it is left to a log that wants it.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = self.why.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes());
        let why =
            String::from_iter(why.take_while(|byte| (b' '..=b'~').contains(byte)).map(char::from));
        let [from, opcode, rkey, length] =
            [&self.from, &self.opcode, &self.rkey, &self.length].map(|it| it.load(Relaxed));
        write!(f, "an {:?} of {length} bytes", ibv_wr_opcode(opcode))?;
        if rkey != 0 {
            write!(f, " at {:#x} with rkey {rkey:#x}", self.address.load(Relaxed))?;
        }
        write!(f, " from QP {from}: {}", why.replace("the peer", "this end"))
    }
}
