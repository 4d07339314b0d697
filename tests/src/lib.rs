//! The test harness: runs unmodified programs on chosen libraries, on the host or in a guest.
//!
//! ```no_run
//! use ibvrs_tests::{Guest, Kernel, Program};
//!
//! static GUEST: Guest = Guest::new(Kernel::Linux6_12);
//!
//! // The body of a test:
//! GUEST.run(|| {
//!     let listing = Program::new("ibv_devinfo").options("-d rxe0").run();
//!     assert!(listing.contains("PORT_ACTIVE"));
//! });
//! ```
//!
//! | item | job |
//! |---|---|
//! | [`Guest`] | runs part of a test on a real kernel with `rxe0`; one boot serves many tests |
//! | [`Program`] | runs a program on a [`Library`], and proves that it was the one loaded |
//! | [`OrdinaryUser`] | runs programs through `ibvrs run` on a private shm0 fabric, without privileges |
//! | [`Driver`] | runs programs on an emulated adapter, under a C provider or ours |
//! | [`serve_and_connect`] | runs a server, waits until it listens, then runs its client |
//! | [`perftest()`], [`pingpong()`] | run both sides of those tools and check their reports |
//! | [`Ends`] | does the same for the programs that connect through librdmacm |
//! | [`eventually()`] | polls until something holds |
//! | [`Release`] | finds the providers, libraries and tools of a release of rdma-core |
//! | [`sample()`] | thins out a long run, unless `EVERY_CASE` is set |
//! | [`copy_checkout`] | copies the project, for what must work outside the checkout |
//! | [`FakeHca`], [`control_fakehca`] | load the pretend adapter, change its ports, and raise its events |
//! | [`Refusal`] | makes the kernel look as if it lacked an interface |
//! | [`compile_c`], [`modules`], [`forky_tree`], [`prepared()`] | prepare on the host what a test needs |
//!
//! Whatever goes wrong is a panic that shows the command and its output, so each function fails
//! the calling test.

/// The tutorial's programs.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Tutorial;

mod checkout;
mod emulated;
mod ends;
mod eventually;
mod fakehca;
mod guest;
mod lab;
mod library;
mod loader;
mod pair;
mod perftest;
mod pingpong;
mod port;
mod prepared;
mod program;
mod refusal;
mod release;
mod run;
mod sample;
mod shell;
mod user;

pub use checkout::{CHECKOUT, copy_checkout};
pub use emulated::Driver;
pub use ends::Ends;
pub use eventually::eventually;
pub use fakehca::{FakeHca, control_fakehca};
pub use guest::{Guest, Kernel};
pub use lab::{
    RXE_ADDRESS, SIW_ADDRESS, add_siw0, compile_c, compile_c_with, forky_tree, lab_file, modules,
};
pub use library::{EXAMPLES, Library, built_tools, examples, ibvrs};
pub use pair::{despite_race, free_port, serve_and_connect, take_the_cores};
pub use perftest::perftest;
pub use pingpong::pingpong;
pub use prepared::prepared;
pub use program::{Outcome, Program, Running};
pub use refusal::Refusal;
pub use release::Release;
pub use run::Lock;
pub use sample::{every_case, rotation, sample};
pub use shell::shell;
pub use user::OrdinaryUser;
