//! Socket options, and their defaults from rdma-core's files in `/etc/rdma/rsocket`.

use std::{fs, str::FromStr, sync::LazyLock, time::Duration};

use ibvrs_abi::rdmacm::*;
use ibvrs_cm::parse_paths;
use ibvrs_core::{Errno, Error, Result};
use libc::*;
use zerocopy::{FromBytes, IntoBytes};

use super::stream::wire::TableSize;

/// Queue depths travel in 16 bits.
const MAX_DEPTH: u32 = 0xfffe;
/// Lengths travel in 29.
const MAX_BUFFER: u32 = 1 << 28;
/// The least room for which a socket counts as writable, and the size of a datagram with its header.
pub const LOW_WATER: usize = 2048;

fn read<T: FromStr>(path: &str) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn configured(name: &str) -> Option<u32> {
    read(&format!("/etc/rdma/rsocket/{name}"))
}

/// How long a call polls before it sleeps.
pub static SPIN: LazyLock<Duration> =
    LazyLock::new(|| Duration::from_micros(configured("polling_time").unwrap_or(10).into()));

static DEFAULTS: LazyLock<Options> = LazyLock::new(|| Options {
    send_depth: configured("sqsize_default").unwrap_or(384).min(MAX_DEPTH),
    receive_depth: configured("rqsize_default").unwrap_or(384).min(MAX_DEPTH),
    inline: configured("inline_default").unwrap_or(64).min(MAX_DEPTH),
    send_buffer: send_buffer(configured("wmem_default").unwrap_or(128 << 10)),
    receive_buffer: receive_buffer(configured("mem_default").unwrap_or(128 << 10)),
    mappings: TableSize::near(configured("iomap_size").unwrap_or(0)),
    linger: [1, 0],
    ..Options::default()
});

fn send_buffer(bytes: u32) -> u32 {
    bytes.clamp(2 * LOW_WATER as u32, MAX_BUFFER)
}

/// It is handed to the peer in halves.
fn receive_buffer(bytes: u32) -> u32 {
    bytes.clamp(2, MAX_BUFFER) & !1
}

#[derive(Clone, Default)]
pub struct Options {
    pub send_depth: u32,
    pub receive_depth: u32,
    pub inline: u32,
    pub send_buffer: u32,
    pub receive_buffer: u32,
    /// How many `riomap` mappings the peer may have.
    pub mappings: TableSize,
    /// A path to use instead of resolving one.
    pub route: Vec<ibv_path_data>,
    pub keep_alive: bool,
    /// In seconds, or 0 for the kernel's.
    idle: u32,
    linger: [c_int; 2],
    pub reuse_address: bool,
    pub v6_only: bool,
    pub tos: u8,
    // These two are only remembered: nothing is delayed, and there is no urgent data.
    no_delay: bool,
    urgent_inline: bool,
}

impl Options {
    pub fn configured() -> Self {
        DEFAULTS.clone()
    }

    /// How long a connection may be silent before it is probed.
    pub fn idle(&self) -> Duration {
        static KERNELS: LazyLock<u32> =
            LazyLock::new(|| read("/proc/sys/net/ipv4/tcp_keepalive_time").unwrap_or(7200));
        Duration::from_secs(if self.idle == 0 { *KERNELS } else { self.idle }.into())
    }

    /// How long closing waits for a peer that takes nothing.
    pub fn linger(&self) -> Duration {
        Duration::from_secs(match self.linger {
            [on, seconds] if on != 0 && seconds > 0 => seconds as u64,
            _ => 5,
        })
    }

