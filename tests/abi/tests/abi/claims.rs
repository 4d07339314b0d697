//! The comments of `abi/` that promise a layout. Code casts and copies on the strength of them.

use std::path::Path;

use ibvrs_abi_tests::compare::Verdict;
use ibvrs_abi_tests::headers::testimony;
use ibvrs_abi_tests::ours::{Abi, Field, Record};

/// Where a struct of the same layout has another name for a field: that struct, ours, and theirs.
const RENAMED: [(&str, &str, &str); 4] = [
    ("ib_uverbs_gid_entry", "ndev_ifindex", "netdev_ifindex"),
    ("ib_uverbs_post_srq_recv", "qp_handle", "srq_handle"),
    ("ib_uverbs_wc", "imm_data", "ex.imm_data"),
    ("siw_sge", "addr", "laddr"),
];

/// The names in backquotes in the sentence of `doc` that holds `phrase`.
fn named(doc: &'static str, phrase: &str) -> impl Iterator<Item = &'static str> {
    let sentence = doc.split(". ").find(|sentence| sentence.contains(phrase));
    sentence.unwrap_or_default().split('`').skip(1).step_by(2)
}

/// An `Abi` of just these records.
fn only(records: Vec<Record>) -> Abi {
    assert!(!records.is_empty(), "no comment makes this claim any more");
    Abi { records, constants: Vec::new(), ..Abi::measure() }
}

#[test]
fn also_the_layout_of() {
    let mut twins = Vec::new();
    for record in Abi::measure().records {
        for name in named(record.doc, "Also the layout of").chain(named(record.doc, "is the same"))
        {
            let c_type = format!("struct {name}").leak();
            let mut twin = Record { module: "ibvrs_abi::kernel", name, c_type, ..record.clone() };
            for field in &mut twin.fields {
                let renamed = RENAMED.iter().find(|entry| (entry.0, entry.1) == (name, field.name));
                field.designator = renamed.map_or(field.designator, |entry| entry.2);
            }
            twins.push(twin);
        }
    }
    let abi = only(twins);
    let verdict = Verdict::reach(&abi, &testimony(&abi, Path::new("/")));
    verdict.assert_consistent();
    assert_eq!(verdict.unknown, [""; 0], "a field of another name belongs in RENAMED");
}

#[test]
fn shares_its_place_with() {
    let mut records = Abi::measure().records;
    for record in &mut records {
        let aliases = record.fields.iter().flat_map(|field| {
            named(field.doc, "Shares its place with").map(|name| Field {
                name,
                designator: name,
                ..field.clone()
            })
        });
        record.fields = aliases.collect();
    }
    records.retain(|record| !record.fields.is_empty());
    let abi = only(records);

    let places = testimony(&abi, Path::new("/")).places;
    for Record { name, fields, .. } in &abi.records {
        for alias in fields {
            let theirs = places.get(&(name, alias.name));
            let inside = theirs.is_some_and(|theirs| {
                theirs.offset == alias.place.offset && theirs.size <= alias.place.size
            });
            assert!(inside, "{name}.{} is at {theirs:?}, not in {:?}", alias.name, alias.place);
        }
    }
}

#[test]
fn begins_with_the_fields_of() {
    let mut abi = Abi::measure();
    let claims: Vec<_> = (abi.records.iter())
        .flat_map(|r| named(r.doc, "Begins with the fields of").map(|base| (r.name, base)))
        .collect();
    assert!(!claims.is_empty(), "no comment makes this claim any more");

    let mut layout = |name| -> Vec<_> {
        abi.record(name).fields.iter().map(|field| (field.name, field.place)).collect()
    };
    for (extended, base) in claims {
        assert!(layout(extended).starts_with(&layout(base)), "{extended} and {base} differ");
    }
}
