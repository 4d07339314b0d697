//! What we cannot host, `ibvrs run` leaves to the system's libibverbs.

use rstest::rstest;

use super::machine::on_machine;

const FALLS_BACK: &str = "ibvrs: running on the system's libibverbs";

/// Debian's mlx5 provider under a name that has us refuse it.
const REFUSED: &str = "own $lib; cp $lib/libmlx5.so.1 $lib/libmlx5.so.1.99.99.0
                       ln -sf ../libmlx5.so.1.99.99.0 $lib/libibverbs/libmlx5-rdmav34.so";

#[test]
fn a_provider_that_is_hosted_keeps_the_program_on_ours() {
    let script = "names ibvrs run; ibvrs run printenv LD_PRELOAD | grep -c ibvrs";
    on_machine(&["mlx5_0"], script).is("mlx5_0\n1");
}

#[rstest]
#[case::plainly("ibvrs run")]
#[case::without_shm0("env IBVRS_SHM=1 IBVRS_LOG=off ibvrs run --no-shm")]
#[case::with_sigchld_ignored("env --ignore-signal=CHLD ibvrs run")]
#[case::where_ours_is_the_default("on_ours ibvrs run")]
fn a_refused_device_is_left_to_rdma_core(#[case] command: &str) {
    on_machine(&["efa_0", "mlx5_0"], &format!("{REFUSED}; names {command}"))
        .is_explained("efa_0 mlx5_0", &[FALLS_BACK, "mlx5_0", "99"]);
}

#[rstest]
#[case("ibvrs run --explain", "--explain")]
#[case("ibvrs run --shm", "--shm")]
#[case("IBVRS_SHM=1 ibvrs run", "IBVRS_SHM=1")]
#[case("IBVRS_LOG=trace ibvrs run", "IBVRS_LOG")]
fn what_only_ours_gives_makes_it_an_error(#[case] command: &str, #[case] demand: &str) {
    let script = format!("{REFUSED}; {command} echo ran 2>said || echo $?; tail -1 said >&2");
    on_machine(&["mlx5_0"], &script).is_explained("125", &[demand, "needs our", "mlx5_0"]);
}

#[test]
fn native_providers_alone_need_no_c_provider_and_refuse_none() {
    let script = format!("{REFUSED}; IBVRS_PROVIDERS=native names ibvrs run --shm");
    on_machine(&["mlx5_0"], &script).is("mlx5_0 shm0");
}

#[test]
fn a_future_libmlx5_loads_on_ours() {
    let script = "$sources/unknown.sh 66; LD_LIBRARY_PATH=$PWD/new ibvrs run new/linked";
    on_machine(&[], script).is("shm0");
}

#[rstest]
#[case::a_new_function("66 ibv_cmd_novel", "ibv_cmd_novel")]
#[case::a_far_future("99", "IBVERBS_PRIVATE_99")]
fn one_that_does_not_is_left_to_its_own_libibverbs(#[case] arguments: &str, #[case] lack: &str) {
    let run = |script: &str| {
        let upgrade = format!("$sources/unknown.sh {arguments}; export LD_LIBRARY_PATH=$PWD/new");
        on_machine(&[], &format!("{upgrade}; {script}"))
    };
    run("names ibvrs run; ibvrs run new/linked").is_explained("shm0\nnew0", &[FALLS_BACK, lack]);
    run("ibvrs run --no-shm sh -c new/linked").is_explained("new0", &[FALLS_BACK, lack]);
    run("ibvrs run --shm new/linked || echo $?").is_explained("125", &["--shm", lack]);
}
