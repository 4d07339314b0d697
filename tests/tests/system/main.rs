//! The system provider, and the Rust API and `ibvrs devices` on top of it.
//!
//! Each case runs on a device's native provider and through a `libibverbs.so.1`, with the same
//! assertions. A process can load only one such library, so the host has one test that does, and
//! the guest gives each test a process.

#![allow(unsafe_code)]

#[path = "../common/allocations.rs"]
mod allocations;
mod cases;
mod control;
mod data;
mod discovery;
mod events;
mod rig;
mod xrc;

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::{env, process};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Provider, QpSpec, SendBatch, Target, WorkError};
use ibvrs_devices::{Choice, Native, search};
use ibvrs_system::{Driven, Library, System};
use ibvrs_tests::{FakeHca, Guest, Kernel, Release, shell};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use pretty_assertions::assert_eq;
use rstest::rstest;

use crate::rig::{Rig, assert_explained, errno, request};

static GUEST: Guest = Guest::new(Kernel::Linux6_12);

fn our_library() -> PathBuf {
    ibvrs_tests::Library::Ours.folder().expect("ours has a folder").join("libibverbs.so.1")
}

fn their_library(release: u32) -> PathBuf {
    Release::new(release).stem("").parent().unwrap().with_file_name("libibverbs.so.1")
}

fn set_env(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: other threads run only the harness, which reads the environment under Rust's lock.
    unsafe { env::set_var(name, value) };
}

fn native(device: &str) -> Native {
    let found = search::<()>(true, |_| Ok(None)).unwrap().devices.into_iter();
    let mut natives = found.filter_map(|choice| match choice {
        Choice::Native(native) => Some(native),
        Choice::Foreign(()) => None,
    });
    natives.find(|native| native.device_name() == device).expect(device)
}

/// Runs the cases both ways. The provider in the library `lacks` some topics of the notes.
fn compare(library: &Library, device: &str, lacks: &[&str]) {
    let native = native(device);
    let expected = cases::run_all(|case| native.open(case).unwrap());
    let found = cases::run_all(|case| case.run(library.open(device).unwrap()));
    assert_eq!(expected.without(lacks), found.without(lacks));
}

#[test]
fn shm0_through_our_library_is_as_it_is_natively() {
    let file = our_library();
    set_env("IBVRS_SHM", "1");
    set_env("IBVRS_FABRIC", format!("system-{}", process::id()));
    let library = Library::load(Some(&file)).unwrap();
    compare(&library, "shm0", &[]);
    an_opened_target_cannot_be_reset(&library.open("shm0").unwrap());
    let clock = || ibvrs_core::Device::clock(&library.open("shm0").unwrap()).unwrap();
    assert!((1..10_000_000_000).contains(&clock().abs_diff(clock())));
    assert_eq!(errno(library.open("absent0")), Some(Errno::ENODEV));
    assert_explained(Library::load(Some(&their_library(Release::DEBIAN))), "has another");
}

/// That would crash mlx5's provider.
fn an_opened_target_cannot_be_reset(device: &System) {
    let xrcd = device.open_xrcd(None, nix::libc::O_CREAT).unwrap().object;
    let made = device.xrc_target(&xrcd, None, 0).unwrap();
    let opened = device.xrc_target(&xrcd, Some(made.granted), 0).unwrap();
    let reset = ibv_qp_attr { qp_state: IBV_QPS_RESET, ..Default::default() };
    assert_explained(device.modify_qp(&opened.object, &reset, IBV_QP_STATE), "only opened it");
    device.modify_qp(&made.object, &reset, IBV_QP_STATE).unwrap();
}

#[test]
fn a_file_that_is_no_libibverbs_is_refused() {
    let load = |file| Library::load(Some(Path::new(file)));
    assert_explained(load("/absent/libibverbs.so.1"), "/absent/libibverbs.so.1: cannot open");
    assert_explained(load("libm.so.6"), "libm.so.6 lacks ibv_");
}

fn hosted_rxe() -> Driven {
    Driven::Hosted { provider: "rxe".into(), release: Release::DEBIAN }
}

/// rdma-core's provider for rxe has no re-registration.
const C_RXE_LACKS: &[&str] = &["re-registration"];

