//! shm0: its fabric, its port, and the way from one process into another's memory.

use libibverbs_rs::shm::Fabric;
use libibverbs_rs::{Context, Discovery, Error, Port, Result};
use nix::errno::Errno;

use super::report::{Check, Finding, Report};
use super::{port, transfer};
use crate::shm::NAME;

pub fn examine(discovery: &Discovery, report: &mut Report) {
    let (fabric, context, port) = match join(discovery) {
        Ok(joined) => joined,
        Err(error) => return report.add(refusal(&error)),
    };
    let check = Check::new("shm-fabric").device(NAME);
    report.add(check.ok(format!("joined {}", fabric.path().display())));
    if port::examine(context.device(), &port, report) {
        report.add(transport(&context));
    }
}

fn join(discovery: &Discovery) -> Result<(Fabric, Context, Port)> {
    // Beside other devices, a search would give a bad name the errno of a removed device.
    if let Err(error) = Fabric::attach()
        && matches!(errno(&error), Errno::EINVAL | Errno::ENAMETOOLONG)
    {
        return Err(error);
    }
    let context = discovery.open_named(NAME)?;
    let port = context.port(1)?;
    Ok((Fabric::attach()?, context, port))
}

fn errno(error: &Error) -> Errno {
    Errno::from_raw(error.errno())
}

fn refusal(error: &Error) -> Finding {
    let (check, fix) = match errno(error) {
        Errno::EINVAL | Errno::ENAMETOOLONG => {
            ("shm-fabric", "unset IBVRS_FABRIC, or set it to a short name or absolute path")
        }
        Errno::ENODEV => ("shm-fabric", "`ibvrs fault restore`"),
        Errno::ENOENT | Errno::ENOTDIR | Errno::EROFS | Errno::ENOSPC | Errno::EDQUOT => (
            "shm-fabric",
            "mount a tmpfs with room on /dev/shm, or set IBVRS_FABRIC to the absolute path of a \
             new folder in one that you can write to",
        ),
        Errno::EACCES | Errno::EPROTO | Errno::EUSERS | Errno::EBUSY | Errno::ENOLCK => (
            "shm-fabric",
            "set IBVRS_FABRIC to another name, or to the absolute path of a new folder",
        ),
        // The kernel counts shared memory as a file.
        Errno::EFBIG => ("shm-memory", "raise `ulimit -f`"),
        Errno::EAGAIN => ("shm-memory", "raise `ulimit -u`, the cgroup's pids.max, or `ulimit -v`"),
        _ => (
            "shm-memory",
            "allow that call in the seccomp profile, raise `ulimit -v` and `ulimit -n`, and run \
             Linux 4.14 or later",
        ),
    };
    Check::new(check).device(NAME).error(error, fix)
}

fn transport(context: &Context) -> Finding {
    const ALLOW: &str = "`sysctl kernel.yama.ptrace_scope=0`, and allow process_vm_readv and \
                         process_vm_writev in the seccomp profile";
    const WORKS: &str = "another process wrote and read this one's memory";

    let check = Check::new("shm-transport").device(NAME);
    match transfer::serve(context) {
        Ok(None) => check.ok(WORKS),
        Ok(Some(refusal)) => check.warning(
            format!(
                "{WORKS}, but by the slower way, in which this process's own thread makes the copy \
                 and so must be running: process_vm_readv gives {refusal}"
            ),
            ALLOW,
        ),
        Err(error) => check.error(
            format!("another process cannot write and read this one's memory: {error:#}"),
            format!("mount /proc and run programs without set-user-id or capabilities, or {ALLOW}"),
        ),
    }
}
