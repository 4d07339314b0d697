//! A project outside the checkout, which depends on the crates by git URL.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use ibvrs_tests::{copy_checkout, shell};

/// Makes `repository`, of the files as they are now, and `project`, of an example.
fn make_project(folder: &Path) {
    copy_checkout(&folder.join("repository"));
    shell(&format!(
        "cd '{0}'; mkdir -p project/src tools
         cd repository; git init -q; git add .
         git -c user.name=test -c user.email=test@localhost commit -qm snapshot
         cp Cargo.lock ../project; cp examples/tokio_echo.rs ../project/src/main.rs",
        folder.display()
    ));
    let url = format!("file://{}/repository", folder.display());
    let manifest = format!(
        r#"[package]
           name = "outside"
           edition = "2024"

           [dependencies]
           cm-client = {{ git = "{url}", features = ["tokio"] }}
           libibverbs-rs = {{ git = "{url}" }}
           tokio = {{ version = "1", features = ["macros", "rt-multi-thread"] }}

           [profile.dev]
           debug = false"#
    );
    fs::write(folder.join("project/Cargo.toml"), manifest).unwrap();
    let cargo = Path::new(env!("CARGO"));
    for tool in
        [cargo, &cargo.with_file_name("rustc"), "/usr/bin/cc".as_ref(), "/usr/bin/ld".as_ref()]
    {
        symlink(tool, folder.join("tools").join(tool.file_name().unwrap())).unwrap();
    }
}

/// With nothing on the `PATH` but Rust and a linker.
fn build(folder: &Path) -> Output {
    let mut cargo = Command::new("cargo");
    cargo.env("PATH", folder.join("tools")).env("CARGO_TARGET_DIR", folder.join("target"));
    cargo.current_dir(folder.join("project")).arg("build").output().unwrap()
}

/// Runs the program in a tree that has only the C library.
fn run_without_rdma_core(folder: &Path) -> String {
    let libraries = shell(&format!("ldd '{}/target/debug/outside'", folder.display()));
    let libraries =
        Vec::from_iter(libraries.split_whitespace().filter(|word| word.starts_with('/')));
    let is_basic =
        |path: &&str| ["/libc.", "/libm.", "/libgcc_s.", "/ld-"].iter().any(|it| path.contains(it));
    assert!(libraries.iter().all(is_basic), "{libraries:?}");
    shell(&format!(
        "cd '{}'; mkdir -p root/{{proc,dev/shm}}; cp target/debug/outside root; cp --parents {} root
         unshare --map-root-user --mount sh -c 'mount --rbind /proc root/proc && exec /usr/sbin/chroot root /outside'",
        folder.display(),
        libraries.join(" ")
    ))
}

#[test]
fn it_builds_with_cargo_alone_and_runs_without_rdma_core() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    make_project(folder);
    let built = build(folder);
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let report = run_without_rdma_core(folder);
    assert!(report.contains("shm0"), "{report}");
}
