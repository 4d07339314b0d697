//! Each export that `libibverbs.symbols` calls a placeholder does what the list says.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::{mem, ptr};

use ibvrs_abi_tests::elf::Symbol;
use ibvrs_abi_tests::symbols::{Kind, listed};
use nix::errno::Errno;
use nix::libc::{EOPNOTSUPP, RTLD_NOW, dlopen, dlvsym};

/// Calls `symbol` of our library, and returns its result with `errno`.
///
/// # Safety
///
/// The function returns a `T` and reads no argument.
unsafe fn call<T>(symbol: &Symbol) -> (T, c_int) {
    let library = ibvrs_tests::Library::Ours.folder().unwrap().join("libibverbs.so.1");
    let [library, name, version] = [library.to_str().unwrap(), &symbol.name, &symbol.version]
        .map(|text| CString::new(text).unwrap());
    // SAFETY: the strings are terminated, and the caller vouches for the function's type.
    unsafe {
        let handle = dlopen(library.as_ptr(), RTLD_NOW);
        assert!(!handle.is_null(), "cannot load {library:?}");
        let address = dlvsym(handle, name.as_ptr(), version.as_ptr());
        let function = mem::transmute::<*mut c_void, Option<unsafe extern "C" fn() -> T>>(address);
        let function = function.unwrap_or_else(|| panic!("{symbol:?} is not exported"));
        Errno::clear();
        (function(), Errno::last_raw())
    }
}

#[test]
fn placeholders_fail_with_eopnotsupp() {
    for (symbol, kind) in listed() {
        // SAFETY: a placeholder reads no argument, and its kind gives its type.
        let as_listed = unsafe {
            match kind {
                Kind::Function | Kind::Variable => continue,
                Kind::PlaceholderErrno => call::<c_int>(&symbol).0 == EOPNOTSUPP,
                Kind::PlaceholderMinusOne => call::<c_int>(&symbol) == (-1, EOPNOTSUPP),
                Kind::PlaceholderNull => call(&symbol) == (ptr::null::<c_void>(), EOPNOTSUPP),
                Kind::PlaceholderVoid => call::<()>(&symbol).1 == 0,
            }
        };
        assert!(as_listed, "{symbol:?} is no {kind:?}");
        assert!(symbol.is_private(), "{symbol:?} is public, and may not be a placeholder");
    }
}
