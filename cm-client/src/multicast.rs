//! Multicast groups.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    sync::OnceLock,
    time::Duration,
};

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_cm::{Address, Detail};
use ibvrs_core::block_on;
use libibverbs_rs::{Context, Destination, Gid, PKey, ProtectionDomain, QpControl, QueuePair, Ud};

use crate::{
    Error, Result,
    devices::{Device, Devices},
    id::{Id, removed},
    runtime::{Blocking, Deadline},
};

const CALL: &str = "join group";

/// A multicast group, and how to join it.
///
/// ```
/// use std::net::Ipv4Addr;
///
/// use cm_client::Group;
/// use libibverbs_rs::{Request, Ud};
///
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// let pd = context.create_pd()?;
/// let (sent, mut heard) = (context.create_cq(32)?, context.create_cq(32)?);
/// let (mut speaker, mut hearer) = (pd.create_qp::<Ud>(&sent)?, pd.create_qp::<Ud>(&heard)?);
///
/// let group = Group::new(Ipv4Addr::new(239, 1, 2, 3));
/// let _hearing = group.join(&hearer)?;
/// hearer.receive(0, pd.buffer(256)?)?;
///
/// let speaking = group.send_only(true).join(&speaker)?;
/// speaker.post(Request::send_to(b"to whom it may concern", &speaking.destination(&pd)?))?;
///
/// assert_eq!(&heard.wait()?.into_buffer()?[..], b"to whom it may concern");
/// # Ok::<(), cm_client::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "rdma_cm_join_mc_attr_ex")]
pub struct Group {
    address: IpAddr,
    source: Option<IpAddr>,
    send_only: bool,
    ipoib: bool,
    timeout: Option<Duration>,
}

impl Group {
    /// The group with this multicast address.
    pub fn new(address: impl Into<IpAddr>) -> Self {
        Self {
            address: address.into(),
            source: None,
            send_only: false,
            ipoib: false,
            timeout: None,
        }
    }

    /// Joins on the interface that has this address. By default the routing table chooses.
    pub fn source(self, address: impl Into<IpAddr>) -> Self {
        Self { source: Some(address.into()), ..self }
    }

    /// Joins only to send, so that the network delivers nothing here. By default a member receives
    /// too, and that includes what it sends.
    #[doc(alias = "RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER")]
    pub fn send_only(self, send_only: bool) -> Self {
        Self { send_only, ..self }
    }

    /// Joins the group that IP over InfiniBand has for this address. By default it is the manager's
    /// own, which has another GID and, on InfiniBand, another Q_Key.
    #[doc(alias = "RDMA_PS_IPOIB")]
    pub fn ipoib(self, ipoib: bool) -> Self {
        Self { ipoib, ..self }
    }

    /// How long joining may take. By default it takes as long as the manager keeps trying.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Joins on the device of `qp`, and waits until the network has agreed.
    ///
    /// Unless it [only sends](Self::send_only), the QP is attached to the group. It should have one
    /// such membership of a group at a time, as dropping any detaches it.
    ///
    /// The QP must have the group's port, partition and [Q_Key](libibverbs_rs::PathOptions::qkey). The default
    /// Q_Key is that of every group but [IPoIB's](Self::ipoib).
    #[doc(alias("rdma_join_multicast", "rdma_join_multicast_ex"))]
    pub fn join(&self, qp: &QueuePair<Ud>) -> Result<Membership> {
        block_on(self.enter(Some(qp.pd().context()), Some(qp)))
    }

    /// Joins with no QP, which keeps the group in being and shows its parameters. With no `context`,
    /// the device is one of [the default ones](crate#devices).
    #[doc(alias = "rdma_join_multicast")]
    pub fn join_without_qp(&self, context: Option<&Context>) -> Result<Membership> {
        block_on(self.enter(context, None))
    }

