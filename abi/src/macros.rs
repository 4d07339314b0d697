//! The ways to declare a C item.
//!
//! Where C spells a type or a field differently, `= "type"` after a struct's name and
//! `as "designator"` after a field's name give the C spelling.

/// Structs shared with C programs. They may hold pointers and padding; `default()` is all zeros.
macro_rules! c_struct {
    ($(
        $(#[$meta:meta])*
        struct $name:ident $(= $c_type:literal)? {
            $($(#[$field_meta:meta])* $field:ident $(as $c_field:literal)?: $type:ty,)*
        }
    )*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        $(#[$meta])*
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }
        zero_default!($name);

        #[allow(unsafe_code)]
        impl crate::padding::Padding for $name {
            #[inline]
            unsafe fn zero_padding(place: *mut Self) {
                let (bytes, mut end) = (place.cast::<u8>(), 0);
                // SAFETY: `repr(C)` keeps the fields in order, so each gap runs from the end of one
                // to the start of the next, within a struct that is valid for writing.
                unsafe {
                    $(
                        let start = core::mem::offset_of!(Self, $field);
                        bytes.add(end).write_bytes(0, start - end);
                        <$type as crate::padding::Padding>::zero_padding(&raw mut (*place).$field);
                        end = start + size_of::<$type>();
                    )*
                    bytes.add(end).write_bytes(0, size_of::<Self>() - end);
                }
            }
        }
    )*};
}

/// Unions shared with C programs.
macro_rules! c_union {
    ($(
        $(#[$meta:meta])*
        union $name:ident = $c_type:literal { $($field:ident: $type:ty,)* }
    )*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        $(#[$meta])*
        pub union $name {
            $(pub $field: $type,)*
        }
        zero_default!($name);
        impl crate::padding::Padding for $name {}

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str("..")
            }
        }
    )*};
}

macro_rules! zero_default {
    ($name:ident) => {
        impl Default for $name {
            #[inline]
            #[allow(unsafe_code)]
            fn default() -> Self {
                // SAFETY: C types are made of integers, raw pointers and optional function
                // pointers, for all of which zero is a value.
                unsafe { core::mem::zeroed() }
            }
        }
    };
}

/// Structs exchanged with the kernel: integers only and no padding, so they convert to and from
/// bytes. A flexible array member at the end is left out, and `repr(align)` keeps its alignment.
macro_rules! wire_struct {
    ($(
        $(#[$meta:meta])*
        struct $name:ident $(= $c_type:literal)? { $($body:tt)* }
    )*) => {
        c_struct! {$(
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
            #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
            $(#[$meta])*
            struct $name $(= $c_type)? { $($body)* }
        )*}
    };
}

/// Enumerations. C may pass any integer, so each is a newtype with constants, not a Rust enum.
macro_rules! c_enum {
    ($(
        $(#[$meta:meta])*
        enum $name:ident: $repr:ty { $($constant:ident = $value:expr,)* }
    )*) => {$(
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        $(#[$meta])*
        pub struct $name(pub $repr);
        impl crate::padding::Padding for $name {}
        $(pub const $constant: $name = $name($value);)*

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {
                    $($constant => f.write_str(stringify!($constant)),)*
                    Self(other) => other.fmt(f),
                }
            }
        }
    )*};
}

/// Bit masks. Unknown bits are kept.
macro_rules! c_flags {
    ($(
        $(#[$meta:meta])*
        flags $name:ident: $repr:ty { $($constant:ident = $value:expr,)* }
    )*) => {$(
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        $(#[$meta])*
        pub struct $name(pub $repr);
        impl crate::padding::Padding for $name {}
        $(pub const $constant: $name = $name($value);)*

        bitflags::bitflags! {
            impl $name: $repr {
                $(const $constant = $value;)*
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                if self.is_empty() { f.write_str("0") } else { bitflags::parser::to_writer(self, f) }
            }
        }
    )*};
}

/// Plain constants, grouped by type.
macro_rules! c_const {
    ($($type:ty { $($constant:ident = $value:expr,)* })*) => {
        $($(pub const $constant: $type = $value;)*)*
    };
}