    /// Once the queues and buffers exist they are `fixed`, and their sizes cannot change.
    pub fn set(&mut self, level: c_int, name: c_int, value: &[u8], fixed: bool) -> Result<()> {
        let short = || Error::invalid(format!("the option's value has only {} bytes", value.len()));
        let number = || u32::read_from_prefix(value).map(|(number, _)| number).map_err(|_| short());
        match (level, name) {
            (SOL_RDMA, _) if fixed => {
                return Err(Error::invalid("the rsocket's queues exist already"));
            }
            (SOL_RDMA, RDMA_SQSIZE) => self.send_depth = number()?.min(MAX_DEPTH),
            (SOL_RDMA, RDMA_RQSIZE) => self.receive_depth = number()?.min(MAX_DEPTH),
            (SOL_RDMA, RDMA_INLINE) => self.inline = number()?.min(MAX_DEPTH),
            (SOL_RDMA, RDMA_IOMAPSIZE) => self.mappings = TableSize::near(number()?),
            (SOL_RDMA, RDMA_ROUTE) => self.route = parse_paths(value)?,
            (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) if fixed => {}
            // Linux doubles these too.
            (SOL_SOCKET, SO_SNDBUF) => self.send_buffer = send_buffer(number()?.saturating_mul(2)),
            (SOL_SOCKET, SO_RCVBUF) => {
                self.receive_buffer = receive_buffer(number()?.saturating_mul(2))
            }
            (SOL_SOCKET, SO_LINGER) => {
                self.linger = FromBytes::read_from_prefix(value).map_err(|_| short())?.0
            }
            (SOL_SOCKET, SO_KEEPALIVE) => self.keep_alive = number()? != 0,
            (SOL_SOCKET, SO_REUSEADDR) => self.reuse_address = number()? != 0,
            (SOL_SOCKET, SO_OOBINLINE) => self.urgent_inline = number()? != 0,
            (IPPROTO_IP, IP_TOS) => {
                self.tos =
                    number().map(|tos| tos as u8).or(value.first().copied().ok_or_else(short))?
            }
            (IPPROTO_IPV6, IPV6_V6ONLY) => self.v6_only = number()? != 0,
            (IPPROTO_TCP, TCP_NODELAY) => self.no_delay = number()? != 0,
            (IPPROTO_TCP, TCP_KEEPIDLE) => match number()? {
                seconds @ 1..=0x7fff_ffff => self.idle = seconds,
                _ => return Err(Error::invalid("TCP_KEEPIDLE must be positive")),
            },
            // The device repeats, segments and paces by itself.
            (IPPROTO_TCP, TCP_KEEPCNT | TCP_KEEPINTVL | TCP_MAXSEG | TCP_CONGESTION) => {}
            _ => return Err(unknown(level, name)),
        }
        Ok(())
    }

    pub fn get(&self, level: c_int, name: c_int) -> Result<Vec<u8>> {
        let number: u32 = match (level, name) {
            (SOL_RDMA, RDMA_SQSIZE) => self.send_depth,
            (SOL_RDMA, RDMA_RQSIZE) => self.receive_depth,
            (SOL_RDMA, RDMA_INLINE) => self.inline,
            (SOL_RDMA, RDMA_IOMAPSIZE) => self.mappings.entries(),
            (SOL_RDMA, RDMA_ROUTE) => return Ok(self.route.as_bytes().to_vec()),
            (SOL_SOCKET, SO_SNDBUF) => self.send_buffer,
            (SOL_SOCKET, SO_RCVBUF) => self.receive_buffer,
            (SOL_SOCKET, SO_LINGER) => return Ok(self.linger.as_bytes().to_vec()),
            (SOL_SOCKET, SO_KEEPALIVE) => self.keep_alive.into(),
            (SOL_SOCKET, SO_REUSEADDR) => self.reuse_address.into(),
            (SOL_SOCKET, SO_OOBINLINE) => self.urgent_inline.into(),
            (SOL_SOCKET, SO_BROADCAST | SO_ERROR) => 0,
            (IPPROTO_IP, IP_TOS) => self.tos.into(),
            (IPPROTO_IPV6, IPV6_V6ONLY) => self.v6_only.into(),
            (IPPROTO_TCP, TCP_NODELAY) => self.no_delay.into(),
            (IPPROTO_TCP, TCP_KEEPIDLE) => self.idle().as_secs() as u32,
            (IPPROTO_TCP, TCP_KEEPCNT | TCP_KEEPINTVL | TCP_CONGESTION) => 1,
            _ => return Err(unknown(level, name)),
        };
        Ok(number.as_bytes().to_vec())
    }
}

fn unknown(level: c_int, name: c_int) -> Error {
    Error::new(Errno::EOPNOTSUPP, format!("rsockets have no option {name} at level {level}"))
}
