//! A correct program passes under the sanitizers, which exit with an error if they find anything.

use ibvrs_tests::{OrdinaryUser, compile_c_with};

#[test]
fn they_find_no_leak_and_no_race_of_ours() {
    for sanitizer in ["-fsanitize=address", "-fsanitize=thread"] {
        let user = OrdinaryUser::new();
        let flags = [sanitizer, "-static-libasan", "-static-libtsan", "-rdynamic", "-libverbs"];
        let program = user.install(&compile_c_with("programs/sanitized.c", &flags));
        // gcc 12's runtimes do not expect as much randomness in addresses as newer kernels have.
        let run = || user.ibvrs_run("setarch").arg("-R").arg(&program);
        assert_eq!(run().run(), "open\n", "{sanitizer}");
        assert_eq!(run().arg("closed").run(), "closed\n", "{sanitizer}");
    }
}
