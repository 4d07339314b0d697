//! What `make` builds, installs and packages. `tests/release` has what is too slow for here.

mod deb;
mod make;
mod manual;

use std::path::{Path, PathBuf};

use ibvrs_tests::{CHECKOUT, OrdinaryUser, built_tools, copy_checkout, perftest, prepared, shell};

/// Runs `make` in the checkout, and returns its folder. It builds no tool that is there and newer
/// than the sources.
fn built() -> PathBuf {
    prepared("make", || {
        let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/make");
        if let Some(tools) = built_tools() {
            shell(&format!("install -Dt '{folder}/bin' '{}'/{{ibvrs,ipoibctl}}", tools.display()));
        }
        shell(&format!("make -C '{CHECKOUT}' BUILD='{folder}'"));
        folder.into()
    })
}

/// A user who has no Rust, and in `~/source` a copy of the project in which `make` has run.
fn user_with_source() -> OrdinaryUser {
    let user = OrdinaryUser::new();
    copy_checkout(&user.home().join("source"));
    shell(&format!(
        "cd '{}'; mkdir source/target; cp -a '{}' source/target; chown -R --reference=. source",
        user.home().display(),
        built().display()
    ));
    user
}

/// Runs perftest on shm0 through an installed `ibvrs`, and on the installed libraries alone.
#[track_caller]
fn assert_perftest_runs(user: &OrdinaryUser, ibvrs: &Path, libraries: &Path) {
    for tool in [user.run_through(ibvrs, "ib_write_bw"), user.run_on(libraries, "ib_write_bw")] {
        assert_eq!(perftest(tool.options("-d shm0 -s 4096"), 1000, "127.0.0.1"), [4096]);
    }
}
