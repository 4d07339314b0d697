//! The UMR requests that bind and invalidate windows.

use std::rc::Rc;

use ibvrs_abi::verbs::*;
use zerocopy::FromBytes;

use super::{
    Device,
    layout::*,
    receive::Target,
    request::{Failure, Wqe},
};
use crate::{
    buffer::Piece,
    uverbs::{Binding, Key, Pd},
};

const CHECKS_QP: u8 = 1 << 3;
const CHECKS_FREE: u8 = 1 << 5;
const IS_INLINE: u8 = 1 << 7;
const CHANGES_FREE: u64 = 1 << 29;
const FREE: u8 = 1 << 6;
const RIGHTS: [(u8, ibv_access_flags); 3] = [
    (1 << 4, IBV_ACCESS_REMOTE_READ),
    (1 << 5, IBV_ACCESS_REMOTE_WRITE),
    (1 << 6, IBV_ACCESS_REMOTE_ATOMIC),
];

fn invalidate(window: &Key, (pd, qp): (&Rc<Pd>, u32)) -> bool {
    let is_ours = window.binding.borrow().as_ref().is_none_or(|binding| binding.qp == Some(qp));
    let is_allowed = window.window == Some(IBV_MW_TYPE_2) && window.is_in(pd) && is_ours;
    if is_allowed {
        window.binding.take();
    }
    is_allowed
}

/// For a send that names a key of its target's.
pub fn invalidate_key(device: &Device, target: &Target<'_>, key: u32) -> bool {
    let window = device.keys.get(key >> 8).filter(|window| window.value() == key);
    window.is_some_and(|window| invalidate(&window, (target.pd(), target.qp.number.get())))
}

/// The window is named by its key's index alone.
pub fn change(device: &Device, wqe: &Wqe<'_>) -> Result<(), Failure> {
    let padded = [wqe.rest, &[0; size_of::<WindowChange>()]].concat();
    let change = WindowChange::read_from_prefix(&padded).map(|it| it.0).unwrap_or_default();
    let (frees, domain) = (change.free & FREE != 0, wqe.qp.domain());
    let blocks = if frees { 2 } else { 3 };
    if wqe.control.size() != blocks * BLOCK
        || change.flags & IS_INLINE == 0
        || change.mask.get() & CHANGES_FREE == 0
    {
        return Err(wqe.malformed("is a UMR that neither binds nor invalidates"));
    }
    let window = device.keys.get(wqe.control.immediate.get() >> 8);
    let window = window
        .filter(|it| it.window.is_some() && it.is_in(domain.0))
        .ok_or(Syndrome::WindowBind)?;
    if change.flags & CHECKS_QP != 0 {
        return invalidate(&window, domain).then_some(()).ok_or(Syndrome::WindowBind.into());
    }
    let is_taken = change.flags & CHECKS_FREE != 0 && window.binding.borrow().is_some();
    let binding = (!frees)
        .then(|| bind(device, domain, &change).filter(|_| !is_taken).ok_or(Syndrome::WindowBind));
    let mut binding = binding.transpose()?;
    let qp = (window.window == Some(IBV_MW_TYPE_2)).then_some(change.qp_and_variant.get() >> 8);
    binding.iter_mut().for_each(|binding| binding.qp = qp);
    window.binding.replace(binding);
    window.variant.set(change.qp_and_variant.get() as u8);
    Ok(())
}

fn bind(device: &Device, domain: (&Rc<Pd>, u32), change: &WindowChange) -> Option<Binding> {
    let access: ibv_access_flags =
        RIGHTS.iter().filter(|it| change.access & it.0 != 0).map(|it| it.1).collect();
    let mut needed = IBV_ACCESS_MW_BIND;
    needed.set(IBV_ACCESS_LOCAL_WRITE, !IBV_ACCESS_REMOTE_READ.contains(access));
    let Data { length, key, address } = change.target;
    let range = ibv_sge { addr: address.get(), length: length.get(), lkey: key.get() };
    let Piece::Memory { memory, address, length } = device.resolve(domain, range, needed)? else {
        return None;
    };
    let (iova, region) = (change.start.get(), device.keys.get(range.lkey >> 8));
    (change.length == length).then_some(Binding {
        memory,
        address,
        iova,
        length,
        access,
        qp: None,
        _region: region,
    })
}
