//! The reports, for people.

use std::{
    fmt::Display,
    net::{IpAddr, Ipv4Addr},
    slice,
};

use ibvrs_cli::table;
use ipoib_tools::{
    check::Report,
    configure::Outcome,
    groups::Entry,
    hardware::Decoded,
    join::Grant,
    list::Description,
    mgid::Group,
    resolve::Resolution,
    watch::{Change, Subject},
};
use serde::Serialize;

/// A report that people can read.
pub trait Text {
    /// Its lines, without the last newline.
    fn text(&self) -> String;
}

/// What `list` reports.
#[derive(Serialize)]
pub struct Interfaces {
    pub interfaces: Vec<Description>,
}

/// What `mcast` reports.
#[derive(Serialize)]
pub struct Groups {
    pub groups: Vec<Entry>,
}

impl Text for Interfaces {
    fn text(&self) -> String {
        interface_table(&self.interfaces)
    }
}

impl Text for Outcome {
    fn text(&self) -> String {
        let table = self.interface.as_ref().map(slice::from_ref).map(interface_table);
        lines([format!("{}: {}", self.name, self.action)].into_iter().chain(table))
    }
}

fn interface_table(interfaces: &[Description]) -> String {
    let header = [
        "NAME", "DEVICE", "PORT", "PARENT", "P_KEY", "MEMBER", "MODE", "MTU", "UMCAST", "STATE",
        "CARRIER", "QPN", "GID",
    ];
    let rows = interfaces.iter().map(|interface| {
        [
            interface.name.clone(),
            or(interface.device.as_ref(), "?"),
            or(interface.port, "?"),
            or(interface.parent.as_ref(), "-"),
            interface.pkey.clone(),
            or(interface.membership, "?"),
            interface.mode.to_string(),
            interface.mtu.to_string(),
            if interface.umcast { "on" } else { "off" }.to_owned(),
            if interface.up { "up" } else { "down" }.to_owned(),
            yes_or_no(interface.carrier).to_owned(),
            format!("{:#08x}", interface.qpn),
            interface.gid.to_string(),
        ]
    });
    table::render(header, &["PORT", "MTU"], rows)
}

impl Text for Groups {
    fn text(&self) -> String {
        let rows = self.groups.iter().map(|entry| {
            let addresses = entry.addresses.iter().map(|&address| group_name(address, entry.exact));
            let state = match (entry.joined, entry.send_only) {
                _ if entry.ignored => "ignored",
                (Some(true), Some(true)) => "send-only",
                (Some(true), _) => "joined",
                (Some(false), Some(true)) => "joining, send-only",
                (Some(false), _) => "joining",
                (None, _) => "?",
            };
            let addresses = addresses.collect::<Vec<_>>().join(", ");
            [entry.interface.clone(), entry.mgid.to_string(), addresses, state.to_owned()]
        });
        let unknown = self.groups.iter().any(|entry| entry.joined.is_none());
        let hint = "States and send-only groups need root, and debugfs at /sys/kernel/debug.";
        let table = table::render(["INTERFACE", "MGID", "IP ADDRESS", "STATE"], &[], rows);
        lines([table].into_iter().chain(unknown.then(|| hint.to_owned())))
    }
}

impl Text for Resolution {
    fn text(&self) -> String {
        let mut rows = vec![("interface", or(self.interface.as_ref(), "none"))];
        let through = self.through.clone().filter(|_| self.through != self.interface);
        rows.extend(through.map(|name| ("through", name)));
        rows.push(("reason", self.reason.clone()));
        if self.candidates.len() > 1 {
            rows.push(("candidates", self.candidates.join(", ")));
        }
        rows.extend(self.warnings.iter().map(|warning| ("warning", warning.clone())));
        fields(rows)
    }
}

impl Text for Group {
    fn text(&self) -> String {
        let address = ("hardware address", self.hardware_address.to_string());
        fields(
            [("MGID", self.mgid.to_string())]
                .into_iter()
                .chain(group_fields(self))
                .chain([address]),
        )
    }
}

