/*
 * The uverbs device. It prints each request that it has a way to take, in a form that does not
 * depend on the library's own addresses or on the order of attributes, and replies at random.
 */
#include <fcntl.h>

#include "harness/intended.h"
#include "pretend/kernel.h"

struct kernel kernel;

#define BIT(name) (1 << UVERBS_ATTR_##name)
#define METHOD(object, method) UVERBS_OBJECT_##object, UVERBS_METHOD_##method

/* The methods that answer something: the kind of attribute 0, and a bit for each other output. */
static const struct method {
	uint16_t object, id;
	enum attribute_kind first;
	uint32_t outputs;
} methods[] = {
	{ METHOD(DEVICE, INVOKE_WRITE), INPUT, BIT(CORE_OUT) },
	{ METHOD(DEVICE, QUERY_PORT), INPUT, BIT(QUERY_PORT_RESP) },
	{ METHOD(DEVICE, GET_CONTEXT), OUTPUT, BIT(GET_CONTEXT_CORE_SUPPORT) },
	{ METHOD(DEVICE, QUERY_CONTEXT), OUTPUT, BIT(QUERY_CONTEXT_CORE_SUPPORT) },
	{ METHOD(DEVICE, QUERY_GID_ENTRY), INPUT, BIT(QUERY_GID_ENTRY_RESP_ENTRY) },
	{ UVERBS_OBJECT_DEVICE, 7 /* QUERY_PORT_SPEED */, INPUT, 1 << 1 },
	{ UVERBS_OBJECT_DEVICE, 8 /* QUERY_COMP_CNTR_CAPS */, OUTPUT, 1 << 1 | 1 << 2 },
	{ METHOD(ASYNC_EVENT, ASYNC_EVENT_ALLOC), NEW_DESCRIPTOR, 0 },
	{ METHOD(CQ, CQ_CREATE), NEW_HANDLE, BIT(CREATE_CQ_RESP_CQE) },
	{ METHOD(CQ, CQ_DESTROY), HANDLE, BIT(DESTROY_CQ_RESP) },
	{ METHOD(QP, QP_CREATE), NEW_HANDLE, BIT(CREATE_QP_RESP_CAP) | BIT(CREATE_QP_RESP_QP_NUM) },
	{ METHOD(QP, QP_DESTROY), HANDLE, BIT(DESTROY_QP_RESP) },
	{ METHOD(SRQ, SRQ_CREATE), NEW_HANDLE,
	  BIT(CREATE_SRQ_RESP_MAX_WR) | BIT(CREATE_SRQ_RESP_MAX_SGE) | BIT(CREATE_SRQ_RESP_SRQ_NUM) },
	{ METHOD(SRQ, SRQ_DESTROY), HANDLE, BIT(DESTROY_SRQ_RESP) },
	{ METHOD(WQ, WQ_CREATE), NEW_HANDLE,
	  BIT(CREATE_WQ_RESP_MAX_WR) | BIT(CREATE_WQ_RESP_MAX_SGE) | BIT(CREATE_WQ_RESP_WQ_NUM) },
	{ METHOD(WQ, WQ_DESTROY), HANDLE, BIT(DESTROY_WQ_RESP) },
	{ METHOD(MR, DM_MR_REG), NEW_HANDLE, BIT(REG_DM_MR_RESP_LKEY) | BIT(REG_DM_MR_RESP_RKEY) },
	{ METHOD(MR, QUERY_MR), HANDLE, ~0 },
	{ METHOD(MR, REG_DMABUF_MR), NEW_HANDLE,
	  BIT(REG_DMABUF_MR_RESP_LKEY) | BIT(REG_DMABUF_MR_RESP_RKEY) },
	{ UVERBS_OBJECT_MR, 5 /* REG_MR */, NEW_HANDLE, 1 << 9 | 1 << 10 },
	{ METHOD(FLOW_ACTION, FLOW_ACTION_ESP_CREATE), NEW_HANDLE, 0 },
	{ METHOD(DM, DM_ALLOC), NEW_HANDLE, 0 },
	{ METHOD(COUNTERS, COUNTERS_CREATE), NEW_HANDLE, 0 },
	{ METHOD(COUNTERS, COUNTERS_READ), HANDLE, BIT(READ_COUNTERS_BUFF) },
	{ OBJECT_DMAH, 0 /* ALLOC */, NEW_HANDLE, 0 },
	{ OBJECT_DMABUF, 0 /* ALLOC */, NEW_DESCRIPTOR, 0 },
	{ OBJECT_COMP_CNTR, 0 /* CREATE */, NEW_HANDLE, 0 },
	{ OBJECT_COMP_CNTR, 3 /* READ */, HANDLE, 1 << 2 },
};

