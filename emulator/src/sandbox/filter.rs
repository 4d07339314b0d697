//! The seccomp filter that picks out the calls on the device.

use std::{
    mem::offset_of,
    os::fd::{FromRawFd, OwnedFd},
};

use ibvrs_abi::kernel::ioctl::RDMA_VERBS_IOCTL;
use ibvrs_core::{Errno, Error, Result};
use libc::{seccomp_data, sock_filter};

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

/// A filter sees only a descriptor's number. The preloaded library moves the device's into this range, so
/// that the writes and mappings of other files seldom wait for the helper.
const DESCRIPTORS: std::ops::Range<u32> = 896..1024;

#[derive(Clone, Copy)]
enum Test {
    Is(u32),
    AtLeast(u32),
    Below(u32),
}

fn instruction(code: u32, k: u32, jt: usize, jf: usize) -> sock_filter {
    sock_filter { code: code as u16, jt: jt as u8, jf: jf as u8, k }
}

/// Returns `action` if each word of the call's description passes its test, and goes on otherwise.
fn rule(tests: &[(usize, Test)], action: u32) -> Vec<sock_filter> {
    let mut code = Vec::new();
    for (index, &(offset, test)) in tests.iter().enumerate() {
        let rest = 2 * (tests.len() - index) - 1;
        code.push(instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0, 0));
        code.push(match test {
            Test::Is(value) => instruction(libc::BPF_JMP | libc::BPF_JEQ, value, 0, rest),
            Test::AtLeast(value) => instruction(libc::BPF_JMP | libc::BPF_JGE, value, 0, rest),
            Test::Below(value) => instruction(libc::BPF_JMP | libc::BPF_JGE, value, rest, 0),
        });
    }
    code.push(instruction(libc::BPF_RET, action, 0, 0));
    code
}

fn program() -> Vec<sock_filter> {
    use Test::*;

    let call = |number: libc::c_long| (offset_of!(seccomp_data, nr), Is(number as u32));
    let ours = (offset_of!(seccomp_data, arch), Is(ARCHITECTURE));
    let argument = |index: usize, test| (offset_of!(seccomp_data, args) + 8 * index, test);
    let on_device = |number, index| {
        let (low, high) = (AtLeast(DESCRIPTORS.start), Below(DESCRIPTORS.end));
        rule(
            &[call(number), ours, argument(index, low), argument(index, high)],
            libc::SECCOMP_RET_USER_NOTIF,
        )
    };
    let command = argument(1, Is(RDMA_VERBS_IOCTL));
    let netlink =
        [argument(0, Is(libc::AF_NETLINK as u32)), argument(2, Is(libc::NETLINK_RDMA as u32))];
    [
        rule(&[call(libc::SYS_ioctl), ours, command], libc::SECCOMP_RET_USER_NOTIF),
        on_device(libc::SYS_write, 0),
        on_device(libc::SYS_mmap, 4),
        on_device(libc::SYS_fstat, 0),
        on_device(libc::SYS_newfstatat, 0),
        on_device(libc::SYS_statx, 0),
        // Libraries then look in sysfs, where the machine's own devices are hidden.
        rule(
            &[call(libc::SYS_socket), ours, netlink[0], netlink[1]],
            libc::SECCOMP_RET_ERRNO | libc::EPROTONOSUPPORT as u32,
        ),
        rule(&[], libc::SECCOMP_RET_ALLOW),
    ]
    .concat()
}

/// Filters the calling thread and all that it starts, and returns the descriptor that hears of the calls.
pub fn install() -> Result<OwnedFd> {
    let mut code = program();
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    let attempt = |more: libc::c_ulong| {
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | more;
        // SAFETY: the program has that many instructions, and the result is a new descriptor.
        unsafe {
            let fd =
                libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program);
            Errno::result(fd).map(|fd| OwnedFd::from_raw_fd(fd as i32))
        }
    };
    // Before Linux 5.19, a command that is interrupted by stopping its process runs twice.
    let installed = nix::sys::prctl::set_no_new_privs().and_then(|()| {
        attempt(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| attempt(0))
    });
    installed.map_err(|errno| {
        let cause = match errno {
            Errno::EBUSY => "another emulator or a sandbox has this process's one seccomp listener",
            _ => "the kernel or a sandbox refuses a seccomp filter with a listener",
        };
        Error::new(errno, format!("the emulator cannot hear of the program's commands: {cause}"))
    })
}
