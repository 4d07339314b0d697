//! `ibvrs fault`: makes shm0 fail under the programs that are using it.

use std::net::IpAddr;
use std::num::NonZeroU32;

use anyhow::Result;
use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap_num::maybe_hex;
use libibverbs_rs::{Failure, shm::Fabric};

/// The names are those of `enum ibv_wc_status`.
const FAILURES: [(&str, Failure); 11] = [
    ("retry-exc", Failure::RetryExceeded),
    ("rnr-retry-exc", Failure::RnrRetryExceeded),
    ("rem-access", Failure::RemoteAccess),
    ("rem-inv-req", Failure::RemoteInvalidRequest),
    ("rem-op", Failure::RemoteOperation),
    ("loc-len", Failure::LocalLength),
    ("loc-prot", Failure::LocalProtection),
    ("loc-qp-op", Failure::LocalQpOperation),
    ("bad-resp", Failure::BadResponse),
    ("fatal", Failure::Fatal),
    ("general", Failure::General),
];

#[derive(Subcommand)]
pub enum Fault {
    /// Take the port down
    PortDown,
    /// Bring the port up again
    PortUp,
    /// Set an entry of the GID table
    Gid {
        /// From 0 to 7
        index: u32,
        /// Written as an IP address; :: empties the entry
        gid: IpAddr,
    },
    /// Set an entry of the P_Key table
    Pkey {
        /// From 0 to 7
        index: u16,
        /// Such as 0x8001; 0 empties the entry
        #[arg(value_parser = maybe_hex::<u16>)]
        pkey: u16,
    },
    /// Put a QP into the error state
    Qp {
        /// As `ibvrs ps` lists it, or in hexadecimal after 0x
        #[arg(value_parser = maybe_hex::<u32>)]
        number: u32,
    },
    /// Fail a send request that is still to come
    Request {
        /// Which one, counting from now
        #[arg(default_value = "1")]
        nth: NonZeroU32,
        /// Count only this QP's requests
        #[arg(long, value_name = "NUMBER", value_parser = maybe_hex::<u32>)]
        qp: Option<u32>,
        /// The status of its completion
        #[arg(long, default_value = FAILURES[0].0, value_parser = failure())]
        status: Failure,
    },
    /// Remove the device
    Remove,
    /// Let a removed device be opened again
    Restore,
}

fn failure() -> impl TypedValueParser<Value = Failure> {
    PossibleValuesParser::new(FAILURES.map(|(name, _)| name)).try_map(|given| {
        let found = FAILURES.into_iter().find(|(name, _)| *name == given);
        found.map(|(_, failure)| failure).ok_or("no such status")
    })
}

impl Fault {
    pub fn inject(self) -> Result<()> {
        let fabric = Fabric::attach()?;
        Ok(match self {
            Self::PortDown => fabric.take_port_down(),
            Self::PortUp => fabric.bring_port_up(),
            Self::Gid { index, gid } => fabric.set_gid(index, Some(gid.into())),
            Self::Pkey { index, pkey } => fabric.set_pkey(index, Some(pkey.into())),
            Self::Qp { number } => fabric.fail_qp(number),
            Self::Request { nth, qp, status } => fabric.fail_request(nth, qp, status),
            Self::Remove => fabric.remove_device(),
            Self::Restore => fabric.restore_device(),
        }?)
    }
}
