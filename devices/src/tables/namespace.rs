//! Which GIDs belong to the interfaces of this network namespace.
//!
//! By default the kernel shows every namespace a port's whole GID table, and each entry has the
//! index that its interface has in its own namespace. Here that index may name another interface,
//! or none. So an entry is ours only if the interface of that index has its address too.

use ibvrs_abi::verbs::ibv_gid_entry;
use nix::{ifaddrs::getifaddrs, net::if_::if_indextoname, sys::socket::SockaddrStorage};

/// The name of this namespace's interface with this index.
pub fn interface_name(index: u32) -> Option<String> {
    // nix gives an empty name, and no error, for an index that is unknown.
    if_indextoname(index).ok()?.into_string().ok().filter(|name| !name.is_empty())
}

/// Takes the interface out of each entry that is another namespace's. In a sandbox that hides the
/// addresses, the indices are all that there is to go by, and they stay.
pub(super) fn forget_foreign_interfaces(entries: &mut [ibv_gid_entry]) {
    let Ok(addresses) = getifaddrs().map(Vec::from_iter) else { return };
    for entry in entries {
        let holders = addresses.iter().filter(|held| {
            held.address.as_ref().is_some_and(|address| is_made_from(entry.gid.raw, address))
        });
        // An IPv4 address comes with its label, which starts with the interface's name.
        let mut labels = holders.map(|held| &held.interface_name);
        let name = interface_name(entry.ndev_ifindex);
        if !name.is_some_and(|name| labels.any(|label| label.starts_with(&name))) {
            entry.ndev_ifindex = 0;
        }
    }
}

/// Whether the kernel would make this GID for an interface with that IP or MAC address.
fn is_made_from(gid: [u8; 16], address: &SockaddrStorage) -> bool {
    if let Some([a, b, c, d, e, f]) = address.as_link_addr().and_then(|link| link.addr()) {
        // RoCE's default GID ends with the EUI-64, and iWARP's starts with the address itself.
        return gid.ends_with(&[a ^ 2, b, c, 0xff, 0xfe, d, e, f])
            || gid == [a, b, c, d, e, f, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    }
    let ipv4 = address.as_sockaddr_in().map(|it| it.ip().to_ipv6_mapped());
    ipv4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip())) == Some(gid.into())
}

#[cfg(test)]
mod tests {
    use ibvrs_abi::verbs::ibv_gid;

    use super::*;

    #[test]
    fn an_entry_needs_both_the_index_and_the_address_of_an_interface() {
        let (lo, unknown) = (nix::net::if_::if_nametoindex("lo").unwrap(), 0x7fff_ffff);
        let given = [("127.0.0.1", lo), ("192.0.2.77", lo), ("127.0.0.1", unknown)];
        let mut entries = given.map(|(address, ndev_ifindex)| {
            let raw = address.parse::<std::net::Ipv4Addr>().unwrap().to_ipv6_mapped().octets();
            ibv_gid_entry { gid: ibv_gid { raw }, ndev_ifindex, ..Default::default() }
        });
        forget_foreign_interfaces(&mut entries);
        assert_eq!(entries.map(|entry| entry.ndev_ifindex), [lo, 0, 0]);
        assert_eq!(interface_name(unknown), None);
    }
}
