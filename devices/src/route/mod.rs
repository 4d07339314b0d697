//! Working out how to reach a peer.

mod ethernet;
mod reply;

pub use self::{ethernet::resolve_ethernet, reply::reply_address};
