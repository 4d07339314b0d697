/* Methods that are the driver's own, as DEVX uses. */
#include "pretend/kernel.h"
#include "pretend/provider.h"

#define DRIVER_NUMBER (0x1000 + below(16))
#define MOST_CHAINED 48

CASE(execute_ioctl)
{
	uint16_t object = DRIVER_NUMBER, method = DRIVER_NUMBER;
	struct ibv_command_buffer *first =
		new_attributes(object, method, chain(object, method), MOST_CHAINED);

	first->overflowed = one_in(16);
	/* Firmware explains its refusals in an output. */
	kernel.replies_on_failure = !first->next && one_in(2);
	if (make_up_for(BUFFERS_USED_AS_SCRATCH)) {
		disregard(&first->header, sizeof(first->header));
		disregard(first->unused, MOST_CHAINED * CORE(attr));
	}
	CALL(context, first);
}

BARE_CASE(__ioctl_final_num_attrs)
{
	CALL_FOR(A_COUNT, below(100), chain(0, 0));
}
