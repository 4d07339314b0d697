//! Runs `ibvrs doctor --json`, and judges its findings.

use std::process::Command;

use serde::Deserialize;

use crate::sandbox::{IBVRS, Sandbox, output};

/// Scripts depend on all of these fields.
#[derive(Debug, Deserialize)]
pub struct Diagnosis {
    healthy: bool,
    findings: Vec<Finding>,
}

#[derive(Debug, Deserialize)]
struct Finding {
    check: String,
    device: Option<String>,
    port: Option<u8>,
    status: String,
    message: String,
    fix: Option<String>,
}

impl Finding {
    /// Such as `error port fake0/1`.
    fn title(&self) -> String {
        let device = self.device.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
        let port = self.port.map(|number| format!("/{number}")).unwrap_or_default();
        format!("{} {}{device}{port}", self.status, self.check)
    }
}

/// The doctor, at the end of a bash command line that begins with `preamble`.
pub fn doctor_after(sandbox: &Sandbox, preamble: &str) -> Command {
    let mut command = sandbox.command("bash");
    command.args(["-ec", &format!("{preamble} \"$0\" doctor --json"), IBVRS]);
    command
}

impl Diagnosis {
    /// Checks what holds of every run: the verdict, the exit status and the findings agree, and
    /// exactly the problems have a fix.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let output = output(command);
        let this: Self = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|error| panic!("{error}: {output:?}"));
        assert_eq!(this.healthy, this.findings.iter().all(|it| it.status != "error"), "{this:#?}");
        assert_eq!(output.status.code(), Some((!this.healthy).into()), "{output:?}");
        assert!(
            this.findings.iter().all(|it| it.fix.is_none() == (it.status == "ok")),
            "{this:#?}"
        );
        this
    }

    /// Checks that the warnings and errors are exactly these. Each is a title, and words of its
    /// message or fix.
    #[track_caller]
    pub fn finds(&self, problems: &[(&str, &str)]) -> &Self {
        let found = self.findings.iter().filter(|it| it.status != "ok").map(Finding::title);
        assert!(found.eq(problems.iter().map(|(title, _)| *title)), "{problems:?}: {self:#?}");
        problems.iter().fold(self, |this, (title, words)| this.says(title, words))
    }

    /// Checks that there is a finding with this title and these words.
    #[track_caller]
    pub fn says(&self, title: &str, words: &str) -> &Self {
        let mut texts = (self.findings.iter().filter(|it| it.title() == title))
            .flat_map(|it| [Some(&it.message), it.fix.as_ref()].into_iter().flatten());
        assert!(texts.any(|text| text.contains(words)), "no {title} with {words:?}: {self:#?}");
        self
    }

    /// The first command that a fix gives.
    #[track_caller]
    pub fn remedy(&self) -> &str {
        let fix = self.findings.iter().find_map(|it| it.fix.as_ref()).expect("a problem");
        fix.split('`').nth(1).expect("a command in the fix")
    }
}
