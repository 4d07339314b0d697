/* Any call may come from any thread. */
#include "fixture/work.h"

#include <pthread.h>
#include <semaphore.h>

enum { THREADS = 3, EACH = 300, DEPTH = 16, SIZE = 64 };

static struct end *sender;
static struct ibv_send_wr *writes[THREADS * EACH];
static _Atomic int completed[THREADS * EACH], total;
static sem_t room;

static void in_threads(void *(*body)(void *))
{
	pthread_t threads[THREADS];

	for (intptr_t i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, body, (void *)i));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
}

static void poll_once(void)
{
	struct ibv_wc wc;

	if (!poll_one(sender->send_cq, &wc)) {
		usleep(50);
		return;
	}
	CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id < COUNT(completed) && !completed[wc.wr_id]++);
	total++;
	sem_post(&room);
}

static void *post_and_poll(void *number)
{
	for (int i = 0; i < EACH; i++) {
		while (sem_trywait(&room))
			poll_once();
		post(sender, writes[(intptr_t)number * EACH + i]);
	}
	while (total < THREADS * EACH)
		poll_once();
	return NULL;
}

/* No request is lost, torn or completed twice. */
CASE(share_a_qp_and_a_cq, "rc rc-ex")
{
	sender = connected_pair((struct shape){ .depth = DEPTH });
	OK(sem_init(&room, 0, DEPTH));
	for (size_t i = 0; i < COUNT(writes); i++) {
		writes[i] = request(sender, IBV_WR_RDMA_WRITE, SIZE * i, SIZE * i, SIZE);
		writes[i]->wr_id = i;
		model(sender, writes[i], NULL);
	}
	in_threads(post_and_poll);
}

static void *create_and_destroy(void *unused)
{
	for (int i = 0; i < 40; i++) {
		struct ibv_cq *cq = ibv_create_cq(context(), 4, NULL, sender->channel, 0);
		struct ibv_mr *mr = ibv_reg_mr(sender->pd, sender->buffer, 100, 0);
		struct ibv_qp_init_attr init = small_qp(IBV_QPT_RC, cq);
		struct ibv_qp *qp;

		CHECK(cq && mr && (qp = ibv_create_qp(sender->pd, &init)));
		OK(ibv_destroy_qp(qp));
		OK(ibv_dereg_mr(mr));
		OK(ibv_destroy_cq(cq));
	}
	return unused;
}

/* The parents' counts come out right, or they could not be destroyed at the end. */
CASE(share_a_context)
{
	sender = new_end((struct shape){ .channel = true });
	in_threads(create_and_destroy);
}

static void *fail_the_qp(void *unused)
{
	move_to(sender, IBV_QPS_ERR);
	return unused;
}

/* The other thread's change may wait for the open batch, but must hold up nothing meanwhile. */
CASE(control_calls_inside_a_batch, "ex")
{
	struct ibv_mr *mr;
	pthread_t thread;

	sender = connected_pair((struct shape){});
	mr = region(sender, 0, 8, 0);
	ibv_wr_start(sender->qp_ex);
	OK(pthread_create(&thread, NULL, fail_the_qp, NULL));
	sleep_ms(QUIET_MS);
	release(mr);
	state_of(sender);
	ibv_wr_abort(sender->qp_ex);
	OK(pthread_join(thread, NULL));
}

static void *write_and_read(void *main_thread)
{
	if (main_thread)
		OK(pthread_join((pthread_t)main_thread, NULL));
	meet();
	move(sender, IBV_WR_RDMA_WRITE, 0, 0, 5000);
	move(sender, IBV_WR_RDMA_READ, 9000, 9000, 5000);
	finish_case();
}

CASE(main_thread_of_the_target_has_exited, "rc-2p")
{
	pthread_t thread;

	sender = connected_pair((struct shape){});
	if (sender->here)
		write_and_read(NULL);
	OK(pthread_create(&thread, NULL, write_and_read, (void *)pthread_self()));
	pthread_exit(NULL);
}
