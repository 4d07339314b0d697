# Builds $(OUT)/conformance against the installed headers of libibverbs and librdmacm.
OUT ?= ../../target/conformance
CFLAGS ?= -O1 -g
flags := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -pthread -I.
objects := $(patsubst %.c,$(OUT)/%.o,$(sort $(wildcard harness/*.c fixture/*.c cases/*.c)))

# The folders are prerequisites so that removing a source file relinks.
$(OUT)/conformance: $(objects) harness fixture cases
	$(CC) $(LDFLAGS) -pthread -o $@ $(objects) -lrdmacm -libverbs -ldl

$(OUT)/%.o: %.c $(wildcard harness/*.h fixture/*.h) Makefile
	@mkdir -p $(@D)
	$(CC) $(flags) $(CPPFLAGS) $(CFLAGS) -c -o $@ $<