#[rstest]
#[case::rdma_core_44(their_library(44), "", Driven::Somehow)]
#[case::rdma_core_65(their_library(65), "", Driven::Somehow)]
#[case::ours_hosted(our_library(), "hosted", hosted_rxe())]
#[case::ours_native(our_library(), "", Driven::Natively("rxe".into()))]
fn rxe0_through_a_library_is_as_it_is_natively(
    #[case] file: PathBuf,
    #[case] preference: &str,
    #[case] driven: Driven,
) {
    GUEST.run(|| {
        set_env("IBVRS_PROVIDERS", preference);
        let library = Library::load(Some(&file)).unwrap();
        let lacks = if matches!(driven, Driven::Natively(_)) { &[] } else { C_RXE_LACKS };
        compare(&library, "rxe0", lacks);
        assert_eq!(library.provider_of("rxe0").unwrap(), Some(driven));
    });
}

/// Runs `body` on rxe0, through the library that the loader finds.
fn on_the_distributions_library(body: impl FnOnce(Rig<System>)) {
    GUEST.run(|| body(Rig::new(Library::load(None).unwrap().open("rxe0").unwrap())));
}

#[test]
fn what_would_crash_a_c_provider_does_not_reach_it() {
    on_the_distributions_library(|rig| {
        let (device, (connected, cq)) = (&rig.device, rig.looped());
        let datagram = rig.qp(&QpSpec { kind: IBV_QPT_UD, ..rig.qp_spec(&cq) }).object;
        let (rkey, lkey) = (device.alloc_mw(&rig.pd, IBV_MW_TYPE_2).unwrap().1.rkey, rig.keys.lkey);
        let bind = |rkey, lkey| Target::Window {
            kind: IBV_MW_TYPE_2,
            rkey,
            new_rkey: rkey,
            lkey,
            address: rig.region.start,
            length: 8,
            access: 0,
        };
        let refuse = |batch: &mut <System as Provider>::Sends<'_>, opcode, target| {
            // SAFETY: the request names no memory.
            let pushed = unsafe { batch.push(&request(opcode, target, &[])) };
            assert!(matches!(pushed, Err(WorkError::Invalid(_))), "{target:?}: {pushed:?}");
        };
        refuse(&mut device.begin_sends(&datagram), IBV_WR_SEND, Target::None);
        let mut batch = device.begin_sends(&connected);
        // SAFETY: the batch is dropped.
        unsafe { batch.push(&request(IBV_WR_BIND_MW, bind(rkey, lkey), &[])) }.unwrap();
        refuse(&mut batch, IBV_WR_BIND_MW, bind(rkey, lkey));
        drop(batch);
        for target in [Target::None, bind(!rkey, lkey), bind(rkey, !lkey)] {
            refuse(&mut device.begin_sends(&connected), IBV_WR_BIND_MW, target);
        }

        device.destroy_qp(&connected).unwrap();
        assert_explained(device.destroy_qp(&connected), "no such ibv_qp");
        assert_explained(device.query_qp(&connected, IBV_QP_STATE), "no such ibv_qp");
    });
}

#[test]
fn a_channel_may_outlive_its_device() {
    on_the_distributions_library(|rig| {
        let channel = rig.device.create_channel().unwrap();
        let cq = rig.cq(8, Some(&channel), 0);
        drop(rig);
        drop((cq, channel));
        assert_eq!(cases::files_of_devices(), [""; 0]);
    });
}

#[test]
fn a_child_that_drops_the_device_leaves_the_parents_objects() {
    on_the_distributions_library(|rig| {
        let (qp, _cq) = rig.looped();
        // SAFETY: the only other thread is the harness's, which is waiting for this one.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            drop(rig);
            process::exit(0);
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        let write = request(IBV_WR_RDMA_WRITE, rig.remote(0), &[]);
        assert_eq!(rig.execute(&qp, write), IBV_WC_SUCCESS);
    });
}

/// fakehca's C provider is ipathverbs, which unlike rxe's posts and polls through the kernel.
#[test]
fn a_removed_device_says_so_and_can_be_dropped() {
    let fakehca = FakeHca::build();
    GUEST.run(|| {
        fakehca.load("");
        let rig = Rig::new(Library::load(None).unwrap().open("fake0").unwrap());
        let (qp, _cq) = rig.looped();
        let write = request(IBV_WR_RDMA_WRITE, rig.remote(0), &[]);
        assert_eq!(rig.execute(&qp, write), IBV_WC_SUCCESS);

        shell("rmmod fakehca");
        assert_eq!(rig.next_async_event().kind, IBV_EVENT_DEVICE_FATAL);
        assert_explained(rig.device.alloc_pd(), "removed");
        rig.device.destroy_qp(&qp).unwrap();
        assert!(rig.device.poll_cq(&rig.cq, &mut [MaybeUninit::uninit()]).is_err());
        drop(rig);
        assert_eq!(cases::files_of_devices(), [""; 0]);
    });
}
