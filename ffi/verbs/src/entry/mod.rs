//! The functions that C calls outside the data path, a file for each kind of object.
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
pub mod lacking;
pub mod marshal;
pub mod memory;
pub mod port;
pub mod private;
pub mod qp;
pub mod rates;
pub mod slots;
pub mod srq;
pub mod strings;
pub mod sysfs;

use ibvrs_core::{Errno, Result};

/// The outcome of a destroy. With `RDMAV_ALLOW_DISASSOC_DESTROY`, an object whose device is gone
/// counts as destroyed even if the kernel can no longer say so.
fn destroyed<T: Default>(outcome: Result<T>) -> Result<T> {
    match outcome {
        Err(error) if error.errno() == Errno::EIO && private::allows_disassociated() => {
            Ok(T::default())
        }
        outcome => outcome,
    }
}
