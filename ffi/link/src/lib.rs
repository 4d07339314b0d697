//! For the build scripts of the shared objects: sonames and symbol versions.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.

use std::{collections::BTreeSet, env, error::Error, fs, path::PathBuf, process::Command};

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
fn arguments(soname: &str, versions: impl IntoIterator<Item = String>) -> Result<[String; 5]> {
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

/// Has the package's shared object import these functions, each given by its version and its name.
///
/// A reference without a version would bind to rdma-core's `IBVERBS_1.0` functions, which take the
/// structs of 2006. So it is linked against a stand-in that has only names and versions.
pub fn import_from_libibverbs(imports: &[(&str, &str)]) -> Result {
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    let (source, object) = (folder.join("stand_in.rs"), folder.join("stand-in.so"));
    let symbols = imports.iter().map(|(version, name)| {
        format!(
            ".globl s_{name}\n.type s_{name}, %function\ns_{name}: ret\n\
             .symver s_{name}, {name}@@{version}, remove\n"
        )
    });
    fs::write(&source, format!("std::arch::global_asm!({:?});", String::from_iter(symbols)))?;

    let versions: BTreeSet<_> = imports.iter().map(|(version, _)| version.to_string()).collect();
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc
        .args(["--crate-type=cdylib", "--target", &env::var("TARGET")?, "-o"])
        .args([&object, &source]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(arguments("libibverbs.so.1", versions)?.map(|flag| format!("-Clink-arg={flag}")));
    match rustc.status()? {
        status if status.success() => {
            println!("cargo::rustc-cdylib-link-arg={}", object.display());
            Ok(())
        }
        status => Err(format!("building the stand-in for libibverbs failed ({status})").into()),
    }
}
