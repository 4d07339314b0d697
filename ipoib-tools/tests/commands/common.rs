//! Running `ipoibctl`.

use std::process::{Command, Output};

use serde_json::Value;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_ipoibctl");

/// `ipoibctl` with the words of `line`.
pub fn command(line: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(line.split_whitespace());
    command
}

/// Runs a command that must end with `status`, and returns its standard output and error.
#[track_caller]
pub fn expect(status: i32, command: &mut Command) -> (String, String) {
    let Output { status: ended, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(ended.code(), Some(status), "{command:?}\n{stdout}{stderr}");
    (stdout, stderr)
}

#[track_caller]
pub fn text(line: &str) -> String {
    expect(0, &mut command(line)).0
}

#[track_caller]
pub fn json_with(status: i32, line: &str) -> Value {
    serde_json::from_str(&expect(status, command(line).arg("--json")).0).unwrap()
}

#[track_caller]
pub fn json(line: &str) -> Value {
    json_with(0, line)
}

/// The command must end with `status`, print no report, and give all these reasons.
#[track_caller]
pub fn refused(status: i32, line: &str, reasons: &[&str]) {
    let (stdout, stderr) = expect(status, &mut command(line));
    assert_eq!(stdout, "", "{line}");
    mentions(&stderr, reasons);
}

#[track_caller]
pub fn mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// `value` must have each field of `expected`, and may have more.
#[track_caller]
pub fn has(value: &Value, expected: Value) {
    for (field, wanted) in expected.as_object().unwrap() {
        assert_eq!(value.get(field), Some(wanted), "{field} of {value:#}");
    }
}
