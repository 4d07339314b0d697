//! The table in `docs/rust.md` that leads from each C call to ours.

use ibvrs_tests::{CHECKOUT, shell};

/// The words in backquotes there.
fn names() -> Vec<String> {
    let page = std::fs::read_to_string(format!("{CHECKOUT}/docs/rust.md")).unwrap();
    page.split_once("\n## From C\n")
        .unwrap()
        .1
        .split('`')
        .skip(1)
        .step_by(2)
        .map(String::from)
        .collect()
}

#[test]
fn it_has_every_call_that_is_exported_or_inline() {
    let patterns = Vec::from_iter(
        names().into_iter().filter(|it| it.starts_with("ibv_") || it.starts_with("rdma_")),
    );
    let missing = shell(&format!(
        r#"{{ awk '$2 ~ /^1\./ {{ print $1 }}' '{CHECKOUT}'/tests/abi/*.symbols
             cat /usr/include/{{infiniband/verbs.h,rdma/rdma_verbs.h,rdma/rdma_cma.h}} | tr '\n' ' ' |
               grep -oP 'static inline [^({{;]*?\K\w+(?=\()'
           }} | grep -E '^(ibv|rdma)_' | while read -r call; do case $call in {}) echo -n .;; *) echo $call;; esac; done"#,
        patterns.join("|")
    ));
    assert!(missing.len() > 200 && missing.trim_matches(['.', '\n']).is_empty(), "{missing}");
}

#[test]
fn each_method_that_it_names_exists() {
    let sources = shell(&format!(
        "cd '{CHECKOUT}'; find libibverbs-rs/src cm-client/src -name '*.rs' -exec cat {{}} +"
    ));
    for (owner, method) in names().iter().filter_map(|name| name.split_once("::")) {
        let has = |before: &str, name: &str| {
            ["(", "<", " "].iter().any(|after| sources.contains(&format!("{before} {name}{after}")))
        };
        assert!(has("pub struct", owner) && has("fn", method), "{owner}::{method}");
    }
}