void choose_kernel(void)
{
	kernel = (struct kernel){
		.age = ONE_OF(EVERYTHING, EVERYTHING, EVERYTHING, NO_METHODS, NO_METHODS,
			      NO_INVOKE_WRITE, NO_IOCTL, NO_IOCTL),
		.old_driver = one_in(8),
		.failures = one_in(4) ? 1 + below(2) : 0,
		.error = ONE_OF(EINVAL, ENOMEM, EBUSY, EIO, EIO, EOPNOTSUPP, ENOSYS, EREMOTEIO),
	};
}

static enum attribute_kind kind_of(const struct ib_uverbs_ioctl_hdr *header, uint16_t id)
{
	if (id >= UVERBS_ATTR_UHW_IN)
		return id % KINDS;
	for (const struct method *method = methods; method < methods + COUNT(methods); method++)
		if (method->object == header->object_id && method->id == header->method_id)
			return !id ? method->first : method->outputs >> id & 1 ? OUTPUT : INPUT;
	return INPUT;
}

static int new_descriptor(void)
{
	return fcntl(command_fd, F_DUPFD_CLOEXEC, 100);
}

static int verdict(void)
{
	return kernel.observed && kernel.failures-- > 0 ? -kernel.error : 0;
}

static void reply_to_command(uint32_t command, void *reply, size_t size)
{
	fill_by_key(reply, size, command);
	if (command == IB_USER_VERBS_CMD_GET_CONTEXT)
		((struct ib_uverbs_get_context_resp *)reply)->async_fd = new_descriptor();
	if (kernel.observed && kernel.shape_reply)
		kernel.shape_reply(reply, size);
}

long answer_write(const void *message, size_t size)
{
	const struct ib_uverbs_cmd_hdr *header = message;
	const struct ib_uverbs_ex_cmd_hdr *extension = (void *)(header + 1);
	bool extended = header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED;
	size_t reply_size = extended ? (header->out_words + extension->provider_out_words) * 8 :
				       header->out_words * 4;
	/* In both forms, the address for a reply comes first. */
	size_t skipped = sizeof(*header) + (reply_size ? sizeof(extension->response) : 0);
	int result = verdict();

	if (kernel.observed) {
		printf("write %#x, %u words in, %u out:", header->command, header->in_words,
		       header->out_words);
		print_words((char *)message + skipped, size - skipped);
	}
	if (reply_size && (!result || kernel.replies_on_failure))
		reply_to_command(header->command, (void *)extension->response,
				 reply_size - kernel.unwritten);
	kernel.unwritten = 0;
	return result ?: (long)size;
}

static struct ib_uverbs_attr *find(struct ib_uverbs_ioctl_hdr *header, uint16_t id)
{
	for (int i = 0; i < header->num_attrs; i++)
		if (header->attrs[i].attr_id == id)
			return &header->attrs[i];
	return NULL;
}

static bool invokes_write(const struct ib_uverbs_ioctl_hdr *header)
{
	return header->object_id == UVERBS_OBJECT_DEVICE &&
	       header->method_id == UVERBS_METHOD_INVOKE_WRITE;
}

