//! IP addresses: those of a network namespace's interfaces, and the ones of them that a port has.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use ibvrs_core::{Doing, Errno, Keeper, Result};
use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags, sys::socket::SockaddrStorage};
use zerocopy::IntoBytes;

use super::host::{RAIL_PREFIX, address_of};
use crate::{fabric::digest, limits::MAX_ADDRESSES, os};

/// The index of `lo`, in every namespace.
const LOOPBACK: u32 = 1;

/// An address of an interface.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InterfaceAddress {
    /// The address.
    pub ip: IpAddr,
    /// The interface's index.
    pub interface: u32,
    /// The length of the network's prefix, within the GID.
    prefix: u8,
    name: [u8; libc::IFNAMSIZ],
}

impl InterfaceAddress {
    fn new(ip: IpAddr, prefix: u8, interface: u32, label: &str) -> Self {
        let mut name = [0; libc::IFNAMSIZ];
        name.iter_mut().zip(label.bytes()).for_each(|(to, byte)| *to = byte);
        Self { ip, interface, prefix: if ip.is_ipv4() { 96 + prefix } else { prefix }, name }
    }

    /// The interface's name.
    pub fn interface_name(&self) -> String {
        String::from_utf8_lossy(&self.name).trim_end_matches('\0').to_owned()
    }

    /// Whether `other` is in its network.
    pub fn is_beside(&self, other: IpAddr) -> bool {
        (mapped(self.ip) ^ mapped(other)).leading_zeros() >= self.prefix.into()
    }

