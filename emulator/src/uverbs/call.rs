//! A command in progress: its attributes, and the driver's data in both directions.

use std::{cell::RefCell, rc::Rc};

use ibvrs_abi::kernel::ioctl::*;
use ibvrs_core::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Context, Result};
use crate::{process::Memory, report::Hex, sandbox::Notification};

/// Attributes and methods from this id on are the driver's.
pub const DRIVER_IDS: u16 = 0x1000;
const VALID_OUTPUT: u16 = 2;

/// Where a reply goes.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub address: u64,
    pub length: usize,
}

pub struct Call<'a> {
    pub name: &'static str,
    pub caller: &'a Notification<'a>,
    pub context: &'a Context,
    pub memory: Rc<Memory>,
    pub(super) attributes: RefCell<Vec<ib_uverbs_attr>>,
    pub(super) driver_data: Vec<u8>,
    pub driver_room: Room,
    /// For the reply of a fixed-struct command.
    pub(super) room: Room,
}

/// A struct from as many bytes as there are of it, and zeros for the rest.
pub fn zero_extended<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    std::iter::zip(value.as_mut_bytes(), bytes).for_each(|(to, from)| *to = *from);
    value
}

impl<'a> Call<'a> {
    pub fn new(caller: &'a Notification<'a>, context: &'a Context, memory: Rc<Memory>) -> Self {
        let (attributes, driver_data, driver_room, room) = Default::default();
        Self {
            name: "a command",
            caller,
            context,
            memory,
            attributes,
            driver_data,
            driver_room,
            room,
        }
    }

    /// Reports that the command breaks a rule. `what` follows its name.
    pub fn malformed(&self, what: impl std::fmt::Display) -> Errno {
        violation!("{} {what}", self.name);
        Errno::EINVAL
    }

    pub fn check_reserved(&self, are_clear: bool) -> Result<()> {
        if are_clear { Ok(()) } else { Err(self.malformed("has reserved bits set")) }
    }

    /// The driver's part of the command, of which at least `least` bytes must be there.
    pub fn request<T: FromBytes + IntoBytes>(&self, least: usize) -> Result<T> {
        let (data, size) = (&self.driver_data, size_of::<T>());
        if data.len() < least {
            return Err(self.malformed(format_args!(
                "has {} bytes of driver data, and needs {least}",
                data.len()
            )));
        }
        if data.iter().skip(size).any(|&byte| byte != 0) {
            self.malformed(format_args!("has driver data beyond the {size} bytes known"));
            return Err(Errno::EOPNOTSUPP);
        }
        Ok(zero_extended(data))
    }

    /// The driver's part of the reply, or as much as there is room for.
    pub fn respond(&self, reply: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        self.send("driver", self.driver_room, reply.as_bytes())
    }

    pub(super) fn send(
        &self,
        label: impl std::fmt::Display,
        room: Room,
        bytes: &[u8],
    ) -> Result<()> {
        let bytes = &bytes[..bytes.len().min(room.length)];
        if !bytes.is_empty() {
            trace!(" {label}>{}", Hex(bytes, None));
        }
        self.memory.write(room.address, bytes).then_some(()).ok_or(Errno::EFAULT)
    }

    /// Starts a method that knows the attributes below `core`, and the driver's first `driver`.
    pub fn begin(&mut self, name: &'static str, core: u16, driver: u16) -> Result<()> {
        self.name = name;
        trace!(" {name}");
        let attributes = self.attributes.borrow();
        for (index, &ib_uverbs_attr { attr_id, flags, attr_data, .. }) in
            attributes.iter().enumerate()
        {
            if attr_id >= core && attr_id.wrapping_sub(DRIVER_IDS) >= driver {
                if flags & UVERBS_ATTR_F_MANDATORY != 0 {
                    trace!(" (attribute {attr_id:#x} is unknown)");
                    return Err(Errno::EPROTONOSUPPORT);
                }
            } else if attr_data != 0 || attributes[..index].iter().any(|it| it.attr_id == attr_id) {
                return Err(self.malformed(format_args!(
                    "repeats attribute {attr_id:#x}, or sets its reserved bits"
                )));
            }
        }
        Ok(())
    }

    /// The same for a method of the core's that carries driver data.
    pub(super) fn begin_with_driver_data(&mut self, name: &'static str, core: u16) -> Result<()> {
        self.begin(name, core, 2)?;
        self.driver_data = self.bytes(UVERBS_ATTR_UHW_IN)?;
        self.driver_room = self.output(UVERBS_ATTR_UHW_OUT);
        self.trace_driver_data();
        Ok(())
    }

    pub(super) fn trace_driver_data(&self) {
        if !self.driver_data.is_empty() {
            trace!(" driver={}", Hex(&self.driver_data, Some(&self.memory)));
        }
    }

    fn attribute(&self, id: u16) -> Option<ib_uverbs_attr> {
        self.attributes.borrow().iter().copied().find(|it| it.attr_id == id)
    }

    fn needed(&self, id: u16) -> Result<ib_uverbs_attr> {
        self.attribute(id).ok_or_else(|| self.malformed(format_args!("lacks attribute {id:#x}")))
    }

    /// Up to eight bytes travel in the attribute itself.
    pub(super) fn bytes(&self, id: u16) -> Result<Vec<u8>> {
        let Some(ib_uverbs_attr { len, data, .. }) = self.attribute(id) else {
            return Ok(Vec::new());
        };
        let mut bytes = vec![0; len.into()];
        match data.as_bytes().get(..bytes.len()) {
            Some(inline) => bytes.copy_from_slice(inline),
            None => self.memory.read(data, &mut bytes).then_some(()).ok_or(Errno::EFAULT)?,
        }
        Ok(bytes)
    }

    /// A number, or a handle or a descriptor, which have no length.
    pub fn number(&self, id: u16) -> Result<u64> {
        let number = match self.needed(id)? {
            ib_uverbs_attr { len: 0, data, .. } => data,
            ib_uverbs_attr { len: ..=8, .. } => zero_extended(&self.bytes(id)?),
            _ => {
                return Err(self.malformed(format_args!("has too many bytes in attribute {id:#x}")));
            }
        };
        trace!(" {id:x}={}", Hex(number.as_bytes(), Some(&self.memory)));
        Ok(number)
    }

    pub(super) fn optional(&self, id: u16) -> Result<Option<u64>> {
        self.attribute(id).map(|_| self.number(id)).transpose()
    }

    /// The buffer of an output, which is empty if it is missing.
    pub(super) fn output(&self, id: u16) -> Room {
        let mut attributes = self.attributes.borrow_mut();
        attributes.iter_mut().find(|it| it.attr_id == id).map_or_else(Room::default, |it| {
            it.flags |= VALID_OUTPUT;
            Room { address: it.data, length: it.len.into() }
        })
    }

    /// Fills an output, with zeros after the value.
    pub fn reply(&self, id: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        let (room, bytes) = (self.output(id), value.as_bytes());
        self.memory.write(room.address, &vec![0; room.length]);
        self.send(format_args!("{id:x}"), room, bytes)
    }

    /// Runs `make`, and tells the program the handle or the descriptor that it returns.
    pub fn create(&self, id: u16, make: impl FnOnce() -> Result<u32>) -> Result<()> {
        self.needed(id)?;
        let handle = make()?;
        trace!(" {id:x}>#{handle}");
        let mut attributes = self.attributes.borrow_mut();
        attributes.iter_mut().filter(|it| it.attr_id == id).for_each(|it| it.data = handle.into());
        Ok(())
    }
}
