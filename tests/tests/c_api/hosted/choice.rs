//! Which provider drives a device, and which are loaded to find it.

use std::ffi::OsString;

use ibvrs_tests::{FakeHca, Library, Program, Release, shell};
use rstest::rstest;

use super::{driver_of, in_guest, our_libibverbs};

#[rstest]
#[case::by_default(None)]
#[case::on_request(Some("native"))]
fn a_native_provider_leaves_the_c_ones_unloaded(#[case] choice: Option<&str>) {
    let release = Release::new(59);
    in_guest(|mut slots| {
        if let Some(choice) = choice {
            slots = slots.env("IBVRS_PROVIDERS", choice);
        }
        let slots = slots.env("RDMAV_DRIVERS", release.stem("rxe")).opening([]);
        assert_eq!(driver_of("rxe0", &slots), our_libibverbs());
    });
}

#[test]
fn an_adapter_gets_its_c_provider_unless_that_is_forbidden() {
    let fakehca = FakeHca::build();
    let hfi1 = Release::new(Release::DEBIAN).provider("hfi1verbs");
    in_guest(|slots| {
        fakehca.load("driver_id=15");
        // `Hosted` expects C providers, and `env` takes its choice of them away.
        let unset = Program::new("env").on(Library::Hosted).options("-u IBVRS_PROVIDERS");
        let by_default = unset.arg(super::slots()).start().wait();
        let forbidden = slots.env("IBVRS_PROVIDERS", "native").start().wait();
        shell("rmmod fakehca");

        let native = format!("rxe0 {}", our_libibverbs().display());
        let (by_default, forbidden) = (by_default.success(), forbidden.success());
        assert!(by_default.contains(&format!("fake0 {}", hfi1.display())), "{by_default}");
        assert!(by_default.contains(&native), "{by_default}");
        assert!(forbidden.starts_with(&native) && !forbidden.contains("fake0"), "{forbidden}");
    });
}

#[test]
fn another_choice_is_invalid() {
    let run = Program::new(super::slots()).on(Library::Ours).env("IBVRS_PROVIDERS", "both");
    let run = run.start().wait();
    assert!(run.stderr.ends_with("ibv_get_device_list: Invalid argument\n"), "{run}");
}

#[test]
fn the_configured_drivers_are_the_last_resort() {
    let debian = Release::new(Release::DEBIAN);
    in_guest(|slots| {
        let slots = slots.on(Library::Hosted).env("RDMAV_DRIVERS", "siw:absent");
        assert_eq!(driver_of("rxe0", &slots), debian.provider("rxe"));
    });
}

#[test]
fn the_native_provider_steps_in_if_no_c_one_matches() {
    let siw = Release::new(Release::DEBIAN).provider("siw");
    in_guest(|_| {
        let script = "mount -t tmpfs none /etc/libibverbs.d; exec \"$0\"";
        let slots =
            Program::new("unshare").options("--mount sh -ec").arg(script).arg(super::slots());
        let slots = slots.on(Library::Hosted).env("RDMAV_DRIVERS", "siw").opening([siw]);
        assert_eq!(driver_of("rxe0", &slots), our_libibverbs());
    });
}

#[rstest]
#[case::colons("RDMAV_DRIVERS", ":")]
#[case::the_older_name_and_semicolons("IBV_DRIVERS", ";")]
fn drivers_are_named_or_given_by_path(#[case] variable: &str, #[case] separator: &str) {
    let (debian, other) = (Release::new(Release::DEBIAN), Release::new(57));
    in_guest(|slots| {
        let drivers = [OsString::from("siw"), other.stem("rxe").into()].join(separator.as_ref());
        let slots = slots.on(Library::Hosted).env(variable, drivers);
        let slots = slots.opening([debian.provider("siw"), other.provider("rxe")]);
        assert_eq!(driver_of("rxe0", &slots), other.provider("rxe"));
    });
}

#[test]
fn rdmav_drivers_overrules_ibv_drivers() {
    let (wanted, other) = (Release::new(63), Release::new(57));
    in_guest(|slots| {
        let slots = wanted.hosted("rxe", slots).env("IBV_DRIVERS", other.stem("rxe"));
        assert_eq!(driver_of("rxe0", &slots), wanted.provider("rxe"));
    });
}

/// Its constructor has registered it, so it must outlive `dlclose`.
#[test]
fn a_provider_that_the_program_loaded_comes_first_even_if_closed() {
    let (wanted, other) = (Release::new(64), Release::new(57));
    in_guest(|slots| {
        let provider = wanted.provider("rxe");
        let slots = other.hosted("rxe", slots).arg(&provider).opening([provider.clone()]);
        assert_eq!(driver_of("rxe0", &slots), provider);
    });
}
