//! A provider whose layouts cannot be confirmed is refused before any call into it, and aloud.

use rstest::rstest;

use super::machine::on_machine;

/// Makes `lib` a prefix that has one release's mlx5 provider under a name that claims a release,
/// and the libibverbs of a release.
const PREFIX: &str = "
    prefix() {
        local provider=$(find $1/lib/ -name 'libmlx5-rdmav*')
        mkdir -p lib/libibverbs; cp $provider lib/libmlx5.so.1.25.$2.0
        ln -s ../libmlx5.so.1.25.$2.0 lib/libibverbs/${provider##*/}
        cp $3/lib/libibverbs.so.1 lib/libibverbs.so.1.15.$2.0
        export RDMAV_DRIVERS=$PWD/lib/libibverbs/libmlx5
    }";

/// Nor does the distribution's provider take the device instead.
#[rstest]
#[case::a_later_table_than_all_names_say("$r63 59 $r63", "fits rdma-core 62 to 63, but the name")]
#[case::an_earlier_one("$r59 63 $r59", "fits rdma-core 59 to 61, but the name")]
#[case::a_later_table_than_its_libibverbs("$r63 59 $r59", "has the layouts of rdma-core 59 to 61")]
#[case::an_earlier_table_than_its_libibverbs("$r59 63 $r63", "the layouts of rdma-core 62 to 63")]
#[case::a_longer_qp_than_the_names_say("$r53 44 $r53", "fits rdma-core 49 to 53, but the name")]
#[case::a_release_that_is_too_new("$r65 66 $r65", "rdma-core 66")]
fn a_name_does_not_make_a_layout(#[case] arguments: &str, #[case] reason: &str) {
    on_machine(&["mlx5_0"], &format!("{PREFIX}; prefix {arguments}; list"))
        .is_explained("", &["mlx5_0 is not listed", reason, "IBVRS_PROVIDER_RELEASE"]);
}

#[rstest]
#[case::as_the_name_says("-DTABLE=44 -DADDED=0", "mlx5_0", "the provider was called")]
#[case::a_later_releases("-DTABLE=59 -DADDED=0", "", "of no known release")]
#[case::a_forks_table("-DTABLE=44 -DADDED=1", "", "of no known release")]
fn the_provider_is_called_only_if_its_table_is_right(
    #[case] options: &str,
    #[case] listed: &str,
    #[case] line: &str,
) {
    let script = format!(
        "cc -shared -fPIC -DRELEASE=44 {options} -o libforked.so.1.0.44.0 $sources/forked.c
         ln -s libforked.so.1.0.44.0 libforked-rdmav34.so; RDMAV_DRIVERS=$PWD/libforked list"
    );
    on_machine(&["mlx5_0"], &script).is_explained(listed, &[line]);
}

#[rstest]
#[case::a_forks_libibverbs(
    "$sources/unknown.sh 34; cp $lib/libibverbs/libmlx5-rdmav34.so new/libibverbs/libfork-rdmav34.so
     export RDMAV_DRIVERS=$PWD/new/libibverbs/libfork",
    "whose layouts are of no known release"
)]
#[case::a_provider_that_is_newer_than_the_machines_libibverbs(
    "cp $r56/lib/libibverbs/libmlx5-rdmav34.so .; export RDMAV_DRIVERS=$PWD/libmlx5",
    "has the layouts of rdma-core 44"
)]
#[case::no_libibverbs("own $lib; rm $lib/libibverbs.so*", "no libibverbs.so.1 of its ABI")]
#[case::a_future_abi("$sources/unknown.sh 66; export LD_LIBRARY_PATH=$PWD/new", "private ABI 66")]
#[case::a_far_future("$sources/unknown.sh 99; export LD_LIBRARY_PATH=$PWD/new", "PRIVATE_99")]
fn each_doubt_is_named(#[case] installation: &str, #[case] reason: &str) {
    let script = format!("{installation}\nmount -t tmpfs none /etc/libibverbs.d");
    let only_mlx5 = "echo driver mlx5 >/etc/libibverbs.d/mlx5";
    // Debian's own would be next in line for one that does not load.
    let hide = "own $lib/libibverbs; [[ ! ${LD_LIBRARY_PATH-} ]] || rm $lib/libibverbs/*";
    on_machine(&["mlx5_0"], &format!("{script}; {only_mlx5}; {hide}; list"))
        .is_explained("", &["mlx5_0 is not listed", reason]);
}

#[test]
fn the_override_settles_a_doubt_but_not_against_the_providers_table() {
    let list = |release| {
        let script =
            format!("{PREFIX}; prefix $r59 63 $r63; IBVRS_PROVIDER_RELEASE={release} list");
        on_machine(&["mlx5_0"], &script)
    };
    list(60).is("mlx5_0");
    list(63).is_explained("", &["has the verbs of rdma-core 59 to 61"]);
    // It leaves the providers of other ABI numbers alone.
    list(56).is_explained("", &["has the layouts of rdma-core 62 to 63"]);
}

#[test]
fn a_refusal_is_said_once_and_hides_no_other_device() {
    let script = format!(
        "{PREFIX}; prefix $r63 59 $r63
         echo 'void *ibv_get_device_list(int *);
               __attribute__((constructor)) void f(void) {{ ibv_get_device_list(0); }}' |
             cc -shared -fPIC -o again.so -xc - -libverbs
         names on_ours env LD_PRELOAD=$PWD/again.so"
    );
    on_machine(&["efa_0", "mlx5_0"], &script).is_explained("efa_0", &["mlx5_0 is not listed"]);
}
