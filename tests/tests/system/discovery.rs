//! Which provider the Rust API and `ibvrs` give a device.

use std::fs;
use std::path::Path;
use std::process::Command;

use ibvrs_tests::{Release, shell};
use libibverbs_rs::{Device, Discovery, Event};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::rig::await_readable;
use crate::{GUEST, our_library, set_env};

fn rxe0(discovery: Discovery) -> Device {
    let scan = discovery.scan().unwrap();
    scan.devices().first().unwrap_or_else(|| panic!("{scan:?}")).clone()
}

fn provider(device: &Device) -> (&str, bool, Option<u32>) {
    (device.provider(), device.is_hosted(), device.provider_release())
}

fn a_library_is_loaded() -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs.so")
}

fn through(library: impl Into<std::path::PathBuf>) -> Discovery {
    // SAFETY: these tests name a libibverbs, or no file.
    unsafe { Discovery::new().library(library) }
}

#[test]
fn the_library_is_loaded_only_when_it_is_needed() {
    GUEST.run(|| {
        let native = rxe0(through("/absent"));
        assert_eq!(provider(&native), ("rxe", false, None));
        assert_eq!(provider(&rxe0(Discovery::new())), ("rxe", false, None));
        assert!(!a_library_is_loaded());

        set_env("IBVRS_PROVIDERS", "hosted");
        let scan = through("/absent").scan().unwrap();
        assert!(scan.unusable()[0].reason().contains("/absent"), "{scan:?}");
        let hosted = rxe0(Discovery::new());
        assert_eq!(provider(&hosted), ("system", true, None));
        assert!(a_library_is_loaded());

        let view = |device: &Device| {
            let port = device.open().unwrap().port(1).unwrap();
            format!("{:?}", (device.name(), device.guid(), port.mtu(), port.gids()))
        };
        assert_eq!(view(&hosted), view(&native));
    });
}

#[test]
fn our_library_names_the_provider_and_passes_its_events_on() {
    let library = our_library();
    GUEST.run(|| {
        set_env("IBVRS_PROVIDERS", "hosted");
        let device = rxe0(through(library));
        assert_eq!(provider(&device), ("rxe", true, Some(Release::DEBIAN)));

        let context = device.open().unwrap();
        shell("ip addr add 198.51.100.1/24 dev rdma0");
        await_readable(&context);
        assert_eq!(context.next_event().unwrap(), Event::GidChange(1));
        shell("ip addr del 198.51.100.1/24 dev rdma0");
    });
}

/// The output of `ibvrs`, and whether it loaded a C provider.
fn ibvrs(binary: &Path, arguments: &str, environment: &[(&str, &str)]) -> (String, bool) {
    let mut command = Command::new(binary);
    command.args(arguments.split(' ')).envs(environment.iter().copied()).env("LD_DEBUG", "files");
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "{command:?}\n{stderr}");
    (stdout, stderr.contains("-rdmav"))
}

#[test]
fn ibvrs_shows_native_hosted_and_refused_devices() {
    let (binary, debian) = (ibvrs_tests::ibvrs(), Release::new(Release::DEBIAN));
    GUEST.run(|| {
        let devices = |environment: &[(&str, &str)]| {
            let (text, loaded) = ibvrs(&binary, "devices", environment);
            let json = ibvrs(&binary, "devices --json", environment).0;
            (text, serde_json::from_str::<Value>(&json).unwrap(), loaded)
        };
        let provider = |listing: &Value| {
            json!(["provider", "hosted", "release"].map(|field| &listing["devices"][0][field]))
        };
        let hosted = ("IBVRS_PROVIDERS", "hosted");

        let (text, native, loaded) = devices(&[]);
        assert!(text.ends_with("  rxe\n") && !loaded, "{text}");
        assert_eq!(provider(&native), json!(["rxe", false, null]));

        let (text, listing, loaded) = devices(&[hosted]);
        assert!(text.ends_with("  rxe (rdma-core 44)\n") && loaded, "{text}");
        assert_eq!(provider(&listing), json!(["rxe", true, 44]));
        assert_eq!(listing["devices"][0]["ports"], native["devices"][0]["ports"]);

        // The file beside it claims a release that is not known.
        let (folder, file) = (TempDir::new().unwrap(), debian.provider("rxe"));
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        fs::write(folder.path().join("libibverbs.so.1.99.99.0"), "").unwrap();
        let stem = folder.path().join("librxe");
        let (text, listing, _) = devices(&[hosted, ("RDMAV_DRIVERS", stem.to_str().unwrap())]);
        let reason = listing["unusable"][0]["reason"].as_str().unwrap();
        assert!(reason.contains("IBVRS_PROVIDER_RELEASE"), "{reason}");
        assert!(text.ends_with(&format!("\nrxe0 is unusable: {reason}\n")), "{text}");
        assert_eq!(listing["devices"], json!([]));

        let run = ibvrs(&binary, "run printenv IBVRS_SHM", &[]);
        assert_eq!(run, ("0\n".to_owned(), false));
    });
}
