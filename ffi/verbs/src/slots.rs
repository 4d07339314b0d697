//! The slots of a context: the function pointers that the inline code of `verbs.h` calls.
//!
//! `verbs!` makes the tables that describe them from the list in `verbs`. A slot is named by its
//! offset in `verbs_context`, and an operation by its offset in `verbs_context_ops`.

#![allow(unsafe_code)]

use std::ffi::c_void;

use ibvrs_abi::{private::Layout, verbs::*};

use crate::verbs::DEFAULTS;

/// Expands the list of verbs, whose module describes the syntax.
macro_rules! verbs {
    ($($feature:literal {$(
        $verb:ident $(@ $version:literal)? $(as $($own:ident).+)?
            $(=> $op:ident $(in [$($($slot:ident).+),+] $default:ident)?)?;
    )+})+) => {
        $($($(export!($verb as $verb "@@" concat!("IBVERBS_", stringify!($version)));)?)+)+

        /// Each operation, and the feature that it belongs to.
        pub const FEATURES: &[(usize, &str)] = &[$($($((op_offset!($op), $feature),)?)+)+];

        /// Each operation that is copied to a slot, and that slot.
        pub const COPIES: &[(usize, usize)] =
            &[$($($($($((op_offset!($op), slot_offset!($($slot).+)),)+)?)?)+)+];

        /// Each slot, and the function that it holds before a provider sets any.
        pub const DEFAULTS: &[(usize, *const std::ffi::c_void)] = &[$($(
            $((slot_offset!($($own).+), $verb as _),)?
            $($($((slot_offset!($($slot).+), default!($default $verb $feature)),)+)?)?
        )+)+];
    };
}

macro_rules! op_offset {
    ($op:ident) => {
        std::mem::offset_of!(ibvrs_abi::private::verbs_context_ops, $op)
    };
}

macro_rules! slot_offset {
    (ops.$slot:ident) => {
        std::mem::offset_of!(ibvrs_abi::verbs::verbs_context, context.ops.$slot)
    };
    ($slot:ident) => {
        std::mem::offset_of!(ibvrs_abi::verbs::verbs_context, $slot)
    };
}

/// The function for a slot whose operation the provider lacks. Arguments that it does not read are
/// not declared, which the C calling conventions of both supported processors allow.
macro_rules! default {
    (entry $verb:ident $feature:literal) => {
        $verb as _
    };
    (nothing $verb:ident $feature:literal) => {{
        extern "C" fn nothing() {}
        nothing as _
    }};
    (or_bad_wr $verb:ident $feature:literal) => {{
        extern "C" fn refuse(_: *mut (), first: *mut (), mut bad: $crate::args::Out<'_, *mut ()>) -> i32 {
            bad.offer(first);
            call!($verb()).or_errno(|| Err(ibvrs_core::Error::unsupported($feature)))
        }
        refuse as _
    }};
    (or_null $verb:ident $feature:literal) => {
        default!(or_null $verb $feature -> *mut ())
    };
    ($sign:ident $verb:ident $feature:literal) => {
        default!($sign $verb $feature -> i32)
    };
    ($sign:ident $verb:ident $feature:literal -> $output:ty) => {{
        extern "C" fn refuse() -> $output {
            call!($verb()).$sign(|| Err(ibvrs_core::Error::unsupported($feature)))
        }
        refuse as _
    }};
}

/// A context with the default in each slot, for a provider that has this layout.
pub fn with_defaults(layout: &Layout) -> verbs_context {
    let context = ibv_context { abi_compat: usize::MAX, ..Default::default() };
    let mut extended = verbs_context { sz: layout.context, context, ..Default::default() };
    for &(slot, function) in DEFAULTS {
        // SAFETY: each offset is that of a function pointer in this struct, and the list gives it
        // a function that takes the slot's arguments, or the first of them.
        unsafe { (&raw mut extended).byte_add(slot).cast::<*const c_void>().write(function) };
    }
    extended
}

#[cfg(test)]
mod tests {
    use ibvrs_abi::private::{RELEASES, verbs_context_ops};

    use super::*;
    use crate::verbs::{COPIES, FEATURES};

    #[test]
    fn the_list_names_each_operation_once() {
        let mut named = Vec::from_iter(FEATURES.iter().map(|&(op, _)| op));
        named.sort_unstable();
        let all = (0..size_of::<verbs_context_ops>()).step_by(size_of::<usize>());
        assert_eq!(named, Vec::from_iter(all));
    }

    #[test]
    fn no_release_has_an_operation_without_its_slot() {
        for row in RELEASES {
            let first = size_of::<verbs_context>() - row.context;
            for op in row.ops() {
                assert!(COPIES.iter().all(|pair| pair.0 != op || pair.1 >= first), "{row:?}");
            }
        }
    }
}
