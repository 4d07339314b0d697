//! Turning a transport's event into the application's, and doing what it calls for.

use std::sync::Arc;

use ibvrs_abi::{kernel::ucma::*, rdmacm::*};
use ibvrs_core::{Result, address_from_kernel, log};
use zerocopy::FromBytes;

use super::{Id, PublicId, State, TransportId, new_cookie, resolve::AddrInfoState};
use crate::{Channel, Detail, Event, Params, params::unpack, verbs::Device};

impl<F: PublicId> Id<F> {
    /// Returns `None` for an event that the application is not to see, which is thus acknowledged.
    pub(crate) fn process_event(
        self: Arc<Self>,
        channel: &Arc<Channel<F>>,
        raw: &rdma_ucm_event_resp,
    ) -> Result<Option<Event<F>>> {
        let kind = rdma_cm_event_type(raw.event);
        let detail = detail(kind, &raw.param, self.is_datagram());
        let (id, status) = (self.clone(), raw.status);
        let mut event =
            Event { id, listener: None, kind, status, detail, fault: None, group: None };
        if kind == RDMA_CM_EVENT_CONNECT_REQUEST {
            return match self.create_request_id(channel, raw, event) {
                // The next request would fare no better, and the listener would wait for ever.
                Err(error) if error.is_shortage() => Err(error),
                created => Ok(created.inspect_err(warn).ok()),
            };
        }
        let mut state = self.state();
        if state.failed && matches!(kind, RDMA_CM_EVENT_REJECTED | RDMA_CM_EVENT_DISCONNECTED) {
            return Ok(None);
        }
        let handled = self.handle_event(&mut state, raw, &mut event);
        drop(state);
        match handled {
            Ok(()) => _ = event.outcome().inspect_err(warn),
            Err(error) => {
                warn(&error);
                event.status = -(error.errno() as i32);
                event.kind = match event.kind {
                    RDMA_CM_EVENT_ADDR_RESOLVED => RDMA_CM_EVENT_ADDR_ERROR,
                    RDMA_CM_EVENT_ROUTE_RESOLVED => RDMA_CM_EVENT_ROUTE_ERROR,
                    RDMA_CM_EVENT_MULTICAST_JOIN => RDMA_CM_EVENT_MULTICAST_ERROR,
                    RDMA_CM_EVENT_ADDRINFO_RESOLVED => RDMA_CM_EVENT_ADDRINFO_ERROR,
                    _ => RDMA_CM_EVENT_CONNECT_ERROR,
                };
                event.fault = Some(error);
            }
        }
        Ok(Some(event))
    }

    fn handle_event(
        &self,
        state: &mut State<F>,
        raw: &rdma_ucm_event_resp,
        event: &mut Event<F>,
    ) -> Result<()> {
        match event.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => {
                self.query_addresses(state)?;
                state.device()?;
            }
            RDMA_CM_EVENT_ROUTE_RESOLVED => self.query_paths(state)?,
            RDMA_CM_EVENT_CONNECT_RESPONSE => {
                state.remote_ece = raw.ece;
                if let Some(qp) = self.public_id.qp() {
                    self.process_reply(state, &qp).inspect_err(|_| {
                        state.failed = true;
                        self.fail_qp();
                    })?;
                    event.kind = RDMA_CM_EVENT_ESTABLISHED;
                }
            }
            RDMA_CM_EVENT_REJECTED => self.fail_qp(),
            RDMA_CM_EVENT_DEVICE_REMOVAL => state.device.iter().for_each(Device::set_removed),
            RDMA_CM_EVENT_MULTICAST_JOIN | RDMA_CM_EVENT_MULTICAST_ERROR => {
                let group = state.groups.iter_mut().find(|group| group.cookie == raw.uid);
                if let (Some(group), Detail::Datagram { address, tag, .. }) =
                    (group, &mut event.detail)
                {
                    (event.group, *tag) = (Some(group.acks.clone()), Some(group.tag));
                    if event.kind == RDMA_CM_EVENT_MULTICAST_JOIN {
                        group.joined(self.public_id.qp(), address)?;
                    }
                }
            }
            RDMA_CM_EVENT_ADDRINFO_RESOLVED => self.query_services(state)?,
            RDMA_CM_EVENT_ADDRINFO_ERROR => state.lookup = AddrInfoState::None,
            RDMA_CM_EVENT_INTERNAL => event.kind = RDMA_CM_EVENT_ADDRINFO_RESOLVED,
            _ => {}
        }
        Ok(())
    }

    /// Makes the id of a request to this listener. If that fails, the request is rejected.
    fn create_request_id(
        self: Arc<Self>,
        channel: &Arc<Channel<F>>,
        raw: &rdma_ucm_event_resp,
        mut event: Event<F>,
    ) -> Result<Event<F>> {
        let public_id = self.exclusively(F::for_request);
        let transport_id = TransportId { channel: channel.clone(), private: false, handle: raw.id };
        let id = Self::at(transport_id, new_cookie(), public_id, self.space, self.qp_type);
        if self.private_channel().is_some() {
            id.migrate(None, drop)?;
        }
        let mut state = id.state();
        state.remote_ece = raw.ece;
        if let Detail::Connection(params) = &event.detail {
            state.requested_depths = (params.responder_resources, params.initiator_depth);
        }
        id.query_addresses(&mut state)?;
        id.query_paths(&mut state)?;
        drop(state);
        (event.id, event.listener) = (id, Some(self));
        Ok(event)
    }
}

fn warn(error: &ibvrs_core::Error) {
    log::warn(format_args!("rdma_get_cm_event: {error}"));
}

fn detail(kind: rdma_cm_event_type, param: &EventParam, datagram: bool) -> Detail {
    fn read<T: FromBytes>(param: &EventParam) -> T {
        T::read_from_prefix(param).map_or_else(|_| T::new_zeroed(), |(value, _)| value)
    }
    let multicast = matches!(kind, RDMA_CM_EVENT_MULTICAST_JOIN | RDMA_CM_EVENT_MULTICAST_ERROR);
    if kind == RDMA_CM_EVENT_USER {
        Detail::User(read(param))
    } else if datagram || multicast {
        let ud: rdma_ucm_ud_param = read(param);
        Detail::Datagram {
            private_data: unpack(&ud.private_data, ud.private_data_len),
            address: address_from_kernel(&ud.ah_attr),
            qp_num: ud.qp_num,
            qkey: ud.qkey,
            tag: None,
        }
    } else {
        Detail::Connection(Params::from_kernel(&read(param)))
    }
}
