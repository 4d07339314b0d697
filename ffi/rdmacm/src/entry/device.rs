//! The list of open devices.

use std::{collections::BTreeMap, ffi::c_int, ptr::null_mut, sync::Mutex};

use ibvrs_abi::verbs::ibv_context;
use ibvrs_boundary::args::Out;
use ibvrs_core::{PerProcess, Result, lock};

use crate::verbs::{ListedDevice, all_devices};

/// An array of contexts that C holds, and the uses that keep them open.
struct List {
    _contexts: Vec<usize>,
    _devices: Vec<ListedDevice>,
}

/// The lists that C holds, by the addresses of their arrays.
fn lists() -> Result<&'static Mutex<BTreeMap<usize, List>>> {
    static LISTS: PerProcess<Mutex<BTreeMap<usize, List>>> = PerProcess::new();
    LISTS.get_or_make(|| Ok(Mutex::default()))
}

pub extern "C" fn rdma_get_devices(mut count: Out<'_, c_int>) -> *mut *mut ibv_context {
    count.offer(0);
    call!(rdma_get_devices()).or_else(
        |_| null_mut(),
        || {
            let devices = all_devices()?;
            let addresses = devices.iter().map(|device| device.lend_context().expose_provenance());
            let mut contexts: Vec<_> = addresses.chain([0]).collect();
            let array = contexts.as_mut_ptr();
            count.offer(devices.len() as c_int);
            lock(lists()?).insert(array.addr(), List { _contexts: contexts, _devices: devices });
            Ok(array.cast())
        },
    )
}

pub extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    call!(rdma_free_devices(list)).or_nothing(|| {
        // It may close a device, which is done outside the lock.
        let _list = lock(lists()?).remove(&list.addr());
        Ok(())
    });
}
