//! Verbs, through the public C interface of libibverbs.

#![allow(unsafe_code)]

mod data_path;
mod device;
mod qp;
mod registry;
pub mod sys;

pub use self::{
    device::{Listed, Verbs},
    qp::Qp,
    registry::all_devices,
};
