//! A program that does not link libibverbs, but opens it when it runs.

use ibvrs_tests::{OrdinaryUser, compile_c_with};

#[test]
fn dlopen_and_dlvsym_find_what_nccl_asks_for() {
    let user = OrdinaryUser::new();
    let program = user.install(&compile_c_with("programs/dlvsym.c", &["-ldl"]));
    assert_eq!(user.ibvrs_run(program).arg("greetings").run(), "shm0: greetings\n");
}