static bool lacks(const struct ib_uverbs_ioctl_hdr *header)
{
	for (int i = 0; i < header->num_attrs; i++)
		if (kernel.old_driver && header->attrs[i].attr_id >= FIRST_DRIVER_ATTRIBUTE &&
		    header->attrs[i].flags & UVERBS_ATTR_F_MANDATORY)
			return true;
	return kernel.age == NO_IOCTL ||
	       kernel.age == (invokes_write(header) ? NO_INVOKE_WRITE : NO_METHODS);
}

static void print_attribute(struct ib_uverbs_ioctl_hdr *header, const struct ib_uverbs_attr *attr)
{
	const char *value = attr->len > 8 ? (char *)attr->data : (char *)&attr->data;
	size_t skipped = 0;

	printf("  attribute %#x, flags %u, variant %u, length %u:", attr->attr_id, attr->flags,
	       attr->attr_data.reserved, attr->len);
	/* A classic command starts with the address for its reply, which the kernel ignores here. */
	if (invokes_write(header) && attr->attr_id == UVERBS_ATTR_CORE_IN &&
	    find(header, UVERBS_ATTR_CORE_OUT) &&
	    !(find(header, UVERBS_ATTR_WRITE_CMD)->data & IB_USER_VERBS_CMD_FLAG_EXTENDED))
		skipped = 8;
	if (kind_of(header, attr->attr_id) == OUTPUT)
		puts(" output");
	else
		print_words(value + skipped, (attr->len ?: 8) - skipped);
}

static int by_id(const void *a, const void *b)
{
	return ((struct ib_uverbs_attr *)a)->attr_id - ((struct ib_uverbs_attr *)b)->attr_id;
}

static void print_method(struct ib_uverbs_ioctl_hdr *header)
{
	struct ib_uverbs_attr sorted[header->num_attrs + 1];

	printf("ioctl %#x.%#x, length %u, driver %u, reserved %llu %u\n", header->object_id,
	       header->method_id, header->length, header->driver_id, header->reserved1,
	       header->reserved2);
	memcpy(sorted, header->attrs, header->num_attrs * sizeof(*sorted));
	qsort(sorted, header->num_attrs, sizeof(*sorted), by_id);
	for (int i = 0; i < header->num_attrs; i++)
		print_attribute(header, &sorted[i]);
}

static void write_output(struct ib_uverbs_ioctl_hdr *header, struct ib_uverbs_attr *attr)
{
	void *reply = (void *)attr->data;
	uint16_t id = attr->attr_id;

	attr->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
	if (id >= UVERBS_ATTR_UHW_OUT)
		fill_by_key(reply, attr->len - (id == UVERBS_ATTR_UHW_OUT ? kernel.unwritten : 0), id);
	else if (invokes_write(header))
		reply_to_command(find(header, UVERBS_ATTR_WRITE_CMD)->data, reply, attr->len);
	else
		reply_to_command(~id, reply, attr->len);
}

long answer_ioctl(struct ib_uverbs_ioctl_hdr *header)
{
	int result;

	if (lacks(header)) {
		kernel.refusals++;
		return kernel.age == NO_IOCTL ? -ENOTTY : -EPROTONOSUPPORT;
	}
	if (invokes_write(header) && header->num_attrs == 1 && make_up_for(PROBE_AT_OPEN))
		return -ENOSPC;
	if (kernel.observed)
		print_method(header);

	result = verdict();
	for (struct ib_uverbs_attr *attr = header->attrs; attr < header->attrs + header->num_attrs;
	     attr++) {
		enum attribute_kind kind = kind_of(header, attr->attr_id);

		if (kind == OUTPUT && (!result || kernel.replies_on_failure))
			write_output(header, attr);
		else if (kind == NEW_HANDLE && !result)
			fill_by_key(&attr->data, sizeof(uint32_t), attr->attr_id);
		else if (kind == NEW_DESCRIPTOR && !result)
			attr->data = new_descriptor();
	}
	kernel.unwritten = 0;
	return result;
}
