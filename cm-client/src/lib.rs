//! RDMA connections and multicast groups by IP address, with no `unsafe` and no C library.
//!
//! This is what librdmacm is for C, on top of [`libibverbs_rs`]. It speaks to the same peers, over
//! InfiniBand, RoCE, iWARP and `shm0`.
//!
//! | to | use |
//! |---|---|
//! | exchange messages, and read or write a peer's memory | [`Listener`] and [`Connection`] |
//! | do so in async code | `AsyncListener` and `AsyncConnection`, with the feature `tokio` |
//! | see a request before answering it | [`Listener::next_request`] |
//! | connect a QP of your own, such as one with a shared CQ or an SRQ | [`Route`] or [`ConnectRequest::accept_qp`], and [`Link`] |
//! | do so in async code, for thousands of clients | `AsyncRoute` and `AsyncLink` |
//! | join a multicast group | [`Group`] |
//!
//! ```
//! use cm_client::{Connection, Listener, Options};
//! use libibverbs_rs::shm::Fabric;
//!
//! // A device that needs no adapter. With one, `Listener::bind` and `Connection::connect` will do.
//! let options = Options::new().context(&Fabric::private()?.open()?);
//! let listener = Listener::bind_with("127.0.0.1:0", &options)?;
//! let address = listener.local_addr();
//!
//! let server = std::thread::spawn(move || {
//!     let (connection, _) = listener.accept()?;
//!     while let Some(message) = connection.recv()? {
//!         connection.send(&message.to_ascii_uppercase())?;
//!     }
//!     Ok::<(), cm_client::Error>(())
//! });
//!
//! let connection = Connection::connect_with(address, &[], &options)?;
//! connection.send(b"hello")?;
//! assert_eq!(connection.recv()?.as_deref(), Some(&b"HELLO"[..]));
//! connection.shutdown()?;
//! server.join().unwrap()?;
//! # Ok::<(), cm_client::Error>(())
//! ```
//!
//! # Devices
//!
//! By default the address chooses among the devices that
//! [`Discovery::new`](libibverbs_rs::Discovery::new) finds. If `shm0` is among them, as with
//! `IBVRS_SHM=1`, it takes all connections, at the loopback addresses and the host's own. Whatever
//! is on one such device at a time shares one [`Context`](libibverbs_rs::Context).
//! [`Options::context`] names a device instead.
//!
//! # Private data
//!
//! A request to connect, and its answer, each carry a few bytes for the application.
//!
//! | at most | request | reply | rejection |
//! |---|--:|--:|--:|
//! | InfiniBand, RoCE, `shm0` | 56 | 196 | 148 |
//! | iWARP | 255 | 255 | 255 |
//!
//! Except on iWARP **they arrive padded with zeros** to that size, so data of varying length must
//! carry its own.
//!
//! # Timeouts
//!
//! A call whose timeout runs out fails with [`TimedOut`](std::io::ErrorKind::TimedOut). With a
//! timeout of zero it never waits, and fails with [`WouldBlock`](std::io::ErrorKind::WouldBlock).
//! Either way the listener or the connection can be used as before.

#![forbid(unsafe_code)]

mod acceptor;
mod addresses;
#[cfg(feature = "tokio")]
mod asynchronous;
mod connection;
mod devices;
mod error;
mod id;
mod link;
mod listener;
mod multicast;
mod options;
mod public_id;
mod request;
mod route;
mod runtime;

#[cfg(feature = "tokio")]
pub use self::asynchronous::{AsyncConnection, AsyncLink, AsyncListener, AsyncRoute};
pub use self::{
    connection::{Connection, Message},
    error::{Error, Result},
    link::{Event, Link},
    listener::Listener,
    multicast::{Group, Membership},
    options::Options,
    request::ConnectRequest,
    route::Route,
};
