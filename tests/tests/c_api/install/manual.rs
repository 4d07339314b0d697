//! The manual pages, as `man` shows them.

use std::collections::BTreeSet;
use std::fs;

use ibvrs_tests::{CHECKOUT, shell};

use super::built;

/// What a call that reads an environment variable starts with.
const READERS: [&str; 4] = ["env::var(", "var_os(", "env_flag(", "secure_env("];

/// The text of the pages whose paths in the build folder match `pattern`.
fn text_of(pattern: &str) -> String {
    let folder = built();
    shell(&format!("cd '{}'; LC_ALL=C.UTF-8 man --local-file {pattern}", folder.display()))
}

/// The contents of the project's files that match git's `patterns`.
fn files(patterns: &str) -> Vec<String> {
    let names = shell(&format!("git -C '{CHECKOUT}' ls-files -- {patterns}"));
    names.lines().map(|name| fs::read_to_string(format!("{CHECKOUT}/{name}")).unwrap()).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

fn is_upper_case(word: &&str) -> bool {
    word.starts_with(|it: char| it.is_ascii_uppercase()) && **word == word.to_ascii_uppercase()
}

#[test]
fn every_page_has_a_summary_and_gives_no_warning() {
    let warnings = shell(&format!(
        "cd '{}'
         for page in share/*/*.1 man7/*; do
             lexgrog $page >&2
             LC_ALL=C.UTF-8 MANWIDTH=80 man --warnings --local-file $page 2>&1 >/dev/null | sed \"s|^|$page: |\"
         done",
        built().display()
    ));
    assert_eq!(warnings, "");
}

#[test]
fn a_command_has_a_page_with_its_options_unless_it_is_hidden() {
    let page = text_of("share/ibvrs/ibvrs-fault-request.1");
    assert!(page.contains("--status") && page.contains("rnr-retry-exc"), "{page}");
    let all = text_of("share/*/*.1");
    assert!(!all.contains("demo-child") && !all.contains("-generate"), "{all}");
}

#[test]
fn every_variable_that_the_source_reads_is_on_a_page() {
    let sources = files("'*.rs' ':!tests' ':!*/tests/*' ':!*build.rs' ':!ffi/link' ':!examples'");
    let statements = || sources.iter().flat_map(|source| source.split([';', '{', '}']));
    let constant = |name: &str| {
        let start = format!("const {name}: &str = \"");
        Vec::from_iter(statements().filter_map(|it| it.split_once(&start)?.1.strip_suffix('"')))
    };
    let mut variables = BTreeSet::new();
    for statement in statements().filter(|it| READERS.iter().any(|reader| it.contains(reader))) {
        let code = statement.lines().filter(|line| !line.trim_start().starts_with("//"));
        for (index, part) in code.flat_map(|line| line.split('"').enumerate()) {
            match index % 2 {
                0 => variables.extend(words(part).filter(is_upper_case).flat_map(constant)),
                _ => variables.extend(Some(part).filter(is_upper_case)),
            }
        }
    }
    // One is read by a literal, one by a constant, and one from a list.
    for known in ["IBVRS_LOG", "IBVRS_PROVIDER_RELEASE", "ASAN_OPTIONS"] {
        assert!(variables.contains(known), "the search has missed {known}: {variables:?}");
    }
    let manual = text_of("man7/* share/*/*.1");
    let named = BTreeSet::from_iter(words(&manual));
    assert_eq!(Vec::from_iter(variables.difference(&named)), [""; 0].each_ref());
}

#[test]
fn every_difference_that_the_docs_list_is_on_a_page() {
    let squeezed = |text: &str| String::from_iter(words(text));
    let manual = squeezed(&text_of("man7/*"));
    let docs = files("docs/{adapters,compatibility,rdmacm,rsockets,shm0}.md");
    for page in &docs {
        let heads_differences = |section: &&str| {
            section.lines().next().is_some_and(|heading| heading.contains("ifferences"))
        };
        let section = page.split("\n#").find(heads_differences).expect("a list of differences");
        // A page words links in its own way.
        let parts = section.lines().skip(1).flat_map(|line| line.split(['|', '[', ']']));
        for part in parts.filter(|part| !part.starts_with('(')) {
            assert!(manual.contains(&squeezed(part)), "no page says: {part}");
        }
    }
}
