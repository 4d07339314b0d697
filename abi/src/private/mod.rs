//! The private interface between rdma-core and its C providers, as of release 65. [`RELEASES`] says
//! how the earlier ones differ.
//!
//! No package installs these headers, so the C compiler cannot vouch for this module. The
//! differential test does, against the libraries of each release.

mod device;
mod objects;
mod ops;
mod releases;

pub use self::{device::*, objects::*, ops::*, releases::*};
