//! Our layouts, constants and exported symbols, against rdma-core's and the kernel's.

mod claims;
mod exports;
mod layouts;
#[cfg(feature = "lab")]
mod mummy;
