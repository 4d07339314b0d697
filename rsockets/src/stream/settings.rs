//! A stream's options: those that reach its id or the service, and those that report its state.

use std::sync::Arc;

use ibvrs_abi::rdmacm::{RDMA_ROUTE, SOL_RDMA};
use ibvrs_cm::Setting;
use ibvrs_core::Result;
use libc::*;
use zerocopy::IntoBytes;

use super::{Phase, State, Stream};
use crate::verbs::DataPath;

impl<D: DataPath> Stream<D> {
    /// `setsockopt`.
    pub fn set_option(self: &Arc<Self>, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        self.monitor.with(|state| {
            let mut options = state.options.clone();
            options.set(
                level,
                name,
                value,
                !matches!(state.phase, Phase::Fresh | Phase::Listening(_) | Phase::ShutDown),
            )?;
            let is_bound = || state.id.route().source.is_some();
            match (level, name) {
                (SOL_SOCKET, SO_REUSEADDR) if !is_bound() => {
                    state.id.set(Setting::ReuseAddress(options.reuse_address))?
                }
                (IPPROTO_IPV6, IPV6_V6ONLY) => {
                    state.id.set(Setting::FamilyOnly(options.v6_only))?
                }
                (IPPROTO_IP, IP_TOS) => state.id.set(Setting::Tos(options.tos))?,
                _ => {}
            }
            state.options = options;
            if matches!((level, name), (SOL_SOCKET, SO_KEEPALIVE) | (IPPROTO_TCP, TCP_KEEPIDLE)) {
                self.schedule_probe(state);
            }
            Ok(())
        })
    }

    /// `getsockopt`.
    pub fn option(&self, level: c_int, name: c_int) -> Result<Vec<u8>> {
        self.monitor.with(|state| {
            let number: c_int = match (level, name) {
                (SOL_SOCKET, SO_TYPE) => SOCK_STREAM,
                (SOL_SOCKET, SO_ERROR) => {
                    state.error.take().map_or(0, |error| error.errno() as c_int)
                }
                (IPPROTO_TCP, TCP_MAXSEG) => {
                    state.id.route().records().next().map_or(2048, |path| 128 << path.mtu.min(5))
                }
                (IPPROTO_TCP, TCP_INFO) => return Ok(state.tcp_info()),
                (SOL_RDMA, RDMA_ROUTE) if state.options.route.is_empty() => {
                    return Ok(state.id.route().paths.as_bytes().to_vec());
                }
                _ => return state.options.get(level, name),
            };
            Ok(number.as_bytes().to_vec())
        })
    }

    pub(super) fn schedule_probe(self: &Arc<Self>, state: &State<D>) {
        let wanted = state.options.keep_alive && !matches!(state.phase, Phase::Closed);
        self.service.schedule_probe(self, wanted.then(|| state.options.idle()));
    }

    /// `SO_KEEPALIVE`'s time has come.
    pub(crate) fn probe(self: &Arc<Self>) {
        // Earlier probes' completions must make room for this one.
        self.monitor.readiness();
        self.monitor.with(|state| {
            if let (Phase::Open, Some(connection)) = (&state.phase, &mut state.connection) {
                connection.probe();
            }
            self.schedule_probe(state);
        });
    }
}

impl<D: DataPath> State<D> {
    /// glibc's `struct tcp_info`, with the state, and the send queue as the congestion window.
    fn tcp_info(&self) -> Vec<u8> {
        const SIZE: usize = 104;
        const WINDOW: usize = 80;
        let mut info = vec![0; SIZE];
        info[0] = match self.phase {
            Phase::Open if !self.hung_up => 1,
            Phase::Listening(_) => 10,
            _ => 7,
        };
        info[WINDOW..][..4].copy_from_slice(self.options.send_depth.as_bytes());
        info
    }
}
