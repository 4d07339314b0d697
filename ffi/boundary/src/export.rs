//! Exporting functions with symbol versions.
//!
//! Stable Rust cannot give a function a version, so each export is a stub in assembly that jumps to
//! its function. `#[no_mangle]` would make the linker export a name with no version. These macros
//! export nothing unless they are expanded in the shared object's own crate, whose build script
//! declares the versions.

/// The instruction of a stub.
#[cfg(target_arch = "x86_64")]
#[macro_export]
macro_rules! jump {
    () => {
        "jmp {function}"
    };
}

/// The instruction of a stub.
#[cfg(target_arch = "aarch64")]
#[macro_export]
macro_rules! jump {
    () => {
        "b {function}"
    };
}

/// Exports `$function` as `$name`, with `@@` before the default version or `@` before another.
#[macro_export]
macro_rules! export {
    ($function:ident as $name:ident $at:literal $version:expr) => {
        $crate::export!($function, concat!("ibvrs_", stringify!($name), "_", $version),
            concat!(stringify!($name), $at, $version));
    };
    ($function:ident, $stub:expr, $symbol:expr) => {
        ::std::arch::global_asm!(
            ".text",
            ".balign 4",
            concat!(".globl ", $stub),
            concat!(".type ", $stub, ", %function"),
            concat!($stub, ":"),
            $crate::jump!(),
            concat!(".size ", $stub, ", . - ", $stub),
            concat!(".symver ", $stub, ", ", $symbol, ", remove"),
            function = sym $function,
        );
    };
}

/// Exports functions under their own names, each in one version.
#[macro_export]
macro_rules! public {
    ($($version:literal: $($name:ident)+;)*) => { $($($crate::export!($name as $name "@@" $version);)+)* };
}
