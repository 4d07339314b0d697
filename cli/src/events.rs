//! `ibvrs events`: follows the asynchronous events of devices and their ports.
//!
//! Those of a QP, CQ or SRQ go only to the process that owns it.

use std::io::Write;
use std::os::fd::AsFd;
use std::time::SystemTime;

use anyhow::{Context as _, Result, bail, ensure};
use libibverbs_rs::{Context, Event};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

use crate::discovery::{self, Opened};

/// A line of the JSON output, on which scripts depend. A field may be added, but none is ever
/// renamed, removed or given another meaning.
#[derive(Serialize)]
struct Record<'a> {
    time: String,
    device: &'a str,
    port: Option<u8>,
    event: &'static str,
}

/// Prints a line for each event of the device called `name`, or of all, until none is left.
pub fn follow(name: Option<&str>, json: bool, out: &mut impl Write) -> Result<()> {
    let Opened { mut contexts, unusable } = discovery::open(name)?;
    for device in unusable {
        eprintln!("ibvrs: {}", device.to_text());
    }
    ensure!(!contexts.is_empty(), "there is no usable RDMA device; `ibvrs doctor` says why");
    // A script can wait for this line: no later event is missed.
    let names: Vec<_> = contexts.iter().map(|context| context.device().name()).collect();
    eprintln!("ibvrs: following {}", names.join(", "));

    while !contexts.is_empty() {
        wait(&contexts)?;
        // A dead device is closed at once, as its driver may wait for that before it unloads.
        for context in std::mem::take(&mut contexts) {
            if print_pending(&context, json, out)? {
                contexts.push(context);
            }
        }
    }
    bail!("every device has failed or been removed")
}

fn wait(contexts: &[Context]) -> Result<()> {
    let files = contexts.iter().map(|context| PollFd::new(context.as_fd(), PollFlags::POLLIN));
    match poll(&mut files.collect::<Vec<_>>(), PollTimeout::NONE) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(errno).context("cannot wait for events"),
    }
}

/// Returns whether the device still lives.
fn print_pending(context: &Context, json: bool, out: &mut impl Write) -> Result<bool> {
    let device = context.device().name();
    while let Some(event) = context.try_next_event().with_context(|| device.to_owned())? {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let record = Record { time, device, port: event.port(), event: name_of(event) };
        let line = if json { serde_json::to_string(&record)? } else { record.to_text() };
        writeln!(out, "{line}")?;
        out.flush()?;
        if event == Event::DeviceFatal {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Record<'_> {
    fn to_text(&self) -> String {
        let Self { time, device, port, event } = self;
        let port = port.map(|number| format!(" port {number}")).unwrap_or_default();
        format!("{time} {device}{port}: {event}")
    }
}

/// The name in `verbs.h`, by which manuals and other programs' logs know the event.
fn name_of(event: Event) -> &'static str {
    match event {
        Event::DeviceFatal => "IBV_EVENT_DEVICE_FATAL",
        Event::SpeedChange => "IBV_EVENT_DEVICE_SPEED_CHANGE",
        Event::PortActive(_) => "IBV_EVENT_PORT_ACTIVE",
        Event::PortError(_) => "IBV_EVENT_PORT_ERR",
        Event::LidChange(_) => "IBV_EVENT_LID_CHANGE",
        Event::GidChange(_) => "IBV_EVENT_GID_CHANGE",
        Event::PKeyChange(_) => "IBV_EVENT_PKEY_CHANGE",
        Event::SubnetManagerChange(_) => "IBV_EVENT_SM_CHANGE",
        Event::ClientReregister(_) => "IBV_EVENT_CLIENT_REREGISTER",
        _ => "unknown",
    }
}