fn group_fields(group: &Group) -> impl Iterator<Item = (&'static str, String)> {
    let name = group_name(group.address, true);
    let others = if group.exact { "" } else { ", or another with the same low 80 bits" };
    let owner = group.rdma_cm.then(|| ("signature", "the RDMA connection manager's".to_owned()));
    let (partition, scope) = (group.partition.to_string(), group.scope.to_string());
    [("group", name + others), ("partition", partition), ("scope", scope)].into_iter().chain(owner)
}

impl Text for Decoded {
    fn text(&self) -> String {
        let modes = match (self.reliable_connected, self.unreliable_connected) {
            _ if self.multicast => "",
            (false, false) => " (datagram mode only)",
            (true, false) => " (connected mode is available, over RC)",
            (false, true) => " (connected mode is available, over UC)",
            (true, true) => " (connected mode is available, over RC and UC)",
        };
        let multicast = if self.multicast { " (multicast)" } else { "" };
        let mut rows = vec![
            ("flags", format!("{:#04x}{modes}", self.flags)),
            ("QPN", format!("{:#08x}{multicast}", self.qpn)),
            ("GID", self.gid.to_string()),
        ];
        rows.extend(self.subnet_prefix.clone().map(|prefix| ("subnet prefix", prefix)));
        rows.extend(self.guid.clone().map(|guid| ("port GUID", guid)));
        rows.extend(self.group.iter().flat_map(group_fields));
        fields(rows)
    }
}

impl Text for Grant {
    fn text(&self) -> String {
        let role = if self.send_only { "send-only" } else { "full member" };
        fields([
            ("group", format!("{} ({role})", self.address)),
            ("interface", format!("{} ({} port {})", self.interface, self.device, self.port)),
            ("MGID", self.mgid.to_string()),
            ("MLID", format!("{:#06x}", self.mlid)),
            ("Q_Key", format!("{:#010x}", self.qkey)),
            ("MTU", format!("{} (from the {})", self.mtu, self.mtu_from)),
            ("SL", self.sl.to_string()),
        ])
    }
}

impl Text for Report {
    fn text(&self) -> String {
        if self.findings.is_empty() {
            return format!("No problem found on {}.", self.checked.join(", "));
        }
        lines(self.findings.iter().map(|finding| {
            let on = if finding.interfaces.is_empty() { "" } else { " on " };
            let title = format!("{}{on}{}", finding.kind, finding.interfaces.join(", "));
            format!("{title}\n  cause: {}\n  fix:   {}", finding.cause, finding.fix)
        }))
    }
}

impl Text for Change {
    fn text(&self) -> String {
        let subject = match &self.subject {
            Subject::Port { device, port } => format!("{device} port {port}"),
            Subject::Interface { interface } => interface.clone(),
        };
        let index = or(self.index.map(|index| format!("[{index}]")), "");
        let [old, new] = [&self.old, &self.new].map(|value| or(value.as_ref(), "absent"));
        format!("{}  {subject}: {}{index} {old} -> {new}", self.time, self.what)
    }
}

fn group_name(address: IpAddr, exact: bool) -> String {
    match address {
        IpAddr::V4(Ipv4Addr::BROADCAST) => "broadcast".to_owned(),
        _ if exact => address.to_string(),
        _ => format!("{address} (probably)"),
    }
}

/// Names and their values, a line each.
fn fields(rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let rows = Vec::from_iter(rows);
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    lines(rows.iter().map(|(name, value)| format!("{name:width$}  {value}")))
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}

fn or(value: Option<impl Display>, otherwise: &str) -> String {
    value.map_or_else(|| otherwise.to_owned(), |value| value.to_string())
}

fn yes_or_no(yes: bool) -> &'static str {
    if yes { "yes" } else { "no" }
}
