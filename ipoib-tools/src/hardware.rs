//! IPoIB's 20-byte link-layer address (RFC 4391, section 9.1.1; the flags are RFC 4755's).

use std::{fmt, net::Ipv6Addr, str::FromStr};

use serde::Serialize;

use crate::mgid::Group;

const RELIABLE_CONNECTED: u8 = 0x80;
const UNRELIABLE_CONNECTED: u8 = 0x40;

/// A byte of flags, a QP number of three bytes, and a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HardwareAddress(pub [u8; 20]);

impl HardwareAddress {
    /// The address under which the kernel lists a group.
    pub fn of_group(mgid: Ipv6Addr) -> Self {
        let mut bytes = [0xff; 20];
        bytes[0] = 0;
        bytes[4..].copy_from_slice(&mgid.octets());
        Self(bytes)
    }

    /// Whether its interface can use connected mode. That does not say which mode it is in.
    pub fn offers_connected_mode(self) -> bool {
        self.0[0] & RELIABLE_CONNECTED != 0
    }

    /// The number of the QP that takes its datagrams.
    pub fn qpn(self) -> u32 {
        u32::from_be_bytes([0, self.0[1], self.0[2], self.0[3]])
    }

    /// The GID of its port, or of its group.
    pub fn gid(self) -> Ipv6Addr {
        let [_, _, _, _, gid @ ..] = self.0;
        gid.into()
    }

    /// All that it says.
    pub fn decode(self) -> Decoded {
        let (gid, multicast) = (self.gid(), self.gid().is_multicast());
        let half = |at: usize| {
            let words = gid.segments().map(|word| format!("{word:04x}"));
            (!multicast).then(|| words[at..at + 4].join(":"))
        };
        Decoded {
            address: self,
            flags: self.0[0],
            reliable_connected: self.offers_connected_mode(),
            unreliable_connected: self.0[0] & UNRELIABLE_CONNECTED != 0,
            qpn: self.qpn(),
            gid,
            subnet_prefix: half(0),
            guid: half(4),
            multicast,
            group: Group::of_mgid(gid),
        }
    }
}

impl fmt::Display for HardwareAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

serde_plain::derive_serialize_from_display!(HardwareAddress);

/// Why a text is no hardware address.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum BadAddress {
    #[error(
        "an IPoIB address is 20 pairs of hexadecimal digits, with colons as `ip link` has them"
    )]
    Syntax,
    #[error("an IPoIB address has 20 bytes, and this has {0}")]
    Length(usize),
}

impl FromStr for HardwareAddress {
    type Err = BadAddress;

    /// Takes `ip`'s form, and the one without colons that `/proc` has.
    fn from_str(text: &str) -> Result<Self, BadAddress> {
        let pairs: Vec<&[u8]> = match text.contains(':') {
            true => text.split(':').map(str::as_bytes).collect(),
            false => text.as_bytes().chunks(2).collect(),
        };
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let byte = |pair: &[u8]| match *pair {
            [high, low] => u8::try_from(digit(high)? << 4 | digit(low)?).ok(),
            _ => None,
        };
        let bytes: Option<Vec<u8>> = pairs.into_iter().map(byte).collect();
        let bytes = bytes.ok_or(BadAddress::Syntax)?;
        bytes.try_into().map(Self).map_err(|bytes: Vec<u8>| BadAddress::Length(bytes.len()))
    }
}

/// What `decode` reports.
#[derive(Debug, Serialize)]
pub struct Decoded {
    /// The address.
    pub address: HardwareAddress,
    /// Its first byte.
    pub flags: u8,
    /// Whether the flags offer connected mode over RC.
    pub reliable_connected: bool,
    /// Whether they offer it over UC, which Linux does not use.
    pub unreliable_connected: bool,
    /// The QP number, which is 0xffffff for a group.
    pub qpn: u32,
    /// The GID.
    pub gid: Ipv6Addr,
    /// The upper half of a port's GID.
    pub subnet_prefix: Option<String>,
    /// Its lower half.
    pub guid: Option<String>,
    /// Whether the GID is a group's.
    pub multicast: bool,
    /// That group, if it stands for one of IP's.
    pub group: Option<Group>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_address_reads_back_with_and_without_colons() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..1000 {
            let address = HardwareAddress([(); 20].map(|()| random.u8(..)));
            let text = address.to_string();
            assert_eq!(text.parse(), Ok(address));
            assert_eq!(text.replace(':', "").to_uppercase().parse(), Ok(address));
        }
    }

    #[test]
    fn other_texts_are_refused() {
        let refused = |text: &str| text.parse::<HardwareAddress>().unwrap_err();
        assert_eq!(refused("02:00:00:00:00:01"), BadAddress::Length(6));
        assert_eq!(refused(""), BadAddress::Length(0));
        for text in ["0", "0:0", "+1:00", "00:", "é", "fe80::1"] {
            assert_eq!(refused(text), BadAddress::Syntax, "{text}");
        }
    }
}
