/* Makes the kernel look older or stricter to this process, so that the library takes its fallbacks. */
#pragma once

/* RDMA_VERBS_IOCTL fails with this error. ENOTTY leaves write() and sysfs. */
void refuse_rdma_ioctls(int error);
/* There are no RDMA netlink sockets, which leaves sysfs and hides copy-on-fork. */
void refuse_rdma_netlink(void);
/* process_vm_readv and process_vm_writev fail with EPERM, as in many containers. */
void refuse_process_vm(void);
/* userfaultfd fails with EPERM, as under Docker's default filter. */
void refuse_userfaultfd(void);
/* Root becomes nobody. Any other user stays who they are. */
void give_up_root(void);
/* The same, and no other process may read this one's memory: PR_SET_DUMPABLE is 0. */
void forbid_tracing(void);
