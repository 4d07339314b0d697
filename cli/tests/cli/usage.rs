//! The command line itself.

use std::io;

use crate::sandbox::{Sandbox, assert_fails, output, stdout};

#[test]
fn help_lists_the_commands_for_users() {
    let help = stdout(&mut Sandbox::new().ibvrs("--help"));
    let section = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = section.map_while(|line| line.split_whitespace().next()).collect();
    assert_eq!(
        commands.join(" "),
        "run libdir devices info events doctor compare ps hosts top fault demo help"
    );
}

#[test]
fn version_is_the_packages() {
    let version = stdout(&mut Sandbox::new().ibvrs("--version"));
    assert_eq!(version, concat!("ibvrs ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_wrong_command_line_gets_the_usage_and_status_2() {
    for arguments in ["", "frob", "run", "run --", "run --frob true", "libdir x", "devices --xml"] {
        assert_fails(&mut Sandbox::new().ibvrs(arguments), 2, "Usage: ibvrs");
    }
}

#[test]
fn a_reader_that_has_left_causes_no_complaint() {
    let (_, writer) = io::pipe().unwrap();
    let output = output(Sandbox::new().ibvrs("devices --json").stdout(writer));
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let full = std::fs::File::create("/dev/full").unwrap();
    assert_fails(Sandbox::new().ibvrs("libdir").stdout(full), 1, "No space left on device");
}
