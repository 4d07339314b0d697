//! Unmodified programs on the C rxe provider of each release.

use ibvrs_tests::{Ends, Library, Program, RXE_ADDRESS, Release, ibvrs};
use rstest::rstest;

use super::{driver_of, in_guest};

/// Their `RPATH` leads conda-forge's tools to their own library, unless `ibvrs run` starts them.
fn through_ibvrs(release: &Release, tool: &str) -> Program {
    release.hosted("rxe", Program::new(ibvrs()).options("run --").arg(release.tool(tool)))
}

#[rstest]
fn own_tools_work(#[values(44, 53, 56, 57, 59, 63, 64, 65)] number: u32) {
    let release = Release::new(number);
    in_guest(|slots| {
        assert_eq!(driver_of("rxe0", &release.hosted("rxe", slots)), release.provider("rxe"));

        let theirs = release.original(Program::new(release.tool("ibv_devinfo"))).arg("-v").run();
        assert!(theirs.contains("PORT_ACTIVE"), "{theirs}");
        pretty_assertions::assert_eq!(
            through_ibvrs(&release, "ibv_devinfo").arg("-v").run(),
            theirs
        );

        // -N posts through an extended QP.
        let pingpong = through_ibvrs(&release, "ibv_rc_pingpong");
        ibvrs_tests::pingpong(pingpong.options("-d rxe0 -g 1 -s 8192 -r 16 -N -e -c"), 40);
    });
}

/// Debian's perftest links the mlx5 and efa of 44, whatever release drives the device.
#[rstest]
#[case(44, "ib_write_bw -t 16")]
#[case(59, "ib_send_lat")]
#[case(65, "ib_read_bw -t 16")]
fn perftest(#[case] number: u32, #[case] tool: &str) {
    let release = Release::new(number);
    in_guest(|_| {
        let tool = Program::new("env").options(tool).options("-d rxe0 -x 1 -s 2048");
        ibvrs_tests::perftest(release.hosted("rxe", tool), 80, "127.0.0.1");
    });
}

#[rstest]
fn rping(#[values(Library::Ours, Library::RdmaCore)] librdmacm: Library) {
    let release = Release::new(Release::DEBIAN);
    in_guest(|_| {
        let side = release.hosted("rxe", Program::new("env")).on_mixed(Library::Hosted, librdmacm);
        Ends::new(side.clone(), side, RXE_ADDRESS).rping();
    });
}
