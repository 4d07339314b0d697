//! Keeps `docs/symbols.md` current: the exported symbols, and what refers to each.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use ibvrs_abi::private::RELEASES;
use ibvrs_abi_tests::elf::{SharedObject, Symbol};
use ibvrs_tests::{Library, Release};

use super::suite;

const PREAMBLE: &str = "\
# Symbols

This page lists everything that `libibverbs.so.1` and `librdmacm.so.1` export. It is generated from
the built libraries, whose exports come from `ffi/verbs/src/verbs.rs` and `ffi/rdmacm/src/exports.rs`.
The other columns come from the tests and from what the C providers import. To write it again, run:

```sh
UPDATE=1 cargo test -p ibvrs-tests --features lab --test c_api conformance::symbols
```

A version `1.N` is `IBVERBS_1.N` or `RDMACM_1.N`, and a whole number is `IBVERBS_PRIVATE_N`.

\"Tested by\" names topics of the suite; \"fixture\" is the code that its cases share. Where no device
of the lab has a feature, its case gets only as far as the verb that creates the object.
";

const PRIVATE_PREAMBLE: &str = "
## The private ABI of libibverbs.so.1

C providers call these. The imports are those of rdma-core 44, 53, 56, 57, 59, 63, 64 and 65.

| column | meaning |
|---|---|
| adapters | which of mlx5 and efa import it. Neither has been run on an adapter. |
| lab | which of the C providers that [the lab runs](testing.md) on our library import it |
| differential | *compared*: `tests/differential` gives it and rdma-core's the same arguments and replies, in each of those releases that has it. *checked*: none of them is built with it, so it runs only against a pretend kernel. |
| tested by | the topics of the conformance suite that call it |

| symbol | version | adapters | lab | differential | tested by |
|---|---|---|---|---|---|
";

/// For each symbol, the names of some things that use it.
type Users = BTreeMap<String, BTreeSet<String>>;

fn cell(users: &Users, symbol: &str) -> String {
    Vec::from_iter(users.get(symbol).into_iter().flatten().map(String::as_str)).join(", ")
}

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
fn users() -> Users {
    let binary = suite::binary();
    let mut users = Users::new();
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

/// For each symbol, those of `providers` that import it in any release.
fn importers(providers: &[&str]) -> Users {
    let mut users = Users::new();
    for release in [44, 53, 56, 57, 59, 63, 64, 65].map(Release::new) {
        for &provider in providers {
            for (symbol, _) in SharedObject::read(&release.provider(provider)).imports {
                users.entry(symbol).or_default().insert(provider.to_owned());
            }
        }
    }
    users
}

/// For each word in the differential test's program, what the test does with a symbol of that name.
fn differential() -> Users {
    let mut users = Users::new();
    for folder in ["cases", "pretend"] {
        let files = fs::read_dir(suite::source("../differential").join(folder));
        for entry in files.expect("the program's sources") {
            let file = entry.expect("a folder entry").path();
            let role = if file.ends_with("heap.c") { "checked" } else { "compared" };
            let text = fs::read_to_string(file).expect("a source file");
            for word in text.split(|c: char| c != '_' && !c.is_alphanumeric()) {
                users.entry(word.to_owned()).or_default().insert(role.to_owned());
            }
        }
    }
    users
}

fn exports(library: &str) -> BTreeSet<Symbol> {
    let folder = Library::Ours.folder().expect("our libraries have a folder");
    SharedObject::read(&folder.join(format!("{library}.so.1"))).exports
}

fn public_section(library: &str, users: &Users) -> String {
    let with_minor = |symbol: Symbol| {
        Some((symbol.version.split_once("_1.")?.1.parse::<u32>().ok()?, symbol.name))
    };
    let mut page = format!("\n## {library}.so.1\n\n");
    page += "| symbol | version | tested by |\n|---|---|---|\n";
    for (minor, name) in BTreeSet::from_iter(exports(library).into_iter().filter_map(with_minor)) {
        assert!(users.contains_key(&name), "no case refers to {name}");
        writeln!(page, "| `{name}` | 1.{minor} | {} |", cell(users, &name)).expect("a string");
    }
    page
}

/// Each private export, with the numbers of the released ABIs that have it, the newest first.
fn private_exports() -> BTreeMap<String, Vec<String>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for Symbol { name, version, .. } in exports("libibverbs").into_iter().rev() {
        let abi = version.strip_prefix("IBVERBS_PRIVATE_").and_then(|abi| abi.parse().ok());
        if let Some(abi) = abi.filter(|&abi: &u32| RELEASES.iter().any(|row| row.abi == abi)) {
            found.entry(name).or_default().push(abi.to_string());
        }
    }
    found
}

fn private_section(users: &Users) -> String {
    let (adapters, lab) = (importers(&["mlx5", "efa"]), importers(&["rxe", "siw", "ipathverbs"]));
    let differential = differential();
    let mut page = PRIVATE_PREAMBLE.to_owned();
    for (name, versions) in private_exports() {
        let versions = versions.join(", ");
        // The program appends the release's number to `verbs_register_driver_`.
        let compared = cell(&differential, name.trim_end_matches(char::is_numeric));
        let [adapters, lab, topics] = [&adapters, &lab, users].map(|users| cell(users, &name));
        assert!(!compared.is_empty() || !topics.is_empty(), "no test refers to {name}");
        writeln!(page, "| `{name}` | {versions} | {adapters} | {lab} | {compared} | {topics} |")
            .expect("a string");
    }
    page + "\nTwo more exports have the version `IBVRS_PRIVATE`. `ibvrs_provider_of` tells `ibvrs devices` what drives a\n\
            device, and `ibvrs_efadv` finds the function behind each of our `libefa.so.1`.\n\
            The private versions 66 to 71 have the names of 65, for [releases to come](adapters.md#releases-to-come).\n"
}

#[test]
fn the_page_is_current_and_no_symbol_is_left_out() {
    let users = users();
    let [cm, verbs] = ["librdmacm", "libibverbs"].map(|library| public_section(library, &users));
    let page = [PREAMBLE, &cm, &verbs, &private_section(&users)].concat();
    let path = suite::source("../../docs/symbols.md");
    if env::var_os("UPDATE").is_some() {
        fs::write(&path, &page).expect("writing the page");
    }
    let written = fs::read_to_string(path).expect("the page");
    pretty_assertions::assert_eq!(written, page, "docs/symbols.md says how to renew it");
}
