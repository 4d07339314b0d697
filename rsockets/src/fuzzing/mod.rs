//! Feeds a peer's bytes to a stream and to the parsers of datagrams, and panics if that breaks a rule.
//!
//! A test here gives it seeded input, and `tests/fuzz` gives it libFuzzer's.

mod device;

use ibvrs_abi::verbs::*;
use ibvrs_cm::{fuzzing::Input, verbs::Device};
use ibvrs_core::Errno;
use zerocopy::IntoBytes;

use self::device::Mock;
use crate::{
    buffer::{Gather, Scatter},
    datagram::wire::{parse_ud, parse_udp, ud_header, udp_header},
    options::Options,
    stream::{
        connection::Connection,
        wire::{ConnData, Mapping, Message, SLOTS, TableSize, Target},
    },
};

/// Returns whether a stream both sent and received data.
pub fn rsocket(bytes: &[u8]) -> bool {
    headers(bytes);
    let mut input = Input(bytes);
    let device =
        Mock::new(if input.take::<u8>() % 2 == 0 { IBV_TRANSPORT_IB } else { IBV_TRANSPORT_IWARP });
    let mut options = Options::configured();
    (options.send_depth, options.receive_depth, options.inline) =
        (16, 16, input.take::<u8>().into());
    (options.send_buffer, options.receive_buffer, options.mappings) =
        (4096, 4096, TableSize::near(2));
    let mut stream = Connection::new(&device, &mut options).expect("a connection");
    let own = stream.open().expect("connection data");

    let mut conn_data = own.encode().as_bytes().to_vec();
    assert_eq!(ConnData::parse(&conn_data), Ok(own));
    for _ in 0..input.take::<u8>() % 4 {
        conn_data[usize::from(input.take::<u8>()) % 40] = input.take();
    }
    let Ok(peer) = ConnData::parse(&conn_data) else { return false };
    stream.set_peer(peer);

    let (mut announced, mut read, mut written, mut buffer) = (0, 0, 0, [0; 5000]);
    while let Some(step) = input.step() {
        let broken = stream.failure.as_ref().is_some_and(|error| error.errno() == Errno::EPROTO);
        let (posted, length) =
            (device.queued().posted, usize::from(input.take::<u16>()) % buffer.len());
        match step % 16 {
            0..=2 => announced += deliver(&device, Message::Data(length as u32 % 600).encode()),
            3 => announced += deliver(&device, Message::Credit(length as u16).encode()),
            4..=6 => {
                read += stream
                    .read(&mut Scatter::new(&mut [&mut buffer[..length]]), false)
                    .ok()
                    .flatten()
                    .unwrap_or(0)
            }
            7..=9 => {
                written += stream
                    .write(&mut Gather::new(&[&buffer[..length]]), 0)
                    .ok()
                    .flatten()
                    .unwrap_or(0)
            }
            10 => _ = stream.write_mapped(&mut Gather::new(&[&buffer[..length]]), 0, input.take()),
            11 => complete_a_send(
                &device,
                if length == 1 { IBV_WC_REM_ACCESS_ERR } else { IBV_WC_SUCCESS },
            ),
            12 => {
                let room = SLOTS * size_of::<Target>() + 2 * size_of::<Mapping>();
                device.queued().write(own.slots.address + (length % room) as u64, input.bytes(16));
            }
            13 => announced += deliver(&device, input.take()),
            14 => stream.shut_down(length % 8 == 1, length % 8 == 2),
            _ => stream.probe(),
        }
        stream.progress();
        assert!(read <= announced, "more was read than was sent");
        assert!(!broken || device.queued().posted == posted, "a broken connection still sends");
    }
    read > 0 && written > 0
}

/// Completes a receive with this message, and returns how much data it announces.
fn deliver(device: &Mock, word: u32) -> usize {
    let mut queued = device.queued();
    let Some((wr_id, into)) = queued.receives.pop_front() else { return 0 };
    let mut completion = ibv_wc { wr_id, byte_len: 4, ..Default::default() };
    match device.attributes().is_iwarp() {
        true => queued.write(into.addr, word.as_bytes()),
        false => (completion.wc_flags, completion.imm_data) = (IBV_WC_WITH_IMM, word.to_be()),
    }
    queued.completions.push_back(completion);
    match Message::parse(word) {
        Ok(Message::Data(length)) => length as usize,
        parsed => {
            assert!(
                parsed.into_iter().all(|message| Message::parse(message.encode()) == Ok(message))
            );
            0
        }
    }
}

