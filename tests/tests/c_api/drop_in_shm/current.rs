//! conda-forge's UCX and libfabric, which are years newer than Debian 12's, with nothing set for them.

use std::path::{Path, PathBuf};

use ibvrs_tests::{
    CHECKOUT, OrdinaryUser, Release, free_port, serve_and_connect, shell, take_the_cores,
};
use rstest::rstest;

use super::cluster::across_namespaces;

/// Copies packages to where the user can read them, and returns the folder of their programs.
pub fn install(user: &OrdinaryUser, packages: &[&str]) -> PathBuf {
    for package in packages {
        let (from, to) = (Release::package(package), user.home().join("conda"));
        shell(&format!("mkdir -p '{1}'; cp -r '{0}'/* '{1}'", from.display(), to.display()));
    }
    user.home().join("conda/bin")
}

#[rstest]
#[case::fenced_puts("infiniband", "rc", "ucp_put_bw")]
#[case::fenced_puts_on_ethernet("ethernet", "rc", "ucp_put_bw")]
#[case::datagrams_on_ethernet("ethernet", "ud", "tag_bw -s 65536")]
fn ucx(#[case] link_layer: &str, #[case] transports: &str, #[case] test: &str) {
    let (user, port) = (OrdinaryUser::new(), free_port());
    let tool = install(&user, &["ucx"]).join("ucx_perftest");
    let [server, client] = ["server", "client"].map(|host| {
        let options = format!("--host {host} --link-layer {link_layer} --require-traffic --check");
        let tool = user.ibvrs_run_with(&options, &tool).env("UCX_TLS", transports);
        tool.options(&format!("-t {test} -n 500 -w 10 -f -v -p {port}"))
    });
    let (_, report) = serve_and_connect(&server, port, &client.arg("server.localhost"));
    assert!(
        report.lines().any(|row| row.trim_start().starts_with("500,")) && !report.contains("UCX  "),
        "{report}"
    );
}

#[rstest]
fn libfabric_between_namespaces(#[values("infiniband", "ethernet")] link_layer: &str) {
    let user = OrdinaryUser::new();
    // The package has no programs, and Debian's run on it.
    let libraries = install(&user, &["libfabric1"]).with_file_name("lib");
    let on_it = format!("env LD_LIBRARY_PATH=$LD_LIBRARY_PATH:{}", libraries.display());
    let server = format!("{on_it} fi_pingpong -p verbs -e msg -c -I 20");
    let client = format!(
        "{on_it} fi_info --version && {on_it} fi_info -p verbs -t FI_EP_MSG -v && {server} 192.0.2.2"
    );
    let pair = across_namespaces(
        &user,
        &format!("--link-layer {link_layer} --require-traffic"),
        [&server, &client],
    );
    let _cores = take_the_cores();
    let report = pair.run();
    assert!(report.contains("libfabric: 2."), "{report}");
    assert!(
        report.contains("src_addr: fi_sockaddr_in://192.0.2.1") && !report.contains("127.0.0.1"),
        "{report}"
    );
}

#[test]
fn the_failover_example_goes_on_over_the_other_rail() {
    let user = OrdinaryUser::new();
    let path = format!(
        "{}:{}:/usr/bin:/bin",
        install(&user, &["ucx", "libstdcxx"]).display(),
        user.home().display()
    );
    let example = user.ibvrs_run(user.install(&Path::new(CHECKOUT).join("examples/failover.sh")));
    let _cores = take_the_cores();
    let report = example.env("PATH", path).limit_seconds(120).run();
    assert!(report.contains("goes on over shm1") && report.contains("shm0 is healed"), "{report}");
}
