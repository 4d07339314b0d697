//! Listeners and connections for tokio.

mod connection;
mod listener;
mod runtime;

pub use self::{connection::AsyncConnection, listener::AsyncListener};
