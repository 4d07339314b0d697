/* The runner: chooses cases, gives each a process and a time limit, and prints the table. */
#include "harness/subject.h"
#include "harness/verdict.h"

#include <fnmatch.h>
#include <getopt.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static const char usage[] =
	"usage: conformance [OPTIONS] [PATTERN...]\n"
	"Runs the cases that match a shell PATTERN, such as 'data.*', or all of them.\n"
	"  -d, --device NAME      default: the first device\n"
	"  -p, --port N           default: 1\n"
	"  -g, --gid-index N      default: the first IPv4 RoCE v2 GID, or 0\n"
	"  -a, --address IP       the device's own address, for the connection manager\n"
	"  -x, --exclude PATTERN  leave these cases out\n"
	"  -s, --seed N           for the random cases; default: 1\n"
	"  -t, --time-limit S     for each case; default: 60\n"
	"  -l, --list             print the names of the cases and run none\n"
	"      --speed            measure latency and message rate, in place of the other cases\n"
	"      --lab              the machine is disposable: cases may add interfaces and devices\n"
	"      --fakehca FILE     fakehca.ko, which the cases that unload it load again\n";

struct options options = { .port = 1, .gid_index = -1, .seed = 1 };

static struct test_case *cases, **last_case = &cases;
static char **included, *excluded[32];
static size_t excluded_count;
static unsigned int time_limit = 60, totals[3];
static bool list_only;
static struct verdict *verdict;

void register_case(struct test_case *test)
{
	*last_case = test;
	last_case = &test->next;
}

static _Noreturn void die(const char *what)
{
	perror(what);
	exit(2);
}

static _Noreturn void misused(void)
{
	fputs(usage, stderr);
	exit(2);
}

static int number(const char *text)
{
	char *end;
	unsigned long value = strtoul(text, &end, 0);

	if (end == text || *end || value > INT32_MAX)
		misused();
	return value;
}

static void parse_options(int argc, char **argv)
{
	static const struct option known[] = {
		{ "device", 1, NULL, 'd' },	{ "port", 1, NULL, 'p' },
		{ "gid-index", 1, NULL, 'g' },	{ "address", 1, NULL, 'a' },
		{ "exclude", 1, NULL, 'x' },	{ "seed", 1, NULL, 's' },
		{ "time-limit", 1, NULL, 't' }, { "list", 0, NULL, 'l' },
		{ "lab", 0, NULL, 'L' },	{ "fakehca", 1, NULL, 'F' },
		{ "help", 0, NULL, 'h' },	{ "speed", 0, NULL, 'S' },
		{},
	};

	for (int flag; (flag = getopt_long(argc, argv, "d:p:g:a:x:s:t:lh", known, NULL)) != -1;) {
		switch (flag) {
		case 'd': options.device = optarg; break;
		case 'p': options.port = number(optarg); break;
		case 'g': options.gid_index = number(optarg); break;
		case 'a': options.address = optarg; break;
		case 's': options.seed = number(optarg); break;
		case 'S': options.speed = true; break;
		case 'L': options.lab = true; break;
		case 'F': options.fakehca_module = optarg; break;
		case 't': time_limit = number(optarg); break;
		case 'l': list_only = true; break;
		case 'h': fputs(usage, stdout); exit(0);
		case 'x':
			if (excluded_count == COUNT(excluded) - 1)
				misused();
			excluded[excluded_count++] = optarg;
			break;
		default: misused();
		}
	}
	included = &argv[optind];
}

static bool matches(char **patterns, const char *name)
{
	while (*patterns && fnmatch(*patterns, name, FNM_EXTMATCH))
		patterns++;
	return *patterns;
}

/* Returns the wait status of the case's process. */
static int spawn(const struct test_case *test, const char *variant_name)
{
	int status;
	pid_t child;

	memset(verdict, 0, sizeof(*verdict));
	fflush(stdout);
	child = fork();
	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		alarm(time_limit);
		run_case(test, variant_name, verdict);
	}
	if (child < 0 || waitpid(child, &status, 0) < 0)
		die("conformance: running a case");
	return status;
}

static enum outcome judge(int status, char *reason, size_t size)
{
	if (verdict->failed)
		snprintf(reason, size, "%s", verdict->failure);
	else if (WIFSIGNALED(status))
		snprintf(reason, size, "%s%s%s", verdict->doing, *verdict->doing ? ": " : "",
			 WTERMSIG(status) == SIGALRM ? "out of time" : strsignal(WTERMSIG(status)));
	else if (status)
		snprintf(reason, size, "exit status %d", WEXITSTATUS(status));
	else
		snprintf(reason, size, "%s", verdict->deviated ? verdict->deviation : verdict->skip_reason);
	if (verdict->failed || status || verdict->deviated)
		return FAILED;
	return verdict->skipped ? SKIPPED : PASS;
}

static void run_variant(const struct test_case *test, const char *variant_name)
{
	static const char *const words[] = {
		[PASS] = "pass", [FAILED] = "FAIL", [SKIPPED] = "skip",
	};
	const char *file = basename(test->file);
	char name[160], reason[sizeof(verdict->failure)];
	int64_t start = now_ms();
	enum outcome outcome;

	snprintf(name, sizeof(name), "%.*s.%s%s%s", (int)strcspn(file, "."), file, test->name,
		 *variant_name ? "/" : "", variant_name);
	if ((*included && !matches(included, name)) || matches(excluded, name) ||
	    options.speed != !strcmp(file, "speed.c"))
		return;
	if (list_only) {
		puts(name);
		return;
	}
	outcome = judge(spawn(test, variant_name), reason, sizeof(reason));
	totals[outcome]++;
	printf("%s  %-56s %5d ms%s%s\n", words[outcome], name, (int)(now_ms() - start),
	       *reason ? "  " : "", reason);
}

/* Runs every combination of the lists from `level` on, each appended to `prefix`. */
static void run_variants(const struct test_case *test, size_t level, const char *prefix)
{
	const char *list = level < COUNT(test->variants) ? test->variants[level] : NULL;

	if (!list)
		run_variant(test, prefix);
	while (list && *list) {
		int length = strcspn(list, " ");
		char joined[64];

		snprintf(joined, sizeof(joined), "%s%s%.*s", prefix, level ? "-" : "", length, list);
		run_variants(test, level + 1, joined);
		list += length + (list[length] == ' ');
	}
}

int main(int argc, char **argv)
{
	parse_options(argc, argv);
	verdict = mmap(NULL, sizeof(*verdict), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
		       -1, 0);
	if (verdict == MAP_FAILED)
		die("conformance: mmap");
	if (!list_only)
		print_subject();
	for (const struct test_case *test = cases; test; test = test->next)
		run_variants(test, 0, "");
	if (list_only)
		return 0;
	printf("%u passed, %u failed, %u skipped\n", totals[PASS], totals[FAILED], totals[SKIPPED]);
	return totals[FAILED] || !(totals[PASS] + totals[SKIPPED]);
}
