//! The checked-in lists of exports, `libibverbs.symbols` and `librdmacm.symbols`.

use std::collections::BTreeSet;

use crate::elf::Symbol;

/// The private ABIs that are defined ahead of their releases, and that the list leaves implied.
const FUTURE: std::ops::RangeInclusive<u32> = 66..=71;

/// Each version of each name in libibverbs's list.
#[must_use]
pub fn listed() -> BTreeSet<Symbol> {
    let mut symbols = BTreeSet::new();
    for line in entries(include_str!("../libibverbs.symbols")) {
        let (name, versions, data) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, versions] => (name, versions, false),
            [name, versions, "variable"] => (name, versions, true),
            _ => panic!("libibverbs.symbols has a malformed line: {line}"),
        };
        for (index, short) in versions.split(',').enumerate() {
            let version = match short.parse::<u32>() {
                Ok(number) => format!("IBVERBS_PRIVATE_{number}"),
                Err(_) if short.contains('.') => format!("IBVERBS_{short}"),
                Err(_) => short.to_owned(),
            };
            symbols.insert(Symbol { version, name: name.to_owned(), default: index == 0, data });
        }
    }
    let future = Vec::from_iter(FUTURE.flat_map(|abi| in_future(&symbols, abi)));
    symbols.extend(future);
    symbols
}

/// What the version of a release to come has: the names of the newest, and its own registration.
fn in_future(symbols: &BTreeSet<Symbol>, abi: u32) -> impl Iterator<Item = Symbol> {
    symbols.iter().filter(|symbol| symbol.version == "IBVERBS_PRIVATE_65").map(move |symbol| {
        let name = symbol.name.replace("driver_65", &format!("driver_{abi}"));
        let (version, default) = (format!("IBVERBS_PRIVATE_{abi}"), name != symbol.name);
        Symbol { version, name, default, data: symbol.data }
    })
}

/// Each function in librdmacm's list.
#[must_use]
pub fn listed_for_librdmacm() -> BTreeSet<Symbol> {
    let symbol = |line: &str| {
        let [name, number] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("librdmacm.symbols has a malformed line: {line}");
        };
        Symbol {
            version: format!("RDMACM_{number}"),
            name: name.into(),
            default: true,
            data: false,
        }
    };
    entries(include_str!("../librdmacm.symbols")).map(symbol).collect()
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}
