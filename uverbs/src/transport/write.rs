//! Commands that are a fixed struct, carried by `INVOKE_WRITE` or else by `write()`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use ibvrs_abi::kernel::{ioctl::*, write::*};
use ibvrs_core::{Errno, errno_of};
use smallvec::{SmallVec, smallvec};
use syscalls::{Sysno, syscall};
use zerocopy::{Immutable, IntoBytes};

use super::{Method, Udata, Uverbs, Wire};

/// Holds every command of a fixed size, or a dozen work requests, without allocating.
pub type Bytes = SmallVec<[u8; 1024]>;

impl Uverbs {
    /// Runs the command `code`, which has `IB_USER_VERBS_CMD_FLAG_EXTENDED` if it is extended.
    pub(crate) fn command<Reply: Wire>(
        &self,
        code: u32,
        request: &(impl IntoBytes + Immutable + ?Sized),
        mut udata: Udata<'_>,
    ) -> Result<Reply, Errno> {
        let mut reply = Reply::default();
        self.command_bytes(code, request.as_bytes(), reply.as_mut_bytes(), &mut udata)?;
        if udata.core_reply.len() == size_of::<Reply>() {
            udata.core_reply.copy_from_slice(reply.as_bytes());
        }
        Ok(reply)
    }

    /// Runs the extended command `code`.
    pub(crate) fn extended<Reply: Wire>(
        &self,
        code: u32,
        request: &(impl IntoBytes + Immutable + ?Sized),
        udata: Udata<'_>,
    ) -> Result<Reply, Errno> {
        self.command(IB_USER_VERBS_CMD_FLAG_EXTENDED | code, request, udata)
    }

    /// As [`Self::command`], for any lengths. `reply` is filled in even if the command fails.
    pub(crate) fn command_bytes(
        &self,
        code: u32,
        request: &[u8],
        reply: &mut [u8],
        udata: &mut Udata<'_>,
    ) -> Result<(), Errno> {
        let mut invoke = Method::<5>::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE);
        invoke.value(UVERBS_ATTR_WRITE_CMD, u64::from(code)).input(UVERBS_ATTR_CORE_IN, request);
        if !reply.is_empty() {
            invoke.output(UVERBS_ATTR_CORE_OUT, reply);
        }
        if self.try_method(invoke.private_data(udata.input, udata.output))? {
            return Ok(());
        }

        // Here the driver's reply follows the core's in one buffer.
        let mut replies: Bytes = smallvec![0; reply.len() + udata.output.len()];
        if code & IB_USER_VERBS_CMD_FLAG_EXTENDED == 0 {
            // What an older kernel leaves out keeps the value that the driver gave it.
            replies[reply.len()..].copy_from_slice(udata.output);
        }
        let message = frame(code, request, reply.len(), udata, replies.as_mut_ptr() as u64)?;
        let result = write_raw(self.as_fd(), &message);
        let (core, driver) = replies.split_at(reply.len());
        reply.copy_from_slice(core);
        udata.output.copy_from_slice(driver);
        result
    }
}

/// Writes one whole command. The kernel takes all of it or none.
///
/// The system call is made in line. The C library's `write` would be a cancellation point.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn write_raw(fd: BorrowedFd<'_>, message: &[u8]) -> Result<(), Errno> {
    // SAFETY: `write` only reads the message, and takes its length.
    unsafe { syscall!(Sysno::write, fd.as_raw_fd(), message.as_ptr(), message.len()) }
        .map(drop)
        .map_err(|errno| errno_of(errno.into_raw()))
}

/// Lays a command out for `write()`, with its replies to go to the address `response`.
fn frame(
    command: u32,
    request: &[u8],
    reply_length: usize,
    udata: &Udata<'_>,
    response: u64,
) -> Result<Bytes, Errno> {
    let words = |bytes: usize, size: usize| match u16::try_from(bytes / size) {
        Ok(words) if bytes.is_multiple_of(size) => Ok(words),
        _ => Err(Errno::EINVAL),
    };
    let (driver_in, driver_out) = (udata.input.len(), udata.output.len());
    let mut message = Bytes::new();
    if command & IB_USER_VERBS_CMD_FLAG_EXTENDED != 0 {
        // Counts 8-byte words, without the headers, and the driver's apart from the core's.
        let (in_words, out_words) = (words(request.len(), 8)?, words(reply_length, 8)?);
        let extension = ib_uverbs_ex_cmd_hdr {
            response: if reply_length + driver_out == 0 { 0 } else { response },
            provider_in_words: words(driver_in, 8)?,
            provider_out_words: words(driver_out, 8)?,
            cmd_hdr_reserved: 0,
        };
        message.extend_from_slice(ib_uverbs_cmd_hdr { command, in_words, out_words }.as_bytes());
        message.extend_from_slice(extension.as_bytes());
        message.extend_from_slice(request);
    } else {
        // Counts 4-byte words of everything. A request that has a reply starts with its address.
        let in_words = words(size_of::<ib_uverbs_cmd_hdr>() + request.len() + driver_in, 4)?;
        let out_words = words(reply_length + driver_out, 4)?;
        let address = if reply_length == 0 { &[] } else { response.as_bytes() };
        message.extend_from_slice(ib_uverbs_cmd_hdr { command, in_words, out_words }.as_bytes());
        message.extend_from_slice(address);
        message.extend_from_slice(&request[address.len()..]);
    }
    message.extend_from_slice(udata.input);
    Ok(message)
}

#[cfg(test)]
mod tests {
    use zerocopy::FromBytes;

    use super::*;

    #[test]
    fn a_classic_command_counts_four_byte_words_with_its_header() {
        let message = frame(9, &[7; 16], 12, &Udata::new(&[5u8; 8], &mut 0u64), 0xabc).unwrap();
        let (header, body) = ib_uverbs_cmd_hdr::read_from_prefix(&message).unwrap();
        assert_eq!((header.command, header.in_words, header.out_words), (9, 8, 5));
        assert_eq!(body, [0xabcu64.to_ne_bytes(), [7; 8], [5; 8]].concat());
    }

    #[test]
    fn an_extended_command_counts_eight_byte_words_without_it() {
        let code = IB_USER_VERBS_CMD_FLAG_EXTENDED | 1;
        let message = frame(code, &[7; 16], 24, &Udata::new(&[5u8; 8], &mut 0u64), 0xabc).unwrap();
        let (header, rest) = ib_uverbs_cmd_hdr::read_from_prefix(&message).unwrap();
        let (extension, body) = ib_uverbs_ex_cmd_hdr::read_from_prefix(rest).unwrap();
        assert_eq!((header.in_words, header.out_words, extension.response), (2, 3, 0xabc));
        assert_eq!((extension.provider_in_words, extension.provider_out_words), (1, 1));
        assert_eq!(body, [[7; 8], [7; 8], [5; 8]].concat());
    }

    #[test]
    fn a_length_that_the_header_cannot_state_is_refused() {
        for length in [6, 4 << 16] {
            assert_eq!(frame(9, &vec![0; length], 0, &Udata::default(), 0), Err(Errno::EINVAL));
        }
    }
}
