# Builds $(OUT)/differential: a pretend provider for the rdma-core $(RELEASE) that is in $(PREFIX).
RELEASE ?= 44
PREFIX ?= /usr
OUT ?= ../../target/differential/$(RELEASE)
flags := -std=gnu11 -D_GNU_SOURCE -DRELEASE=$(RELEASE) -Wall -Wextra -Werror -fPIC -pthread \
	-I. -I$(PREFIX)/include
objects := $(patsubst %.c,$(OUT)/%.o,$(sort $(wildcard harness/*.c pretend/*.c cases/*.c)))

# No run path is set, so LD_LIBRARY_PATH chooses the library. The folders are prerequisites so that
# removing a source file relinks. conda-forge's names versions that Debian's libnl does not have.
$(OUT)/differential: $(objects) harness pretend cases
	$(CC) $(LDFLAGS) -pthread -Wl,-z,now,--allow-shlib-undefined -o $@ $(objects) \
		-L$(PREFIX)/lib -libverbs -ldl

$(OUT)/%.o: %.c $(wildcard */*.h) Makefile
	@mkdir -p $(@D)
	$(CC) $(flags) $(CPPFLAGS) $(CFLAGS) -c -o $@ $<
