//! `ibvrs devices`: a row for each port that a program would see.

use std::io::Write;

use anyhow::Result;
use ibvrs_cli::table;

use crate::listing::{Device, Listing};

/// Prints the listing, for scripts or for people.
pub fn print(json: bool, out: &mut impl Write) -> Result<()> {
    Listing::query(None, json)?.print(json, render, out)
}

fn render(devices: &[Device]) -> String {
    let header = ["DEVICE", "PORT", "STATE", "LINK LAYER", "MTU", "LID", "GUID", "PROVIDER"];
    let rows = devices.iter().flat_map(|device| {
        device.ports.iter().map(|port| {
            [
                device.name.clone(),
                port.number.to_string(),
                port.state.clone(),
                port.link_layer.clone(),
                port.mtu.to_string(),
                port.assigned_lid().map_or("-".to_owned(), |lid| lid.to_string()),
                device.guid.clone(),
                device.provider_text(),
            ]
        })
    });
    table::render(header, &["PORT", "MTU", "LID"], rows)
}
