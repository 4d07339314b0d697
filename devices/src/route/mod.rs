//! Working out how to reach a peer.

#[cfg(feature = "ethernet")]
mod ethernet;
mod reply;

#[cfg(feature = "ethernet")]
pub use self::ethernet::resolve_ethernet;
pub use self::reply::reply_address;
