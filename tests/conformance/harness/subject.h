/* What a run judges: a library, a device, and the code that drives it. */
#pragma once

/* The file of the libibverbs that this process has loaded. */
const char *library_path(void);
/* Prints the head of the table. This process is left as it was, not having called libibverbs. */
void print_subject(void);
