//! Listing, opening and querying devices.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
    sync::{Mutex, Once},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Doing, Errno, Error, Result, env_flag, lock, log};

use super::sysfs::give_text;
use crate::{
    args::{Handle, Out},
    device::Device,
    device_list, fork, hosted, layer,
    ops::op,
    removal,
};

/// Obeys the environment variables that rdma-core reads on first use.
fn initialise() {
    static FIRST_USE: Once = Once::new();

    FIRST_USE.call_once(|| {
        if (env_flag("RDMAV_FORK_SAFE") || env_flag("IBV_FORK_SAFE"))
            && let Err(error) = fork::enable()
        {
            log::say(format_args!("fork safety was asked for: {error}"));
        }
        removal::read_environment();
    });
}

pub extern "C" fn ibv_get_device_list(mut count: Out<'_, c_int>) -> *mut *mut ibv_device {
    call!(ibv_get_device_list()).or_else(
        |_| ptr::null_mut(),
        || {
            count.offer(0);
            initialise();
            let devices = device_list::devices()?;
            // Some programs release the list with `free`, so it is the C library's memory.
            // SAFETY: plain allocation. The zeros terminate the list.
            let list = unsafe { libc::calloc(devices.len() + 1, size_of::<usize>()) };
            if list.is_null() {
                return Err(Errno::ENOMEM).doing("allocate the list");
            }
            count.offer(devices.len() as c_int);
            for (index, device) in devices.into_iter().enumerate() {
                // SAFETY: the list has room for each device.
                unsafe { list.cast::<*mut ibv_device>().add(index).write(device.into_raw()) };
            }
            Ok(list.cast())
        },
    )
}

/// # Safety
///
/// `list` is NULL or came from `ibv_get_device_list` or a provider's like it, and is not used again.
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    call!(ibv_free_device_list(list)).or_nothing(|| {
        // SAFETY: the list holds a reference to each device, and ends with NULL.
        unsafe {
            let mut next = list;
            while !next.is_null() && !next.read().is_null() {
                drop(Device::from_raw(next.read()));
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
    let guid = |device| Some(Device::share(device).binding()?.guid().to_be());
    device.optional().and_then(guid).unwrap_or(0)
}

pub extern "C" fn ibv_get_device_index(device: Handle<ibv_device>) -> c_int {
    let index = |device| Device::share(device).node()?.index;
    device.optional().and_then(index).map_or(-1, u32::cast_signed)
}

/// The release of the provider that drives a device, which is 0 for a native one, and its name.
///
/// A search asks about each device once. So one scan gives the answers for all of them, and each
/// is forgotten once it has been given, which makes the next search scan again.
fn provider_of(name: &str) -> Result<(u32, String)> {
    static UNASKED: Mutex<BTreeMap<String, Result<(u32, String)>>> = Mutex::new(BTreeMap::new());

    let mut unasked = lock(&UNASKED);
    let missing = |reason: &str| Err(Error::new(Errno::ENODEV, reason.to_owned()));
    if !unasked.contains_key(name) {
        let (devices, found) = device_list::scan()?;
        let bindings = devices.iter().filter_map(Device::binding);
        let driven = bindings.map(|binding| (binding.name().to_owned(), Ok(binding.provider())));
        let unusable = found.unusable.iter().map(|it| (it.name().to_owned(), missing(it.reason())));
        *unasked = unusable.chain(driven).collect();
    }
    unasked.remove(name).unwrap_or_else(|| missing("there is no such device"))
}

/// Tells our own tools what drives a device. It returns 0 for a native provider and the release of
/// a C one, with the provider's name in `text`, or else -1 with the reason there.
///
/// # Safety
///
/// `device` is a C string, and `text` has room for `size` bytes.
pub unsafe extern "C" fn ibvrs_provider_of(
    device: *const c_char,
    text: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: this function's contract makes `device` a C string.
    let name = unsafe { CStr::from_ptr(device) }.to_string_lossy();
    call!(ibvrs_provider_of(name)).or_negative(|| {
        let (number, words) = provider_of(&name).map_or_else(
            |why: Error| (-1, why.cause().to_owned()),
            |(n, it)| (n.cast_signed(), it),
        );
        let words = &words[..words.floor_char_boundary(size.saturating_sub(1))];
        // SAFETY: this function's contract gives `text` room for `size` bytes.
        unsafe { give_text(words.as_bytes(), text, size) }.map(|_| number)
    })
}

pub extern "C" fn ibv_open_device(device: Handle<ibv_device>) -> *mut ibv_context {
    call!(ibv_open_device(device)).or_null(|| Device::share(device.get()?).open(ptr::null_mut()))
}

pub extern "C" fn verbs_open_device(
    device: Handle<ibv_device>,
    request: *mut c_void,
) -> *mut ibv_context {
    call!(verbs_open_device(device, request)).or_null(|| Device::share(device.get()?).open(request))
}

/// # Safety
///
/// Neither the context nor its objects are used again.
pub unsafe extern "C" fn ibv_close_device(context: Handle<ibv_context>) -> c_int {
    call!(ibv_close_device(context)).or_minus_one(|| {
        let context = context.get()?;
        op!(context.free_context?());
        Ok(())
    })
}

/// # Safety
///
/// The context takes the descriptor, if the device's provider can import one.
pub unsafe extern "C" fn ibv_import_device(cmd_fd: c_int) -> *mut ibv_context {
    call!(ibv_import_device(cmd_fd)).or_null(|| {
        let mut found = std::mem::MaybeUninit::uninit();
        // SAFETY: `fstat` takes any number, and fills `found` if it succeeds.
        let found =
            unsafe { (libc::fstat(cmd_fd, found.as_mut_ptr()) == 0).then(|| found.assume_init()) };
        let found = found.filter(|found| found.st_mode & libc::S_IFMT == libc::S_IFCHR);
        let number = found.ok_or(Error::invalid("the descriptor is no character device"))?.st_rdev;
        initialise();
        let devices = device_list::devices().unwrap_or_default();
        let device = devices.iter().find(|it| it.node().is_some_and(|node| node.number == number));
        let unknown = Error::new(Errno::ENODEV, "the descriptor is of no listed device");
        // SAFETY: the descriptor is of this device, and ibv_import_device(3) gives it to the context.
        layer::install(unsafe { hosted::import(device.ok_or(unknown)?, cmd_fd) }?)
    })
}

pub extern "C" fn ibv_query_device(
    context: Handle<ibv_context>,
    attr: Out<'_, ibv_device_attr>,
) -> c_int {
    call!(ibv_query_device(context)).or_errno(|| {
        let (context, start) = (context.get()?, attr.get()?.as_mut_ptr());
        let (start, size) = (start.cast::<ibv_device_attr_ex>(), size_of::<ibv_device_attr>());
        op!(context.query_device_ex(ptr::null::<c_void>(), start, size))
    })
}
