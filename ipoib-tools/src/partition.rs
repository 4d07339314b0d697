//! Partitions, and the ways in which people write their keys.

use std::{fmt, num::IntErrorKind, str::FromStr};

use libibverbs_rs::{PKey, Port};
use serde::Serialize;

/// The bit of a P_Key that says "full member".
const FULL: u16 = 0x8000;

/// A partition: a P_Key without its membership bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition(u16);

impl Partition {
    /// The one that every port is in.
    pub const DEFAULT: Self = Self(!FULL);

    /// The partition of a P_Key.
    pub fn of(key: u16) -> Self {
        Self(key & !FULL)
    }

    /// The key that IPoIB uses in names and MGIDs. It has the full member's bit, whatever the
    /// port's membership is.
    pub fn key(self) -> u16 {
        self.0 | FULL
    }

    /// The index and the membership that `port` uses for it, if its table has it.
    pub fn on(self, port: &Port) -> Option<(u16, Membership)> {
        let (index, entry) = port.find_pkey(self.0)?;
        Some((index, if entry.is_full_member() { Membership::Full } else { Membership::Limited }))
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        PKey::from(self.0).fmt(f)
    }
}

serde_plain::derive_serialize_from_display!(Partition);

/// Why a text names no partition.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum BadKey {
    #[error("a P_Key is a hexadecimal number, such as 0x800a")]
    Syntax,
    #[error("a P_Key has 16 bits, so the largest is 0xffff")]
    TooLarge,
    #[error("its low 15 bits, which name the partition, are zero, and that marks an invalid P_Key")]
    Zero,
    #[error(
        "tools read bare digits in different bases: as hexadecimal this is {hexadecimal}, and as \
         decimal it is {decimal}. Write the one that you mean, with 0x"
    )]
    Ambiguous { hexadecimal: String, decimal: String },
}

impl FromStr for Partition {
    type Err = BadKey;

    fn from_str(text: &str) -> Result<Self, BadKey> {
        let prefixed = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
        let digits = prefixed.unwrap_or(text);
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(BadKey::Syntax);
        }
        let read = |radix| match u16::from_str_radix(digits, radix) {
            Ok(key) => Ok(key),
            Err(error) if *error.kind() == IntErrorKind::PosOverflow => Err(BadKey::TooLarge),
            Err(_) => Err(BadKey::Syntax),
        };
        // Zero, and what is too large even as decimal, is wrong in both bases for the same reason.
        if prefixed.is_none()
            && let Ok(decimal @ 1..) = read(10)
        {
            let hexadecimal = match read(16) {
                Ok(key) => PKey::from(key).to_string(),
                Err(_) => format!("0x{digits} (past 16 bits)"),
            };
            return Err(BadKey::Ambiguous {
                hexadecimal,
                decimal: PKey::from(decimal).to_string(),
            });
        }
        Some(Self::of(read(16)?)).filter(|partition| partition.0 != 0).ok_or(BadKey::Zero)
    }
}

/// What a port's P_Key table makes it in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Membership {
    /// It may talk to every member.
    Full,
    /// It may talk to full members only.
    Limited,
    /// The table lacks the partition.
    None,
}

serde_plain::derive_display_from_serialize!(Membership);

/// The name that the kernel gives a child.
pub(crate) fn child_name(parent: &str, partition: Partition) -> String {
    format!("{}.{:04x}", &parent[..parent.floor_char_boundary(10)], partition.key())
}

/// For a name such as `ib0.000a`, its partition and its other spelling, `ib0.800a`.
pub(crate) fn other_spelling(name: &str) -> Option<(Partition, String)> {
    let (parent, digits) = name.rsplit_once('.').filter(|(_, digits)| digits.len() == 4)?;
    let key = u16::from_str_radix(digits, 16).ok()?;
    Some((Partition::of(key), format!("{parent}.{:04x}", key ^ FULL)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_partition_reads_back_in_every_spelling() {
        for partition in (1..FULL).map(Partition) {
            for key in [partition.0, partition.key()] {
                for text in [format!("{key:#06x}"), format!("0X{key:X}"), format!("{key:x}")] {
                    let bare_digits = text.bytes().all(|byte| byte.is_ascii_digit());
                    match text.parse::<Partition>() {
                        Err(BadKey::Ambiguous { .. }) if bare_digits => {}
                        read => assert_eq!((read, bare_digits), (Ok(partition), false), "{text}"),
                    }
                }
            }
        }
    }

    #[test]
    fn refusals_name_their_reason() {
        let refused = |text: &str| text.parse::<Partition>().unwrap_err();
        for text in ["0", "0000", "0x0", "0x8000"] {
            assert_eq!(refused(text), BadKey::Zero, "{text}");
        }
        for text in ["0x10000", "1800a", "65536", "0xffffffffffffffffffff"] {
            assert_eq!(refused(text), BadKey::TooLarge, "{text}");
        }
        for text in ["", "0x", "+a", "0x+a", "-1", " a", "0x0x1", "g"] {
            assert_eq!(refused(text), BadKey::Syntax, "{text}");
        }
        let both =
            |a: &str, b: &str| BadKey::Ambiguous { hexadecimal: a.into(), decimal: b.into() };
        assert_eq!(refused("8001"), both("0x8001", "0x1f41"));
        assert_eq!(refused("32778"), both("0x32778 (past 16 bits)", "0x800a"));
    }

    #[test]
    fn names_fit_the_kernels_limit_and_have_two_spellings() {
        assert_eq!(child_name("ibp175s0f1v12", Partition(10)), "ibp175s0f1.800a");
        assert_eq!(other_spelling("ib0.000a"), Some((Partition(10), "ib0.800a".into())));
        assert_eq!(other_spelling("ib0.800a"), Some((Partition(10), "ib0.000a".into())));
        assert_eq!(other_spelling("ib0.a"), None);
    }
}
