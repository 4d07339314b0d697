//! What the checks found.
//!
//! The structs here are the JSON output, on which scripts depend. A field or a check may be added,
//! but none is ever renamed, removed or given another meaning.

use std::io::Write;

use anyhow::Result;
use ibvrs_cli::table;
use serde::Serialize;

/// The findings, in the order of their checks.
#[derive(Default)]
pub struct Report(Vec<Finding>);

#[derive(Serialize)]
struct Json<'a> {
    healthy: bool,
    findings: &'a [Finding],
}

/// A question about the machine, a device or a port. Its answer is a [`Finding`].
#[derive(Serialize)]
pub struct Check {
    #[serde(rename = "check")]
    name: &'static str,
    device: Option<String>,
    port: Option<u8>,
}

#[derive(Serialize)]
#[must_use]
pub struct Finding {
    #[serde(flatten)]
    check: Check,
    status: Status,
    message: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(into = "&str")]
enum Status {
    Ok,
    /// Some programs fail, or run slower.
    Warning,
    /// RDMA does not work.
    Error,
}

impl From<Status> for &str {
    fn from(status: Status) -> Self {
        match status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Error => "error",
        }
    }
}

impl Check {
    pub fn new(name: &'static str) -> Self {
        Self { name, device: None, port: None }
    }

    pub fn device(self, name: &str) -> Self {
        Self { device: Some(name.to_owned()), ..self }
    }

    pub fn port(self, number: u8) -> Self {
        Self { port: Some(number), ..self }
    }

    pub fn ok(self, message: impl ToString) -> Finding {
        Finding { check: self, status: Status::Ok, message: message.to_string(), fix: None }
    }

    pub fn warning(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { status: Status::Warning, fix: Some(fix.to_string()), ..self.ok(message) }
    }

    pub fn error(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { status: Status::Error, ..self.warning(message, fix) }
    }
}

impl Finding {
    /// Makes a warning of an error.
    pub fn excused(self) -> Self {
        if self.status == Status::Error { Self { status: Status::Warning, ..self } } else { self }
    }

    fn row(&self) -> [String; 4] {
        let Check { name, device, port } = &self.check;
        let port = port.map(|number| format!("/{number}")).unwrap_or_default();
        let fix = self.fix.as_ref().map(|fix| format!("\nfix: {fix}")).unwrap_or_default();
        [
            <&str>::from(self.status).to_owned(),
            (*name).to_owned(),
            format!("{}{port}", device.as_deref().unwrap_or("-")),
            format!("{}{fix}", self.message),
        ]
    }
}

impl Report {
    pub fn add(&mut self, finding: Finding) {
        self.0.push(finding);
    }

    /// Adds a finding, and returns whether the checks that depend on it can go ahead.
    pub fn passes(&mut self, finding: Finding) -> bool {
        let passes = finding.status != Status::Error;
        self.add(finding);
        passes
    }

    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn excuse_errors(&mut self) {
        self.0 = self.0.drain(..).map(Finding::excused).collect();
    }

    pub fn is_healthy(&self) -> bool {
        self.0.iter().all(|finding| finding.status != Status::Error)
    }

    pub fn print(&self, json: bool, out: &mut impl Write) -> Result<()> {
        let healthy = self.is_healthy();
        let text = if json {
            serde_json::to_string_pretty(&Json { healthy, findings: &self.0 })?
        } else {
            let header = ["STATUS", "CHECK", "DEVICE", "FINDING"];
            let verdict = if healthy { "\n\nRDMA works here." } else { "" };
            table::render(header, &[], self.0.iter().map(Finding::row)) + verdict
        };
        Ok(writeln!(out, "{text}")?)
    }
}
