#include "pretend/provider.h"

struct answer operations_answer;

static intptr_t reached(const char *name, const char *kinds, const uintptr_t *arguments)
{
	printf("reaches %s:", name);
	for (; *kinds; kinds++, arguments++) {
		int bits = *kinds == 'b' ? 8 : *kinds == 'h' ? 16 : *kinds == 'i' ? 32 : 64;

		if (*kinds == 'p')
			print_pointer(*arguments);
		else
			printf(" %#zx", *arguments & UINT64_MAX >> (64 - bits));
	}
	putchar('\n');
	errno = operations_answer.error;
	return operations_answer.result;
}

#define OP(name, since, kinds)                                                                  \
	static intptr_t op_##name(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, \
				  uintptr_t f)                                                  \
	{                                                                                       \
		return reached(#name, kinds, (uintptr_t[]){ a, b, c, d, e, f });                \
	}
#include "pretend/operations.h"
#undef OP

static const struct operation {
	const char *name;
	int since;
	void *function;
} operations[] = {
#define OP(name, since, kinds) { #name, since, op_##name },
#include "pretend/operations.h"
};

void set_operations(struct verbs_context *extended, uint32_t odds)
{
	/* What follows this release's table is no operation. */
	void *table[COUNT(operations) + 1], **slot = table;

	memset(table, 0xff, sizeof(table));
	for (const struct operation *op = operations; op < operations + COUNT(operations); op++) {
		if (op->since > RELEASE)
			continue;
		if (op->function == op_free_context)
			*slot++ = free_context;
		else
			*slot++ = one_in(odds) ? NULL : op->function;
	}
	verbs_set_ops(extended, table);
}

const char *operation_at(const void *address)
{
	for (const struct operation *op = operations; op < operations + COUNT(operations); op++)
		if (op->function == address)
			return op->name;
	return NULL;
}
