//! Asking the kernel a question over netlink.

use std::os::fd::{AsRawFd, OwnedFd};

use ibvrs_core::Errno;
use netlink_packet_core::{
    DefaultMessage, DefaultNla, Emitable, NLM_F_MULTIPART, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload, Nla, NlasIterator,
};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use zerocopy::FromBytes;

/// The most that the kernel puts in one datagram.
const DATAGRAM: usize = 32 << 10;

/// A socket with one question open at a time.
pub(crate) struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn open(protocol: SockProtocol) -> Result<Self, Errno> {
        let socket = socket::socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            protocol,
        )?;
        Ok(Self { socket, buffer: vec![0; DATAGRAM] })
    }

    /// Sends a message made of `head` and `attributes`, and returns the bodies of the answers.
    pub fn ask(
        &mut self,
        kind: u16,
        flags: u16,
        head: &[u8],
        attributes: &[(u16, &[u8])],
    ) -> Result<Vec<Vec<u8>>, Errno> {
        let (mut body, mut bytes) = (head.to_vec(), Vec::new());
        for &(kind, value) in attributes {
            DefaultNla::new(kind, value.to_vec()).emit(&mut body).map_err(|_| Errno::EINVAL)?;
        }
        let mut question = NetlinkMessage::from(DefaultMessage::new(kind, body));
        question.header.flags = NLM_F_REQUEST | flags;
        question.emit(&mut bytes).map_err(|_| Errno::EINVAL)?;
        socket::send(self.socket.as_raw_fd(), &bytes, MsgFlags::empty())?;

        let mut answers = Vec::new();
        loop {
            // The kernel answers inside our own calls, so an answer that is not there never comes.
            let length =
                socket::recv(self.socket.as_raw_fd(), &mut self.buffer, MsgFlags::MSG_DONTWAIT)?;
            let mut rest = &self.buffer[..length];
            while !rest.is_empty() {
                let answer = NetlinkMessage::<DefaultMessage>::deserialize(rest);
                let (header, payload) = answer.map_err(|_| Errno::EBADMSG)?.into_parts();
                rest = rest.get((header.length as usize).next_multiple_of(4)..).unwrap_or(&[]);
                match payload {
                    NetlinkPayload::InnerMessage(inner) => answers.push(inner.payload().to_vec()),
                    NetlinkPayload::Error(error) if !error.is_ack() => {
                        return Err(Errno::try_from(error.to_io()).unwrap_or(Errno::EBADMSG));
                    }
                    _ => return Ok(answers),
                }
                if flags == 0 && header.flags & NLM_F_MULTIPART == 0 {
                    return Ok(answers);
                }
            }
        }
    }
}

/// A list of netlink attributes.
#[derive(Clone, Copy)]
pub(crate) struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        let found = NlasIterator::new(self.0).ok()?.find(|nla| nla.kind_bare() == kind);
        found.map(|nla| nla.value())
    }

    pub fn get<T: FromBytes>(self, kind: u16) -> Option<T> {
        T::read_from_bytes(self.bytes(kind)?).ok()
    }

    pub fn text(self, kind: u16) -> Option<String> {
        netlink_packet_core::parse_string(self.bytes(kind)?).ok()
    }
}
