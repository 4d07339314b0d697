//! Tools that set a test up, as opposed to the programs that it judges.

use std::process::Command;

/// What to do about a missing tool.
pub(crate) const INSTALL_HINT: &str = "`tests/run install` installs what the tests need";

/// Runs a bash script that must succeed in every step, and returns its standard output.
#[track_caller]
pub fn shell(script: &str) -> String {
    stdout_of(&mut bash(script))
}

/// A bash that stops at the first step of `script` that fails.
pub(crate) fn bash(script: &str) -> Command {
    let mut bash = Command::new("bash");
    bash.args(["-eo", "pipefail", "-c", script]);
    bash
}

/// Runs a command that must succeed, and returns its standard output less the last newline.
#[track_caller]
pub(crate) fn stdout_of(command: &mut Command) -> String {
    let output = match command.output() {
        Ok(output) => output,
        Err(error) => panic!("{command:?}: {error}; {INSTALL_HINT}"),
    };
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.trim_end_matches('\n').to_owned()
}

/// Joins words into one shell command.
pub(crate) fn quote<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    shlex::try_join(words).expect("a command holds no NUL byte")
}
