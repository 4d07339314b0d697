//! The pointers that C passes, as types that check for NULL and are then safe to use.
//!
//! Only a C caller makes these, and the C interface's contract is what makes them valid: a pointer
//! is NULL, or it is what the manual page says, for the whole call.

#![allow(unsafe_code)]

use std::{any::type_name, fmt, mem::MaybeUninit, ptr::NonNull};

pub use ibvrs_abi::padding::Padding;
use ibvrs_core::{Error, Result};

fn null<T>() -> Error {
    let name = type_name::<T>().rsplit("::").next().unwrap_or_default();
    Error::invalid(format!("a pointer to {name} is NULL"))
}

/// Zeroes the padding of a struct that C will see, once it is in its place. A copy loses that.
#[inline]
pub fn zero_padding<T: Padding>(place: &mut T) -> &mut T {
    // SAFETY: the place is borrowed exclusively, and padding is no part of its value.
    unsafe { T::zero_padding(place) };
    place
}

/// Writes a result for C, with zeros in its padding.
#[inline]
pub fn store<T: Padding>(place: &mut MaybeUninit<T>, value: T) -> &mut T {
    zero_padding(place.write(value))
}

/// NULL, or an object that this library made and that has not been destroyed. It also serves for a
/// caller's struct that may be shorter than ours, of which only single fields may be touched.
#[repr(transparent)]
pub struct Handle<T>(Option<NonNull<T>>);

impl<T> Handle<T> {
    /// Takes a pointer that did not come as an argument.
    ///
    /// # Safety
    ///
    /// `pointer` is NULL or such an object, for as long as the handle is used.
    pub unsafe fn new(pointer: *mut T) -> Self {
        Self(NonNull::new(pointer))
    }

    /// It, or `None` for NULL.
    pub fn optional(&self) -> Option<Live<T>> {
        self.0.map(Live)
    }

    /// It, or `EINVAL` for NULL.
    pub fn get(&self) -> Result<Live<T>> {
        self.optional().ok_or_else(null::<T>)
    }

    /// What C passed.
    pub fn as_ptr(&self) -> *mut T {
        self.0.map_or(std::ptr::null_mut(), NonNull::as_ptr)
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_ptr().fmt(f)
    }
}

/// An object that this library made. Other threads may be using it, so it is never borrowed whole:
/// `get!` and `set!` reach one field.
#[repr(transparent)]
pub struct Live<T>(NonNull<T>);

impl<T> Live<T> {
    /// An object that is already in place.
    ///
    /// # Safety
    ///
    /// It stays there for as long as this or a copy is used.
    pub unsafe fn at(object: NonNull<T>) -> Self {
        Self(object)
    }

    /// Gives C an object that starts with a `T`.
    ///
    /// # Safety
    ///
    /// `Whole` is `repr(C)` and starts with a `T`.
    pub unsafe fn leak<Whole>(object: Box<Whole>) -> Self {
        Self(NonNull::from(Box::leak(object)).cast())
    }

    /// Takes the object back from C.
    ///
    /// # Safety
    ///
    /// It was leaked as a `Whole`, and no copy of the pointer is used again.
    pub unsafe fn reclaim<Whole>(self) -> Box<Whole> {
        // SAFETY: by this function's contract, `leak` made the pointer from a box of this type.
        unsafe { Box::from_raw(self.as_ptr().cast()) }
    }

    /// The object as a struct that starts at the same address.
    ///
    /// # Safety
    ///
    /// There is such a struct.
    pub unsafe fn cast<U>(self) -> Live<U> {
        Live(self.0.cast())
    }

    /// What C holds.
    pub fn as_ptr(self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Clone for Live<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Live<T> {}

impl<T> fmt::Debug for Live<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Reads a field of a [`Live`] object.
#[macro_export]
macro_rules! get {
    ($object:ident.$($field:ident).+) => {{
        let object = $crate::args::Live::as_ptr($object);
        // SAFETY: the object is live.
        #[allow(unsafe_code, unused_unsafe)]
        let value = unsafe { (*object).$($field).+ };
        value
    }};
}

/// Writes a field of a [`Live`] object, or several.
#[macro_export]
macro_rules! set {
    ($object:ident { $($($field:ident).+: $value:expr),+ $(,)? }) => {{
        $($crate::set!($object.$($field).+ = $value);)+
    }};
    ($object:ident.$($field:ident).+ = $value:expr) => {{
        let (object, value) = ($crate::args::Live::as_ptr($object), $value);
        // SAFETY: the object is live, and C does not call two verbs at once that set one field.
        #[allow(unsafe_code, unused_unsafe)]
        unsafe {
            (*object).$($field).+ = value;
        }
    }};
}

/// NULL, or a struct to read.
#[repr(transparent)]
pub struct In<'a, T>(Option<&'a T>);

impl<'a, T> In<'a, T> {
    /// No struct.
    pub const NULL: Self = Self(None);

