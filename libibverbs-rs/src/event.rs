//! What a device reports by itself.

use ibvrs_abi::verbs::*;
use ibvrs_core::AsyncEvent;

/// Something that happened to a device or, with its number, to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The device has failed or been removed. Calls fail from now on.
    DeviceFatal,
    /// The port has become active.
    PortActive(u8),
    /// The port is no longer active.
    PortError(u8),
    /// The port has a new LID.
    LidChange(u8),
    /// The port's GID table has changed.
    GidChange(u8),
    /// The port's P_Key table has changed.
    PKeyChange(u8),
    /// The port has a new subnet manager.
    SubnetManagerChange(u8),
    /// The subnet manager asks the port's clients to register again.
    ClientReregister(u8),
    /// The speed of a link has changed.
    SpeedChange,
    /// An event that this version does not know.
    #[non_exhaustive]
    Unknown {
        /// Its value of `enum ibv_event_type`.
        code: u32,
    },
}

impl Event {
    pub(crate) fn from_raw(event: AsyncEvent) -> Self {
        let port = event.element as u8;
        match event.kind {
            IBV_EVENT_DEVICE_FATAL => Self::DeviceFatal,
            IBV_EVENT_PORT_ACTIVE => Self::PortActive(port),
            IBV_EVENT_PORT_ERR => Self::PortError(port),
            IBV_EVENT_LID_CHANGE => Self::LidChange(port),
            IBV_EVENT_GID_CHANGE => Self::GidChange(port),
            IBV_EVENT_PKEY_CHANGE => Self::PKeyChange(port),
            IBV_EVENT_SM_CHANGE => Self::SubnetManagerChange(port),
            IBV_EVENT_CLIENT_REREGISTER => Self::ClientReregister(port),
            IBV_EVENT_DEVICE_SPEED_CHANGE => Self::SpeedChange,
            ibv_event_type(code) => Self::Unknown { code },
        }
    }

    /// The port that the event is about, if it is about one.
    pub fn port(self) -> Option<u8> {
        match self {
            Self::PortActive(port)
            | Self::PortError(port)
            | Self::LidChange(port)
            | Self::GidChange(port)
            | Self::PKeyChange(port)
            | Self::SubnetManagerChange(port)
            | Self::ClientReregister(port) => Some(port),
            Self::DeviceFatal | Self::SpeedChange | Self::Unknown { .. } => None,
        }
    }
}
