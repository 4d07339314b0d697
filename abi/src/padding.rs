//! The bytes between and after the fields of a struct.
//!
//! Rust leaves them undefined when it copies a value, and they then hold whatever was on the stack.
//! C programs zero a struct, have it filled in, and compare or hash the whole of it.

#![allow(unsafe_code)]

/// A type of the C interface, which knows where its padding is.
pub trait Padding: Sized {
    /// Zeroes the padding of the value at `place`. Only a struct has any, or an array of them.
    ///
    /// # Safety
    ///
    /// `place` is valid for writing a `Self`.
    #[inline(always)]
    unsafe fn zero_padding(_place: *mut Self) {}
}

macro_rules! unpadded {
    ($($type:ty)*) => { $(impl Padding for $type {})* };
}

unpadded!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize libc::pthread_mutex_t libc::pthread_cond_t);

impl<T> Padding for *const T {}
impl<T> Padding for *mut T {}
/// A pointer to a function.
impl<Function> Padding for Option<Function> {}

impl<T: Padding, const N: usize> Padding for [T; N] {
    #[inline]
    unsafe fn zero_padding(place: *mut Self) {
        for index in 0..N {
            // SAFETY: the element lies within the array, which is valid for writing.
            unsafe { T::zero_padding(place.cast::<T>().add(index)) };
        }
    }
}
