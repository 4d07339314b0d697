//! The programs in `tests/mistakes`. Each mistake is named, and its corrected twin draws no word.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use ibvrs_layers::finding::Id;
use ibvrs_tests::{
    CHECKOUT, Driver, Guest, Kernel, Library, OrdinaryUser, Program, ibvrs, prepared, rotation,
    sample, shell,
};
use rstest::rstest;

use super::found;

struct Case {
    name: String,
    id: Id,
    /// The devices on which it has that finding, if not all.
    only_on: Option<String>,
}

fn cases() -> Vec<Case> {
    let read = |path: PathBuf| {
        let source = fs::read_to_string(&path).unwrap();
        let header = |start| source.lines().find_map(|line| line.strip_prefix(start));
        let (name, only_on) =
            (path.file_stem()?.to_str()?.to_owned(), header("// Only on: ").map(str::to_owned));
        Some(Case { name, id: Id::named(header("// Finds: ")?).expect("a known id"), only_on })
    };
    let files = fs::read_dir(Path::new(CHECKOUT).join("tests/mistakes")).unwrap();
    BTreeSet::from_iter(files.map(|entry| entry.unwrap().path()))
        .into_iter()
        .filter_map(read)
        .collect()
}

/// The folder of the compiled cases.
pub fn programs() -> PathBuf {
    prepared("mistakes", || {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mistakes");
        let make =
            "CFLAGS='-g -O0 -Wall -Wextra -Werror -pthread' LDLIBS='-lrdmacm -libverbs' -B -s";
        let names = Vec::from_iter(cases().into_iter().map(|case| case.name)).join(" ");
        shell(&format!(
            "mkdir -p '{0}'; make -C '{0}' VPATH='{CHECKOUT}/tests/mistakes' {make} {names}",
            folder.display()
        ));
        folder
    })
}

/// Runs one in `nth` of the cases that suit the device. They mostly wait, so a few run at once.
fn judge(arguments: &str, nth: usize, at_once: usize, check: impl Fn(&Path) -> Program + Sync) {
    let (folder, device) = (programs(), arguments.split(' ').next().unwrap());
    let suitable = cases()
        .into_iter()
        .filter(|case| case.only_on.as_ref().is_none_or(|it| it.contains(device)));
    let one = |Case { name, id, .. }: &Case| {
        let [wrong, right] = ["wrong", "right"]
            .map(|it| check(&folder.join(name)).options(arguments).arg(it).start().wait());
        let is_named = found(&wrong.stderr, id.severity()).contains(&id.name());
        let has_errors = !found(&wrong.stderr, "error").is_empty();
        let is_silent =
            right.status.success() && right.stdout.starts_with("worked") && right.stderr.is_empty();
        let verdicts =
            [(is_named && wrong.status.success() != has_errors, wrong), (is_silent, right)];
        verdicts
            .into_iter()
            .filter(|it| !it.0)
            .map(|it| format!("{name}, for {}: {}\n", id.name(), it.1))
            .collect::<String>()
    };
    let chosen = sample(suitable, rotation(), nth);
    let lanes = chosen.chunks(chosen.len().div_ceil(at_once));
    let failures = std::thread::scope(|scope| {
        let lanes = Vec::from_iter(
            lanes.map(|lane| scope.spawn(|| String::from_iter(lane.iter().map(one)))),
        );
        String::from_iter(lanes.into_iter().map(|lane| lane.join().unwrap()))
    });
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn each_id_has_a_case_and_a_row_in_the_manual() {
    let page = fs::read_to_string(Path::new(CHECKOUT).join("docs/check.md")).unwrap();
    assert_eq!(
        BTreeSet::from_iter(cases().iter().map(|case| case.id)),
        BTreeSet::from_iter(Id::ALL.iter().copied())
    );
    for id in Id::ALL {
        assert!(page.contains(&format!("| `{}` | {} |", id.name(), id.severity())), "{id:?}");
    }
}

#[rstest]
#[case::classic("CLASSIC", 1)]
#[case::extended("EXTENDED", 2)]
fn on_shm0(#[case] interface: &str, #[case] nth: usize) {
    let user = OrdinaryUser::new();
    judge("shm0 0 127.0.0.1", nth, 4, |case| {
        user.ibvrs_run_with("--check", user.install(case)).env(interface, "1")
    });
}

#[rstest]
#[case::native(Driver::Native, "EXTENDED")]
#[case::hosted(Driver::C(65), "CLASSIC")]
#[case::hosted_extended(Driver::C(44), "EXTENDED")]
fn on_mlx5(#[case] driver: Driver, #[case] interface: &str) {
    judge("mlx5_0 0 127.0.0.1", 5, 3, |case| {
        driver.run_with("--check", "mlx5", case).env(interface, "1")
    });
}

#[rstest]
fn on_rxe(#[values(Library::Ours, Library::Hosted)] library: Library) {
    static GUEST: Guest = Guest::new(Kernel::Linux6_12);

    let (ibvrs, _) = (ibvrs(), (programs(), library.folder()));
    GUEST.run(|| {
        // The kernel's manager chooses the attributes that the checker compares.
        let rping = "rping -s -V -C 20 & until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done; rping -c -V -C 20 -a 192.0.2.1; wait $!";
        Program::new(&ibvrs).options("run --check -- sh -ec").arg(rping).on(library).run();
        judge("rxe0 1 192.0.2.1", 10, 1, |case| {
            Program::new(&ibvrs).options("run --check --").arg(case).on(library)
        })
    });
}
