//! A project outside the checkout, which depends on the crates by git URL.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use ibvrs_tests::{copy_checkout, shell};

const REFUSED: [&str; 2] = ["borrows", "types"];

/// Makes `repository`, of the files as they are now, and `project`, of an example and the programs
/// that must not compile.
fn make_project(folder: &Path) {
    copy_checkout(&folder.join("repository"));
    shell(&format!(
        "cd '{0}'; mkdir -p project/src/bin tools
         cd repository; git init -q; git add .
         git -c user.name=test -c user.email=test@localhost commit -qm snapshot
         cp Cargo.lock ../project; cp examples/tokio_echo.rs ../project/src/main.rs
         for file in tests/tests/rust_api/refused/*; do
             {{ cat $file; echo 'fn main() {{}}'; }} >../project/src/bin/${{file##*/}}
         done",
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
fn build(folder: &Path, arguments: &[&str]) -> Output {
    let mut cargo = Command::new("cargo");
    cargo.env("PATH", folder.join("tools")).env("CARGO_TARGET_DIR", folder.join("target"));
    cargo.current_dir(folder.join("project")).args(["build", "--message-format=short"]);
    cargo.args(arguments).output().unwrap()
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

/// The compiler's errors are those that the sources announce, on the same lines.
fn assert_refused(folder: &Path, name: &str) {
    let source = fs::read_to_string(folder.join(format!("project/src/bin/{name}.rs"))).unwrap();
    let report = String::from_utf8(build(folder, &["--bin", name]).stderr).unwrap();
    let errors = report.lines().filter_map(|line| {
        let (place, error) = line.split_once(": error[")?;
        Some((place.split(':').nth(1)?.parse::<usize>().ok()?, error))
    });
    let mut unmet: BTreeSet<_> = (1..)
        .zip(source.lines())
        .filter_map(|(at, line)| Some((at, line.split_once("//~ ")?.1)))
        .collect();
    let announced = unmet.clone();
    for (line, error) in errors {
        let is_this = |&(at, expected): &(usize, &str)| {
            let (code, words) = expected.split_once(' ').unwrap_or((expected, ""));
            at == line && error.starts_with(code) && error.contains(words)
        };
        assert!(announced.iter().any(is_this), "line {line} is not as announced:\n{report}");
        unmet.retain(|it| !is_this(it));
    }
    assert!(!announced.is_empty() && unmet.is_empty(), "{unmet:?} did not happen:\n{report}");
}

#[test]
fn it_builds_with_cargo_alone_runs_without_rdma_core_and_misuse_does_not_compile() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    make_project(folder);
    let built = build(folder, &["--bin", "outside"]);
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let report = run_without_rdma_core(folder);
    assert!(report.contains("shm0"), "{report}");
    REFUSED.iter().for_each(|name| assert_refused(folder, name));
}
