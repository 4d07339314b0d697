//! The lab's scripts, programs and modules, by name.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::prepared::prepared;
use crate::shell::{quote, shell, stdout_of};

/// The address of the dummy interface under `rxe0`. It exists only inside the guest.
pub const RXE_ADDRESS: &str = "192.0.2.1";
/// The address of the dummy interface under `siw0`. It exists only inside the guest.
pub const SIW_ADDRESS: &str = "203.0.113.1";

/// The path of a file in `tests/lab`.
#[must_use]
pub fn lab_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("lab").join(name)
}

/// Compiles one C file, given relative to `tests/`, against the distribution's libibverbs.
/// Call it before [`Guest::run`](crate::Guest::run).
#[must_use]
pub fn compile_c(source: &str) -> PathBuf {
    compile_c_with(source, &["-libverbs"])
}

/// The same, with these options for the linker instead.
#[must_use]
pub fn compile_c_with(source: &str, linking: &[&str]) -> PathBuf {
    let options = BuildHasherDefault::<DefaultHasher>::default().hash_one(linking);
    let name = format!("{}-{options:x}", source.trim_end_matches(".c").replace('/', "-"));
    prepared(&name, || {
        let folder = env::current_exe().expect("the test's own path").with_file_name("c");
        fs::create_dir_all(&folder).expect("the target folder is writable");
        let binary = folder.join(&name);
        stdout_of(
            Command::new("cc")
                .args(["-O2", "-g", "-Wall", "-Werror", "-pthread", "-o"])
                .arg(&binary)
                .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(source))
                .args(linking),
        );
        binary
    })
}

/// The folder that holds `fakehca.ko` and `siw.ko` for [`Kernel::Linux6_12`](crate::Kernel).
/// Call it before [`Guest::run`](crate::Guest::run).
#[must_use]
pub fn modules() -> PathBuf {
    prepared("modules", || stdout_of(&mut Command::new(lab_file("build-modules"))).into())
}

/// Builds the forky tree if it is missing, and returns the script that enters it.
/// Call it before [`Guest::run`](crate::Guest::run).
#[must_use]
pub fn forky_tree() -> PathBuf {
    prepared("forky", || {
        let script = lab_file("in-forky");
        stdout_of(Command::new(&script).arg("true"));
        script
    })
}

/// In a guest, adds `siw0` at [`SIW_ADDRESS`] unless it is there. `modules` is from [`modules`].
///
/// The device gets an interface of its own: on rxe0's, the connection manager would pick rxe0.
pub fn add_siw0(modules: &Path) {
    if Path::new("/sys/class/infiniband/siw0").exists() {
        return;
    }
    let insmod = quote(["insmod", &modules.join("siw.ko").to_string_lossy()]);
    shell(&format!(
        "modprobe libcrc32c; {insmod}
         ip link add iw0 type dummy; ip addr add {SIW_ADDRESS}/24 dev iw0; ip link set iw0 up
         rdma link add siw0 type siw netdev iw0"
    ));
}
