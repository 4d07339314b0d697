//! `RLIMIT_MEMLOCK`, which bounds the memory that a process can register.

use std::io::ErrorKind::{OutOfMemory, PermissionDenied};

use libibverbs_rs::{ProtectionDomain, Result};
use nix::sys::resource::{RLIM_INFINITY, Resource::RLIMIT_MEMLOCK, getrlimit, setrlimit};

use super::report::{Check, Finding};

/// Less than this serves no real program.
const LEAST_MIB: usize = 1;

/// Fails if registering does, for a reason other than the limit.
pub fn examine(pd: &ProtectionDomain) -> Result<Finding> {
    let check = Check::new("memlock").device(pd.context().device().name());
    let (soft, hard) = getrlimit(RLIMIT_MEMLOCK).expect("Linux has this limit");
    let register = || pd.allocate(LEAST_MIB << 20).map(drop);
    if soft == RLIM_INFINITY {
        return register().map(|()| check.ok("any amount of memory can be registered"));
    }

    let limit = format!("RLIMIT_MEMLOCK is {} KiB", soft >> 10);
    let fix = if hard == RLIM_INFINITY {
        "`ulimit -l unlimited`"
    } else {
        "`* - memlock unlimited` in /etc/security/limits.conf, `LimitMEMLOCK=infinity` for a \
         service such as slurmd, or `--ulimit memlock=-1` for a container"
    };
    match register() {
        Err(error) if matches!(error.kind(), OutOfMemory | PermissionDenied) => {
            let message = format!("{limit}, and not even {LEAST_MIB} MiB can be registered");
            return Ok(check.error(message, fix));
        }
        registered => registered?,
    }

    // `CAP_IPC_LOCK` lifts the limit, but not from inside a user namespace, and some drivers pin
    // nothing. Registering under a limit of zero tells, without pinning much.
    let set = |soft| setrlimit(RLIMIT_MEMLOCK, soft, hard).is_ok();
    let is_exempt = set(0) && register().is_ok();
    set(soft);
    Ok(if is_exempt {
        check.ok(format!("{limit}, but does not bind this process"))
    } else {
        check.warning(format!("{limit}, and a process can register no more than that"), fix)
    })
}