    /// It, or `None` for NULL.
    pub fn optional(&self) -> Option<&'a T> {
        self.0
    }

    /// It, or `EINVAL` for NULL.
    pub fn get(&self) -> Result<&'a T> {
        self.0.ok_or_else(null::<T>)
    }

    /// It, for a C function that only reads it and whose prototype does not say so.
    pub fn for_c(&self) -> Result<*mut T> {
        self.get().map(|value| std::ptr::from_ref(value).cast_mut())
    }
}

impl<T: fmt::Debug> fmt::Debug for In<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(value) => value.fmt(f),
            None => f.write_str("NULL"),
        }
    }
}

/// NULL, or a struct to read and then update.
#[repr(transparent)]
pub struct InOut<'a, T>(Option<&'a mut T>);

impl<'a, T> InOut<'a, T> {
    /// It, or `EINVAL` for NULL.
    pub fn get(self) -> Result<&'a mut T> {
        self.0.ok_or_else(null::<T>)
    }
}

impl<T: fmt::Debug> fmt::Debug for InOut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        In(self.0.as_deref()).fmt(f)
    }
}

/// NULL, or room for a result.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<'a, T: Padding> Out<'a, T> {
    /// Writes a result that the caller may do without.
    pub fn offer(&mut self, value: T) {
        if let Some(place) = &mut self.0 {
            store(place, value);
        }
    }

    /// It, or `EINVAL` for NULL.
    pub fn get(self) -> Result<&'a mut MaybeUninit<T>> {
        self.0.ok_or_else(null::<T>)
    }

    /// Writes what `make` returns. For NULL it is not called.
    pub fn fill(self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        store(self.get()?, make()?);
        Ok(())
    }
}

/// NULL, or room for a struct that has grown over the releases, as the caller's headers had it.
#[repr(transparent)]
pub struct Versioned<T>(Option<NonNull<T>>);

impl<T> Versioned<T> {
    /// Zeroes `size` bytes, and returns where they are.
    ///
    /// # Safety
    ///
    /// There is room for them.
    pub unsafe fn zeroed(&self, size: usize) -> Result<*mut T> {
        let start = self.0.ok_or_else(null::<T>)?;
        // SAFETY: by this function's contract there is room, and bytes need no alignment.
        unsafe { start.cast::<u8>().write_bytes(0, size) };
        Ok(start.as_ptr())
    }

    /// Writes `values` one after another, each cut or padded with zeros to `size` bytes.
    ///
    /// # Safety
    ///
    /// There is room for them.
    pub unsafe fn write(&self, values: &[T], size: usize) -> Result<()>
    where
        T: Padding + Copy,
    {
        let start = self.0.ok_or_else(null::<T>)?.cast::<u8>();
        for (index, &value) in values.iter().enumerate() {
            let mut whole = MaybeUninit::uninit();
            let value = store(&mut whole, value);
            // SAFETY: the caller has room for `size` bytes here, and no more than that is written.
            unsafe {
                let place = start.add(index * size);
                place.write_bytes(0, size);
                place.copy_from_nonoverlapping(
                    NonNull::from(value).cast(),
                    size.min(size_of::<T>()),
                );
            }
        }
        Ok(())
    }
}

/// A C array as a slice. With a count of 0 the pointer may be anything.
///
/// # Safety
///
/// Otherwise `start` is NULL or has `count` elements that stay unchanged for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> Option<&'a [T]> {
    match count {
        0 => Some(&[]),
        _ if start.is_null() => None,
        // SAFETY: it is not NULL, so by this function's contract it has `count` elements.
        _ => Some(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}
