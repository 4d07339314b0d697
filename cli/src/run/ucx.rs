//! What UCX needs to be told where shm0 is all that it has.

use std::{env, process::Command};

/// UCX's strong fence follows puts with a read under a key that only mlx5 has. Elsewhere the key is invalid,
/// a release build posts the read all the same, and any device rightly fails the QP. The weak fence leaves
/// the order to the device, and shm0 has carried out each request before it starts the next.
const FENCE: (&str, &str) = ("UCX_FENCE_MODE", "weak");
/// Releases without that setting have no such read, but would warn of the variable on standard output.
const NO_WARNING: (&str, &str) = ("UCX_WARN_UNUSED_ENV_VARS", "n");

pub fn apply_to(command: &mut Command) {
    let is_unset = |(name, _): &(&str, _)| env::var_os(name).is_none();
    command.envs([FENCE, NO_WARNING].into_iter().take_while(is_unset));
}
