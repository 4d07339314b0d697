//! The kernel's `rdma_cm` device: connections by IP address, between programs of one adapter.
//!
//! Every address of this machine is the adapter's. No message is ever lost or late, so each command has
//! its effect on the peer at once.

mod address;
mod channel;
mod connection;

use std::{
    collections::{BTreeMap, HashMap},
    fs::Metadata,
    net::SocketAddr,
    os::{fd::BorrowedFd, unix::fs::MetadataExt},
};

use ibvrs_abi::{kernel::ucma::*, rdmacm::*, verbs::*};
use ibvrs_core::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::channel::{Channel, Event};
use crate::{
    process::Memory,
    report::not_modelled,
    sandbox::Notification,
    uverbs::{Identity, Result},
};

/// Tells the preloaded library to wait until the channel is readable, and to ask again. The emulator
/// cannot leave a call waiting, since no signal would then end it.
const NO_EVENT: Errno = Errno::ENOMSG;

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum State {
    #[default]
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// It has sent a request.
    Connecting,
    /// It has been made for one.
    Requested,
    /// It has sent a reply, and it has received one.
    Accepted,
    Answered,
    Established,
    /// It has asked to disconnect, and it has been asked to.
    Leaving,
    Left,
    Ended,
}

#[derive(Clone, Default)]
struct Id {
    /// The program's name for it. One that was made for a request has none until that is accepted.
    uid: u64,
    channel: u64,
    space: u16,
    kind: ibv_qp_type,
    state: State,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    /// An id that was made for a request shares its listener's.
    owns_port: bool,
    reuses: bool,
    is_v6_only: bool,
    timeout: Option<u8>,
    traffic_class: u8,
    /// That of a path which its program, or its peer's, has given.
    mtu: Option<u8>,
    reported: u32,
    peer: u32,
    /// What its QP is to have, as far as the two ends have said.
    agreed: rdma_ucm_conn_param,
}

/// A multicast group that an id has joined.
struct Group {
    id: u32,
    reported: u32,
}

pub struct Manager {
    guid: u64,
    gid: [u8; 16],
    lid: u16,
    /// By the inodes of their pipes.
    channels: HashMap<u64, Channel>,
    ids: BTreeMap<u32, Id>,
    groups: HashMap<u32, Group>,
    /// The latest number of an id or a group.
    latest: u32,
}

/// A command that has been read.
struct Command<'a> {
    memory: &'a Memory,
    channel: u64,
    body: Vec<u8>,
    room: usize,
}

impl Command<'_> {
    /// Libraries leave out the fields that are newer than they are.
    fn read<T: FromBytes + IntoBytes>(&self) -> T {
        let (mut value, length) = (T::new_zeroed(), self.body.len().min(size_of::<T>()));
        value.as_mut_bytes()[..length].copy_from_slice(&self.body[..length]);
        value
    }

    fn answer(&self, address: u64, answer: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        let bytes = &answer.as_bytes()[..size_of_val(answer).min(self.room)];
        self.memory.write(address, bytes).then_some(()).ok_or(Errno::EFAULT)
    }
}

impl Manager {
    pub fn new(identity: &Identity) -> Self {
        let (guid, gid, lid) = (identity.device.node_guid, identity.gid(), identity.port.lid);
        let (channels, ids, groups) = Default::default();
        Self { guid, gid, lid, channels, ids, groups, latest: 0 }
    }

    /// Puts a new channel in place of the caller's descriptor.
    pub fn open(&mut self, caller: &Notification<'_>) -> Result<u64> {
        let (inode, channel) = Channel::open(caller)?;
        self.channels.insert(inode, channel);
        Ok(inode)
    }

    pub fn find(&self, file: &Metadata) -> Option<u64> {
        self.channels.get(&file.ino()).filter(|it| it.is(file)).map(|_| file.ino())
    }

