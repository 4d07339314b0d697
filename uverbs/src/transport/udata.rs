//! What a driver adds to a command.

use ibvrs_abi::kernel::ioctl::*;

use super::Wire;

/// A driver's private part of a command and of its reply.
#[derive(Debug, Default)]
pub struct Udata<'a> {
    pub(super) input: &'a [u8],
    pub(super) output: &'a mut [u8],
    /// Gets a copy of a fixed-struct command's own reply, if it has that size.
    pub(super) core_reply: &'a mut [u8],
    pub(super) attributes: &'a mut [ib_uverbs_attr],
    /// The oldest encoding that can carry the request.
    pub(crate) needs: Encoding,
}

/// The encodings of a command, oldest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encoding {
    /// A fixed struct.
    #[default]
    Classic,
    /// The fixed struct of an extended command.
    Extended,
    /// The attributes of a native method.
    Native,
}

impl<'a> Udata<'a> {
    /// Private data in both directions.
    pub fn new(input: &'a impl Wire, output: &'a mut impl Wire) -> Self {
        Self::bytes(input.as_bytes(), &mut [], output.as_mut_bytes())
    }

    /// A private reply only.
    pub fn reply(output: &'a mut impl Wire) -> Self {
        Self::new(&(), output)
    }

    /// Private data of any lengths, for a driver that may read the core's reply too.
    pub fn bytes(input: &'a [u8], core_reply: &'a mut [u8], output: &'a mut [u8]) -> Self {
        Self { input, output, core_reply, ..Self::default() }
    }

    /// Adds attributes to a native method. They are updated as the kernel leaves them. The other
    /// encodings drop those that are optional, and are not used if any is not.
    ///
    /// # Safety
    ///
    /// For `'a`, the kernel may read or write whatever each attribute points to.
    #[allow(unsafe_code)]
    pub unsafe fn with_attributes(self, attributes: &'a mut [ib_uverbs_attr]) -> Self {
        let binding = attributes.iter().any(|attribute| {
            attribute.flags & UVERBS_ATTR_F_MANDATORY != 0
                && ![UVERBS_ATTR_UHW_IN, UVERBS_ATTR_UHW_OUT].contains(&attribute.attr_id)
        });
        Self { attributes, ..self }.needing(binding, Encoding::Native)
    }

    /// Rules out the encodings before `oldest`, if `condition` holds.
    pub fn needing(mut self, condition: bool, oldest: Encoding) -> Self {
        if condition {
            self.needs = self.needs.max(oldest);
        }
        self
    }
}
