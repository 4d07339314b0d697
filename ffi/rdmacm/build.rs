//! Tells the linker the soname and the symbol versions, and which versions of libibverbs' to import.
//!
//! A reference without a version would bind to rdma-core's `IBVERBS_1.0` functions, which take the
//! structs of 2006. So the library is linked against a stand-in that has only names and versions.

use std::{collections::BTreeSet, env, fs, path::PathBuf, process::Command};

macro_rules! imports {
    ($($need:ident $abi:tt $version:literal { $(fn $name:ident $arguments:tt $(-> $result:ty)?;)* })*) => {
        /// Each function's version and name. The library imports only those that it calls.
        const IMPORTS: &[(&str, &str)] = &[$($(($version, stringify!($name)),)*)*];
    };
}

ibvrs_bindings::with_functions!(imports);

fn main() -> ibvrs_link::Result {
    ibvrs_link::shared_object("librdmacm.so.1", (0..=5).map(|minor| format!("RDMACM_1.{minor}")))?;
    println!("cargo::rustc-cdylib-link-arg={}", stand_in()?.display());
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}

fn stand_in() -> ibvrs_link::Result<PathBuf> {
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    let (source, object) = (folder.join("stand_in.rs"), folder.join("stand-in.so"));
    let symbols = IMPORTS.iter().map(|(version, name)| {
        format!(
            ".globl s_{name}\n.type s_{name}, %function\ns_{name}: ret\n\
             .symver s_{name}, {name}@@{version}, remove\n"
        )
    });
    fs::write(&source, format!("std::arch::global_asm!({:?});", String::from_iter(symbols)))?;

    let versions: BTreeSet<_> = IMPORTS.iter().map(|(version, _)| version.to_string()).collect();
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc
        .args(["--crate-type=cdylib", "--target", &env::var("TARGET")?, "-o"])
        .args([&object, &source]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(
        ibvrs_link::arguments("libibverbs.so.1", versions)?
            .map(|flag| format!("-Clink-arg={flag}")),
    );
    match rustc.status()? {
        status if status.success() => Ok(object),
        status => Err(format!("building the stand-in for libibverbs failed ({status})").into()),
    }
}
