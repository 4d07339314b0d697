//! `ibvrs run`.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::sandbox::{IBVRS, Sandbox, assert_fails, output, stdout};

/// Prints the name of each device, and is linked against the distribution's library.
const LIST_DEVICES: &str = r#"
    #include <stdio.h>
    #include <infiniband/verbs.h>
    int main(void) {
        struct ibv_device **list = ibv_get_device_list(NULL);
        for (int i = 0; list && list[i]; i++)
            puts(ibv_get_device_name(list[i]));
        if (list)
            ibv_free_device_list(list);
    }"#;

fn lists_shm0(listing: &str) -> bool {
    listing.lines().any(|name| name == "shm0")
}

#[test]
fn the_exit_status_is_the_programs() {
    for code in [0, 1, 42, 255] {
        let status = output(&mut Sandbox::new().shell("", &format!("exit {code}"))).status;
        assert_eq!(status.code(), Some(code));
    }
}

#[test]
fn a_death_by_signal_shows_as_one() {
    for signal in [Signal::SIGKILL, Signal::SIGPIPE, Signal::SIGTERM] {
        let script = format!("kill -{} $$", signal as i32);
        let status = output(&mut Sandbox::new().shell("", &script)).status;
        assert_eq!(status.signal(), Some(signal as i32));
    }
}

#[test]
fn the_program_has_our_process_id_and_gets_our_signals() {
    let sandbox = Sandbox::new();
    let script = "trap 'exit 7' USR1; echo $$; for _ in $(seq 600); do sleep 0.1; done";
    let mut child = sandbox.shell("", script).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGUSR1).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(7));
    assert_eq!(line, child.id().to_string());
}

#[test]
fn signals_descriptors_and_the_umask_are_passed_on_as_env_does() {
    let status = "grep -E '^(Sig[BI]|Umask)' /proc/self/status";
    let open = "sh -c 'for fd in 0 1 2; do test -e /proc/$$/fd/$fd && open=$open$fd; done; \
                echo open: $open >&3' 3>&1";
    for (setting, program) in [
        ("env --ignore-signal=PIPE,HUP --block-signal=USR1,PIPE", status.to_owned()),
        ("env --default-signal", status.to_owned()),
        ("umask 0177;", status.to_owned()),
        ("", format!("{open} <&- >&- 2>&-")),
        ("", format!("{open} >&-")),
    ] {
        let sandbox = Sandbox::new();
        let [ours, envs] = [format!("{IBVRS} run --"), "env".to_owned()].map(|launcher| {
            stdout(sandbox.command("sh").arg("-c").arg(format!("{setting} {launcher} {program}")))
        });
        assert_eq!(ours, envs, "{setting} {program}");
        let cache = fs::metadata(sandbox.path("home/.cache")).unwrap();
        assert_eq!(cache.mode() & 0o777, 0o700);
    }
}

#[test]
fn a_file_size_limit_that_keeps_the_libraries_out_is_named() {
    let sandbox = Sandbox::new();
    let script = format!("ulimit -f 1; exec {IBVRS} run true");
    assert_fails(
        sandbox.command("sh").args(["-c", &script]),
        125,
        "larger than `ulimit -f` allows",
    );
}

#[test]
fn a_program_that_cannot_start_gives_the_shells_statuses() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("text"), "").unwrap();
    assert_fails(&mut sandbox.ibvrs("run -- absent"), 127, "cannot run absent: No such file");
    assert_fails(&mut sandbox.ibvrs("run -- ./text"), 126, "cannot run ./text: Permission denied");
    assert_fails(&mut sandbox.ibvrs("run -- ./home"), 126, "cannot run ./home");
}

#[test]
fn a_failure_of_our_own_gives_125() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.ibvrs("run -- true");
    assert_fails(command.env("HOME", "/dev/null").env("TMPDIR", "/dev/null"), 125, "nowhere");
}

#[test]
fn arguments_arrive_untouched_with_or_without_the_dashes() {
    let arguments = [b"--shm".as_slice(), b"--", b"", b"a b", b"--help", b"\xff"];
    for run in ["run printf %s|", "run -- printf %s|"] {
        let printed = output(Sandbox::new().ibvrs(run).args(arguments.map(OsStr::from_bytes)));
        assert_eq!(printed.stdout, b"--shm|--||a b|--help|\xff|");
    }
}

#[test]
fn the_program_gets_no_descriptor_of_ours() {
    let sandbox = Sandbox::new();
    let alone = stdout(sandbox.command("ls").arg("/proc/self/fd"));
    assert_eq!(stdout(&mut sandbox.ibvrs("run -- ls /proc/self/fd")), alone);
}

#[test]
fn grandchildren_run_on_our_library() {
    let sandbox = Sandbox::new();
    sandbox.compile("list", LIST_DEVICES, "-libverbs");
    assert!(lists_shm0(&stdout(&mut sandbox.shell("--shm", "sh -c './list; true'; true"))));
}

