//! `struct rdma_addrinfo`, and the lookups that give one.

use std::{
    ffi::{CStr, c_char, c_int},
    ptr::{NonNull, null_mut},
};

use ibvrs_abi::{rdmacm::*, verbs::*};
use ibvrs_boundary::args::{Handle, In, Out, Padding};
use ibvrs_cm::{
    Address,
    addrinfo::{AddrInfo, lookup},
    verbs::Device,
};
use ibvrs_core::{Errno, Error, Result, block_on};
use libc::{EAI_SYSTEM, sockaddr, socklen_t};

use super::{Sockaddr, event::complete};
use crate::{
    id::{CId, Id, Shared},
    verbs::{Verbs, all_devices},
};

/// NULL, or a string.
#[derive(Debug)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    fn get(&self) -> Result<Option<&str>> {
        // SAFETY: C passes NULL or a string.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) });
        text.map(CStr::to_str).transpose().map_err(|_| Error::invalid("a name is not UTF-8"))
    }
}

/// The source and the destination of a struct from C.
pub fn ends(info: &rdma_addrinfo) -> Result<[Option<Address>; 2]> {
    // SAFETY: an address with a length starts with its family.
    let unspecified =
        |address: *mut sockaddr| address.is_null() || unsafe { (*address).sa_family } == 0;
    let end = |address, length| {
        if length == 0 || unspecified(address) { Ok(None) } else { Sockaddr(address).optional() }
    };
    Ok([end(info.ai_src_addr, info.ai_src_len)?, end(info.ai_dst_addr, info.ai_dst_len)?])
}

fn read_hints(hints: &In<'_, rdma_addrinfo>) -> Result<AddrInfo> {
    let Some(hints) = hints.optional() else { return Ok(AddrInfo::default()) };
    let rdma_addrinfo {
        ai_flags: flags,
        ai_family: family,
        ai_qp_type: qp_type,
        ai_port_space: space,
        ..
    } = *hints;
    let [source, destination] = ends(hints)?;
    Ok(AddrInfo { flags, family, qp_type, space, source, destination })
}

/// Programs free and replace parts of a list, so each part comes from `malloc`.
fn allocate<T: Padding>(value: T) -> *mut T {
    // SAFETY: `malloc` aligns for any of C's types.
    unsafe {
        let place = NonNull::new(libc::malloc(size_of::<T>()).cast::<T>());
        let place =
            place.unwrap_or_else(|| std::alloc::handle_alloc_error(std::alloc::Layout::new::<T>()));
        place.write(value);
        T::zero_padding(place.as_ptr());
        place.as_ptr()
    }
}

fn lend(found: &[AddrInfo]) -> *mut rdma_addrinfo {
    let end = |end: Option<Address>| {
        end.map_or((null_mut(), 0), |end| (allocate(end.storage()).cast(), end.size() as socklen_t))
    };
    found.iter().rfold(null_mut(), |ai_next, info| {
        let [(ai_src_addr, ai_src_len), (ai_dst_addr, ai_dst_len)] =
            [info.source, info.destination].map(end);
        allocate(rdma_addrinfo {
            ai_flags: info.flags,
            ai_family: info.family,
            ai_qp_type: info.qp_type,
            ai_port_space: info.space,
            ai_src_len,
            ai_dst_len,
            ai_src_addr,
            ai_dst_addr,
            ai_next,
            ..Default::default()
        })
    })
}

/// # Safety
///
/// The list and all that it points to came from `malloc`, and are not used again.
pub unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    // SAFETY: rdma_freeaddrinfo(3) takes a list from `rdma_getaddrinfo`, whose every part is NULL
    // or a block of `malloc`'s. Each entry is copied before it is freed.
    unsafe {
        while let Some(info) = list.as_ref().copied() {
            let (addresses, names) = (
                [info.ai_src_addr, info.ai_dst_addr],
                [info.ai_src_canonname, info.ai_dst_canonname],
            );
            addresses.into_iter().for_each(|address| libc::free(address.cast()));
            names.into_iter().for_each(|name| libc::free(name.cast()));
            [info.ai_route, info.ai_connect, list.cast()]
                .into_iter()
                .for_each(|part| libc::free(part));
            list = info.ai_next;
        }
    }
}

