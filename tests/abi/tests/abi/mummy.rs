//! The public structs and constants against the bindings of rdma-mummy-sys, and a program on those.
//!
//! Those come from bindgen and, wherever C has a union, from their authors' own reading of the
//! headers. An item that this file fails to compile for belongs in `mummy-spellings.txt`.

use ibvrs_abi_tests::compare::{Testimony, Verdict};
use ibvrs_abi_tests::ours::{Abi, Shape};
use ibvrs_abi_tests::place;
use ibvrs_tests::OrdinaryUser;
use rdma_mummy_sys::ibv_rereg_mr_err_code::*;
use rdma_mummy_sys::*;

/// The value of an enumerator, which bindgen makes an integer, a newtype or a Rust enum.
#[allow(unsafe_code)]
fn bits<T>(constant: T) -> u32 {
    assert_eq!(size_of::<T>(), size_of::<u32>());
    // SAFETY: all three have the representation of a C enum, which has no padding.
    unsafe { std::mem::transmute_copy(&constant) }
}

#[test]
fn what_rdma_mummy_sys_has_is_the_same() {
    let mut abi = Abi::measure();
    abi.records.retain(|record| record.module == "ibvrs_abi::verbs");
    abi.constants.retain(|constant| constant.module == "ibvrs_abi::verbs");

    let mut mummy = Testimony::default();
    macro_rules! record {
        ($name:literal, $theirs:ty) => {
            mummy.shapes.insert($name, Shape::of::<$theirs>())
        };
    }
    macro_rules! field {
        ($record:literal, $name:literal, $theirs:ty, $($path:ident).+) => {
            mummy.places.insert(($record, $name), place!($theirs, $($path).+))
        };
    }
    macro_rules! constant {
        ($name:literal, $theirs:expr) => {
            mummy.values.insert($name, bits($theirs).cast_signed().into())
        };
    }
    include!(concat!(env!("OUT_DIR"), "/mummy.rs"));
    Verdict::reach(&abi, &mummy).assert_consistent();
}

#[test]
fn a_program_on_rdma_mummy_sys_runs_unchanged() {
    let user = OrdinaryUser::new();
    let program = user.install(env!("CARGO_BIN_EXE_on-mummy").as_ref());
    let report = user.ibvrs_run(program).options("127.0.0.1 7471 greetings").run();
    assert_eq!(report, "shm0: greetings\n");
}
