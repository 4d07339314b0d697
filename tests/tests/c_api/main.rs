//! The shared objects, as programs in C and Python meet them. Each program is a process of its own.

mod conformance;
#[cfg(feature = "lab")]
mod differential;
#[cfg(feature = "lab")]
mod drop_in_rxe;
#[cfg(feature = "lab")]
mod drop_in_shm;
#[cfg(feature = "lab")]
mod drop_in_siw;
#[cfg(feature = "lab")]
mod emulated;
#[cfg(feature = "lab")]
mod hosted;
#[cfg(feature = "lab")]
mod install;
#[cfg(feature = "lab")]
mod layers;
#[cfg(feature = "lab")]
mod pyverbs;
