//! The kernel's `rdma_cm` device. Each command is one `write()`.

use std::{
    fs::File,
    io::Write,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
};

use ibvrs_abi::{
    kernel::{ucma::*, write::ib_uverbs_qp_attr},
    rdmacm::*,
    verbs::*,
};
use ibvrs_core::{
    Cookie, Doing, Errno, Error, Result, cancellable_write, qp_attributes_from_kernel,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Handle, IdAddresses, Setting, Transport, event_param};
use crate::{Address, Ece, Params, PrivateData, Reject, params::pack, verbs::DeviceKey};

pub struct Kernel(File);

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
struct Command<T>(rdma_ucm_cmd_hdr, T);

impl<T> Command<T> {
    fn new(cmd: u32, body: T, room: usize) -> Self {
        Self(rdma_ucm_cmd_hdr { cmd, input: size_of::<T>() as u16, out: room as u16 }, body)
    }
}

/// The address at which the kernel is to write an answer.
fn address_of(answer: &mut [u8]) -> u64 {
    answer.as_mut_ptr().expose_provenance() as u64
}

impl Kernel {
    pub fn open() -> Result<Self> {
        ibvrs_uverbs::cdev::open_rdma_cm().map(Self)
    }

    fn execute<T: IntoBytes + Immutable>(&self, cmd: u32, body: T) -> std::io::Result<()> {
        self.execute_into(cmd, &mut [], |_| body)
    }

    fn execute_with_response<T: IntoBytes + Immutable, R: FromBytes + IntoBytes>(
        &self,
        cmd: u32,
        body: impl FnOnce(u64) -> T,
    ) -> std::io::Result<R> {
        let mut answer = R::new_zeroed();
        self.execute_into(cmd, answer.as_mut_bytes(), body).map(|()| answer)
    }

    fn execute_into<T: IntoBytes + Immutable>(
        &self,
        cmd: u32,
        answer: &mut [u8],
        body: impl FnOnce(u64) -> T,
    ) -> std::io::Result<()> {
        let command = Command::new(cmd, body(address_of(answer)), answer.len());
        (&self.0).write(command.as_bytes()).map(drop)
    }

    fn query(&self, id: Handle, option: u32, answer: &mut [u8]) -> Result<()> {
        let query = |response| rdma_ucm_query { response, id, option };
        self.execute_into(RDMA_USER_CM_CMD_QUERY, answer, query).doing("query the id")
    }

    fn query_address(&self, id: Handle, option: u32) -> Result<rdma_ucm_query_addr_resp> {
        // Kernels before 5.8 leave the index as it is.
        let mut answer = rdma_ucm_query_addr_resp { ibdev_index: u32::MAX, ..Default::default() };
        self.query(id, option, answer.as_mut_bytes()).map(|()| answer)
    }

    /// Asks for records that follow their count, with room for `most` of them.
    fn query_list<T: FromBytes>(&self, id: Handle, option: u32, most: usize) -> Result<Vec<T>> {
        const HEAD: usize = 8;
        let mut answer = vec![0; HEAD + most * size_of::<T>()];
        self.query(id, option, &mut answer)?;
        let count = u32::read_from_prefix(&answer).map_or(0, |(count, _)| count as usize);
        let records = answer[HEAD..].chunks(size_of::<T>()).take(count);
        Ok(records.filter_map(|bytes| T::read_from_bytes(bytes).ok()).collect())
    }
}

impl AsFd for Kernel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Transport for Kernel {
    fn create(&self, uid: Cookie, space: rdma_port_space, kind: ibv_qp_type) -> Result<Handle> {
        let (ps, qp_type) = (space.0 as u16, kind.0 as u8);
        let create = |response| rdma_ucm_create_id { uid, response, ps, qp_type, reserved: [0; 5] };
        self.execute_with_response(RDMA_USER_CM_CMD_CREATE_ID, create)
            .doing(format_args!("create an id in {space:?}"))
    }

    fn destroy(&self, id: Handle) -> Result<u32> {
        let destroy = |response| rdma_ucm_destroy_id { response, id, reserved: 0 };
        self.execute_with_response(RDMA_USER_CM_CMD_DESTROY_ID, destroy).doing("destroy the id")
    }

    fn adopt(&self, id: Handle, from: &dyn Transport) -> Result<u32> {
        let migrate = |response| rdma_ucm_migrate_id { response, id, fd: from.as_fd().as_raw_fd() };
        self.execute_with_response(RDMA_USER_CM_CMD_MIGRATE_ID, migrate)
            .doing("move the id to another channel")
    }

