//! Atomics with the layout of the real ones, so that they can lie in a mapping. They never touch
//! their own bytes: each address stands for one of loom's.

use real::sync::atomic::{self as plain, Ordering};

use crate::model;

pub fn fence(order: Ordering) {
    if !model::is_weakened() {
        loom::sync::atomic::fence(order);
    }
}

macro_rules! atomic {
    ($name:ident, $integer:ty) => {
        #[derive(Default)]
        #[repr(transparent)]
        pub struct $name(plain::$name);

        impl From<$integer> for $name {
            fn from(value: $integer) -> Self {
                Self::new(value)
            }
        }

        #[allow(clippy::useless_conversion, reason = "it is needed for one of the two widths")]
        impl $name {
            pub const fn new(value: $integer) -> Self {
                assert!(value == 0, "a model's words start as zeros, as a segment's do");
                Self(plain::$name::new(0))
            }

            /// # Safety
            ///
            /// As for the real one.
            #[allow(unsafe_code)]
            pub unsafe fn from_ptr<'a>(pointer: *mut $integer) -> &'a Self {
                // SAFETY: the two have one layout.
                unsafe { &*pointer.cast() }
            }

            pub fn as_ptr(&self) -> *mut $integer {
                self.0.as_ptr()
            }

            pub fn load(&self, order: Ordering) -> $integer {
                model::load(self.as_ptr().addr(), order) as _
            }

            pub fn store(&self, value: $integer, order: Ordering) {
                model::write(self.as_ptr().addr(), order, |word, order| {
                    word.store(value.into(), order)
                });
            }

            fn change(
                &self,
                order: Ordering,
                body: impl FnOnce(&model::Word, Ordering) -> u64,
            ) -> $integer {
                model::write(self.as_ptr().addr(), order, body) as _
            }

            pub fn swap(&self, value: $integer, order: Ordering) -> $integer {
                self.change(order, |word, order| word.swap(value.into(), order))
            }

            pub fn fetch_or(&self, value: $integer, order: Ordering) -> $integer {
                self.change(order, |word, order| word.fetch_or(value.into(), order))
            }

            pub fn fetch_and(&self, value: $integer, order: Ordering) -> $integer {
                self.change(order, |word, order| word.fetch_and(value.into(), order))
            }

            pub fn fetch_add(&self, value: $integer, order: Ordering) -> $integer {
                self.change(order, |word, order| word.fetch_add(value.into(), order))
            }

            pub fn fetch_max(&self, value: $integer, order: Ordering) -> $integer {
                self.change(order, |word, order| word.fetch_max(value.into(), order))
            }

            pub fn compare_exchange(
                &self,
                old: $integer,
                new: $integer,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$integer, $integer> {
                let found = self.change(success, |word, success| {
                    let failure = model::effective(failure);
                    let outcome = word.compare_exchange(old.into(), new.into(), success, failure);
                    outcome.unwrap_or_else(|found| found)
                });
                if found == old { Ok(found) } else { Err(found) }
            }

            pub fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                mut update: impl FnMut($integer) -> Option<$integer>,
            ) -> Result<$integer, $integer> {
                let mut old = self.load(failure);
                loop {
                    match self.compare_exchange(old, update(old).ok_or(old)?, success, failure) {
                        Err(found) => old = found,
                        done => return done,
                    }
                }
            }
        }
    };
}

atomic!(AtomicU32, u32);
atomic!(AtomicU64, u64);
