//! Reading and checking the arguments of verbs, where entry points, the native adapter and the
//! commands of C providers need the same.

use std::ffi::{c_int, c_void};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Error, Region, Result, rules::merge_attributes};

use crate::args::{In, Live};

/// Checks the arguments of `ibv_query_device_ex`.
pub fn check_device_query(input: &In<'_, ibv_query_device_ex_input>, size: usize) -> Result<()> {
    if input.optional().is_some_and(|input| input.comp_mask != 0) {
        Err(Error::invalid("the input's comp_mask must be 0"))
    } else if size < size_of::<ibv_device_attr>() {
        Err(Error::invalid("the attributes' size is less than that of ibv_device_attr"))
    } else {
        Ok(())
    }
}

/// The attributes that `mask` names, and zeros for the rest, which callers leave uninitialised.
pub fn masked(attr: &In<'_, ibv_qp_attr>, mask: ibv_qp_attr_mask) -> Result<ibv_qp_attr> {
    Ok(merge_attributes(ibv_qp_attr::default(), attr.get()?, mask))
}

/// What `ibv_query_qp` says that the QP was made with.
pub fn initial_attributes(qp: Live<ibv_qp>, cap: ibv_qp_cap, signal_all: bool) -> ibv_qp_init_attr {
    ibv_qp_init_attr {
        qp_context: get!(qp.qp_context),
        send_cq: get!(qp.send_cq),
        recv_cq: get!(qp.recv_cq),
        srq: get!(qp.srq),
        cap,
        qp_type: get!(qp.qp_type),
        sq_sig_all: signal_all.into(),
    }
}

/// A copy of a struct that may be an older, shorter one: the fields that its `comp_mask` names.
pub fn named_fields(given: Live<ibv_mr_init_attr>) -> ibv_mr_init_attr {
    let (length, access, comp_mask) =
        (get!(given.length), get!(given.access), get!(given.comp_mask));
    let mut attr = ibv_mr_init_attr { length, access, comp_mask, ..Default::default() };
    macro_rules! copy {
        ($($bit:ident $field:ident)*) => {
            $(if comp_mask.contains($bit) { attr.$field = get!(given.$field); })*
        };
    }
    copy! {
        IBV_REG_MR_MASK_IOVA iova IBV_REG_MR_MASK_ADDR addr IBV_REG_MR_MASK_FD fd
        IBV_REG_MR_MASK_FD_OFFSET fd_offset IBV_REG_MR_MASK_DMAH dmah IBV_REG_MR_MASK_BUF buf
    }
    attr
}

/// The dma-buf, if any, and the region that the attributes describe.
pub fn described_region(attr: &ibv_mr_init_attr) -> (Option<c_int>, Region) {
    let has = |bit| attr.comp_mask.contains(bit);
    let start = if has(IBV_REG_MR_MASK_ADDR) { attr.addr as u64 } else { attr.fd_offset };
    let iova = if has(IBV_REG_MR_MASK_IOVA) { attr.iova } else { start };
    let region = Region { start, length: attr.length as u64, iova, access: attr.access };
    (has(IBV_REG_MR_MASK_FD).then_some(attr.fd), region)
}

/// Checks that the mask names one place for the memory.
pub fn check_place(mask: ibv_mr_init_attr_mask) -> Result<()> {
    let in_dmabuf = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA;
    let place = mask & (in_dmabuf | IBV_REG_MR_MASK_ADDR);
    if place == in_dmabuf || place - IBV_REG_MR_MASK_IOVA == IBV_REG_MR_MASK_ADDR {
        return Ok(());
    }
    Err(Error::invalid(format!("{mask:?} names neither an address, nor just {in_dmabuf:?}")))
}

/// The region that `ibv_rereg_mr` makes of `mr`.
pub fn changed_region(
    mr: Live<ibv_mr>,
    change: ibv_rereg_mr_flags,
    (addr, length): (*mut c_void, u64),
    access: ibv_access_flags,
) -> Region {
    let (start, length) = match change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) {
        true => (addr as u64, length),
        false => (get!(mr.addr) as u64, get!(mr.length) as u64),
    };
    Region { start, length, iova: start, access }
}
