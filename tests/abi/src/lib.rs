//! Holds our binary interface against those that it must match.
//!
//! | module | job |
//! |---|---|
//! | [`ours`] | every item of `abi/`, as the Rust compiler lays it out |
//! | [`headers`] | the same items, as the C compiler lays them out from a distribution's headers |
//! | [`compare`] | the differences between our items and another description of them |
//! | [`elf`] | what a shared object exports and needs |
//! | [`symbols`] | what ours is meant to export |

pub mod compare;
pub mod elf;
pub mod headers;
pub mod ours;
pub mod symbols;

/// The root of the lab's Debian forky tree, which has rdma-core 65. It is built if it is missing.
#[cfg(feature = "lab")]
#[must_use]
pub fn forky_root() -> std::path::PathBuf {
    let _script = ibvrs_tests::forky_tree();
    dirs::cache_dir().expect("a home folder").join("rdma-vm/forky-root")
}