#[test]
fn shm0_follows_the_last_flag_then_the_variable_then_the_machine() {
    let sandbox = Sandbox::new();
    sandbox.compile("list", LIST_DEVICES, "-libverbs");
    let has_rdma = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut d| d.next().is_some());
    for (flags, variable, offered) in [
        ("", "", !has_rdma),
        ("", "1", true),
        ("", "0", false),
        ("--shm", "0", true),
        ("--no-shm", "1", false),
        ("--shm --no-shm", "", false),
        ("--no-shm --shm", "", true),
    ] {
        let listing = stdout(sandbox.shell(flags, "./list").env("IBVRS_SHM", variable));
        assert_eq!(lists_shm0(&listing), offered, "{flags:?} with IBVRS_SHM={variable}");
    }
}

#[test]
fn explain_turns_warnings_on() {
    let sandbox = Sandbox::new();
    assert_eq!(stdout(&mut sandbox.shell("--explain", "echo $IBVRS_LOG")), "warn");
    assert_eq!(stdout(&mut sandbox.shell("", "echo ${IBVRS_LOG-unset}")), "unset");
}

#[test]
fn the_users_search_path_and_preloads_are_kept() {
    let sandbox = Sandbox::new();
    let libdir = sandbox.libdir().display().to_string();
    let show = |search, preload| {
        let mut command = sandbox.shell("--no-shm", "echo $LD_LIBRARY_PATH $LD_PRELOAD");
        stdout(command.env("LD_LIBRARY_PATH", search).env("LD_PRELOAD", preload))
    };
    let ours = format!("{libdir}/libibverbs.so.1:{libdir}/librdmacm.so.1");
    assert_eq!(show("", ""), format!("{libdir} {ours}"));
    let both = format!("{libdir}:/opt/lib libm.so.6:{ours}");
    assert_eq!(show("/opt/lib", "libm.so.6"), both);
}

#[test]
fn shm0_alone_seems_to_have_a_device_node_and_only_while_it_is_offered() {
    let sandbox = Sandbox::new();
    let source = r#"
        #define _GNU_SOURCE
        #include <errno.h>
        #include <stdio.h>
        #include <sys/stat.h>
        #include <unistd.h>
        int __xstat(int, const char *, struct stat *), __xstat64(int, const char *, struct stat64 *);
        #define SHOW(call, mode) (mode = 0, printf("%d ", call ? -errno : S_ISCHR(mode)))
        int main(int argc, char **argv) {
            struct stat s;
            struct stat64 l;
            SHOW(stat(argv[1], &s), s.st_mode);
            SHOW(stat64(argv[1], &l), l.st_mode);
            SHOW(__xstat(0, argv[1], &s), s.st_mode);
            SHOW(__xstat64(0, argv[1], &l), l.st_mode);
            printf("%d", access(argv[1], R_OK | W_OK) ? -errno : 1);
        }"#;
    sandbox.compile("look", source, "");
    for (arguments, answers) in [
        ("--shm -- ./look /dev/infiniband/shm0", "1 1 1 1 1"),
        ("--no-shm -- ./look /dev/infiniband/shm0", "-2 -2 -2 -2 -2"),
        ("--shm -- ./look /dev/infiniband/shm00", "-2 -2 -2 -2 -2"),
        ("--shm -- ./look source.c", "0 0 0 0 1"),
        // A null path is still `EFAULT`.
        ("--shm -- ./look", "-14 -14 -14 -14 -14"),
    ] {
        assert_eq!(stdout(&mut sandbox.ibvrs(&format!("run {arguments}"))), answers, "{arguments}");
    }
}

#[test]
fn a_programs_rpath_does_not_bring_its_own_library_back() {
    let sandbox = Sandbox::new();
    let theirs = stdout(sandbox.command("cc").arg("-print-file-name=libibverbs.so"));
    let rpath = theirs.trim_end_matches("/libibverbs.so");
    let options = format!("-libverbs -Wl,--disable-new-dtags,-rpath,{rpath}");
    let mut alone = sandbox.command(sandbox.compile("list", LIST_DEVICES, &options));

    alone.env("LD_LIBRARY_PATH", sandbox.libdir()).env("IBVRS_SHM", "1");
    assert!(!lists_shm0(&stdout(&mut alone)), "the search path alone should lose to DT_RPATH");
    assert!(lists_shm0(&stdout(&mut sandbox.ibvrs("run --shm -- ./list"))));
}

#[test]
fn a_program_under_address_sanitizer_starts() {
    let sandbox = Sandbox::new();
    sandbox.compile("list", LIST_DEVICES, "-fsanitize=address -libverbs");
    assert!(lists_shm0(&stdout(&mut sandbox.ibvrs("run --shm -- ./list"))));
}

#[test]
fn dlopen_of_the_unversioned_name_finds_the_same_library() {
    let sandbox = Sandbox::new();
    let source = r#"
        #include <dlfcn.h>
        static int differ(const char *link, const char *soname) {
            void *unversioned = dlopen(link, RTLD_NOW);
            return !unversioned || unversioned != dlopen(soname, RTLD_NOW);
        }
        int main(void) {
            return differ("libibverbs.so", "libibverbs.so.1") ||
                   differ("librdmacm.so", "librdmacm.so.1");
        }"#;
    sandbox.compile("open", source, "-ldl");
    assert_eq!(output(&mut sandbox.ibvrs("run -- ./open")).status.code(), Some(0));
}
