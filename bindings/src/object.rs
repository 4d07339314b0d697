//! The results of C verbs, and ownership of the objects that they make.

use std::{
    ffi::{CStr, c_int},
    ptr::NonNull,
};

use ibvrs_abi::verbs::ibv_device;
use ibvrs_core::{Doing, Errno, Result, errno_of_status};

/// The result of a verb that returns an object, or NULL and `errno`. `what` completes "cannot ...".
pub fn made<T>(object: *mut T, what: &str) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| errno_of_status(-1)).doing(what)
}

/// The result of a verb that returns 0, or a status as [`errno_of_status`] takes it.
#[inline]
pub fn done(status: c_int, what: &str) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(errno_of_status(status)).doing(what) }
}

/// A verbs object, which is destroyed on drop, and then the `Parent` that it keeps alive.
pub struct Owned<T, Parent = ()> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    _parent: Parent,
}

// SAFETY: verbs may be called from any thread, and from several at once.
unsafe impl<T, Parent: Send> Send for Owned<T, Parent> {}
// SAFETY: as for `Send`.
unsafe impl<T, Parent: Sync> Sync for Owned<T, Parent> {}

impl<T, Parent> Owned<T, Parent> {
    /// Takes the result of a verb, as [`made`] does.
    ///
    /// # Safety
    ///
    /// `object` is NULL or new, `destroy` is the verb that destroys it, and what it was made from
    /// outlives the result.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parent: Parent,
        what: &str,
    ) -> Result<Self> {
        Ok(Self { object: made(object, what)?, destroy, _parent: parent })
    }

    /// The object, which is live for as long as `self` is.
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// The same, as a pointer that is not NULL.
    pub fn as_non_null(&self) -> NonNull<T> {
        self.object
    }
}

impl<T, Parent> Drop for Owned<T, Parent> {
    fn drop(&mut self) {
        // SAFETY: by the contract of `new`, this is its only owner and that is its verb. What a removed
        // device refuses to destroy goes with its context.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// A list from `ibv_get_device_list`, which keeps its devices alive and at their addresses.
#[derive(Debug)]
pub struct DeviceList {
    start: NonNull<*mut ibv_device>,
    count: usize,
    free: unsafe extern "C" fn(*mut *mut ibv_device),
}

// SAFETY: a list belongs to no thread, and nothing changes it or its devices' names.
unsafe impl Send for DeviceList {}
// SAFETY: as for `Send`.
unsafe impl Sync for DeviceList {}

impl DeviceList {
    /// # Safety
    ///
    /// The two are `ibv_get_device_list` and `ibv_free_device_list` of a library that stays loaded.
    pub(crate) unsafe fn read(
        get: unsafe extern "C" fn(*mut c_int) -> *mut *mut ibv_device,
        free: unsafe extern "C" fn(*mut *mut ibv_device),
    ) -> Result<Self, Errno> {
        let mut count = 0;
        Errno::clear();
        // SAFETY: the function only writes the count.
        let start = NonNull::new(unsafe { get(&raw mut count) });
        Ok(Self { start: start.ok_or_else(|| errno_of_status(-1))?, count: count as usize, free })
    }

    /// The devices, in the library's order.
    pub fn devices(&self) -> impl Iterator<Item = NonNull<ibv_device>> {
        // SAFETY: until it is freed, the list holds `count` pointers.
        (0..self.count).filter_map(|at| NonNull::new(unsafe { self.start.add(at).read() }))
    }

    /// The device of this name.
    pub fn find(&self, name: &str) -> Option<NonNull<ibv_device>> {
        self.devices().find(|device| {
            // SAFETY: the list keeps the device alive, and its name is terminated.
            unsafe { CStr::from_ptr((*device.as_ptr()).name.as_ptr()) }.to_bytes()
                == name.as_bytes()
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is not used again, and an open context keeps its own device, as
        // ibv_get_device_list(3) says.
        unsafe { (self.free)(self.start.as_ptr()) };
    }
}
