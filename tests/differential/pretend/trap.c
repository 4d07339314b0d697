/*
 * Catches system calls with seccomp, which needs no privilege and sees those made without the C
 * library too. The handler runs as part of the call, so it may use stdio.
 */
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "pretend/kernel.h"

#if defined(__x86_64__)
#define ARGUMENT(machine, n) \
	(machine)->gregs[(int[]){ REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8 }[n]]
#define RESULT(machine) (machine)->gregs[REG_RAX]
#elif defined(__aarch64__)
#define ARGUMENT(machine, n) (machine)->regs[n]
#define RESULT(machine) (machine)->regs[0]
#endif

/* As a sixth argument, which none of these calls needs here, it lets one through the filter. */
#define FOR_REAL 0x7ea1ca11

int command_fd = -1;
static int netlink_fd = -1;

static long for_real(int number, const long *a)
{
	long result = syscall(number, a[0], a[1], a[2], a[3], a[4], FOR_REAL);

	return result < 0 ? -errno : result;
}

/* The device's file and the heap's are /dev/null, and no provider is installed. */
static long with_path(int number, long *a, long *path)
{
	const char *name = *path ? (char *)*path : "";
	bool is_device = !strcmp(name, "/dev/infiniband/uverbs0");
	long result;

	if (strstr(name, "/libibverbs.d"))
		return -ENOENT;
	if (is_device || !strcmp(name, "/dev/dma_heap/system_cc_shared"))
		*path = (long)"/dev/null";
	result = for_real(number, a);
	if (number == SYS_openat && (is_device || result == command_fd))
		command_fd = is_device ? result : -1;
	return result;
}

static long answer(int number, long *a)
{
	switch (number) {
	case SYS_write:
		if ((int)a[0] == command_fd)
			return answer_write((void *)a[1], a[2]);
		break;
	case SYS_ioctl:
		if ((int)a[0] == command_fd && (uint32_t)a[1] == RDMA_VERBS_IOCTL)
			return answer_ioctl((void *)a[2]);
		if ((uint32_t)a[1] == DMA_HEAP_IOCTL_ALLOC)
			return answer_heap((void *)a[2]);
		break;
	case SYS_socket:
		if (a[0] != AF_NETLINK || a[2] != NETLINK_RDMA)
			break;
		a[2] = NETLINK_USERSOCK;
		return kernel_device.on_netlink ? netlink_fd = for_real(number, a) : -EPROTONOSUPPORT;
	case SYS_sendto:
		if (a[0] == netlink_fd)
			return answer_netlink(a[0], (void *)a[1]);
		break;
	case SYS_sendmsg:
		if (a[0] == netlink_fd)
			return answer_netlink(a[0], ((struct msghdr *)a[1])->msg_iov->iov_base);
		break;
#ifdef SYS_stat
	case SYS_stat:
		return with_path(number, a, &a[0]);
#endif
	default:
		return with_path(number, a, &a[1]);
	}
	return for_real(number, a);
}

static void on_trap(int signal, siginfo_t *info, void *state)
{
	mcontext_t *machine = &((ucontext_t *)state)->uc_mcontext;
	int saved = errno;
	long arguments[5];

	(void)signal;
	for (size_t i = 0; i < COUNT(arguments); i++)
		arguments[i] = ARGUMENT(machine, i);
	RESULT(machine) = answer(info->si_syscall, arguments);
	errno = saved;
}

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define IF(value, action) \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)
#define TRAP(name) IF(SYS_##name, SECCOMP_RET_TRAP)

void start_kernel(void)
{
	struct sock_filter rules[] = {
		LOAD(args[5]), IF(FOR_REAL, SECCOMP_RET_ALLOW),
		LOAD(nr), TRAP(write), TRAP(ioctl), TRAP(socket), TRAP(sendto), TRAP(sendmsg),
		TRAP(openat), TRAP(newfstatat), TRAP(statx),
#ifdef SYS_stat
		TRAP(stat),
#endif
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sigaction action = { .sa_sigaction = on_trap, .sa_flags = SA_SIGINFO | SA_NODEFER };

	REQUIRE(!sigaction(SIGSYS, &action, NULL) && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	REQUIRE(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		       &(struct sock_fprog){ COUNT(rules), rules }));
	REQUIRE(!setenv("SYSFS_PATH", "sys", 1));
	kernel_device = (struct kernel_device){
		.name = "pretend0", .driver_id = 200, .abi = 1, .node_type = 1, .ports = 300,
		.on_netlink = true,
	};
	plug_device();
}
