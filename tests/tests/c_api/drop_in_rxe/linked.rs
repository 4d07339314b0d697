//! A program that was linked against our libraries, with the distribution's headers.

use ibvrs_tests::{Library, Program, RXE_ADDRESS, compile_c_with};
use rstest::rstest;

use super::Setting::Linux6_12;

#[rstest]
fn runs_on_either(#[values(Library::Ours, Library::RdmaCore)] library: Library) {
    let ours = Library::Ours.folder().expect("our libraries have a folder");
    let [cm, verbs] =
        ["librdmacm.so", "libibverbs.so"].map(|name| ours.join(name).display().to_string());
    let program = compile_c_with("programs/linked.c", &[&cm, &verbs]);
    Linux6_12.run(|| {
        let program = Program::new(program).on(library).env("LD_BIND_NOW", "1");
        assert_eq!(program.arg(RXE_ADDRESS).arg("greetings").run(), "rxe0: greetings\n");
    });
}
