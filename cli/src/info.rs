//! `ibvrs info`: each port with its GID and P_Key tables.

use std::io::Write;

use anyhow::Result;
use ibvrs_cli::table;

use crate::listing::{Device, Listing, Port};

/// Prints the ports of the device called `name`, or of all, for scripts or for people.
pub fn print(name: Option<&str>, json: bool, out: &mut impl Write) -> Result<()> {
    Listing::query(name, true)?.print(json, render, out)
}

fn render(devices: &[Device]) -> String {
    let mut paragraphs = Vec::new();
    for device in devices {
        let Device { name, guid, transport, .. } = device;
        let provider = device.provider_text();
        paragraphs.push(format!("{name}: {transport} transport, GUID {guid}, provider {provider}"));
        for port in &device.ports {
            let Port { number, state, link_layer, mtu, .. } = port;
            let lid = port.assigned_lid().map(|lid| format!(", LID {lid}")).unwrap_or_default();
            paragraphs.push(format!("{name} port {number}: {state}, {link_layer}, MTU {mtu}{lid}"));
            paragraphs.extend([gids(port), pkeys(port)].map(|table| indent(&table)));
        }
    }
    paragraphs.join("\n\n")
}

fn gids(port: &Port) -> String {
    if port.gids.is_empty() {
        return "No GID.".to_owned();
    }
    let rows = port.gids.iter().map(|entry| {
        [
            entry.index.to_string(),
            entry.gid.clone(),
            entry.r#type.clone(),
            entry.netdev.as_deref().unwrap_or("-").to_owned(),
            if port.gid_index == Some(entry.index) { "<- use this" } else { "" }.to_owned(),
        ]
    });
    table::render(["INDEX", "GID", "TYPE", "INTERFACE", ""], &["INDEX"], rows)
}

fn pkeys(port: &Port) -> String {
    if port.pkeys.is_empty() {
        return "No P_Key.".to_owned();
    }
    let rows = port.pkeys.iter().map(|entry| {
        let membership = if entry.full_member { "full" } else { "limited" };
        [entry.index.to_string(), entry.pkey.clone(), membership.to_owned()]
    });
    table::render(["INDEX", "P_KEY", "MEMBERSHIP"], &["INDEX"], rows)
}

fn indent(text: &str) -> String {
    format!("  {}", text.replace('\n', "\n  "))
}
