# Builds, installs and packages the libraries, the tools and their manuals. See docs/install.md.

PREFIX = /usr/local
BINDIR = $(PREFIX)/bin
LIBDIR = $(PREFIX)/lib
DATADIR = $(PREFIX)/share
MANDIR = $(DATADIR)/man
DOCDIR = $(DATADIR)/doc/libibverbs-rs
BASHDIR = $(DATADIR)/bash-completion/completions
FISHDIR = $(DATADIR)/fish/vendor_completions.d
ZSHDIR = $(DATADIR)/zsh/site-functions
MAINTAINER = $(shell id -un) <$(shell id -un)@$(shell uname -n)>

CARGO ?= cargo
CARGO_TARGET_DIR ?= target
BUILD = $(CARGO_TARGET_DIR)/make

# The loader searches LIBDIR itself, and /usr/local/lib even before the distribution's folder.
private = $(LIBDIR)/libibverbs-rs
version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
sources := $(shell find . -name target -prune -o \( -name '*.rs' -o -name 'Cargo.*' \) -print)
# `ibvrs compare` carries the conformance suite.
sources += $(wildcard tests/conformance/*/*.[ch])
tools := ibvrs ipoibctl
# These have a file for pkg-config.
described := libibverbs librdmacm
libraries := $(described) libefa
preload := libibvrs_shm_node.so
overviews := $(patsubst man/%.md,%,$(wildcard man/*.7.md))
docs := $(wildcard docs/*.md)

# Prints a template with its @NAMES@ filled in.
fill = sed -e 's|@VERSION@|$(version)|' -e 's|@PRIVATE@|$(private)|' \
	-e 's|@MAINTAINER@|$(MAINTAINER)|' -e "s|@DATE@|$$(date -R)|"

.PHONY: all man install uninstall deb clean
.DELETE_ON_ERROR:

all: $(BUILD)/lib man

man: $(tools:%=$(BUILD)/share/%) $(overviews:%=$(BUILD)/man7/%)

# Cargo runs only when a source has changed, so `sudo make install` after `make` needs no Rust.
$(BUILD)/bin/ibvrs: package = ibvrs
$(BUILD)/bin/ipoibctl: package = ipoib-tools
$(tools:%=$(BUILD)/bin/%): $(BUILD)/bin/%: $(sources)
	$(CARGO) build --locked --release --target-dir $(CARGO_TARGET_DIR) --package $(package)
	install -D $(CARGO_TARGET_DIR)/release/$* $@

# The very libraries that `ibvrs run` uses.
$(BUILD)/lib: $(BUILD)/bin/ibvrs
	rm -rf $@ $(BUILD)/cache
	folder=$$(XDG_CACHE_HOME='$(abspath $(BUILD))/cache' $< libdir) && \
		cp -R --no-preserve=mode "$$folder" $@

$(BUILD)/share/%: $(BUILD)/bin/%
	rm -rf $@ $@.new
	$< generate $@.new
	mv $@.new $@

$(BUILD)/man7/%: man/%.md man/from-docs.lua $(docs) Cargo.toml
	mkdir -p $(@D)
	pandoc --from gfm --to man --standalone --lua-filter man/from-docs.lua \
		--metadata title=$(basename $*) --metadata section=7 \
		--metadata footer='libibverbs-rs $(version)' --output $@ $<

install: all
	install -D -t '$(DESTDIR)$(BINDIR)' $(tools:%=$(BUILD)/bin/%)
	install -Dm644 -t '$(DESTDIR)$(private)' $(libraries:%=$(BUILD)/lib/%.so.1) $(BUILD)/lib/$(preload)
	set -e; for library in $(libraries); do ln -sf $$library.so.1 '$(DESTDIR)$(private)'/$$library.so; done
	set -e; for library in $(described); do \
		$(fill) packaging/$$library-rs.pc.in | \
			install -Dm644 /dev/stdin '$(DESTDIR)$(LIBDIR)'/pkgconfig/$$library-rs.pc; \
	done
	install -Dm644 -t '$(DESTDIR)$(MANDIR)/man1' $(tools:%=$(BUILD)/share/%/*.1)
	install -Dm644 -t '$(DESTDIR)$(MANDIR)/man7' $(overviews:%=$(BUILD)/man7/%)
	install -Dm644 -t '$(DESTDIR)$(DOCDIR)' $(docs)
	set -e; for tool in $(tools); do \
		install -Dm644 $(BUILD)/share/$$tool/$$tool.bash '$(DESTDIR)$(BASHDIR)'/$$tool; \
		install -Dm644 -t '$(DESTDIR)$(FISHDIR)' $(BUILD)/share/$$tool/$$tool.fish; \
		install -Dm644 -t '$(DESTDIR)$(ZSHDIR)' $(BUILD)/share/$$tool/_$$tool; \
	done

uninstall:
	rm -rf '$(DESTDIR)$(private)'
	rm -f $(described:%='$(DESTDIR)$(LIBDIR)'/pkgconfig/%-rs.pc)
	rm -f $(overviews:%='$(DESTDIR)$(MANDIR)'/man7/%) $(docs:docs/%='$(DESTDIR)$(DOCDIR)'/%)
	[ ! -d '$(DESTDIR)$(DOCDIR)' ] || rmdir --ignore-fail-on-non-empty '$(DESTDIR)$(DOCDIR)'
	set -e; for tool in $(tools); do \
		rm -f '$(DESTDIR)$(BINDIR)'/$$tool '$(DESTDIR)$(BASHDIR)'/$$tool \
			'$(DESTDIR)$(FISHDIR)'/$$tool.fish '$(DESTDIR)$(ZSHDIR)'/_$$tool \
			'$(DESTDIR)$(MANDIR)'/man1/$$tool.1 '$(DESTDIR)$(MANDIR)'/man1/$$tool-*.1; \
	done

# dpkg-buildpackage works in the folder that holds `debian`, and writes to the one above.
deb: all
	rm -rf $(BUILD)/package
	mkdir $(BUILD)/package
	cp -R packaging/debian $(BUILD)/package
	$(fill) -i $(BUILD)/package/debian/control $(BUILD)/package/debian/changelog
	sed -e '1,4d' -e 's/^$$/./' -e 's/^/ /' LICENSE-MIT >>$(BUILD)/package/debian/copyright
	cd $(BUILD)/package && CHECKOUT='$(CURDIR)' dpkg-buildpackage --build=binary --no-sign

clean:
	rm -rf $(BUILD)
