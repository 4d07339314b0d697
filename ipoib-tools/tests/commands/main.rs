//! `ipoibctl` as its users meet it: each test runs the binary.

mod common;
#[cfg(feature = "lab")]
mod driver;
mod no_device;
