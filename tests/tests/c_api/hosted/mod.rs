//! C providers behind our libibverbs, as a user meets them. The conformance suite and pyverbs have
//! hosted runs of their own.

mod choice;
mod fallback;
mod installations;
mod machine;
mod programs;
mod refusals;
mod vendors;

use std::path::PathBuf;

use ibvrs_tests::{Guest, Kernel, Library, Program, compile_c};

/// Runs `body` in the guest that these tests share, and gives it `slots.c`.
#[track_caller]
fn in_guest(body: impl FnOnce(Program)) {
    static GUEST: Guest = Guest::new(Kernel::Linux6_12);
    let slots = Program::new(slots()).on(Library::Ours);
    GUEST.run(|| body(slots));
}

fn slots() -> PathBuf {
    compile_c("tests/c_api/hosted/slots.c")
}

/// The one file that all the data-path slots of `device` point into.
#[track_caller]
fn driver_of(device: &str, slots: &Program) -> PathBuf {
    let report = slots.run();
    let files = report.lines().find_map(|line| line.strip_prefix(device)?.strip_prefix(' '));
    let mut files: Vec<_> = files.unwrap_or_default().split_whitespace().collect();
    files.dedup();
    assert_eq!(files.len(), 1, "{device} has not one driver:\n{report}");
    files[0].into()
}

fn our_libibverbs() -> PathBuf {
    Library::Ours.folder().expect("ours has a folder").join("libibverbs.so.1")
}
