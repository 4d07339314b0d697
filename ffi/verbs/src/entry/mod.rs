//! The exported functions, a file for each kind of object. Each is described by the manual page of
//! its name, in section 3.
//!
//! Their argument types (`args`) carry what the caller guarantees, so most bodies are safe code.
//! A function is `unsafe` where the types cannot say it all: it frees an object, or it takes an
//! address and a length.

#![allow(unsafe_code)]

pub mod address;
pub mod buffer;
pub mod cq;
pub mod device;
pub mod event;
pub mod forwarded;
pub mod marshal;
pub mod memory;
pub mod port;
pub mod qp;
pub mod rates;
pub mod region;
pub mod srq;
pub mod strings;
pub mod sysfs;
pub mod view;
