//! Runs the C suite in `tests/conformance` and holds its table against `expected/`.

mod expected;
#[cfg(feature = "lab")]
mod guest;
mod shm;
pub mod suite;
#[cfg(feature = "lab")]
mod symbols;
