/* A provider for the pretend device, and the arguments that it passes to the library. */
#pragma once

#include <rdma/ib_user_verbs.h>

#include "harness/case.h"
#include "harness/intended.h"
#include "pretend/private.h"

/* provider.c */
extern struct ibv_context *context;
extern const struct verbs_device_ops pretend_driver;
void register_driver(const struct verbs_device_ops *ops);
void start_provider(void);
struct ibv_device *pretend_device(void);
/* Sets `context` to one that is opened or, now and then, imported. */
void open_context(void);
void close_context(void);
/* A context that the kernel does not know yet. It becomes `context`. */
struct verbs_context *new_context(struct ibv_device *device, int fd);
void free_context(struct ibv_context *old);

/* operations.c: each operation prints its name and arguments, and answers this. */
extern struct answer {
	intptr_t result;
	int error;
} operations_answer;
/* Gives the context all the operations but one in `odds`, and always free_context. */
void set_operations(struct verbs_context *extended, uint32_t odds);
/* The name of the operation at this address, or NULL. */
const char *operation_at(const void *address);

/* arguments.c: how much private data follows the core's command and reply in this trial. */
extern struct driver_data {
	size_t in, out;
	/* Without any, a provider may pass no buffer at all to the commands that have a method. */
	bool omitted;
} driver_data;
void choose_driver_data(void);
void *new_command(size_t core, size_t size);
void *new_reply(size_t core, size_t size);
/* For a command that has a method, which has no core reply. */
void *new_method_reply(size_t core, size_t size);

/* Each of these is two arguments: a buffer around a struct ib_uverbs_NAME, and its size. */
#define BUFFER(make, core, extra) make(core, (core) + (extra)), (core) + (extra)
#define CORE(name) sizeof(struct ib_uverbs_##name)
#define CMD(name) BUFFER(new_command, CORE(cmd_hdr) + CORE(name), driver_data.in)
#define RESP(name) BUFFER(new_reply, CORE(name), driver_data.out)
#define CMD_EX(name) \
	BUFFER(new_command, CORE(cmd_hdr) + CORE(ex_cmd_hdr) + CORE(name), driver_data.in & ~7)
#define RESP_EX(name) BUFFER(new_reply, CORE(name), driver_data.out & ~7)
#define METHOD_RESP(name) OR_NONE(BUFFER(new_method_reply, CORE(name), driver_data.out))
#define METHOD_RESP_EX(name) OR_NONE(BUFFER(new_method_reply, CORE(name), driver_data.out & ~7))
#define QUERY_CMD(name) CMD(name) - (make_up_for(QUERY_DATA_SENT) ? driver_data.in : 0)
#define OR_NONE(buffer) UNLESS_OMITTED(buffer)
#define UNLESS_OMITTED(bytes, size) driver_data.omitted ? NULL : bytes, driver_data.omitted ? 0 : size

/* A block of the driver's attributes, with room to add `spare` more. */
struct ibv_command_buffer *new_attributes(uint16_t object, uint16_t method,
					  struct ibv_command_buffer *next, size_t spare);
/* None, one or two such blocks. */
struct ibv_command_buffer *chain(uint16_t object, uint16_t method);
#define CHAIN(object, method) chain(UVERBS_OBJECT_##object, UVERBS_METHOD_##method)

/* An object of `context`, random but for that. */
void *new_object(const char *label, size_t size);
#define AN(type) ((struct type *)new_object(#type, sizeof(struct type)))
#define MAYBE(pointer) (one_in(2) ? (pointer) : NULL)
struct ibv_flow *a_flow(void);
struct ibv_comp_channel *a_channel(void);
struct ibv_cq *a_cq(void);
struct ibv_qp *a_qp(void);
struct ibv_srq *a_srq(void);
struct ibv_wq *a_wq(void);
struct ibv_qp_attr *a_qp_attr(void);
