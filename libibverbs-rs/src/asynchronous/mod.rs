//! Waiting on a tokio runtime.

mod dispatcher;
mod queue_pair;
mod streams;

pub use self::{
    dispatcher::Dispatcher,
    queue_pair::AsyncQueuePair,
    streams::{AsyncCompletions, AsyncEvents},
};
