//! The commands of each kind of kernel object, as methods of [`Uverbs`].
//!
//! They return the kernel's errno as it is. Those that take addresses inside their arguments (SGEs,
//! a driver's private data) pass them on unchecked: the drivers that call them answer for those.

mod address;
mod context;
mod counters;
mod cq;
mod device;
mod event;
mod flow;
mod memory;
mod onboard;
mod port;
mod post;
mod qp;
mod srq;
mod vendor;
mod wq;
mod xrc;

use ibvrs_core::Errno;

pub use self::{
    context::ContextGrant,
    cq::{CqBuffer, CqRequest},
    event::{EventFile, read_async_event, read_cq_event},
    flow::{EspAction, FlowSpec},
    memory::Pd,
    post::{Doorbell, RecvQueue, encode_send},
    qp::{QpOwner, QpRequest},
    srq::{SrqGrant, SrqKind, SrqRequest},
    wq::WqRequest,
};
use crate::{Udata, Uverbs, Wire, transport::Method};

/// The ids of a destroy, in both encodings.
struct Destroy {
    object: u16,
    method: u16,
    handle_attribute: u16,
    /// Where the counts of events come back, for an object that has events.
    reply_attribute: Option<u16>,
    command: u32,
}

/// An enumeration as a byte. A value past that must not wrap into a valid one.
fn byte(value: u32) -> Result<u8, Errno> {
    u8::try_from(value).map_err(|_| Errno::EINVAL)
}

impl Uverbs {
    /// Destroys an object that has only a native method for it.
    fn release(&self, object: u16, method: u16, attribute: u16, handle: u32) -> Result<(), Errno> {
        self.method(Method::<1>::new(object, method).handle(attribute, handle))
    }

    /// Destroys an object. `request` is the fixed-struct form, which names `handle` too.
    fn destroy<Reply: Wire>(
        &self,
        ids: Destroy,
        handle: u32,
        request: &impl Wire,
    ) -> Result<Reply, Errno> {
        let mut reply = Reply::default();
        let mut method = Method::<2>::new(ids.object, ids.method);
        method.handle(ids.handle_attribute, handle);
        if let Some(attribute) = ids.reply_attribute {
            method.output(attribute, reply.as_mut_bytes());
        }
        if self.try_method(&mut method)? {
            return Ok(reply);
        }
        self.command(ids.command, request, Udata::default())
    }
}