    fn set(&self, id: Handle, setting: Setting<'_>) -> Result<()> {
        let flag = |on: bool| if on { &1i32 } else { &0 }.as_bytes();
        let (level, optname, value) = match &setting {
            Setting::Tos(tos) => (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, tos.as_bytes()),
            Setting::ReuseAddress(on) => (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, flag(*on)),
            Setting::FamilyOnly(on) => (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, flag(*on)),
            Setting::AckTimeout(to) => (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, to.as_bytes()),
            Setting::Path(paths) => (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, paths.as_bytes()),
        };
        let (optval, optlen) = (value.as_ptr().expose_provenance() as u64, value.len() as u32);
        let set = rdma_ucm_set_option { optval, id, level, optname, optlen };
        self.execute(RDMA_USER_CM_CMD_SET_OPTION, set).doing(format_args!("set {setting:?} now"))
    }

    fn bind(&self, id: Handle, address: &Address) -> Result<()> {
        let (addr, addr_size) = (address.storage(), address.size() as u16);
        self.execute(RDMA_USER_CM_CMD_BIND, rdma_ucm_bind { id, addr_size, reserved: 0, addr })
            .doing(format_args!("bind to {address}"))
            .map_err(|error| match error.errno() {
                errno @ Errno::ENODEV => Error::new(errno, format!("no RDMA device has {address}")),
                _ => error,
            })
    }

    fn resolve_address(
        &self,
        id: Handle,
        from: Option<&Address>,
        to: &Address,
        ms: u32,
    ) -> Result<()> {
        let resolve = rdma_ucm_resolve_addr {
            id,
            timeout_ms: ms,
            src_size: from.map_or(0, Address::size) as u16,
            dst_size: to.size() as u16,
            reserved: 0,
            src_addr: from.map(Address::storage).unwrap_or_default(),
            dst_addr: to.storage(),
        };
        self.execute(RDMA_USER_CM_CMD_RESOLVE_ADDR, resolve).doing(format_args!("resolve {to}"))
    }

    fn resolve_route(&self, id: Handle, ms: u32) -> Result<()> {
        self.execute(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route { id, timeout_ms: ms })
            .doing("resolve the route")
    }

    fn resolve_service(&self, id: Handle, service: &str) -> Result<()> {
        let mut resolve = rdma_ucm_resolve_ib_service { id, ..Default::default() };
        let number = match service.strip_prefix("0x").or(service.strip_prefix("0X")) {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => u64::from_str_radix(service, if service.starts_with('0') { 8 } else { 10 }),
        };
        match number {
            Ok(number) => {
                (resolve.service_id, resolve.flags) = (number, RDMA_USER_CM_IB_SERVICE_FLAG_ID);
            }
            Err(_) if service.len() < resolve.service_name.len() => {
                resolve.service_name[..service.len()].copy_from_slice(service.as_bytes());
                resolve.flags = RDMA_USER_CM_IB_SERVICE_FLAG_NAME;
            }
            Err(_) => return Err(Error::invalid("the name of a service has 63 bytes at most")),
        }
        self.execute(RDMA_USER_CM_CMD_RESOLVE_IB_SERVICE, resolve)
            .doing(format_args!("look up the service {service:?}, which needs Linux 6.18"))
    }

    fn addresses(&self, id: Handle) -> Result<IdAddresses> {
        let found = self.query_address(id, RDMA_USER_CM_QUERY_ADDR)?;
        let index = Some(found.ibdev_index).filter(|&index| index != u32::MAX);
        Ok(IdAddresses {
            source: Address::parse(found.src_addr.as_bytes()),
            destination: Address::parse(found.dst_addr.as_bytes()),
            device: (found.node_guid != 0).then_some(DeviceKey { guid: found.node_guid, index }),
            port: found.port_num,
            pkey: found.pkey,
        })
    }

    fn gids(&self, id: Handle) -> Result<[ibv_gid; 2]> {
        let found = self.query_address(id, RDMA_USER_CM_QUERY_GID)?;
        let gid = |end: Storage| Address::parse(end.as_bytes()).map(|address| address.gid());
        Ok([found.src_addr, found.dst_addr].map(|end| gid(end).unwrap_or_default()))
    }

    fn paths(&self, id: Handle) -> Result<Vec<ibv_path_data>> {
        // The kernel keeps a primary path and an alternate one, but older ones count a record and
        // leave it out if it would just fill the room. So there is as much as rdma-core offers.
        self.query_list(id, RDMA_USER_CM_QUERY_PATH, 6)
    }

