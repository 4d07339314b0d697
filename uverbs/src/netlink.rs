//! Asking the kernel a question over netlink, and hearing its news.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use ibvrs_abi::kernel::netlink::*;
use ibvrs_core::{Errno, errno_of};
use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NLA_HEADER_SIZE, NLM_F_DUMP, NLM_F_DUMP_INTR,
    NLM_F_MULTIPART, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NlasIterator,
};
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType,
};
use zerocopy::FromBytes;

/// The most that the kernel puts in one datagram.
const DATAGRAM: usize = 32 << 10;

/// A socket that has one question open at a time, or else is subscribed to news.
#[derive(Debug)]
pub struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Netlink {
    /// A socket to [`ask`](Self::ask) with.
    pub fn open(protocol: SockProtocol) -> Result<Self, Errno> {
        let socket = socket::socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            protocol,
        )?;
        Ok(Self { socket, buffer: vec![0; DATAGRAM] })
    }

    /// A socket for the [`news`](Self::news) of the groups in a mask.
    pub fn subscribe(protocol: SockProtocol, groups: u32) -> Result<Self, Errno> {
        let netlink = Self::open(protocol)?;
        socket::bind(netlink.socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(netlink)
    }

    /// Sends a message, and returns the bodies of the answers. `EINTR` means that a list changed
    /// while it was being dumped.
    pub fn ask(
        &mut self,
        kind: u16,
        flags: u16,
        body: &dyn Emitable,
    ) -> Result<Vec<Vec<u8>>, Errno> {
        let mut header = NetlinkHeader::default();
        let mut bytes = vec![0; header.buffer_len() + body.buffer_len()];
        (header.message_type, header.flags) = (kind, NLM_F_REQUEST | flags);
        header.length = bytes.len() as u32;
        header.emit(&mut bytes);
        body.emit(&mut bytes[header.buffer_len()..]);
        socket::send(self.socket.as_raw_fd(), &bytes, MsgFlags::empty())?;

        let (mut answers, mut interrupted) = (Vec::new(), false);
        loop {
            // The kernel answers inside our own calls, so an answer that is not there never comes.
            for (header, payload) in self.receive()?.into_iter().map(NetlinkMessage::into_parts) {
                interrupted |= header.flags & NLM_F_DUMP_INTR != 0;
                match payload {
                    NetlinkPayload::InnerMessage(Body(body)) => answers.push(body),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io().raw_os_error().map_or(Errno::EBADMSG, errno_of));
                    }
                    _ if interrupted => return Err(Errno::EINTR),
                    _ => return Ok(answers),
                }
                if flags == 0 && header.flags & NLM_F_MULTIPART == 0 {
                    return Ok(answers);
                }
            }
        }
    }

    /// The kinds and bodies of the messages in the next datagram. Without one this fails with
    /// `EAGAIN`, and with `ENOBUFS` once if the kernel has had to drop some.
    pub fn news(&mut self) -> Result<Vec<(u16, Vec<u8>)>, Errno> {
        let messages = self.receive()?.into_iter().map(NetlinkMessage::into_parts);
        let news = messages.filter_map(|(header, payload)| match payload {
            NetlinkPayload::InnerMessage(Body(body)) => Some((header.message_type, body)),
            _ => None,
        });
        Ok(news.collect())
    }

    fn receive(&mut self) -> Result<Vec<NetlinkMessage<Body>>, Errno> {
        let length =
            socket::recv(self.socket.as_raw_fd(), &mut self.buffer, MsgFlags::MSG_DONTWAIT)?;
        let (mut rest, mut messages) = (&self.buffer[..length], Vec::new());
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(|_| Errno::EBADMSG)?;
            rest = rest.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or(&[]);
            messages.push(message);
        }
        Ok(messages)
    }
}

/// A message's body, left for whoever knows its protocol to parse.
struct Body(Vec<u8>);

impl NetlinkDeserializable for Body {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self(payload.to_vec()))
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// RDMA netlink, which describes the kernel's devices. Each answer is a list of [`Attributes`].
#[derive(Debug)]
pub struct Nldev(Netlink);

impl Nldev {
    /// `None` if the kernel lacks it, or a sandbox refuses it.
    pub fn open() -> Option<Self> {
        Netlink::open(SockProtocol::NetlinkRDMA).ok().map(Self)
    }

    /// The devices of this network namespace.
    pub fn devices(&mut self) -> Option<Vec<Vec<u8>>> {
        self.ask(RDMA_NLDEV_CMD_GET, NLM_F_DUMP, &[])
    }

    /// The answer to a command that has just one.
    pub fn get(&mut self, command: u16, attributes: &[(u16, &[u8])]) -> Option<Vec<u8>> {
        self.ask(command, 0, attributes)?.pop()
    }

    fn ask(&mut self, command: u16, flags: u16, of: &[(u16, &[u8])]) -> Option<Vec<Vec<u8>>> {
        let of =
            Vec::from_iter(of.iter().map(|&(kind, value)| DefaultNla::new(kind, value.into())));
        self.0.ask(RDMA_NL_NLDEV << 10 | command, flags, &of.as_slice()).ok()
    }
}

/// A list of netlink attributes.
#[derive(Clone, Copy, Debug)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The value of the first attribute of a kind.
    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        let found =
            NlasIterator::new(self.0).map_while(Result::ok).find(|nla| nla.kind() == kind)?;
        let end = found.length().into();
        found.into_inner().get(NLA_HEADER_SIZE..end)
    }

    /// That value as a `T`, if it has the size of one.
    pub fn get<T: FromBytes>(self, kind: u16) -> Option<T> {
        T::read_from_bytes(self.bytes(kind)?).ok()
    }

    /// That value as a string.
    pub fn text(self, kind: u16) -> Option<String> {
        netlink_packet_core::parse_string(self.bytes(kind)?).ok()
    }
}
