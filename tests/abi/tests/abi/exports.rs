//! Our shared objects against their lists of symbols, and those against rdma-core's own objects.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;

use ibvrs_abi_tests::elf::{SharedObject, Symbol};
use ibvrs_abi_tests::symbols::listed;
use ibvrs_tests::Library;

const NONE: [&Symbol; 0] = [];

fn libdir() -> PathBuf {
    Library::Ours.folder().expect("our library has a folder")
}

fn ours() -> SharedObject {
    SharedObject::read(&libdir().join("libibverbs.so.1"))
}

/// A library of the Debian system at `root`.
fn debians(root: &Path, name: &str) -> PathBuf {
    root.join(format!("usr/lib/{ARCH}-linux-gnu/{name}"))
}

#[track_caller]
fn assert_exports(object: &SharedObject, listed: &BTreeSet<Symbol>) {
    let exported = &object.exports;
    assert_eq!(exported.difference(listed).collect::<Vec<_>>(), NONE, "exported but not listed");
    assert_eq!(listed.difference(exported).collect::<Vec<_>>(), NONE, "listed but not exported");
}

/// What an object needs besides the C runtime, which it must need.
#[track_caller]
fn other_needs(SharedObject { mut needed, .. }: SharedObject) -> Vec<String> {
    assert!(needed.iter().any(|name| name == "libc.so.6"), "{needed:?}");
    let runtime = ["ld-linux", "libc.so", "libdl.so", "libgcc_s.so", "libm.so", "libpthread.so"];
    needed.retain(|name| !runtime.iter().any(|part| name.starts_with(part)));
    needed
}

#[test]
fn we_export_exactly_what_is_listed() {
    assert_exports(&ours(), &listed());
}

#[test]
fn we_have_rdma_cores_soname_and_need_only_the_c_runtime() {
    let ours = ours();
    assert_eq!(ours.soname.as_deref(), Some("libibverbs.so.1"));
    assert_eq!(other_needs(ours), [""; 0]);
}

/// Checks that the list has all of the rdma-core at `root` but its compatibility symbols, and
/// returns what that exports.
fn assert_list_covers(root: &Path) -> BTreeSet<Symbol> {
    let theirs = SharedObject::read(&debians(root, "libibverbs.so.1")).exports;
    let listed = listed();
    // Only the newest of our private versions can be the default.
    let is_listed = |symbol: &&Symbol| {
        let other = Symbol { default: !symbol.default, ..(*symbol).clone() };
        listed.contains(symbol) || symbol.is_private() && listed.contains(&other)
    };

    let (current, of_2006): (Vec<_>, Vec<_>) = theirs.iter().partition(|symbol| symbol.default);
    assert_eq!(current.into_iter().filter(|s| !is_listed(s)).collect::<Vec<_>>(), NONE);
    assert_eq!(of_2006.len(), 34);
    // Under these versions the structs differ, so no function of ours may answer to them.
    let answers =
        |old: &Symbol| listed.iter().any(|s| (&s.name, &s.version) == (&old.name, &old.version));
    assert_eq!(of_2006.into_iter().filter(|old| answers(old)).collect::<Vec<_>>(), NONE);
    theirs
}

#[test]
fn the_list_covers_the_hosts_rdma_core() {
    assert_list_covers(Path::new("/"));
}

#[cfg(feature = "lab")]
#[test]
fn the_list_is_rdma_core_65_and_older_private_versions() {
    let theirs = assert_list_covers(&ibvrs_abi_tests::forky_root());
    let listed = listed();
    let is_public = |symbol: &Symbol| symbol.version.starts_with("IBVERBS_1.");
    let of_65 = listed.iter().filter(|s| is_public(s) || s.version == "IBVERBS_PRIVATE_65");
    assert_eq!(of_65.filter(|symbol| !theirs.contains(symbol)).collect::<Vec<_>>(), NONE);
}

/// Loads vendors' libraries with every symbol bound at once, which also runs the constructors in
/// which they register. `shell` runs a script in the system that they come from.
fn assert_vendors_load(mut shell: Command) {
    let script = "LD_BIND_NOW=1 LD_PRELOAD=libmlx5.so.1:libefa.so.1 cat /proc/self/maps";
    let output = shell.arg(script).env("LD_LIBRARY_PATH", libdir()).output().unwrap();
    let [maps, complaints] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
    assert!(output.status.success() && complaints.is_empty(), "{}\n{complaints}", output.status);

    let files = maps.lines().filter_map(|line| line.split_whitespace().nth(5));
    let copies: BTreeSet<_> = files.filter(|file| file.contains("/libibverbs.so")).collect();
    assert_eq!(Vec::from_iter(copies), [libdir().join("libibverbs.so.1").to_str().unwrap()]);
    assert!(maps.contains("/libmlx5.so") && maps.contains("/libefa.so"), "{maps}");
}

#[test]
fn the_hosts_libmlx5_and_libefa_load_on_our_library() {
    let mut shell = Command::new("sh");
    shell.arg("-c");
    assert_vendors_load(shell);
}

#[cfg(feature = "lab")]
#[test]
fn forkys_libmlx5_and_libefa_load_on_our_library() {
    assert_vendors_load(Command::new(ibvrs_tests::forky_tree()));
}

mod librdmacm {
    use ibvrs_abi_tests::symbols::listed_for_librdmacm;

    use super::*;

    const SONAME: &str = "librdmacm.so.1";

    fn ours() -> SharedObject {
        SharedObject::read(&libdir().join(SONAME))
    }

    #[test]
    fn exports_exactly_what_is_listed() {
        let listed = listed_for_librdmacm();
        assert_eq!(listed.len(), 74);
        assert_exports(&ours(), &listed);
    }

    #[cfg(feature = "lab")]
    #[test]
    fn the_list_is_rdma_core_65() {
        let theirs = SharedObject::read(&debians(&ibvrs_abi_tests::forky_root(), SONAME));
        assert_exports(&theirs, &listed_for_librdmacm());
    }

    #[test]
    fn has_rdma_cores_soname_and_needs_only_libibverbs_and_the_c_runtime() {
        let ours = ours();
        assert_eq!(ours.soname.as_deref(), Some(SONAME));
        assert_eq!(other_needs(ours), ["libibverbs.so.1"]);
    }

    /// On rdma-core's libibverbs, an import without a version would bind to the oldest one: a
    /// compatibility function of `IBVERBS_1.0`, whose structs differ.
    #[test]
    fn imports_only_the_current_public_versions_of_libibverbs() {
        let theirs = SharedObject::read(&debians(Path::new("/"), "libibverbs.so.1")).exports;
        let current = |(name, version): &(String, String)| {
            let mut public = theirs.iter().filter(|symbol| symbol.default && !symbol.is_private());
            public.any(|symbol| (&symbol.name, &symbol.version) == (name, version))
        };
        let names: BTreeSet<_> = listed().into_iter().map(|symbol| symbol.name).collect();
        let mut imports = ours().imports;
        imports.retain(|(name, version)| names.contains(name) || version.starts_with("IBVERBS"));

        assert!(imports.iter().any(|(name, _)| name == "ibv_open_device"), "{imports:?}");
        imports.retain(|import| !current(import));
        assert_eq!(imports, BTreeSet::new());
    }
}
