//! Each program in `refused/` must fail to compile, with the errors in its `.stderr` file.
//! `TRYBUILD=overwrite` renews those files.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("refused/*.rs");
}
