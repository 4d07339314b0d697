#include "harness/sandbox.h"
#include "harness/case.h"

#include <endian.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

/* Fails a system call whenever the word at this offset of its seccomp_data has this value. */
static void refuse_if(int call, size_t offset, uint32_t value, int error)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog *program = scratch(sizeof(*program));

	program->len = COUNT(code);
	program->filter = code;
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	NEED(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0), "no seccomp filters");
}

/* The same for the low half of one of its arguments. */
static void refuse(int call, int argument, uint32_t value, int error)
{
	size_t low_half = 8 * argument + (BYTE_ORDER == BIG_ENDIAN ? 4 : 0);

	refuse_if(call, offsetof(struct seccomp_data, args) + low_half, value, error);
}

void refuse_rdma_ioctls(int error)
{
	refuse(SYS_ioctl, 1, RDMA_VERBS_IOCTL, error);
}

void refuse_rdma_netlink(void)
{
	refuse(SYS_socket, 2, NETLINK_RDMA, EPROTONOSUPPORT);
}

void refuse_process_vm(void)
{
	refuse(SYS_process_vm_readv, 5, 0, EPERM);
	refuse(SYS_process_vm_writev, 5, 0, EPERM);
}

void refuse_userfaultfd(void)
{
	refuse_if(SYS_userfaultfd, offsetof(struct seccomp_data, nr), SYS_userfaultfd, EPERM);
}

void give_up_root(void)
{
	enum { NOBODY = 65534 };

	if (geteuid())
		return;
	NEED(!setgroups(0, NULL) && !setgid(NOBODY) && !setuid(NOBODY), "root is the only user");
	/* A change of user clears both. */
	OK(prctl(PR_SET_DUMPABLE, 1));
	OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
}

void forbid_tracing(void)
{
	give_up_root();
	OK(prctl(PR_SET_DUMPABLE, 0));
}