    /// Each reports an error once the program has closed its channel.
    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.channels.values().map(Channel::file)
    }

    /// Destroys the ids of the channels that have been closed.
    pub fn sweep(&mut self) {
        let closed = self.channels.extract_if(|_, channel| !channel.is_open());
        for inode in Vec::from_iter(closed.map(|it| it.0)) {
            let orphans = self.ids.iter().filter(|it| it.1.channel == inode);
            Vec::from_iter(orphans.map(|it| *it.0)).into_iter().for_each(|it| _ = self.destroy(it));
        }
    }

    pub fn write(
        &mut self,
        caller: &Notification<'_>,
        (channel, memory): (u64, &Memory),
        (address, length): (u64, u64),
    ) -> Result<()> {
        const HEADER: u64 = size_of::<rdma_ucm_cmd_hdr>() as u64;

        let header: rdma_ucm_cmd_hdr = memory.get(address).ok_or(Errno::EFAULT)?;
        if length < HEADER + u64::from(header.input) {
            violation!("command {} of the connection manager is cut short", header.cmd);
            return Err(Errno::EINVAL);
        }
        let mut body = vec![0; header.input.into()];
        memory.read(address + HEADER, &mut body).then_some(()).ok_or(Errno::EFAULT)?;
        self.sweep();
        let result = self.run(
            header.cmd,
            &Command { memory, channel, body, room: header.out.into() },
            caller,
        );
        trace!("cm command {} = {result:?}\n", header.cmd);
        self.channels.get(&channel).iter().for_each(|channel| channel.show_events());
        result
    }

    fn run(&mut self, number: u32, command: &Command<'_>, caller: &Notification<'_>) -> Result<()> {
        match number {
            RDMA_USER_CM_CMD_CREATE_ID => self.create(command),
            RDMA_USER_CM_CMD_DESTROY_ID => {
                let rdma_ucm_destroy_id { response, id, .. } = command.read();
                self.id(command, id)?;
                command.answer(response, &self.destroy(id))
            }
            RDMA_USER_CM_CMD_MIGRATE_ID => self.migrate(command, caller),
            RDMA_USER_CM_CMD_GET_EVENT => self.next_event(command),
            RDMA_USER_CM_CMD_SET_OPTION => self.set_option(command),
            RDMA_USER_CM_CMD_BIND => self.bind(command),
            RDMA_USER_CM_CMD_RESOLVE_ADDR => self.resolve_address(command),
            RDMA_USER_CM_CMD_RESOLVE_ROUTE => self.resolve_route(command, command.read()),
            RDMA_USER_CM_CMD_QUERY => self.query(command),
            RDMA_USER_CM_CMD_LISTEN => self.listen(command),
            RDMA_USER_CM_CMD_JOIN_MCAST => self.join(command),
            RDMA_USER_CM_CMD_LEAVE_MCAST => self.leave(command),
            RDMA_USER_CM_CMD_CONNECT => self.connect(command),
            RDMA_USER_CM_CMD_ACCEPT => self.accept(command),
            RDMA_USER_CM_CMD_REJECT => self.reject(command),
            RDMA_USER_CM_CMD_NOTIFY => self.notify(command),
            RDMA_USER_CM_CMD_DISCONNECT => self.disconnect(command),
            RDMA_USER_CM_CMD_INIT_QP_ATTR => self.describe_qp(command),
            _ if number <= RDMA_USER_CM_CMD_WRITE_CM_EVENT => {
                not_modelled("this command of the connection manager");
                Err(Errno::EINVAL)
            }
            _ => {
                violation!("unknown command {number:#x} of the connection manager");
                Err(Errno::EINVAL)
            }
        }
    }

    fn id(&mut self, command: &Command<'_>, number: u32) -> Result<&mut Id> {
        let id = self.ids.get_mut(&number).ok_or(Errno::ENOENT)?;
        (id.channel == command.channel).then_some(id).ok_or(Errno::EINVAL)
    }

    /// The same, if it is in one of these states.
    fn id_in(&mut self, command: &Command<'_>, number: u32, states: &[State]) -> Result<&mut Id> {
        self.id(command, number)
            .and_then(|id| states.contains(&id.state).then_some(id).ok_or(Errno::EINVAL))
    }

    fn next_number(&mut self) -> u32 {
        self.latest += 1;
        self.latest
    }

    fn create(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_create_id { uid, response, ps: space, qp_type, .. } = command.read();
        let kind = match rdma_port_space(space.into()) {
            RDMA_PS_TCP => IBV_QPT_RC,
            RDMA_PS_UDP | RDMA_PS_IPOIB => IBV_QPT_UD,
            RDMA_PS_IB => ibv_qp_type(qp_type.into()),
            _ => return Err(Errno::EINVAL),
        };
        let number = self.next_number();
        command.answer(response, &number)?;
        self.ids.insert(
            number,
            Id { uid, channel: command.channel, space, kind, ..Default::default() },
        );
        Ok(())
    }

    /// Returns how many of its events have been read.
    fn destroy(&mut self, number: u32) -> u32 {
        self.hang_up(number);
        let Some(id) = self.ids.remove(&number) else { return 0 };
        self.groups.retain(|_, group| group.id != number);
        let unread =
            self.channels.get_mut(&id.channel).map(|it| it.withdraw(|it| it.owner == number));
        // A listener takes along the ids of the requests that nobody has heard of.
        let requests = unread.into_iter().flatten().filter(|event| event.body.id != number);
        requests.for_each(|event| _ = self.destroy(event.body.id));
        id.reported
    }

    fn migrate(&mut self, command: &Command<'_>, caller: &Notification<'_>) -> Result<()> {
        let rdma_ucm_migrate_id { response, id: number, fd } = command.read();
        let from = caller.thread.descriptor(fd).ok_or(Errno::ENOENT)?.ino();
        let reported =
            self.ids.get(&number).filter(|id| id.channel == from).ok_or(Errno::EINVAL)?.reported;
        let events = self.channels.get_mut(&from).map(|it| it.withdraw(|it| it.owner == number));
        let events = events.unwrap_or_default();
        for moved in events.iter().map(|event| event.body.id).chain([number]) {
            self.ids.entry(moved).and_modify(|id| id.channel = command.channel);
        }
        events.into_iter().for_each(|event| self.post(event));
        command.answer(response, &reported)
    }

    fn post(&mut self, event: Event) {
        let id = self.ids.get(&event.owner).filter(|id| id.uid != 0);
        if let Some(channel) = id.and_then(|id| self.channels.get_mut(&id.channel)) {
            channel.push(event);
        }
    }

    /// An event of this id's, with the bytes of its parameters.
    fn event(&self, number: u32, kind: rdma_cm_event_type, status: i32, param: &[u8]) -> Event {
        let uid = self.ids.get(&number).map_or(0, |id| id.uid);
        let mut body =
            rdma_ucm_event_resp { uid, id: number, event: kind.0, status, ..Default::default() };
        body.param[..param.len()].copy_from_slice(param);
        Event { owner: number, group: None, body }
    }

    fn raise(&mut self, number: u32, kind: rdma_cm_event_type, status: i32, param: &[u8]) {
        self.post(self.event(number, kind, status, param));
    }

    fn next_event(&mut self, command: &Command<'_>) -> Result<()> {
        let event =
            self.channels.get_mut(&command.channel).and_then(Channel::pop).ok_or(NO_EVENT)?;
        self.ids.entry(event.owner).and_modify(|id| id.reported += 1);
        if let Some(group) = event.group.and_then(|it| self.groups.get_mut(&it)) {
            group.reported += 1;
        }
        command.answer(command.read(), &event.body)
    }

    fn set_option(&mut self, command: &Command<'_>) -> Result<()> {
        let rdma_ucm_set_option { optval, id: number, level, optname, optlen } = command.read();
        let (value, id) = (command.memory.get::<u8>(optval), self.id(command, number)?);
        let value = value.ok_or(Errno::EFAULT)?;
        match (level, optname, optlen) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, 1) => id.traffic_class = value,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, 1) if id.kind != IBV_QPT_UD => {
                id.timeout = Some(value)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, 4)
                if id.state == State::Idle || value != 0 && id.state != State::Listening =>
            {
                id.reuses = value != 0
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, 4) if id.state <= State::Bound => {
                id.is_v6_only = value != 0
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => {
                return Err(Errno::EINVAL);
            }
            // There is only one path, but it can be narrowed.
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, _) => {
                let given = command.memory.get::<ibv_path_data>(optval).ok_or(Errno::EFAULT)?;
                self.resolve_route(command, number)?;
                self.id(command, number)?.mtu = Some(given.path.mtu & 0x3f);
            }
            _ => return Err(Errno::ENOSYS),
        }
        Ok(())
    }
}