fn complete_a_send(device: &Mock, status: ibv_wc_status) {
    let mut queued = device.queued();
    if let Some(last) = queued.sends.iter().position(Option::is_some) {
        let wr_id = queued.sends.drain(..=last).flatten().sum();
        queued.completions.push_back(ibv_wc { wr_id, status, ..Default::default() });
    }
}

/// A header that is accepted lies within the bytes, and says the same when it is written again.
fn headers(bytes: &[u8]) {
    for start in [&[][..], &[4, 8], &[6, 24]] {
        let bytes = [start, bytes].concat();
        if let Some((from, length)) = parse_ud(&bytes) {
            assert_eq!(ud_header(from)[..], bytes[..length]);
            let datagram = [&udp_header(from.ip(), from.port().into(), true), &bytes[..]].concat();
            assert_eq!(parse_udp(&datagram), Some((from.port().into(), Some(&bytes[..]))));
        }
    }
    if let Some((qp_num, data)) = parse_udp(&[&[0x55; 4], bytes].concat()) {
        assert!(qp_num >> 24 == 0 && bytes.ends_with(data.unwrap_or_default()));
    }
}

#[cfg(test)]
mod tests {
    use ibvrs_cm::fuzzing::exercise;
    use ibvrs_core::Result;

    use super::*;

    /// A stream whose peer grants as many credits as this end does.
    fn stream() -> (Mock, Connection<Mock>, ConnData) {
        let (device, mut options) = (Mock::new(IBV_TRANSPORT_IB), Options::configured());
        let mut stream = Connection::new(&device, &mut options).unwrap();
        let conn_data = stream.open().unwrap();
        stream.set_peer(conn_data);
        stream.progress();
        (device, stream, conn_data)
    }

    fn read(stream: &mut Connection<Mock>) -> Result<Option<usize>> {
        stream.progress();
        stream.read(&mut Scatter::new(&mut [&mut [0; 1 << 17]]), false)
    }

    #[test]
    fn no_input_from_an_rsocket_peer_breaks_a_rule() {
        assert!(exercise(rsocket) > 100, "hardly any run moved data both ways");
    }

    #[test]
    fn a_peer_that_posts_no_more_receives_has_one_for_the_end() {
        let (device, mut stream, conn_data) = stream();
        while stream.write(&mut Gather::new(&[b"x"]), 0).unwrap().is_some() {
            complete_a_send(&device, IBV_WC_SUCCESS);
            stream.progress();
        }
        let before = device.queued().posted;
        stream.shut_down(true, true);
        assert!((before + 1..=conn_data.credits.into()).contains(&device.queued().posted));
    }

    #[test]
    fn on_iwarp_the_end_that_accepts_says_nothing_unasked() {
        let (device, mut options) = (Mock::new(IBV_TRANSPORT_IWARP), Options::configured());
        let mut stream = Connection::new(&device, &mut options).unwrap();
        let conn_data = stream.open().unwrap();
        stream.accept(conn_data);
        assert_eq!(read(&mut stream).unwrap(), None);
        assert_eq!(device.queued().posted, 0);
        deliver(&device, Message::Data(5).encode());
        assert_eq!(read(&mut stream).unwrap(), Some(5));
        assert!(device.queued().posted > 0);
    }

    #[test]
    fn a_failed_link_is_an_error_after_the_data_that_came() {
        let (device, mut stream, _) = stream();
        complete_a_send(&device, IBV_WC_RETRY_EXC_ERR);
        deliver(&device, Message::Data(5).encode());
        assert_eq!(read(&mut stream).unwrap(), Some(5));
        stream.end();
        assert_eq!(read(&mut stream).unwrap_err().errno(), Errno::ETIMEDOUT);
    }

    #[test]
    fn reading_on_after_a_shutdown_of_reading_does_not_stall_the_peer() {
        let (device, mut stream, conn_data) = stream();
        stream.shut_down(true, false);
        for _ in 0..5 {
            let half = deliver(&device, Message::Data(conn_data.first.length).encode());
            assert_eq!(read(&mut stream).unwrap(), Some(half));
        }
    }
}
