//! The providers of hardware that the lab lacks: they load, and know that a device is not theirs.

use std::{env, process};

use ibvrs_tests::{Library, Program, Release, compile_c};
use rstest::rstest;

use super::in_guest;

const NO: &str = "mlx5: no, efa: Operation not supported";

/// On our library, with shm0 on a fabric of its own.
fn beside_shm0(program: Program, number: u32) -> Program {
    let fabric = format!("vendors-{}-{number}", process::id());
    program.on(Library::Ours).env("IBVRS_SHM", "1").env("IBVRS_FABRIC", fabric)
}

#[rstest]
fn every_provider_loads_and_shm0_is_no_vendors(
    #[values(44, 53, 56, 57, 59, 63, 64, 65)] number: u32,
) {
    let release = Release::new(number);
    let providers = release.providers();
    assert!(providers.len() >= 17, "{providers:?}");
    let preload = env::join_paths(&providers).unwrap();

    // Through `env`, so that only the program itself gets them.
    let program = Program::new("env")
        .arg("LD_BIND_NOW=1")
        .arg(format!("LD_PRELOAD={}", preload.display()))
        .arg(compile_c("tests/c_api/hosted/vendors.c"))
        .arg(release.provider("mlx5"))
        .arg(release.provider("efa"));
    let run = beside_shm0(program, number).opening(providers).start().wait();
    assert_eq!(run.stderr, "");
    let answers = run.success();
    assert!(answers.contains(&format!("shm0 {NO}\n")), "{answers}");
}

#[rstest]
fn rxe_is_no_vendors(#[values(44, 65)] number: u32, #[values(false, true)] hosted: bool) {
    let (release, vendors) = (Release::new(number), compile_c("tests/c_api/hosted/vendors.c"));
    in_guest(|_| {
        let mut opened = vec![release.provider("mlx5"), release.provider("efa")];
        let mut program = opened.iter().fold(Program::new(vendors).on(Library::Ours), Program::arg);
        if hosted {
            program = release.hosted("rxe", program);
            opened.push(release.provider("rxe"));
        }
        assert_eq!(program.opening(opened).run(), format!("rxe0 {NO}\n"));
    });
}