    async fn enter(
        &self,
        context: Option<&Context>,
        qp: Option<&QueuePair<Ud>>,
    ) -> Result<Membership> {
        let (failed, deadline) = (Error::of(CALL), Deadline::after(self.timeout));
        if !self.address.is_multicast() {
            let cause = format!("{} is no multicast address", self.address);
            return Err(failed(ibvrs_core::Error::invalid(cause)));
        }
        let space = if self.ipoib { RDMA_PS_IPOIB } else { RDMA_PS_UDP };
        let id = Devices::choose(context).and_then(|devices| Id::new(devices, space, IBV_QPT_UD));
        let (id, group) = (id.map_err(&failed)?, SocketAddr::new(self.address, 0));
        match self.source.filter(|source| !source.is_unspecified()) {
            Some(source) => id.raw.bind(&Address::Ip((source, 0).into())).map_err(&failed)?,
            None => id.resolve_address::<Blocking>(None, group, deadline).await?,
        }
        let device = id.device().map_err(&failed)?;
        let mtu = device.context().port(id.raw.route().port)?.mtu();

        // From here on, dropping it leaves.
        let member = Joined { id, group: Address::Ip(group) };
        let role = match self.send_only {
            true => RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
            false => RDMA_MC_JOIN_FLAG_FULLMEMBER,
        };
        let control = qp.map(QueuePair::control);
        if let Some(qp) = &control {
            member.id.raw.public_id().adopt(qp.clone());
        }
        member.id.raw.join(&member.group, role, 0).map_err(&failed)?;
        let joined =
            member.id.expect::<Blocking>(RDMA_CM_EVENT_MULTICAST_JOIN, CALL, deadline).await?;
        let Detail::Datagram { address: path, qp_num, qkey, .. } = joined.detail else {
            unreachable!("the events of a UD id are those of datagrams");
        };
        if let Some(qp) = &control {
            let pkey = u16::from_be(member.id.raw.route().pkey).into();
            check_fit(qp, path.port_num, pkey, qkey).map_err(&failed)?;
        }
        Ok(Membership { member, device, path, qp_num, qkey, mtu, lost: OnceLock::new() })
    }
}

/// A QP with another port, partition or Q_Key than its group's would hear nothing, and never learn why.
fn check_fit(qp: &QpControl, port: u8, pkey: PKey, qkey: u32) -> ibvrs_core::Result<()> {
    let own = qp.pkey().map_err(crate::error::cause)?;
    let cause = match (qp.port(), qp.qkey()) {
        (its, _) if its != port => format!("the QP is on port {its}, but the group on port {port}"),
        (_, its) if its != qkey => format!("the QP has Q_Key {its:#x}, but the group {qkey:#x}"),
        // On Ethernet the manager names no partition.
        _ if ![0, own.partition()].contains(&pkey.partition()) => {
            format!("the QP has P_Key {own}, but the group {pkey}")
        }
        _ => return Ok(()),
    };
    Err(ibvrs_core::Error::invalid(cause))
}

struct Joined {
    id: Id,
    group: Address,
}

impl Drop for Joined {
    fn drop(&mut self) {
        // This detaches the QP. Destroying the id leaves the group in any case.
        let _ = self.id.raw.leave(&self.group, drop);
    }
}

/// A place in a multicast [`Group`]. Dropping it leaves. It does not keep its QP alive.
///
/// Its descriptor ([`AsFd`]) is readable while [`check`](Self::check) may have news.
#[must_use = "dropping it leaves the group"]
#[doc(alias("rdma_leave_multicast", "rdma_ud_param"))]
pub struct Membership {
    member: Joined,
    device: Device,
    path: ibv_ah_attr,
    qp_num: u32,
    qkey: u32,
    mtu: u32,
    lost: OnceLock<ibvrs_core::Error>,
}

impl Membership {
    /// Where the UD QPs of `pd` send, to reach all members.
    #[doc(alias = "ibv_create_ah")]
    pub fn destination(&self, pd: &ProtectionDomain) -> Result<Destination> {
        self.device.check(pd.context(), "the PD").map_err(Error::of("create destination"))?;
        Ok(pd.create_destination(&self.path, self.qp_num, self.qkey)?)
    }

    /// The device that it is on.
    pub fn context(&self) -> &Context {
        self.device.context()
    }

    /// The number of that device's port.
    pub fn port(&self) -> u8 {
        self.path.port_num
    }

    /// The group's GID.
    pub fn gid(&self) -> Gid {
        self.path.grh.dgid.raw.into()
    }

    /// The group's LID. Only InfiniBand has one.
    pub fn lid(&self) -> u16 {
        self.path.dlid
    }

    /// The Q_Key of the group's datagrams.
    pub fn qkey(&self) -> u32 {
        self.qkey
    }

    /// Their service level.
    pub fn service_level(&self) -> u8 {
        self.path.sl
    }

    /// The most bytes of a datagram on the port, when it joined. An InfiniBand subnet may give a
    /// group less, which the kernel does not pass on.
    pub fn mtu(&self) -> u32 {
        self.mtu
    }

    /// Fails once the membership is lost, as when the subnet's manager has restarted or the device
    /// has been removed. Drop it then, and join again. This does not wait.
    pub fn check(&self) -> Result<()> {
        let failed = Error::of("check membership");
        while let Some(event) = self.member.id.try_event().map_err(&failed)? {
            let outcome = match event.kind {
                RDMA_CM_EVENT_DEVICE_REMOVAL => Err(removed()),
                _ => event.outcome(),
            };
            if let Err(cause) = outcome {
                self.lost.get_or_init(|| cause);
            }
        }
        self.lost.get().map_or(Ok(()), |cause| Err(failed(cause.clone())))
    }
}

impl AsFd for Membership {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.member.id.as_fd()
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Membership");
        fields.field("context", self.context()).field("gid", &self.gid()).finish_non_exhaustive()
    }
}
