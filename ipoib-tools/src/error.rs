//! Why a command could not be done.

use std::{io, net::IpAddr};

use nix::errno::Errno;

use crate::link::Mode;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the cause and, where there is one, the way out.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("the kernel module ib_ipoib is not loaded; load it with `modprobe ib_ipoib`")]
    ModuleMissing,
    #[error("this machine has no InfiniBand port; IPoIB needs an adapter, and its driver loaded")]
    NoInfiniBand,
    #[error("ib_ipoib has no interface in this network namespace; `dmesg` may say why")]
    NoInterfaces,
    #[error("there is no interface {0}; `ipoibctl list` shows those of IPoIB")]
    NoSuchInterface(String),
    #[error("{0} is not an IPoIB interface; `ipoibctl list` shows those that are")]
    NotIpoib(String),
    #[error("{name} is a {kind}; name one of the IPoIB interfaces under it: {members}")]
    Upper { name: String, kind: String, members: String },
    #[error("{name} is an RDMA device; name one of its interfaces: {interfaces}")]
    DeviceForInterface { name: String, interfaces: String },
    #[error(
        "{subject} {protocol}, which runs over Ethernet. IPoIB needs an InfiniBand link with a \
         subnet manager; here the Ethernet interface carries IP already, and VLANs partition it"
    )]
    Ethernet { subject: String, protocol: &'static str },
    #[error("{subject} on a vendor's own link, as EFA is. IPoIB needs an InfiniBand link")]
    VendorLink { subject: String },
    #[error("there is no RDMA device {0}")]
    NoSuchDevice(String),
    #[error("the RDMA device {device} cannot be used: {reason}")]
    Unusable { device: String, reason: String },
    #[error("{device} has no port {port}; its ports are 1 to {count}")]
    NoSuchPort { device: String, port: u8, count: u8 },

    #[error("{0} is itself a child; only the interface of a port can have children")]
    ChildAsParent(String),
    #[error(
        "{0} is the interface of a port, and goes only with its device; children can be deleted"
    )]
    ParentAsChild(String),
    #[error("{0:?} cannot name an interface: use 1 to 15 bytes without '/', ':', '%' or spaces")]
    BadName(String),
    #[error("the name {0} is taken by an interface of another parent or partition; give --name")]
    NameTaken(String),
    #[error(
        "connected mode is not available on {0}: its driver offers datagram mode only, as mlx5's \
         enhanced IPoIB and kernels without CONFIG_INFINIBAND_IPOIB_CM do"
    )]
    NoConnectedMode(String),
    #[error("{name} cannot have an MTU of {mtu} in {mode} mode: {reason}")]
    Mtu { name: String, mtu: u32, mode: Mode, reason: String },
    #[error("{name} accepted its {setting}, but reads back another")]
    NotKept { name: String, setting: &'static str },
    #[error("{failure}; undoing the change failed too: {undo}")]
    NotUndone { failure: Box<Self>, undo: Box<Self> },

    #[error("{0} is no multicast address")]
    NotMulticast(IpAddr),
    #[error("{0} is not up, or has no carrier; `ipoibctl check` says why")]
    NotRunning(String),
    #[error("{0} has no IP address besides link-local ones, and the connection manager needs one")]
    NoAddress(String),
    #[error(
        "several IPoIB interfaces could join, and routing chooses none ({0}); give --interface"
    )]
    NoRoute(String),
    #[error(
        "the kernel joined through {0} and not as asked; is the address on several interfaces?"
    )]
    OtherInterface(String),

    #[error("cannot {0}: that needs root, or the capability CAP_NET_ADMIN")]
    Privileges(String),
    #[error("cannot {action}: {}", errno.desc())]
    Kernel { action: String, errno: Errno },
    #[error("cannot read {path}: {cause}")]
    File { path: String, cause: io::Error },
    #[error(transparent)]
    Verbs(#[from] libibverbs_rs::Error),
    #[error(transparent)]
    Manager(#[from] cm_client::Error),
}

impl Error {
    /// Makes the error of `action` from the kernel's answer.
    pub(crate) fn of(action: impl Into<String>) -> impl FnOnce(Errno) -> Self {
        |errno| match errno {
            Errno::EPERM => Self::Privileges(action.into()),
            errno => Self::Kernel { action: action.into(), errno },
        }
    }

    /// The kernel's answer, if this is one.
    pub(crate) fn errno(&self) -> Option<Errno> {
        match self {
            Self::Kernel { errno, .. } => Some(*errno),
            _ => None,
        }
    }

    /// This failure, and that of the clean-up after it if there was one.
    pub(crate) fn after_undo<T>(self, undone: Result<T>) -> Self {
        match undone {
            Ok(_) => self,
            Err(undo) => Self::NotUndone { failure: self.into(), undo: undo.into() },
        }
    }
}