    /// Whether it means something on other links too.
    pub fn is_global(&self) -> bool {
        !self.ip.is_loopback() && !matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    fn pack(&self) -> [u64; 5] {
        let (ip, [first, second]): (_, [u64; 2]) =
            (mapped(self.ip), zerocopy::transmute!(self.name));
        let place = u64::from(self.interface) << 8 | u64::from(self.prefix);
        [(ip >> 64) as u64, ip as u64, place, first, second]
    }

    fn unpack([high, low, place, first, second]: [u64; 5]) -> Self {
        let ip = Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical();
        let name = zerocopy::transmute!([first, second]);
        Self { ip, interface: (place >> 8) as u32, prefix: place as u8, name }
    }
}

/// An address as a GID.
pub fn mapped(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// The addresses of the interfaces that are up in a namespace.
pub struct Interfaces {
    pub(super) namespace: u64,
    /// IPv4 comes first, so that it has the GID indices that users expect.
    addresses: Vec<InterfaceAddress>,
}

impl Interfaces {
    /// Those of the calling thread's namespace.
    pub fn list() -> Result<Self> {
        // Asking takes a descriptor.
        let listed = match Self::ask() {
            Err(Errno::EMFILE) => Keeper::get()?.run(Self::ask),
            listed => listed,
        };
        listed.doing("list the host's addresses")
    }

    fn ask() -> Result<Self, Errno> {
        let ip = |address: Option<SockaddrStorage>| -> Option<IpAddr> {
            let ipv4 = address?.as_sockaddr_in().map(|it| it.ip().into());
            ipv4.or(address?.as_sockaddr_in6().map(|it| it.ip().into()))
        };
        let is_up =
            |entry: &nix::ifaddrs::InterfaceAddress| entry.flags.contains(InterfaceFlags::IFF_UP);
        let read = |entry: nix::ifaddrs::InterfaceAddress| {
            let (address, mask) = (ip(entry.address)?, ip(entry.netmask)?);
            let prefix = (mapped(mask) << if mask.is_ipv4() { 96 } else { 0 }).leading_ones();
            // An IPv4 address comes with its label, which starts with the interface's name.
            let name = entry.interface_name.split(':').next()?;
            Some(
                nix::net::if_::if_nametoindex(name)
                    .map(|index| InterfaceAddress::new(address, prefix as u8, index, name)),
            )
        };
        let listed = getifaddrs()?.filter(is_up).filter_map(read);
        let mut addresses: Vec<_> =
            listed.filter(|it| *it != Err(Errno::ENODEV)).collect::<Result<_, _>>()?;
        addresses.sort_by_key(|it| (it.ip.is_ipv6(), !it.is_global(), it.interface));
        Ok(Self { namespace: os::network_namespace(), addresses })
    }

    /// All of them.
    pub fn addresses(&self) -> &[InterfaceAddress] {
        &self.addresses
    }

    /// Those of one of a host's adapters. The interfaces are dealt out to the adapters in turn, or
    /// the adapters to the interfaces if those are fewer. Without any other, the loopback serves.
    pub(super) fn of(&self, name: Option<&str>, index: u8, devices: u8) -> Vec<InterfaceAddress> {
        let outer = || self.addresses.iter().filter(|it| !it.ip.is_loopback());
        // One with only a link-local address, such as a bridge's port, is no rail.
        let mut rails = Vec::from_iter(outer().filter(|it| it.is_global()).map(|it| it.interface));
        rails.sort_unstable();
        rails.dedup();
        let turns = rails.len().clamp(1, devices.into());
        let is_ours = |it: &&InterfaceAddress| {
            rails.binary_search(&it.interface).unwrap_or(0) % turns == usize::from(index) % turns
        };
        let loopback =
            |ip: Ipv4Addr, prefix| InterfaceAddress::new(ip.into(), prefix, LOOPBACK, "lo");
        let own = match name {
            Some(name) => Some(loopback(address_of(name, index), RAIL_PREFIX)),
            None => rails.is_empty().then(|| loopback(Ipv4Addr::LOCALHOST, 8)),
        };
        own.into_iter().chain(outer().filter(is_ours).copied()).take(MAX_ADDRESSES).collect()
    }
}

crate::shared_struct! {
    /// A port's addresses. Each keeps its place for as long as it lasts, as its GIDs must.
    pub struct AddressTable {
        entries: [Entry; MAX_ADDRESSES],
    }

    /// Any process of the host writes what it sees, with no lock. So the words count only while the
    /// digest is theirs, and one that a stopped writer spoils later is mended by the next.
    pub struct Entry {
        /// Zero while the place is free.
        digest: AtomicU64,
        words: [AtomicU64; 5],
    }
}

fn digest_of(words: &[u64; 5]) -> u64 {
    digest(&[words.as_bytes()]) | 1
}

impl AddressTable {
    pub fn get(&self, place: usize) -> Option<InterfaceAddress> {
        let entry = self.entries.get(place)?;
        let digest = Some(entry.digest.load(SeqCst)).filter(|&digest| digest != 0)?;
        let words = entry.words.each_ref().map(|word| word.load(SeqCst));
        (digest_of(&words) == digest).then(|| InterfaceAddress::unpack(words))
    }

    /// Makes it hold just these, and returns whether that has changed it.
    pub fn publish(&self, addresses: &[InterfaceAddress]) -> bool {
        let mut wanted = Vec::from_iter(addresses.iter().map(InterfaceAddress::pack));
        let (mut has_changed, mut places) = (false, Vec::new());
        for entry in &self.entries {
            let found = entry.digest.load(SeqCst);
            match wanted.iter().position(|words| digest_of(words) == found) {
                Some(at) => places.push((entry, wanted.remove(at))),
                None if found == 0 => {}
                None => {
                    has_changed |= entry.digest.compare_exchange(found, 0, SeqCst, SeqCst).is_ok()
                }
            }
        }
        for words in wanted {
            let digest = digest_of(&words);
            let claims = |entry: &&Entry| {
                let (Ok(found) | Err(found)) =
                    entry.digest.compare_exchange(0, digest, SeqCst, SeqCst);
                has_changed |= found == 0;
                found == 0 || found == digest
            };
            places.extend(self.entries.iter().find(claims).map(|entry| (entry, words)));
        }
        for (to, word) in places.iter().flat_map(|(entry, words)| entry.words.iter().zip(words)) {
            has_changed |= to.load(SeqCst) != *word && to.swap(*word, SeqCst) != *word;
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str, interface: u32) -> InterfaceAddress {
        InterfaceAddress::new(text.parse().unwrap(), 24, interface, "eth")
    }

    #[test]
    fn an_address_keeps_its_place_whatever_comes_and_goes_beside_it() {
        let (table, mut random) = (os::zeroed::<AddressTable>(), fastrand::Rng::with_seed(1));
        let all = Vec::from_iter((0..MAX_ADDRESSES).map(|it| address(&format!("10.0.0.{it}"), 2)));
        let read = || Vec::from_iter((0..MAX_ADDRESSES).map(|place| table.get(place)));
        for _ in 0..300 {
            let (before, count) = (read(), random.usize(..=MAX_ADDRESSES));
            let wanted = random.choose_multiple(all.iter().copied(), count);
            let (has_changed, after) = (table.publish(&wanted), read());
            assert_eq!(has_changed, before != after);
            assert_eq!(after.iter().flatten().count(), count);
            assert!(wanted.iter().all(|it| after.contains(&Some(*it))));
            let stays = |old: &Option<_>| old.is_some_and(|old| wanted.contains(&old));
            assert!(before.iter().zip(&after).all(|(old, new)| !stays(old) || old == new));
        }
    }

    #[test]
    fn interfaces_and_adapters_are_dealt_out_in_turn() {
        let deal = |addresses: &[InterfaceAddress], devices| {
            let interfaces = Interfaces { namespace: 0, addresses: addresses.into() };
            let of = |index| {
                Vec::from_iter(interfaces.of(None, index, devices).iter().map(|it| it.interface))
            };
            Vec::from_iter((0..devices).map(of))
        };
        let all = [("127.0.0.1", 1), ("10.0.0.1", 2), ("10.0.1.1", 5), ("10.0.2.1", 7)]
            .map(|(text, interface)| address(text, interface));
        assert_eq!(deal(&all, 2), [vec![2, 7], vec![5]]);
        assert_eq!(deal(&all[..3], 3), [[2], [5], [2]]);
        assert_eq!(deal(&all[..1], 2), [[1], [1]]);
    }
}
