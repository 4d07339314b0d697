//! Every struct, field and constant of `abi/`, against the C compiler.

use std::path::Path;

use ibvrs_abi_tests::compare::Verdict;
use ibvrs_abi_tests::headers::testimony;
use ibvrs_abi_tests::ours::Abi;

fn judge(abi: &Abi, root: &Path) -> Verdict {
    Verdict::reach(abi, &testimony(abi, root))
}

#[test]
fn every_item_is_declared_through_the_macros() {
    assert_eq!(Abi::measure().strays, [""; 0], "these escape the checks; see abi/src/macros.rs");
}

#[test]
fn what_the_hosts_headers_have_is_the_same() {
    judge(&Abi::measure(), Path::new("/")).assert_consistent();
}

#[cfg(feature = "lab")]
#[test]
fn forkys_headers_have_every_item_and_it_is_the_same() {
    let verdict = judge(&Abi::measure(), &ibvrs_abi_tests::forky_root());
    verdict.assert_consistent();
    // Forky's kernel headers are older than completion counters. The differential test holds those
    // numbers against the ones that rdma-core sends.
    let unknown = verdict.unknown.iter().filter(|name| !name.contains("_COMP_CNTR"));
    assert_eq!(Vec::from_iter(unknown), [""; 0]);
}

#[test]
fn each_kind_of_mistake_is_caught() {
    let mut abi = Abi::measure();
    abi.record("ibv_sge").shape.size += 8;
    abi.record("ibv_gid").shape.align = 1;
    abi.record("ibv_wc").fields[1].place.offset += 4;
    abi.record("verbs_context").fields.last_mut().unwrap().place.offset -= 8;
    abi.record("mminfo").fields[1].place.size = 8;
    abi.record("ibv_pd").fields[1].designator = "no_such_member";
    abi.constants.iter_mut().find(|constant| constant.name == "IBV_QPT_RC").unwrap().value += 1;

    let verdict = judge(&abi, Path::new("/"));
    let mut caught: Vec<_> = verdict.wrong.iter().filter_map(|w| w.split(':').next()).collect();
    caught.sort_unstable();
    let planted = [
        "IBV_QPT_RC",
        "ibv_gid",
        "ibv_sge",
        "ibv_wc.status",
        "mminfo.size",
        "verbs_context.context",
    ];
    assert_eq!(caught, planted);
    assert!(verdict.unknown.iter().any(|name| name == "ibv_pd.handle"));
}
