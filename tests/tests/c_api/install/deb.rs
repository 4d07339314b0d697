//! `make deb`, as an ordinary user. `tests/release` installs and purges the package.

use pretty_assertions::assert_eq;

use super::{assert_perftest_runs, user_with_source};

#[test]
fn the_package_has_what_make_installs_and_claims_nothing_of_rdma_cores() {
    let user = user_with_source();
    user.shell(
        "make -C source deb; mv source/target/make/*.deb ours.deb; dpkg-deb --raw-extract ours.deb root
         make -C source install DESTDIR=$HOME/stage; rm -r source .cache",
    );
    let names = |folder| {
        user.shell(&format!(r"find {folder} ! -type d -printf '%f\n' | sed 's/\.gz$//' | sort"))
    };
    assert_eq!(names("root/usr ! -name copyright ! -name changelog.gz"), names("stage"));
    assert_eq!(user.shell("ls root/DEBIAN"), "control\nmd5sums\ntriggers");

    let field = |name| user.shell(&format!("dpkg-deb --field ours.deb {name}"));
    assert_eq!(user.shell("root/usr/bin/ibvrs --version"), format!("ibvrs {}", field("Version")));
    let depends = field("Depends");
    let packages = depends.split(", ").filter_map(|it| it.split(' ').next());
    assert_eq!(Vec::from_iter(packages), ["libc6", "libgcc-s1"]);

    let libraries = user.shell("realpath root/usr/lib/*-linux-gnu/libibverbs-rs");
    assert_perftest_runs(&user, &user.home().join("root/usr/bin/ibvrs"), libraries.as_ref());
}
