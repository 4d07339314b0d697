//! Verbs, through the public C interface of libibverbs.

#![allow(unsafe_code)]

mod context;
mod data_path;
mod device;
mod qp;
mod registry;

pub use self::{
    device::{ListedDevice, Verbs},
    qp::Qp,
    registry::all_devices,
};
