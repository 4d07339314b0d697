//! A library that `ibvrs run` preloads, so that programs find devices that the kernel does not have.
//!
//! It stands in for the C library's functions that take a path, and changes those of RDMA devices as
//! [`paths`] says. That needs no privilege and no namespace.

#![allow(unsafe_code, reason = "the whole crate stands in for functions of the C library")]

mod emulator;
#[macro_use]
mod next;
mod paths;

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

use libc::{dirent, mode_t, size_t, ssize_t};

type Path = *const c_char;
type Any = *mut c_void;

/// Defines each function in terms of the one that it hides. The argument `path` is translated first, and
/// the result goes through the function after the arrow.
macro_rules! with_path {
    ($($($name:ident)+: $arguments:tt -> $result:ty, $path:ident $(=> $after:path)?;)*) => {$(
        with_path!(@each [$($name)+] $arguments -> $result, $path, [$($after)?]);
    )*};
    (@each [$($name:ident)+] $arguments:tt -> $result:ty, $path:ident, $after:tt) => {$(
        with_path!(@one $name $arguments -> $result, $path, $after);
    )+};
    (@one $name:ident ($($argument:ident: $type:ty),*) -> $result:ty, $path:ident, [$($after:path)?]) => {
        interpose!($name($($argument: $type),*) -> $result, |next| {
            paths::translated($path, |$path, _node| {
                let result = next($($argument),*);
                $(let result = _node.map_or(result, |node| $after(result, node));)?
                result
            })
        });
    };
}

// `open` is variadic, and on both architectures its mode travels as a third argument would. The names with
// an `x` are what programs call that were built on glibc before 2.33, as conda's are.
with_path! {
    open open64: (path: Path, flags: c_int, mode: mode_t) -> c_int, path => emulator::adopt;
    __open_2 __open64_2: (path: Path, flags: c_int) -> c_int, path => emulator::adopt;
    openat openat64: (folder: c_int, path: Path, flags: c_int, mode: mode_t) -> c_int, path => emulator::adopt;
    __openat_2 __openat64_2: (folder: c_int, path: Path, flags: c_int) -> c_int, path => emulator::adopt;
    fopen fopen64: (path: Path, mode: Path) -> Any, path;
    opendir canonicalize_file_name: (path: Path) -> Any, path;
    scandir scandir64: (path: Path, list: *mut *mut *mut dirent, filter: Any, order: Any) -> c_int, path;
    glob glob64: (path: Path, flags: c_int, on_error: Any, list: Any) -> c_int, path;
    chdir: (path: Path) -> c_int, path;
    access eaccess euidaccess: (path: Path, mode: c_int) -> c_int, path;
    faccessat: (folder: c_int, path: Path, mode: c_int, flags: c_int) -> c_int, path;
    stat stat64 lstat lstat64: (path: Path, status: Any) -> c_int, path;
    __xstat __xstat64 __lxstat __lxstat64: (version: c_int, path: Path, status: Any) -> c_int, path;
    fstatat fstatat64: (folder: c_int, path: Path, status: Any, flags: c_int) -> c_int, path;
    __fxstatat __fxstatat64: (version: c_int, folder: c_int, path: Path, status: Any, flags: c_int) -> c_int, path;
    statx: (folder: c_int, path: Path, flags: c_int, mask: c_uint, status: Any) -> c_int, path;
    readlink listxattr llistxattr: (path: Path, text: Any, size: size_t) -> ssize_t, path;
    __readlink_chk: (path: Path, text: Any, size: size_t, room: size_t) -> ssize_t, path;
    readlinkat: (folder: c_int, path: Path, text: Any, size: size_t) -> ssize_t, path;
    realpath: (path: Path, text: Any) -> Any, path;
    __realpath_chk: (path: Path, text: Any, room: size_t) -> Any, path;
    getxattr lgetxattr: (path: Path, name: Path, value: Any, size: size_t) -> ssize_t, path;
}

interpose!(ioctl(fd: c_int, request: c_ulong, argument: Any) -> c_int, |next| {
    emulator::uninterrupted(request, || next(fd, request, argument))
});

interpose!(write(fd: c_int, bytes: Any, length: size_t) -> ssize_t, |next| {
    emulator::waiting_for_events(fd, || next(fd, bytes, length))
});
