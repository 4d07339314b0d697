/* Between the runner and the processes of one case. */
#pragma once

#include "harness/case.h"

enum outcome { PASS, FAILED, SKIPPED };

/* Lives in shared memory. The first of each kind stands, and the kinds rank in this order. */
struct verdict {
	_Atomic bool failed, deviated, skipped;
	char failure[512], deviation[128], skip_reason[128], doing[128];
};

/* Runs the case in this process and exits. */
_Noreturn void run_case(const struct test_case *test, const char *variant_name,
			struct verdict *shared);
