//! The checked-in lists of exports, `libibverbs.symbols` and `librdmacm.symbols`.

use std::collections::{BTreeMap, BTreeSet};

use crate::elf::Symbol;

/// What is behind a name. The list's own header explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Function,
    Variable,
    PlaceholderErrno,
    PlaceholderMinusOne,
    PlaceholderNull,
    PlaceholderVoid,
}

/// Each version of each name in libibverbs's list.
#[must_use]
pub fn listed() -> BTreeMap<Symbol, Kind> {
    let mut symbols = BTreeMap::new();
    for line in entries(include_str!("../libibverbs.symbols")) {
        let words: Vec<_> = line.split_whitespace().collect();
        let kind = match words[..] {
            [_, _] => Kind::Function,
            [_, _, "variable"] => Kind::Variable,
            [_, _, "placeholder-errno"] => Kind::PlaceholderErrno,
            [_, _, "placeholder-minus-one"] => Kind::PlaceholderMinusOne,
            [_, _, "placeholder-null"] => Kind::PlaceholderNull,
            [_, _, "placeholder-void"] => Kind::PlaceholderVoid,
            _ => panic!("libibverbs.symbols has a malformed line: {line}"),
        };
        for (index, number) in words[1].split(',').enumerate() {
            let family = if number.contains('.') { "IBVERBS" } else { "IBVERBS_PRIVATE" };
            let symbol = Symbol {
                version: format!("{family}_{number}"),
                name: words[0].to_owned(),
                default: index == 0,
                data: kind == Kind::Variable,
            };
            symbols.insert(symbol, kind);
        }
    }
    symbols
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
