//! Connections that have their own QP and buffers.

mod alarm;
mod blocking;
mod engine;
mod message;
mod queues;

pub use self::{blocking::Connection, message::Message};
pub(crate) use self::{engine::Engine, queues::Queues};
