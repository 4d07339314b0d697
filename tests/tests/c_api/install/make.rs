//! `make install` and `make uninstall`, as an ordinary user.

use ibvrs_tests::CHECKOUT;
use pretty_assertions::assert_eq;

use super::{assert_perftest_runs, user_with_source};

/// All but the pages of `docs/` and those of the tools' commands.
const INSTALLED: &str = "\
bin/ibvrs 755
bin/ipoibctl 755
lib/libibverbs-rs/libefa.so -> libefa.so.1
lib/libibverbs-rs/libefa.so.1 644
lib/libibverbs-rs/libibverbs.so -> libibverbs.so.1
lib/libibverbs-rs/libibverbs.so.1 644
lib/libibverbs-rs/libibvrs_shm_node.so 644
lib/libibverbs-rs/librdmacm.so -> librdmacm.so.1
lib/libibverbs-rs/librdmacm.so.1 644
lib/pkgconfig/libibverbs-rs.pc 644
lib/pkgconfig/librdmacm-rs.pc 644
share/bash-completion/completions/ibvrs 644
share/bash-completion/completions/ipoibctl 644
share/fish/vendor_completions.d/ibvrs.fish 644
share/fish/vendor_completions.d/ipoibctl.fish 644
share/man/man1/ibvrs.1 644
share/man/man1/ipoibctl.1 644
share/man/man7/ibvrs-shm.7 644
share/man/man7/libibverbs-rs.7 644
share/man/man7/librdmacm-rs.7 644
share/zsh/site-functions/_ibvrs 644
share/zsh/site-functions/_ipoibctl 644";

#[test]
fn a_staged_install_has_these_files_and_uninstall_takes_only_those() {
    let user = user_with_source();
    let make = "make -s -C source DESTDIR=\"$HOME/my stage\"";
    let listing = user.shell(&format!(
        r"umask 077; {make} install; cd 'my stage/usr/local'
          find -name '*.md' -o -name '*-*.1' -o -type f -printf '%P %m\n' -o -type l -printf '%P -> %l\n' | sort"
    ));
    assert_eq!(listing, INSTALLED);
    assert_eq!(user.shell("find 'my stage' -type d ! -perm 755"), "");
    assert_eq!(user.shell("! grep -rl 'my stage' 'my stage'"), "");

    let left = user.shell(&format!(
        "touch 'my stage'/usr/local/{{bin,lib/pkgconfig,share/man/man1}}/foreign
         make -s -C source clean; {make} uninstall
         find 'my stage' ! -type d -printf '%f ' -o -name '*-rs' -print"
    ));
    assert_eq!(left, "foreign foreign foreign ");
}

#[test]
fn an_install_in_the_home_folder_works_once_the_source_is_gone() {
    let user = user_with_source();
    user.shell("make -C source install PREFIX=\"$HOME/.local\"; rm -r source .cache");
    let prefix = user.home().join(".local");
    let libraries = prefix.join("lib/libibverbs-rs");
    assert_perftest_runs(&user, &prefix.join("bin/ibvrs"), &libraries);
    assert!(user.shell(".local/bin/ipoibctl --version").starts_with("ipoibctl "));

    let found = user.shell("PATH=~/.local/bin:$PATH man --where ibvrs-shm");
    assert_eq!(found, prefix.join("share/man/man7/ibvrs-shm.7").to_str().unwrap());
    let completed = user.shell(
        "source .local/share/bash-completion/completions/ibvrs
         COMP_WORDS=(ibvrs dem) COMP_CWORD=1; _ibvrs ibvrs dem ibvrs; echo ${COMPREPLY[*]}",
    );
    assert_eq!(completed, "demo");

    let source = user.install(format!("{CHECKOUT}/tests/programs/linked.c").as_ref());
    let inputs = user.shell(&format!(
        "export PKG_CONFIG_PATH=~/.local/lib/pkgconfig
         cc '{}' -o linked -Wl,--trace $(pkg-config --cflags --libs librdmacm-rs)",
        source.display()
    ));
    for name in ["libibverbs.so", "librdmacm.so"] {
        assert!(inputs.lines().any(|input| libraries.join(name).as_os_str() == input), "{inputs}");
    }
    let report = user.run_on(&libraries, "./linked").options("127.0.0.1 greetings").run();
    assert_eq!(report, "shm0: greetings\n");
}
