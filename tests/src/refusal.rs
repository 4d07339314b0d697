//! Seccomp filters that make a current kernel answer as an old or a confined one does.

use std::env::consts::ARCH;

use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// `_IOWR(0x1b, 1, struct ib_uverbs_ioctl_hdr)`.
const RDMA_VERBS_IOCTL: libc::c_int = 0xc018_1b01_u32.cast_signed();
const SEALABLE: libc::c_int = (libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING).cast_signed();

/// A kernel interface to take away.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    /// `RDMA_VERBS_IOCTL` fails with ENOTTY, which leaves only `write()` for commands.
    Ioctl,
    /// RDMA netlink sockets fail with EPROTONOSUPPORT, which leaves only sysfs for discovery.
    Netlink,
    /// `process_vm_readv` fails with EPERM, as it does under Yama and in many containers.
    ProcessVm,
    /// `memfd_create` of a file that can be sealed fails with ENOSYS.
    Memfd,
}

impl Refusal {
    /// Applies to the calling thread and to all that it starts from now on, for good.
    pub fn impose(self) {
        let (syscall, arguments, errno): (_, &[_], _) = match self {
            Self::Ioctl => (libc::SYS_ioctl, &[(1, RDMA_VERBS_IOCTL)], libc::ENOTTY),
            Self::Netlink => (
                libc::SYS_socket,
                &[(0, libc::AF_NETLINK), (2, libc::NETLINK_RDMA)],
                libc::EPROTONOSUPPORT,
            ),
            // Its flags are always zero.
            Self::ProcessVm => (libc::SYS_process_vm_readv, &[(5, 0)], libc::EPERM),
            Self::Memfd => (libc::SYS_memfd_create, &[(1, SEALABLE)], libc::ENOSYS),
        };
        fail_when(syscall, arguments, errno).expect("installing a seccomp filter");
    }
}

/// Makes `syscall` fail with `errno` when each `(position, value)` of `arguments` matches.
fn fail_when(
    syscall: i64,
    arguments: &[(u8, libc::c_int)],
    errno: libc::c_int,
) -> seccompiler::Result<()> {
    let conditions = arguments.iter().map(|&(position, value)| {
        let value = value.cast_unsigned().into();
        SeccompCondition::new(position, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)
    });
    let rule = SeccompRule::new(conditions.collect::<Result<_, _>>()?)?;
    let filter = SeccompFilter::new(
        [(syscall, vec![rule])].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno.cast_unsigned()),
        ARCH.try_into()?,
    )?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
