//! A library that `ibvrs run` preloads, so that programs find devices that the kernel does not have.
//!
//! It stands in for the C library's functions that take a path, and changes those of RDMA devices as
//! [`paths`] says. That needs no privilege and no namespace. It also gives named hosts their [`names`].

#![allow(unsafe_code, reason = "the whole crate stands in for functions of the C library")]

mod attribute;
mod emulator;
mod library;
mod names;
#[macro_use]
mod next;
mod paths;

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};

use libc::{dirent, mode_t, size_t, ssize_t};

use self::{next::Failure, paths::Place};

type Path = *const c_char;
type Any = *mut c_void;

/// Defines each function in terms of the one that it hides, which the body calls as `next` with the
/// argument that is named after `in` replaced.
macro_rules! wrap {
    ($argument:ident in $replace:path, |$next:ident, $($extra:ident)?| $body:expr; $($($name:ident)+: $arguments:tt -> $result:ty;)*) => {
        wrap!(@all [$argument, $replace, $next, [$($extra)?], $body] $([$($name)+] $arguments $result;)*);
    };
    (@all $how:tt $([$($name:ident)+] $arguments:tt $result:ty;)*) => {$($(
        wrap!(@one $how $name $arguments $result);
    )+)*};
    (@one [$argument:ident, $replace:path, $next:ident, [$($extra:ident)?], $body:expr] $name:ident ($($each:ident: $type:ty),*) $result:ty) => {
        interpose!($name($($each: $type),*) -> $result, |next| {
            $replace($argument, |$argument, $($extra)?| {
                let $next = || next($($each),*);
                $body
            })
        });
    };
}

/// Opens a file of the view, or one that may be. None of sysfs's can be written.
fn open_file(place: Place, flags: c_int, open: impl FnOnce() -> c_int) -> c_int {
    if place == Place::Sysfs && flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != 0 {
        return Failure::with(libc::EACCES);
    }
    match (open(), place) {
        (fd, Place::Verbs | Place::ConnectionManager) => emulator::adopt(fd, place),
        (fd @ 0.., Place::Sysfs | Place::Unknown) if !attribute::refresh(fd) => {
            // SAFETY: the program has not seen the descriptor.
            unsafe { libc::syscall(libc::SYS_close, fd) };
            -1
        }
        (fd, _) => fd,
    }
}

/// The same for `fopen`.
///
/// # Safety
///
/// `mode` is a C string.
unsafe fn open_stream(place: Place, mode: Path, open: impl FnOnce() -> Any) -> Any {
    // SAFETY: by this function's contract. The stream is new, and is closed only if the program does not get it.
    unsafe {
        if place == Place::Sysfs
            && !matches!(CStr::from_ptr(mode).to_bytes(), [b'r', rest @ ..] if !rest.contains(&b'+'))
        {
            return Failure::with(libc::EACCES);
        }
        let stream = open();
        if stream.is_null()
            || place == Place::Elsewhere
            || attribute::refresh(libc::fileno(stream.cast()))
        {
            return stream;
        }
        let errno = *libc::__errno_location();
        libc::fclose(stream.cast());
        Failure::with(errno)
    }
}

// `open` is variadic, and on both architectures its mode travels as a third argument would.
wrap! {
    path in paths::translated, |next, place| open_file(place, flags, next);
    open open64: (path: Path, flags: c_int, mode: mode_t) -> c_int;
    __open_2 __open64_2: (path: Path, flags: c_int) -> c_int;
    openat openat64: (folder: c_int, path: Path, flags: c_int, mode: mode_t) -> c_int;
    __openat_2 __openat64_2: (folder: c_int, path: Path, flags: c_int) -> c_int;
}

wrap! {
    path in paths::translated, |next, place| open_stream(place, mode, next);
    fopen fopen64: (path: Path, mode: Path) -> Any;
    freopen freopen64: (path: Path, mode: Path, stream: Any) -> Any;
}

// The names with an `x` are what programs call that were built on glibc before 2.33, as conda's are.
wrap! {
    path in paths::translated, |next, _place| next();
    opendir canonicalize_file_name: (path: Path) -> Any;
    scandir scandir64: (path: Path, list: *mut *mut *mut dirent, filter: Any, order: Any) -> c_int;
    glob glob64: (path: Path, flags: c_int, on_error: Any, list: Any) -> c_int;
    chdir: (path: Path) -> c_int;
    access eaccess euidaccess: (path: Path, mode: c_int) -> c_int;
    faccessat: (folder: c_int, path: Path, mode: c_int, flags: c_int) -> c_int;
    stat stat64 lstat lstat64: (path: Path, status: Any) -> c_int;
    __xstat __xstat64 __lxstat __lxstat64: (version: c_int, path: Path, status: Any) -> c_int;
    fstatat fstatat64: (folder: c_int, path: Path, status: Any, flags: c_int) -> c_int;
    __fxstatat __fxstatat64: (version: c_int, folder: c_int, path: Path, status: Any, flags: c_int) -> c_int;
    statx: (folder: c_int, path: Path, flags: c_int, mask: c_uint, status: Any) -> c_int;
    readlink listxattr llistxattr: (path: Path, text: Any, size: size_t) -> ssize_t;
    __readlink_chk: (path: Path, text: Any, size: size_t, room: size_t) -> ssize_t;
    readlinkat: (folder: c_int, path: Path, text: Any, size: size_t) -> ssize_t;
    realpath: (path: Path, text: Any) -> Any;
    __realpath_chk: (path: Path, text: Any, room: size_t) -> Any;
    getxattr lgetxattr: (path: Path, name: Path, value: Any, size: size_t) -> ssize_t;
}

wrap! {
    name in names::resolved, |next,| next();
    getaddrinfo: (name: Path, service: Path, hints: Any, list: Any) -> c_int;
    gethostbyname: (name: Path) -> Any;
    gethostbyname2: (name: Path, family: c_int) -> Any;
    gethostbyname_r: (name: Path, host: Any, text: Any, size: size_t, result: Any, error: Any) -> c_int;
    gethostbyname2_r: (name: Path, family: c_int, host: Any, text: Any, size: size_t, result: Any, error: Any) -> c_int;
}

interpose!(gethostname(text: *mut c_char, size: size_t) -> c_int, |next| {
    names::give_own(text, size).unwrap_or_else(|| next(text, size))
});

interpose!(uname(system: *mut libc::utsname) -> c_int, |next| match next(system) {
    0 => names::give_own((&raw mut (*system).nodename).cast(), size_of_val(&(*system).nodename)).unwrap_or(0),
    failure => failure,
});

interpose!(ioctl(fd: c_int, request: c_ulong, argument: Any) -> c_int, |next| {
    emulator::uninterrupted(request, || next(fd, request, argument))
});

interpose!(write(fd: c_int, bytes: Any, length: size_t) -> ssize_t, |next| {
    emulator::waiting_for_events(fd, || next(fd, bytes, length))
});
