//! Keeps `docs/symbols.md` current: the exported symbols, and what refers to each.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::suite;

const PREAMBLE: &str = "\
# Symbols

Everything that `libibverbs.so.1` and `librdmacm.so.1` export. This page is generated from
`tests/abi/*.symbols` and from the references in the objects of the
[conformance suite](conformance.md):

```sh
UPDATE=1 cargo test -p ibvrs-tests --features lab --test conformance symbols
```

A version `1.N` is `IBVERBS_1.N` or `RDMACM_1.N`, and a whole number is `IBVERBS_PRIVATE_N`.

| state | meaning |
|---|---|
| implemented | works wherever the device has the feature |
| unsupported | belongs to a feature that no natively driven device has, and always answers EOPNOTSUPP |
| placeholder | lets vendors' libraries load, and does no work |

\"Tested by\" names topics of the suite; \"fixture\" is the code that its cases share. Where no device
of the lab has a feature, its case gets only as far as the verb that creates the object.
";

/// The symbols that an object imports, or looks up through `fixture/newer.h`.
fn references(object: &Path) -> Vec<String> {
    let output = Command::new("nm").arg("--portability").arg(object).output().expect("nm");
    assert!(output.status.success(), "nm {}", object.display());
    let name = |line: &str| {
        let (name, rest) = line.split_once(' ')?;
        match name.split_once("looked_up_") {
            Some((_, local)) => local.split('.').next().map(str::to_owned),
            None => rest.starts_with('U').then(|| name.to_owned()),
        }
    };
    String::from_utf8_lossy(&output.stdout).lines().filter_map(name).collect()
}

/// For each symbol, the parts of the suite that refer to it.
fn users() -> BTreeMap<String, BTreeSet<String>> {
    let binary = suite::binary();
    let mut users = BTreeMap::<_, BTreeSet<_>>::new();
    for folder in ["cases", "fixture"] {
        for entry in fs::read_dir(suite::source(folder)).expect("the suite's sources") {
            let file = entry.expect("a folder entry").file_name();
            let Some(topic) = file.to_str().and_then(|name| name.strip_suffix(".c")) else {
                continue;
            };
            let user = if folder == "cases" { topic } else { folder };
            for symbol in references(&binary.with_file_name(format!("{folder}/{topic}.o"))) {
                users.entry(symbol).or_default().insert(user.to_owned());
            }
        }
    }
    users
}

/// The section of the page for one library.
fn section(library: &str, users: &BTreeMap<String, BTreeSet<String>>) -> String {
    let list = fs::read_to_string(suite::source(&format!("../abi/{library}.symbols")));
    let list = list.expect("the list");
    let lacking = fs::read_to_string(suite::source("../../ffi/verbs/src/entry/lacking.rs"))
        .expect("the verbs that always refuse");
    let mut page = format!("\n## {library}.so.1\n\n");
    page += "| symbol | version | state | tested by |\n|---|---|---|---|\n";
    for line in list.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let words: Vec<_> = line.split_whitespace().collect();
        let (name, versions) = (words[0], words[1].replace(',', ", "));
        let placeholder = words.get(2).is_some_and(|kind| kind.starts_with("placeholder"));
        let tested_by = match users.get(name) {
            Some(topics) => Vec::from_iter(topics.iter().map(String::as_str)).join(", "),
            None if versions.starts_with("1.") => panic!("no case refers to {name}"),
            None if placeholder => "`tests/abi`".to_owned(),
            None => "`tests/abi`, for its presence alone".to_owned(),
        };
        let state = match placeholder {
            true => "placeholder",
            false if lacking.split([' ', '\n', '(', ';']).any(|word| word == name) => "unsupported",
            false => "implemented",
        };
        writeln!(page, "| `{name}` | {versions} | {state} | {tested_by} |").expect("a string");
    }
    page
}

#[test]
fn the_page_is_current_and_no_public_symbol_is_left_out() {
    let users = users();
    let page = [PREAMBLE, &section("librdmacm", &users), &section("libibverbs", &users)].concat();
    let path = suite::source("../../docs/symbols.md");
    if env::var_os("UPDATE").is_some() {
        fs::write(&path, &page).expect("writing the page");
    }
    let written = fs::read_to_string(path).expect("the page");
    pretty_assertions::assert_eq!(written, page, "docs/symbols.md says how to renew it");
}
