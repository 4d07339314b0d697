//! For the build scripts of the shared objects: sonames and symbol versions.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

/// The result of a build script.
pub type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Tells Cargo how to link the package's shared object.
pub fn shared_object(soname: &str, versions: impl IntoIterator<Item = String>) -> Result {
    for argument in arguments(soname, versions)? {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}

/// What the C compiler needs to link an object that declares these symbol versions.
pub fn arguments(soname: &str, versions: impl IntoIterator<Item = String>) -> Result<[String; 5]> {
    let nodes: String = versions.into_iter().map(|version| format!("{version} {{}};\n")).collect();
    // `local` has a node of its own, since it would hide the symbols of the node that holds it.
    let script = PathBuf::from(env::var("OUT_DIR")?).join(format!("{soname}.map"));
    fs::write(&script, nodes + "IBVRS_LOCAL { local: *; };\n")?;

    // rustc passes a version script of its own. GNU ld refuses a second one, and the lld that comes
    // with the toolchain does not.
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    let (sysroot, host) = (String::from_utf8(sysroot)?, env::var("HOST")?);
    Ok([
        format!("-B{}/lib/rustlib/{host}/bin/gcc-ld", sysroot.trim_end()),
        "-fuse-ld=lld".to_owned(),
        format!("-Wl,--version-script={}", script.display()),
        format!("-Wl,-soname,{soname}"),
        // The library's threads run its code, so `dlclose` must not unmap it.
        "-Wl,-z,nodelete".to_owned(),
    ])
}
