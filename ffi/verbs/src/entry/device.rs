//! Listing, opening and querying devices.

use std::{
    ffi::{c_char, c_int},
    ptr,
    sync::{Arc, Once},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Doing, Errno, Error, env_flag, log};

use super::private;
use crate::{
    args::{Handle, In, Out, Versioned},
    context::{self, InContext},
    device::{self, CDevice},
    fork,
};

/// Obeys the environment variables that rdma-core reads on first use.
fn initialise() {
    if (env_flag("RDMAV_FORK_SAFE") || env_flag("IBV_FORK_SAFE"))
        && let Err(error) = fork::enable()
    {
        log::say(format_args!("fork safety was asked for: {error}"));
    }
    if env_flag("RDMAV_ALLOW_DISASSOC_DESTROY") || env_flag("MLX4_DEVICE_FATAL_CLEANUP") {
        private::allow_disassociated();
    }
}

pub extern "C" fn ibv_get_device_list(mut count: Out<'_, c_int>) -> *mut *mut ibv_device {
    call!(ibv_get_device_list()).or_else(
        |_| ptr::null_mut(),
        || {
            static FIRST_USE: Once = Once::new();
            count.offer(0);
            FIRST_USE.call_once(initialise);
            let devices = device::list()?;
            // Some programs release the list with `free`, so it is the C library's memory.
            // SAFETY: plain allocation. The zeros terminate the list.
            let list = unsafe { libc::calloc(devices.len() + 1, size_of::<usize>()) };
            if list.is_null() {
                return Err(Errno::ENOMEM).doing("allocate the list");
            }
            count.offer(devices.len() as c_int);
            for (index, device) in devices.into_iter().enumerate() {
                // SAFETY: the list has room for each device.
                unsafe { list.cast::<*const CDevice>().add(index).write(Arc::into_raw(device)) };
            }
            Ok(list.cast())
        },
    )
}

/// # Safety
///
/// `list` is NULL or came from `ibv_get_device_list`, and is not used again.
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *const CDevice) {
    call!(ibv_free_device_list(list)).or_nothing(|| {
        // SAFETY: the list holds a reference to each device, and ends with NULL.
        unsafe {
            let mut next = list;
            while !next.is_null() && !next.read().is_null() {
                drop(Arc::from_raw(next.read()));
                next = next.add(1);
            }
            libc::free(list.cast());
        }
        Ok(())
    });
}

pub extern "C" fn ibv_get_device_name(device: Handle<ibv_device>) -> *const c_char {
    // SAFETY: the device is live, so its field is in bounds.
    device
        .optional()
        .map_or(ptr::null(), |device| unsafe { &raw const (*device.as_ptr()).name }.cast())
}

pub extern "C" fn ibv_get_device_guid(device: Handle<ibv_device>) -> u64 {
    device.optional().map_or(0, |device| CDevice::share(device).device.guid().to_be())
}

pub extern "C" fn ibv_get_device_index(device: Handle<ibv_device>) -> c_int {
    let index = |device| CDevice::share(device).device.node()?.index;
    device.optional().and_then(index).map_or(-1, u32::cast_signed)
}

pub extern "C" fn ibv_open_device(device: Handle<ibv_device>) -> *mut ibv_context {
    call!(ibv_open_device(device)).or_null(|| context::open(CDevice::share(device.get()?)))
}

/// # Safety
///
/// Neither the context nor its objects are used again.
pub unsafe extern "C" fn ibv_close_device(context: Handle<ibv_context>) -> c_int {
    // SAFETY: the caller's promise.
    call!(ibv_close_device(context))
        .or_minus_one(|| context.get().map(|c| unsafe { context::close(c) }))
}

/// Sharing a context needs the kernel driver to describe it, which no native provider's can.
pub extern "C" fn ibv_import_device(cmd_fd: c_int) -> *mut ibv_context {
    call!(ibv_import_device(cmd_fd)).or_null(|| {
        let mut found = std::mem::MaybeUninit::uninit();
        // SAFETY: `fstat` takes any number, and fills `found` if it succeeds.
        let found =
            unsafe { (libc::fstat(cmd_fd, found.as_mut_ptr()) == 0).then(|| found.assume_init()) };
        let found = found.filter(|found| found.st_mode & libc::S_IFMT == libc::S_IFCHR);
        let number = found.ok_or(Error::invalid("the descriptor is no character device"))?.st_rdev;
        let devices = device::list().unwrap_or_default();
        let mut nodes = devices.iter().filter_map(|known| known.device.node());
        Err(match nodes.any(|node| node.number == number) {
            true => Error::unsupported("importing a context"),
            false => Error::new(Errno::ENODEV, "the descriptor is of no listed device"),
        })
    })
}

pub extern "C" fn ibv_query_device(
    context: Handle<ibv_context>,
    attr: Out<'_, ibv_device_attr>,
) -> c_int {
    call!(ibv_query_device(context))
        .or_errno(|| attr.fill(|| Ok(context.get()?.backend().query_device()?.orig_attr)))
}

/// # Safety
///
/// `attr` has room for `size` bytes.
pub unsafe extern "C" fn query_device_ex(
    context: Handle<ibv_context>,
    input: In<'_, ibv_query_device_ex_input>,
    attr: Versioned<ibv_device_attr_ex>,
    size: usize,
) -> c_int {
    call!(ibv_query_device_ex(context, input, size)).or_errno(|| {
        if input.optional().is_some_and(|input| input.comp_mask != 0) {
            return Err(Error::invalid("the input's comp_mask must be 0"));
        }
        if size < size_of::<ibv_device_attr>() {
            return Err(Error::invalid(
                "the attributes' size is less than that of ibv_device_attr",
            ));
        }
        // SAFETY: the caller's promise.
        unsafe { attr.write(&[context.get()?.backend().query_device()?], size) }
    })
}
