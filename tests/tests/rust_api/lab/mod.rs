//! What needs a real kernel, and the examples. The tests of the other modules run on rxe from here.

#[allow(unsafe_code)]
mod adapters;
mod cm;
mod from_c;
mod kv_cache;
mod port_views;

use std::env;
use std::path::Path;

use ibvrs_tests::{CHECKOUT, EXAMPLES, FakeHca, Guest, Kernel, examples, shell};
use libibverbs_rs::*;
use rstest::rstest;

use crate::rig::*;

static GUEST: Guest = Guest::new(Kernel::Linux6_12);

fn run_examples(folder: &Path, environment: &str, device: &str) {
    for name in EXAMPLES {
        let source = format!("{CHECKOUT}/examples/{name}.rs");
        assert!(std::fs::read_to_string(source).unwrap().contains("\n#![forbid(unsafe_code)]\n"));
        let report = shell(&format!("{environment} timeout 60 '{}'", folder.join(name).display()));
        assert!(report.contains(device), "{name}: {report}");
    }
}

#[test]
fn the_examples_run_on_shm0() {
    let fabric = shm::Fabric::private().unwrap();
    let environment = format!("IBVRS_FABRIC='{}'", fabric.path().display());
    run_examples(&examples(), &environment, "shm0");
}

#[test]
fn the_examples_run_on_rxe() {
    let folder = examples();
    GUEST.run(|| run_examples(&folder, "", "rxe0"));
}

/// `hosted` reaches rxe0 through Debian's libibverbs, as any adapter is reached.
#[rstest]
fn the_other_tests_pass_on_rxe(#[values("native", "hosted")] providers: &str) {
    GUEST.run(|| {
        let report = shell(&format!(
            "IBVRS_PROVIDERS={providers} {DEVICE_VARIABLE}=rxe0 timeout 300 '{}' \
             --skip shm:: --skip lab:: --skip outside::",
            env::current_exe().unwrap().display()
        ));
        assert!(report.contains("test owned::a_request_allocates_nothing ... ok"), "{report}");
    });
}

#[test]
fn the_default_gid_is_the_interfaces_ipv4_address() {
    GUEST.run(|| {
        let end = End::<Rc>::new(&Discovery::new().shm(true).open().unwrap());
        assert_eq!(
            end.qp.endpoint().gid().to_string(),
            format!("::ffff:{}", ibvrs_tests::RXE_ADDRESS)
        );
    });
}

/// fakehca completes no receive.
#[test]
fn a_scope_ends_once_a_removed_adapter_is_gone() {
    let fakehca = FakeHca::build();
    GUEST.run(|| {
        fakehca.load("");
        let mut end = End::<Rc>::new(&Discovery::new().open_named("fake0").unwrap());
        let (mut inbox, mut removal) = (end.pd.allocate(8).unwrap(), None);
        end.qp.receive(0, end.take()).unwrap();
        let lend = end.cq.scope(|scope| {
            scope.receive(&mut end.qp, 0, inbox.slice_mut(..))?;
            removal = Some(std::thread::spawn(|| shell("rmmod fakehca")));
            Ok(())
        });
        assert!(
            lend.is_err()
                && end.cq.poll().is_err()
                && !std::path::Path::new("/sys/class/infiniband/fake0").exists()
        );
        removal.unwrap().join().unwrap();

        let pool = end.pool.clone();
        drop(end);
        assert_eq!(pool.available(), BUFFERS);
    });
}
