//! Providers are found and hosted the way that distributions, vendors and users install them.

use rstest::rstest;

use super::machine::{ADAPTERS, on_machine};

const ALL: &str = "bnxt_re0 efa_0 hns_0 irdma0 mlx4_0 mlx5_0";

fn with_all_adapters(script: &str) -> super::machine::Printed {
    on_machine(&ADAPTERS.map(|adapter| adapter.0), script)
}

/// Its folders are known only to its libibverbs, as with Spack, conda or an environment module.
#[rstest]
fn a_prefix_on_the_search_path(#[values(53, 56, 57, 59, 63, 64, 65)] number: u32) {
    let script =
        format!("mount -t tmpfs none $lib/libibverbs; LD_LIBRARY_PATH=$r{number}/lib list");
    with_all_adapters(&script).is(ALL);
}

#[test]
fn a_prefix_in_the_programs_run_path() {
    let script = "mount -t tmpfs none $lib/libibverbs
                  ibv_devices() { command $r63/bin/ibv_devices; }
                  LD_PRELOAD=$ours/libibverbs.so.1 names";
    with_all_adapters(script).is(ALL);
}

#[rstest]
#[case::the_distribution("")]
#[case::aws(
    "own $lib
     for file in $lib/lib{ibverbs,efa,mlx4,mlx5}.so.1.*; do
         mv $file ${file%.*}.amzn0; ln -s ${file%.*}.amzn0 $file
     done"
)]
#[case::nvidia("own /usr/bin; touch /usr/bin/ofed_info")]
#[case::broadcom(
    "own $lib; mount -t tmpfs none /usr/local; mkdir /usr/local/lib
     cp $lib/libibverbs/libbnxt_re-rdmav34.so /usr/local/lib
     mv $lib/libibverbs/libbnxt_re-rdmav34.so{,.inbox}
     export LD_LIBRARY_PATH=/usr/local/lib"
)]
#[case::amds_among_the_others(
    "own $lib; cp $lib/libibverbs/libsiw-rdmav34.so $lib/libionic.so.1.1.54.0-187
     ln -s ../libionic.so.1.1.54.0-187 $lib/libibverbs/libionic-rdmav34.so"
)]
#[case::a_build_number(
    "own $lib; mv $lib/libibverbs/libirdma-rdmav34.so $lib/libirdma.so.1.1.44.0-187
     ln -s ../libirdma.so.1.1.44.0-187 $lib/libibverbs/libirdma-rdmav34.so"
)]
#[case::configured_under_usr_local(
    "mount -t tmpfs none /usr/local; mkdir /usr/local/etc; cp -r /etc/libibverbs.d /usr/local/etc
     mount -t tmpfs none /etc/libibverbs.d"
)]
#[case::a_leftover_of_a_newer_abi(
    "own $lib; cp $r63/lib/libibverbs/libirdma-rdmav59.so $lib/libibverbs/libbnxt_re-rdmav59.so"
)]
#[case::a_broken_file_before_a_good_one(
    "own $lib; mv $lib/libibverbs/libirdma-rdmav34.so .
     touch $lib/libibverbs/libirdma-rdmav34.so; export LD_LIBRARY_PATH=$PWD"
)]
fn every_adapter_is_listed(#[case] installation: &str) {
    with_all_adapters(&format!("{installation}\nlist")).is(ALL);
}

/// From ABI 57 on, a provider's own table leaves one row.
#[rstest]
fn providers_without_their_libibverbs(#[values(57, 59, 63, 64, 65)] number: u32) {
    let script = format!(
        "cp -L $r{number}/lib/libibverbs/* .
         RDMAV_DRIVERS=$(printf '%s:' $PWD/lib{{bnxt_re,efa,hns,irdma,mlx4,mlx5}}) list"
    );
    with_all_adapters(&format!("mount -t tmpfs none /etc/libibverbs.d; {script}")).is(ALL);
}

/// rdma-core says this unasked too. It is what a vendor's kernel driver does to the distribution's
/// provider.
#[test]
fn a_kernel_driver_that_the_provider_does_not_know_is_named() {
    on_machine(&["bnxt_re0"], "echo 8 >sys/class/infiniband_verbs/uverbs0/abi_version; list")
        .is_explained("", &["bnxt_re0", "the kernel has 8"]);
}

#[test]
fn shm0_stays_off_in_a_container_that_lacks_its_adapter() {
    // Only the node shows, since the real sysfs is read.
    let script = "unset SYSFS_PATH; mount -t tmpfs none /sys/class
                  ibvrs run printenv IBVRS_SHM; touch /dev/infiniband/rdma_cm
                  ibvrs run printenv IBVRS_SHM; touch /dev/infiniband/uverbs3
                  ibvrs run printenv IBVRS_SHM; ibvrs run --shm printenv IBVRS_SHM
                  (ibvrs doctor 2>&1 || true) | grep -c '^error.*uverbs3'";
    on_machine(&[], script).is_explained("1\n1\n0\n1\n1", &["uverbs3", "shm0 stays off"]);
}
