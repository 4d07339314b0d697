//! An echo server on tokio, and a few clients that check its answers.
//!
//! ```sh
//! cargo run --example tokio_echo
//! ```

#![forbid(unsafe_code)]

use std::{
    error::Error,
    net::{IpAddr, SocketAddr},
};

use cm_client::{AsyncConnection, AsyncListener, Options, Result};
use libibverbs_rs::{Context, Discovery, GidFilter, GidKind};
use tokio::task::JoinSet;

const CLIENTS: usize = 4;
const MESSAGES: usize = 100;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let context = Discovery::new().shm(true).open()?;
    let options = Options::new().context(&context);
    let listener = AsyncListener::bind_with((address_of(&context)?, 0), &options).await?;
    let address = listener.local_addr();
    println!("listening at {address} on {}", context.device().name());

    let mut tasks = JoinSet::new();
    for client in 0..CLIENTS {
        tasks.spawn(call(client, address, options.clone()));
    }
    for _ in 0..CLIENTS {
        let (connection, _) = listener.accept().await?;
        tasks.spawn(echo(connection));
    }
    while let Some(outcome) = tasks.join_next().await {
        outcome??;
    }
    println!("{CLIENTS} clients each had {MESSAGES} messages echoed");
    Ok(())
}

/// Sends every message back, until the client disconnects.
async fn echo(connection: AsyncConnection) -> Result<()> {
    while let Some(message) = connection.recv().await? {
        connection.send(&message).await?;
    }
    Ok(())
}

async fn call(client: usize, server: SocketAddr, options: Options) -> Result<()> {
    let connection = AsyncConnection::connect_with(server, &[], &options).await?;
    for n in 0..MESSAGES {
        let message = format!("message {n} of client {client}");
        connection.send(message.as_bytes()).await?;
        assert_eq!(connection.recv().await?.as_deref(), Some(message.as_bytes()));
    }
    connection.shutdown().await
}

/// On RoCE a GID is an IP address of the device. Elsewhere the loopback address reaches it.
fn address_of(context: &Context) -> Result<IpAddr> {
    let (port, roce) = (context.active_port()?, GidFilter::new().kind(GidKind::RoceV2));
    let gid = port.and_then(|port| Some(port.routable_gid(&roce)?.gid()));
    Ok(gid.map_or([127, 0, 0, 1].into(), IpAddr::from))
}
