/* Rings an mlx5's doorbell by hand, with the mistake that its argument names. */
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

int main(int argc, char **argv)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_UD, .cap = { 4, 4, 1, 1 } };
	struct ibv_qp_attr attr = { .port_num = 1 };
	const int masks[] = { 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN };
	struct ibv_context *context;
	struct mlx5dv_qp raw = {};
	struct ibv_qp *qp;

	MUST(argc == 2 && devices && *devices && (context = ibv_open_device(*devices)));
	MUST((init.send_cq = init.recv_cq = ibv_create_cq(context, 8, NULL, NULL, 0)));
	MUST((qp = ibv_create_qp(ibv_alloc_pd(context), &init)));
	while (attr.qp_state++ < IBV_QPS_RTS)
		MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
	if (mlx5dv_init_obj(&(struct mlx5dv_obj){ .qp = { qp, &raw } }, MLX5DV_OBJ_QP))
		return mlx5dv_is_supported(*devices) || puts("no direct access") < 0;

	if (!strcmp(argv[1], "command"))
		return write(context->cmd_fd, (uint32_t[]){ 77, 2 }, 8) >= 0;
	mlx5dv_set_ctrl_seg(raw.sq.buf, !strcmp(argv[1], "index"), MLX5_OPCODE_NOP, 0, qp->qp_num, 0, 1, 0, 0);
	__atomic_store_n(&raw.dbrec[MLX5_SND_DBR], htobe32(strcmp(argv[1], "count") ? 1 : 5000), __ATOMIC_SEQ_CST);
	if (strcmp(argv[1], "silence"))
		*(volatile uint64_t *)raw.bf.reg = *(uint64_t *)raw.sq.buf;
	MUST(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	return ibv_destroy_qp(qp);
}
