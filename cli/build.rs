//! Builds the shared objects that `ibvrs` carries inside itself, and lists them in `embedded.rs`.
//! `conformance.rs` lists the sources of the conformance suite, which it carries too.
//!
//! `cargo run` and `cargo install` build no other package's `cdylib`, and stable Cargo cannot
//! depend on one, so this script runs Cargo again.

use std::collections::BTreeSet;
use std::error::Error;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct SharedObject {
    package: &'static str,
    /// The name of Cargo's artifact, which is also the one that `-l` looks for.
    link_name: &'static str,
    soname: &'static str,
}

/// In the workspace's manifest. It optimises across crates, which the tools do without.
const PROFILE: &str = "lto";

/// Nothing links against it, so it has only the one name.
const VIEW: &str = "libibvrs_shm_node.so";

const SHARED_OBJECTS: &[SharedObject] = &[
    SharedObject { package: "ibvrs-verbs", link_name: "libibverbs.so", soname: "libibverbs.so.1" },
    SharedObject { package: "ibvrs-rdmacm", link_name: "librdmacm.so", soname: "librdmacm.so.1" },
    SharedObject { package: "ibvrs-efadv", link_name: "libefa.so", soname: "libefa.so.1" },
    SharedObject { package: "ibvrs-view", link_name: VIEW, soname: VIEW },
];

fn main() -> Result<()> {
    let package = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let workspace = package.parent().ok_or("the package is not in its workspace")?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("conformance.rs"), list_suite(&workspace.join("tests/conformance"))?)?;
    let artifacts = build(workspace, &out_dir)?;

    let mut digest = DefaultHasher::new();
    let mut code = String::from("const LIBRARIES: &[Library] = &[\n");
    for SharedObject { link_name, soname, .. } in SHARED_OBJECTS {
        let (artifact, copy) = (artifacts.join(link_name), out_dir.join(soname));
        let image = fs::read(&artifact)?;
        fs::write(&copy, &image)?;
        (soname, image).hash(&mut digest);
        writeln!(code, "Library {{ soname: {soname:?}, link_name: {link_name:?},")?;
        writeln!(code, "    image: include_bytes!({copy:?}) }},")?;
        for input in inputs(&artifact, workspace)? {
            println!("cargo::rerun-if-changed={}", input.display());
        }
    }
    writeln!(code, "];\npub const DIGEST: &str = \"{:016x}\";", digest.finish())?;
    writeln!(code, "const VIEW: &str = {VIEW:?};")?;
    Ok(fs::write(out_dir.join("embedded.rs"), code)?)
}

fn list_suite(suite: &Path) -> Result<String> {
    let mut files = BTreeSet::from([suite.join("Makefile")]);
    println!("cargo::rerun-if-changed={}", suite.join("Makefile").display());
    for folder in ["harness", "fixture", "cases"].map(|name| suite.join(name)) {
        println!("cargo::rerun-if-changed={}", folder.display());
        for entry in fs::read_dir(folder)? {
            files.insert(entry?.path());
        }
    }
    let mut code = String::from("const SOURCES: &[(&str, &str)] = &[\n");
    for file in files.iter().filter(|it| it.extension().is_none_or(|it| it == "c" || it == "h")) {
        writeln!(code, "({:?}, include_str!({file:?})),", file.strip_prefix(suite)?)?;
    }
    Ok(code + "];\n")
}

/// Builds every shared object, optimised whatever our own profile, and returns their folder.
fn build(workspace: &Path, out_dir: &Path) -> Result<PathBuf> {
    // The outer Cargo holds the lock on `TARGET/PROFILE`, which `OUT_DIR` is under. One folder
    // beside it serves every profile, so that checking, testing and releasing share one build.
    let profile_dir = out_dir.ancestors().find(|dir| dir.ends_with("build")).and_then(Path::parent);
    let target_dir = profile_dir.ok_or("OUT_DIR has no `build` folder")?.with_file_name("embedded");
    let target = env::var("TARGET")?;

    let status = Command::new(env::var("CARGO")?)
        .current_dir(workspace)
        .args(["build", "--profile", PROFILE, "--locked", "--target", &target])
        .args(SHARED_OBJECTS.iter().flat_map(|object| ["--package", object.package]))
        .env("CARGO_TARGET_DIR", &target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        // Clippy is such a wrapper. Under it, the objects would be linted and built once more.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(format!("building the shared objects failed ({status})").into());
    }
    Ok(target_dir.join(target).join(PROFILE))
}

/// The files that `artifact` was made from: the sources in Cargo's dep-info file, the manifests
/// above them, and the lock file.
fn inputs(artifact: &Path, workspace: &Path) -> Result<BTreeSet<PathBuf>> {
    // A Makefile rule, in which a backslash marks the spaces that belong to a name.
    let rule = fs::read_to_string(artifact.with_extension("d"))?.replace("\\ ", "\0");
    let sources = rule.split_whitespace().skip(1).map(|name| name.replace('\0', " "));

    let mut inputs = BTreeSet::from([workspace.join("Cargo.lock")]);
    for source in sources.map(|name| workspace.join(name)) {
        let folders = source.ancestors().take_while(|folder| folder.starts_with(workspace));
        inputs.extend(folders.map(|folder| folder.join("Cargo.toml")).filter(|path| path.exists()));
        inputs.insert(source);
    }
    Ok(inputs)
}
