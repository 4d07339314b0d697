//! Ports, and their GID and P_Key tables.

use std::{ffi::c_int, mem::offset_of};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};

use crate::{
    args::{Handle, Out, Versioned},
    context::InContext,
    ops::op,
};

/// What the inline `ibv_query_port` of `verbs.h` calls.
///
/// # Safety
///
/// `attr` has room for `size` bytes.
pub unsafe extern "C" fn query_port_sized(
    context: Handle<ibv_context>,
    port: u8,
    attr: Versioned<ibv_port_attr>,
    size: usize,
) -> c_int {
    call!(ibv_query_port(context, port)).or_errno(|| {
        let context = context.get()?;
        let query = |attr: *mut ibv_port_attr| {
            op!(context.query_port(port, attr) else |why, errno| why.no_port(errno, port))
        };
        if size >= context.private().layout.port_attr {
            // SAFETY: `verbs.h` passes the size of the struct that `attr` points to.
            return query(unsafe { attr.zeroed(size) }?);
        }
        // The provider's struct is longer than the application's.
        let mut whole = ibv_port_attr::default();
        query(&raw mut whole)?;
        // SAFETY: as above, `size` is that of the application's struct.
        unsafe { attr.write(&[whole], size) }
    })
}

/// The exported function writes the struct as it was when callers began to pass its size instead.
///
/// # Safety
///
/// `attr` has room for that much.
pub unsafe extern "C" fn ibv_query_port(
    context: Handle<ibv_context>,
    port: u8,
    attr: Versioned<ibv_port_attr>,
) -> c_int {
    // SAFETY: every release's `ibv_port_attr` reaches at least to that field.
    unsafe { query_port_sized(context, port, attr, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

pub extern "C" fn ibv_query_port_speed(
    context: Handle<ibv_context>,
    port: u32,
    speed: Out<'_, u64>,
) -> c_int {
    call!(ibv_query_port_speed(context, port)).or_errno(|| {
        let context = context.get()?;
        op!(context.query_port_speed(port, speed.get()?))
    })
}

/// A hole reads as the zero GID, of the first type.
fn entry_or_zero(context: &Handle<ibv_context>, port: u8, index: u32) -> Result<ibv_gid_entry> {
    Ok(context.get()?.queries()?.query_gid(port.into(), index)?.unwrap_or_default())
}

pub extern "C" fn ibv_query_gid(
    context: Handle<ibv_context>,
    port: u8,
    index: u32,
    gid: Out<'_, ibv_gid>,
) -> c_int {
    call!(ibv_query_gid(context, port, index))
        .or_minus_one(|| gid.fill(|| Ok(entry_or_zero(&context, port, index)?.gid)))
}

/// Gives sysfs's view of the type: 1 for RoCE v2, and 0 for InfiniBand and RoCE v1 alike.
pub extern "C" fn ibv_query_gid_type(
    context: Handle<ibv_context>,
    port: u8,
    index: u32,
    kind: Out<'_, u32>,
) -> c_int {
    call!(ibv_query_gid_type(context, port, index)).or_minus_one(|| {
        kind.fill(|| {
            Ok((entry_or_zero(&context, port, index)?.gid_type == IBV_GID_TYPE_ROCE_V2).into())
        })
    })
}

fn check_gid_query(flags: u32, size: usize) -> Result<()> {
    match (flags, size) {
        (0, 1..) => Ok(()),
        _ => Err(Error::invalid("the flags must be 0, and an entry must have a size")),
    }
}

/// # Safety
///
/// `entry` has room for `size` bytes.
pub unsafe extern "C" fn _ibv_query_gid_ex(
    context: Handle<ibv_context>,
    port: u32,
    index: u32,
    entry: Versioned<ibv_gid_entry>,
    flags: u32,
    size: usize,
) -> c_int {
    call!(ibv_query_gid_ex(context, port, index, flags)).or_else(
        |errno| errno as c_int,
        || {
            check_gid_query(flags, size)?;
            // A hole is an answer, and no fault to explain.
            let Some(found) = context.get()?.queries()?.query_gid(port, index)? else {
                Errno::ENODATA.set();
                return Ok(Errno::ENODATA as c_int);
            };
            // SAFETY: `verbs.h` passes the size of the struct that `entry` points to.
            unsafe { entry.write(&[found], size) }.map(|()| 0)
        },
    )
}

/// # Safety
///
/// `entries` has room for `room` entries of `size` bytes.
pub unsafe extern "C" fn _ibv_query_gid_table(
    context: Handle<ibv_context>,
    entries: Versioned<ibv_gid_entry>,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    call!(ibv_query_gid_table(context, room, flags)).or_else(
        |errno| -(errno as isize),
        || {
            check_gid_query(flags, size)?;
            let found = context.get()?.queries()?.query_gids()?;
            if room < found.len().max(1) {
                let count = found.len();
                return Err(Error::invalid(format!("there are {count} GIDs, and room for {room}")));
            }
            // SAFETY: there is room for `room` entries of that size, and no more were found.
            unsafe { entries.write(&found, size) }.map(|()| found.len() as isize)
        },
    )
}

pub extern "C" fn ibv_query_pkey(
    context: Handle<ibv_context>,
    port: u8,
    index: u32,
    pkey: Out<'_, u16>,
) -> c_int {
    call!(ibv_query_pkey(context, port, index)).or_minus_one(|| {
        pkey.fill(|| Ok(context.get()?.queries()?.query_pkey(port, index)?.to_be()))
    })
}

/// Compares all 16 bits, membership included.
pub extern "C" fn ibv_get_pkey_index(context: Handle<ibv_context>, port: u8, pkey: u16) -> c_int {
    let pkey = u16::from_be(pkey);
    call!(ibv_get_pkey_index(context, port, pkey)).or_else(
        |_| -1,
        || {
            let context = context.get()?;
            let missing = |error: Error| match error.errno() {
                Errno::ENOENT => {
                    Error::new(Errno::ENOENT, format!("port {port} has no P_Key {pkey:#06x}"))
                }
                _ => error,
            };
            let mut index = 0;
            // The search ends with the error of the first index past the table.
            while context.queries()?.query_pkey(port, index).map_err(missing)? != pkey {
                index += 1;
            }
            Ok(index.cast_signed())
        },
    )
}