/// The service to ask the subnet for, if the hints say to ask it.
fn subnet_service<'a>(node: &Text, service: &'a Text, hints: &AddrInfo) -> Result<Option<&'a str>> {
    if !hints.flags.contains(RAI_SA) {
        return Ok(None);
    }
    if hints.flags.contains(RAI_DNS) || node.get()?.is_some() {
        return Err(Error::new(Errno::EOPNOTSUPP, "RAI_SA takes neither a node nor RAI_DNS"));
    }
    service.get()?.ok_or(Error::invalid("RAI_SA needs a service")).map(Some)
}

/// Asks the subnet of each active InfiniBand port, until one knows the service.
fn ask_subnets(service: &str) -> Result<Vec<AddrInfo>> {
    let ask = |gid: ibv_gid| {
        let id =
            Id::new(None, CId::new(null_mut(), RDMA_PS_IB, IBV_QPT_RC), RDMA_PS_IB, IBV_QPT_RC)?;
        let source = Address::service(gid.raw, RDMA_PS_IB, 0);
        id.bind(&Address::Ib(source))?;
        id.resolve_service(service)?;
        id.private_channel().map_or(Ok(()), |channel| block_on(channel.next_event())?.outcome())?;
        let mut found = id.take_lookup()?;
        for info in &mut found {
            if let Some(Address::Ib(provider)) = info.destination {
                info.source =
                    Some(Address::Ib(sockaddr_ib { sib_pkey: provider.sib_pkey, ..source }));
            }
        }
        Ok::<_, Error>(found)
    };
    let devices = all_devices()?;
    let ports = devices.iter().flat_map(|device| {
        (1..=device.attributes.ethernet.len() as u8).map(move |port| (&device.context, port))
    });
    let is_up = |port: ibv_port_attr| {
        port.state == IBV_PORT_ACTIVE && port.link_layer == IBV_LINK_LAYER_INFINIBAND
    };
    let mut gids = ports
        .filter(|(context, port)| context.port(*port).is_ok_and(is_up))
        .filter_map(|(context, port)| context.gid(port, 0));
    let unknown = || Error::new(Errno::ENOENT, format!("no subnet knows the service {service:?}"));
    gids.find_map(|entry| ask(entry.gid).ok()).ok_or_else(unknown)
}

/// Returns `getaddrinfo`'s code if that fails, and otherwise 0 or -1.
pub extern "C" fn rdma_getaddrinfo(
    node: Text,
    service: Text,
    hints: In<'_, rdma_addrinfo>,
    list: Out<'_, *mut rdma_addrinfo>,
) -> c_int {
    call!(rdma_getaddrinfo(node, service, hints)).or_negative(|| {
        if node.0.is_null() && service.0.is_null() && hints.optional().is_none() {
            return Err(Error::invalid("there is no node, service or hint"));
        }
        // Programs take a failure here to mean that the machine has no RDMA.
        Verbs::transport_kind(&())?;
        let (list, hints) = (list.get()?, read_hints(&hints)?);
        let found = match subnet_service(&node, &service, &hints)? {
            Some(service) => ask_subnets(service)?,
            None => match lookup(node.get()?, service.get()?, &hints) {
                Ok(found) => vec![found],
                Err(code) => return Ok(code),
            },
        };
        list.write(lend(&found));
        Ok(0)
    })
}

pub extern "C" fn rdma_resolve_addrinfo(
    id: Handle<rdma_cm_id>,
    node: Text,
    service: Text,
    hints: In<'_, rdma_addrinfo>,
) -> c_int {
    call!(rdma_resolve_addrinfo(id, node, service, hints)).waiting(async || {
        let (id, hints) = (rdma_cm_id::share(&id)?, read_hints(&hints)?);
        match subnet_service(&node, &service, &hints)? {
            Some(service) => id.resolve_service(service)?,
            None => {
                let (node, service) = (node.get()?, service.get()?);
                id.announce_lookup(lookup(node, service, &hints).map_err(|code| {
                    let errno = if code == EAI_SYSTEM { Errno::last() } else { Errno::ENOENT };
                    Error::new(
                        errno,
                        format!("getaddrinfo gives {code} for {node:?} and {service:?}"),
                    )
                })?)?;
            }
        }
        complete(&id).await
    })
}

pub extern "C" fn rdma_query_addrinfo(
    id: Handle<rdma_cm_id>,
    list: Out<'_, *mut rdma_addrinfo>,
) -> c_int {
    call!(rdma_query_addrinfo(id))
        .or_minus_one(|| list.fill(|| Ok(lend(&rdma_cm_id::share(&id)?.take_lookup()?))))
}
