//! Whether a server is ready for its client.

use std::path::Path;
use std::process::Command;

use procfs::net::TcpState;

use crate::program::Running;
use crate::shell::stdout_of;

/// Where a server waits.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Port {
    Tcp(u16),
    /// A datagram rsocket holds the kernel's UDP port.
    Udp(u16),
    /// Of the RDMA connection manager, in any port space.
    Cm(u16),
    /// At no port: it is ready once it has printed this.
    Announced(&'static str),
}

impl Port {
    /// Whether `server` waits here. `fabric` is its shm0 fabric, if it has one.
    pub(crate) fn is_open(self, server: &Running, fabric: Option<&Path>) -> bool {
        match (self, fabric) {
            (Self::Tcp(port), _) => tcp_listens(port),
            (Self::Udp(port), _) => udp_is_bound(port),
            (Self::Cm(port), None) => kernel_cm_listens(port),
            (Self::Cm(_), Some(fabric)) => shm_cm_listens(fabric),
            (Self::Announced(words), _) => server.output("stdout").contains(words),
        }
    }
}

fn tcp_listens(port: u16) -> bool {
    // Without IPv6 the second table is absent.
    let sockets = procfs::net::tcp().expect("/proc/net/tcp");
    let mut sockets = sockets.into_iter().chain(procfs::net::tcp6().unwrap_or_default());
    sockets.any(|socket| socket.state == TcpState::Listen && socket.local_address.port() == port)
}

fn udp_is_bound(port: u16) -> bool {
    let sockets = procfs::net::udp().expect("/proc/net/udp");
    sockets.iter().any(|socket| socket.local_address.port() == port)
}

fn kernel_cm_listens(port: u16) -> bool {
    let ids = stdout_of(Command::new("rdma").args(["resource", "show", "cm_id"]));
    let port = format!(":{port}");
    let mut listeners = ids.lines().filter(|id| id.contains(" state LISTEN "));
    listeners.any(|id| id.split_whitespace().any(|word| word.ends_with(&port)))
}

/// Any listener counts, as each test has a fabric of its own.
fn shm_cm_listens(fabric: &Path) -> bool {
    let mut find = Command::new("find");
    find.arg(fabric).args(["-path", "*/cm/ports/*-listening-*"]);
    find.output().is_ok_and(|found| !found.stdout.is_empty())
}
