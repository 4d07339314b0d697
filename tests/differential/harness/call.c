#include <dlfcn.h>

#include "harness/intended.h"
#include "pretend/kernel.h"
#include "pretend/provider.h"

typedef intptr_t any_function(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t,
			      uintptr_t, uintptr_t, uintptr_t, uintptr_t);

void *private_symbol(const char *name)
{
	void *symbol = dlvsym(RTLD_DEFAULT, name, "IBVERBS_PRIVATE_" PRIVATE_ABI);

	REQUIRE(symbol);
	return symbol;
}

void print_pointer(uintptr_t pointer)
{
	if (!pointer || in_arena(pointer))
		printf(" %#zx", pointer);
	else
		printf(pointer == (uintptr_t)context ? " the context" : " the library's memory");
}

/* Decides what the next callee finds in the variables that it does not initialise. */
__attribute__((noinline)) static void paint_stack(int byte)
{
	char stack[16 << 10];

	memset(stack, byte, sizeof(stack));
	__asm__ volatile("" : : "r"(stack) : "memory");
}

static void print_result(enum returns returns, intptr_t result, int error)
{
	bool failed = returns == A_POINTER ? !result : returns == A_COUNT ? result < 0 : result;

	if (returns == NOTHING)
		return;
	printf(failed ? "fails with" : "returns");
	if (returns == A_POINTER)
		print_pointer(result);
	else
		printf(" %zd", result);
	if (returns == AN_ERRNO && result > 0 && !error && make_up_for(ERRNO_LEFT_UNSET))
		error = result;
	if (failed)
		printf(", errno %d", error);
	putchar('\n');
}

intptr_t observe(enum returns returns, void *function, const uintptr_t w[static 10])
{
	intptr_t result;

	remember_arena();
	kernel.observed = true;
	errno = 0;
	paint_stack(make_up_for(UNUSED_FIELDS_SENT) ? 0 : 0xa5);
	result = ((any_function *)function)(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9]);
	kernel.observed = false;
	if (returns != A_POINTER)
		result = (int)result;
	print_result(returns, result, errno);
	print_arena_changes();
	return result;
}
