//! The library of `ipoibctl`. Internal: the stable interface is the command and its JSON.
//!
//! | module | job |
//! |---|---|
//! | [`partition`], [`hardware`], [`mgid`] | IPoIB's names and addresses, which need no device |
//! | [`link`] | interfaces, over rtnetlink |
//! | [`host`] | one reading of all interfaces and RDMA ports, and how they belong together |
//! | the others | a command each |
//!
//! What derives `Serialize` is that JSON. A field may be added, but none is ever renamed, removed
//! or given another meaning.

pub mod check;
pub mod configure;
mod error;
pub mod groups;
pub mod hardware;
pub mod host;
pub mod join;
pub mod link;
pub mod list;
pub mod mgid;
pub mod partition;
pub mod resolve;
pub mod watch;

pub use error::{Error, Result};
