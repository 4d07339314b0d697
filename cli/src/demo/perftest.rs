//! The machine's own perftest, as server and client over loopback.

use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::fabric::Fabric;
use super::initiator::Measurement;
use super::protocol::{BLOCK_BYTES, WORD_BYTES};

pub fn is_installed() -> bool {
    which::which("ib_send_lat").is_ok()
}

/// Measures what the demo does, with the same sizes.
pub fn measure(fabric: &Fabric) -> Result<Vec<Measurement>> {
    let run = |tool: String, options: String| {
        timed(fabric, &tool, &options).with_context(|| format!("{tool} failed"))
    };
    let measure = |operation| {
        let (latency, bandwidth) = (format!("ib_{operation}_lat"), format!("ib_{operation}_bw"));
        // Atomics have one size, which perftest refuses to be told.
        Ok(if operation == "atomic" {
            let microseconds = run(latency.clone(), "--output=latency".to_owned())?;
            Measurement { name: latency, microseconds, mib_per_second: None }
        } else {
            Measurement {
                name: format!("{latency}, {bandwidth}"),
                microseconds: run(latency, format!("--output=latency -s {WORD_BYTES}"))?,
                mib_per_second: Some(run(
                    bandwidth,
                    format!("--output=bandwidth -s {BLOCK_BYTES}"),
                )?),
            }
        })
    };
    ["send", "write", "read", "atomic"].into_iter().map(measure).collect()
}

/// perftest reports 0 or infinity if it was descheduled while it calibrated its clock.
fn timed(fabric: &Fabric, tool: &str, options: &str) -> Result<f64> {
    for _ in 0..5 {
        let figure = run_pair(fabric, tool, options)?;
        if figure.is_normal() {
            return Ok(figure);
        }
    }
    bail!("the machine is too busy for it to calibrate its clock")
}

/// Returns the one figure that the client prints under `--output`.
fn run_pair(fabric: &Fabric, tool: &str, options: &str) -> Result<f64> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let start = |server_address| {
        let words = format!("exec {tool} -d shm0 -F -p {port} {options} {server_address}");
        fabric.start(words.split_whitespace(), Stdio::null())
    };
    let mut server = start("")?;
    // The server gives no sign once it listens, and takes the first connection for its client.
    let output = loop {
        thread::sleep(Duration::from_millis(20));
        match start("127.0.0.1")?.finish() {
            Err(error) if error.to_string().contains("Couldn't connect") => {
                if !server.is_running()? {
                    server.finish().context("the server")?;
                    return Err(error);
                }
            }
            result => break result?,
        }
    };
    server.finish().context("the server")?;
    let figure = output.split_whitespace().last().and_then(|word| word.parse().ok());
    figure.with_context(|| format!("no figure in its output: {output:?}"))
}
