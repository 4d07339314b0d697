//! Where `libefa.so.1` finds each `efadv_*` function: in the native provider, or in the C one.

#![allow(unsafe_code)]

use std::{ffi::c_void, ptr, sync::OnceLock};

use ibvrs_abi::{private::verbs_device_ops, verbs::ibv_context, with_efadv};
use ibvrs_efa::Efa;

use crate::{args::Handle, context::InContext, native::efadv};

macro_rules! lists {
    ($($version:literal $name:ident $arguments:tt -> $result:ty, $failure:ident;)*) => {
        const NAMES: &[&str] = &[$(concat!(stringify!($name), "\0")),*];
        const NATIVE: &[*const c_void] = &[$(efadv::$name as *const c_void),*];
    };
}

with_efadv!(lists);

/// The functions of the library that has these operations, if it is EFA's.
fn look_up(ops: &'static verbs_device_ops) -> Option<Vec<usize>> {
    // SAFETY: the calls get what they take, and load nothing. A provider stays loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(ptr::from_ref(ops).cast(), &raw mut info) != 0).then_some(())?;
        let library =
            ptr::NonNull::new(libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        let find =
            |name: &&str| libc::dlsym(library.as_ptr(), name.as_ptr().cast()).expose_provenance();
        Some(Vec::from_iter(NAMES.iter().map(find))).filter(|all| all.iter().any(|&it| it != 0))
    }
}

/// The function at this place in `with_efadv`, or NULL if the context's provider lacks it.
pub extern "C" fn ibvrs_efadv(context: Handle<ibv_context>, function: usize) -> *const c_void {
    /// libfabric calls one of them for each completion.
    static HOSTED: OnceLock<(usize, Vec<usize>)> = OnceLock::new();

    let Some(context) = context.optional() else { return ptr::null() };
    if context.private().provider.is::<Efa>() {
        return NATIVE.get(function).copied().unwrap_or_default();
    }
    let Some(ops) = context.private().device.ops() else { return ptr::null() };
    let key = ptr::from_ref(ops).addr();
    let address = match HOSTED.get().filter(|known| known.0 == key) {
        Some((_, all)) => all.get(function).copied(),
        None => look_up(ops)
            .and_then(|all| all.get(function).copied().inspect(|_| _ = HOSTED.set((key, all)))),
    };
    ptr::with_exposed_provenance(address.unwrap_or(0))
}
