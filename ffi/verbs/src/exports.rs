//! Exporting under the private versions, `IBVERBS_PRIVATE_N`. The names are listed in `verbs`.

#![allow(unsafe_code)]

use std::arch::global_asm;

/// Exports names in each of the private ABIs listed, of which the first is the default.
macro_rules! private {
    ($($abis:tt: $($name:ident)+;)*) => { $($(private!($name $abis);)+)* };
    // The versions of releases to come have the names of the newest. Their providers get no device,
    // so they never call these.
    ($name:ident [65 $($older:literal)*]) => {
        export!($name as $name "@@" "IBVERBS_PRIVATE_65");
        older!($name as $name: 71 70 69 68 67 66 $($older)*);
    };
    ($name:ident [$newest:literal $($older:literal)*]) => {
        export!($name as $name "@@" concat!("IBVERBS_PRIVATE_", $newest));
        older!($name as $name: $($older)*);
    };
}

/// Exports a function under a name in private ABIs that are not its default.
macro_rules! older {
    ($function:ident as $name:ident: $($abi:literal)*) => {
        $(export!($function as $name "@" concat!("IBVERBS_PRIVATE_", $abi));)*
    };
}

// The one variable. The library reads it under a hidden name of its own.
global_asm!(
    ".pushsection .bss",
    ".globl ibvrs_allow_disassociate_destroy",
    ".hidden ibvrs_allow_disassociate_destroy",
    "ibvrs_allow_disassociate_destroy:",
    ".irp abi, 34, 57, 59, 64, 65, 66, 67, 68, 69, 70, 71",
    r".globl ibvrs_allow_\abi",
    r".type ibvrs_allow_\abi, %object",
    r".size ibvrs_allow_\abi, 1",
    r"ibvrs_allow_\abi:",
    ".endr",
    ".zero 1",
    ".irp abi, 34, 57, 59, 64, 66, 67, 68, 69, 70, 71",
    r".symver ibvrs_allow_\abi, verbs_allow_disassociate_destroy@IBVERBS_PRIVATE_\abi, remove",
    ".endr",
    ".symver ibvrs_allow_65, verbs_allow_disassociate_destroy@@IBVERBS_PRIVATE_65, remove",
    ".popsection",
);