    fn services(&self, id: Handle) -> Result<Vec<ib_user_service_rec>> {
        let most = usize::from(u16::MAX - 8) / size_of::<ib_user_service_rec>();
        self.query_list(id, RDMA_USER_CM_QUERY_IB_SERVICE, most)
    }

    fn qp_attributes(
        &self,
        id: Handle,
        state: ibv_qp_state,
    ) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)> {
        let body = |response| rdma_ucm_init_qp_attr { response, id, qp_state: state.0 };
        let found: ib_uverbs_qp_attr = self
            .execute_with_response(RDMA_USER_CM_CMD_INIT_QP_ATTR, body)
            .doing(format_args!("get the attributes for {state:?} at this stage"))?;
        // Bits 21 to 24 are the kernel's own, and `ibv_modify_qp` refuses them.
        let mask = ibv_qp_attr_mask::from_bits_truncate(found.qp_attr_mask);
        Ok((ibv_qp_attr { qp_state: state, ..qp_attributes_from_kernel(&found) }, mask))
    }

    fn listen(&self, id: Handle, backlog: i32) -> Result<()> {
        self.execute(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen { id, backlog }).doing("listen")
    }

    fn connect(&self, id: Handle, params: &Params, ece: Ece) -> Result<()> {
        let connect = rdma_ucm_connect { conn_param: params.to_kernel(), id, reserved: 0, ece };
        self.execute(RDMA_USER_CM_CMD_CONNECT, connect).doing("connect")
    }

    fn accept(&self, id: Handle, uid: Cookie, params: &Params, ece: Ece) -> Result<()> {
        let accept = rdma_ucm_accept { uid, conn_param: params.to_kernel(), id, reserved: 0, ece };
        self.execute(RDMA_USER_CM_CMD_ACCEPT, accept).doing("accept the request")
    }

    fn reject(&self, id: Handle, reason: Reject, data: &PrivateData) -> Result<()> {
        let reject = rdma_ucm_reject {
            id,
            private_data_len: data.len() as u8,
            reason: reason as u8,
            reserved: [0; 2],
            private_data: pack(data),
        };
        self.execute(RDMA_USER_CM_CMD_REJECT, reject).doing("reject the request")
    }

    fn establish(&self, id: Handle) -> Result<()> {
        self.execute(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept { id, ..Default::default() })
            .doing("establish the connection")
    }

    fn notify(&self, id: Handle, event: ibv_event_type) -> Result<()> {
        self.execute(RDMA_USER_CM_CMD_NOTIFY, rdma_ucm_notify { id, event: event.0 })
            .doing(format_args!("pass on {event:?}"))
    }

    fn disconnect(&self, id: Handle) -> Result<()> {
        self.execute(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect { id }).doing("disconnect")
    }

    fn join(
        &self,
        id: Handle,
        uid: Cookie,
        group: &Address,
        role: rdma_cm_mc_join_flags,
    ) -> Result<Handle> {
        let (addr, addr_size, join_flags) = (group.storage(), group.size() as u16, role.0 as u16);
        let join =
            |response| rdma_ucm_join_mcast { response, uid, id, addr_size, join_flags, addr };
        self.execute_with_response(RDMA_USER_CM_CMD_JOIN_MCAST, join)
            .doing(format_args!("join {group}"))
    }

    fn leave(&self, group: Handle) -> Result<u32> {
        let leave = |response| rdma_ucm_destroy_id { response, id: group, reserved: 0 };
        self.execute_with_response(RDMA_USER_CM_CMD_LEAVE_MCAST, leave).doing("leave the group")
    }

    fn post_event(
        &self,
        id: Handle,
        kind: rdma_cm_event_type,
        status: i32,
        value: u64,
    ) -> Result<()> {
        let param = event_param(value.as_bytes());
        let post = rdma_ucm_write_cm_event { id, reserved: 0, event: kind.0, status, param };
        self.execute(RDMA_USER_CM_CMD_WRITE_CM_EVENT, post)
            .doing("post an event, which needs Linux 6.18")
    }

    fn next_event(&self) -> Result<rdma_ucm_event_resp> {
        let mut event = rdma_ucm_event_resp::default();
        let get = rdma_ucm_get_event { response: address_of(event.as_mut_bytes()) };
        let command = Command::new(RDMA_USER_CM_CMD_GET_EVENT, get, size_of_val(&event));
        match cancellable_write(self.0.as_fd(), command.as_bytes()) {
            Err(Errno::EAGAIN) => Err(Error::new(Errno::EAGAIN, "nothing is ready")),
            waited => waited.doing("wait for an event").map(|_| event),
        }
    }
}
