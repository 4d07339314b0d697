//! Listeners, connections and links for tokio.

mod connection;
mod link;
mod listener;
mod runtime;

pub use self::{
    connection::AsyncConnection,
    link::{AsyncLink, AsyncRoute},
    listener::AsyncListener,
};
