//! `ibvrs libdir`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::geteuid;

use crate::sandbox::{Sandbox, assert_fails, names_in, output, stdout};

const CONTENTS: [&str; 7] = [
    "libefa.so",
    "libefa.so.1",
    "libibverbs.so",
    "libibverbs.so.1",
    "libibvrs_shm_node.so",
    "librdmacm.so",
    "librdmacm.so.1",
];

fn fallback(sandbox: &Sandbox) -> PathBuf {
    sandbox.path(&format!("tmp/ibvrs-{}", geteuid()))
}

#[track_caller]
fn assert_unpacks_under(command: &mut Command, base: &Path) {
    let libdir = PathBuf::from(stdout(command));
    assert_eq!(libdir.parent(), Some(base));
    assert_eq!(names_in(&libdir), CONTENTS);
}

#[test]
fn the_folder_is_private_and_in_the_cache() {
    let sandbox = Sandbox::new();
    assert_unpacks_under(&mut sandbox.ibvrs("libdir"), &sandbox.path("home/.cache/ibvrs"));
    assert_eq!(sandbox.libdir().metadata().unwrap().mode() & 0o777, 0o700);

    let mut command = sandbox.ibvrs("libdir");
    command.env("XDG_CACHE_HOME", sandbox.path("elsewhere"));
    assert_unpacks_under(&mut command, &sandbox.path("elsewhere/ibvrs"));
}

#[test]
fn the_search_path_alone_puts_a_program_on_shm0() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("ibv_devices");
    command.env("LD_LIBRARY_PATH", sandbox.libdir());
    assert!(!String::from_utf8_lossy(&output(&mut command).stdout).contains("shm0"));
    assert!(stdout(command.env("IBVRS_SHM", "1")).contains("shm0"));
}

#[test]
fn an_intact_library_is_left_alone() {
    let sandbox = Sandbox::new();
    let library = sandbox.libdir().join("libibverbs.so.1");
    // A second link keeps the inode's number from being given to a replacement.
    fs::hard_link(&library, sandbox.path("first")).unwrap();
    sandbox.libdir();
    assert_eq!(library.metadata().unwrap().nlink(), 2);
}

#[test]
fn a_damaged_or_missing_file_is_restored() {
    let sandbox = Sandbox::new();
    for names in [["libibverbs.so", "libibverbs.so.1"], ["librdmacm.so", "librdmacm.so.1"]] {
        let [link, library] = [names[0], names[1]].map(|name| sandbox.libdir().join(name));
        let image = fs::read(&library).unwrap();
        for path in [&link, &library] {
            fs::remove_file(path).unwrap();
        }
        fs::write(&library, &image[..image.len() / 2]).unwrap();
        sandbox.libdir();
        assert_eq!(link.read_link().unwrap(), Path::new(names[1]));
        assert!(fs::read(link).unwrap() == image);
    }
}

#[test]
fn many_ranks_may_start_at_once() {
    let sandbox = Sandbox::new();
    let start = |_| {
        let script = "stat -c %i $LD_LIBRARY_PATH/libibverbs.so.1";
        sandbox.shell("", script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let ranks: Vec<_> = (0..16).map(start).collect();
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();

    let inode = sandbox.libdir().join("libibverbs.so.1").metadata().unwrap().ino();
    for output in outputs {
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{inode}\n"));
    }
    assert_eq!(names_in(&sandbox.libdir()), CONTENTS);
}

#[test]
fn an_unfit_home_gives_way_to_the_temporary_folder() {
    let sandbox = Sandbox::new();
    let homes = [
        PathBuf::from("/dev/null"),
        PathBuf::from("/proc"),
        sandbox.folder("with space", 0o755),
        sandbox.folder("with:colon", 0o755),
        sandbox.folder("group-writable", 0o775),
        sandbox.folder("world-writable", 0o757).join("home"),
    ];
    for home in homes {
        assert_unpacks_under(sandbox.ibvrs("libdir").env("HOME", home), &fallback(&sandbox));
    }
    assert_eq!(names_in(&sandbox.path("world-writable")), [""; 0]);
}

#[test]
fn a_folder_that_others_can_write_to_is_refused() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.ibvrs("libdir");
    let libdir = stdout(command.env("HOME", "/dev/null"));

    // Even the sticky bit would let them add a library of another name.
    sandbox.folder(&libdir, 0o1777);
    assert_fails(&mut command, 1, &format!("others can write to {libdir}"));

    fs::remove_dir_all(fallback(&sandbox)).unwrap();
    let shared = sandbox.folder("shared", 0o777);
    symlink(&shared, fallback(&sandbox)).unwrap();
    assert_fails(&mut command, 1, &format!("others can write to {}", shared.display()));
}

/// These take root, to act as two users and to mount.
#[cfg(feature = "lab")]
mod as_root {
    use std::os::unix::fs::chown;
    use std::os::unix::process::CommandExt;

    use super::*;
    use crate::sandbox::IBVRS;

    const USER: u32 = 60_001;
    const OTHER_USER: u32 = 60_002;

    /// `ibvrs libdir` as [`USER`], for whom the home folder is read-only.
    fn libdir_as_user(sandbox: &Sandbox) -> Command {
        assert!(geteuid().is_root(), "run the lab's tests as root");
        sandbox.folder("tmp", 0o1777);
        stdout(sandbox.command("install").args([IBVRS, "."]));
        let mut command = sandbox.command(sandbox.path("ibvrs"));
        command.arg("libdir").uid(USER).gid(USER);
        command
    }

    #[test]
    fn a_user_needs_no_writable_home() {
        let sandbox = Sandbox::new();
        let base = sandbox.path(&format!("tmp/ibvrs-{USER}"));
        assert_unpacks_under(&mut libdir_as_user(&sandbox), &base);
    }

    #[test]
    fn a_folder_that_another_user_made_first_is_refused() {
        let sandbox = Sandbox::new();
        let mut command = libdir_as_user(&sandbox);
        let planted = sandbox.folder(&format!("tmp/ibvrs-{USER}"), 0o1777);
        chown(&planted, Some(OTHER_USER), None).unwrap();
        assert_fails(&mut command, 1, "belongs to another user");
        assert_eq!(names_in(&planted), [""; 0]);
    }

    #[test]
    fn a_home_mounted_noexec_gives_way_to_the_temporary_folder() {
        let sandbox = Sandbox::new();
        let script = "mount -t tmpfs -o noexec,mode=700 none home && $0 libdir";
        let mut command = sandbox.command("unshare");
        assert_unpacks_under(
            command.args(["--mount", "sh", "-c", script, IBVRS]),
            &fallback(&sandbox),
        );
    }
}
