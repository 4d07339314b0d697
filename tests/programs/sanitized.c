/* Opens the device, registers memory and makes a queue. Given an argument, it closes them again. */
#include <infiniband/verbs.h>
#include <stdio.h>

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static char memory[1 << 16];

int main(int argc, char **argv)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	if (!(context = ibv_open_device(list[0])) || !(pd = ibv_alloc_pd(context)) ||
	    !(mr = ibv_reg_mr(pd, memory, sizeof(memory), 0)) ||
	    !(cq = ibv_create_cq(context, 1, NULL, NULL, 0)))
		return 1;
	ibv_free_device_list(list);
	if (argc > 1 && (ibv_destroy_cq(cq) || ibv_dereg_mr(mr) || ibv_dealloc_pd(pd) ||
			 ibv_close_device(context)))
		return 1;
	puts(argc > 1 ? argv[1] : "open");
}
