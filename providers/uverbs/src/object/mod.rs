//! The commands of each kind of kernel object, as methods of [`Uverbs`].
//!
//! They return the kernel's errno as it is. Those that take addresses inside their arguments (SGEs,
//! a driver's private data) pass them on unchecked: the drivers that call them answer for those.

mod address;
mod context;
mod cq;
mod device;
mod event;
mod memory;
mod port;
mod post;
mod qp;
mod srq;

use ibvrs_core::Errno;

pub use self::post::{Doorbell, RecvQueue};
pub(crate) use self::{context::Context, event::*};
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

impl Uverbs {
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
