//! Files that the host builds once and guests look up.
//!
//! A test function runs on the host and again in the guest, where a build would take minutes. The
//! host therefore passes the paths of all that it has built in the guest's environment.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use crate::guest::inside_guest;
use crate::run::Lock;

static PATHS: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());

/// Returns what `build` made under this key. It runs once for all tests, and never in a guest.
/// Call it before [`Guest::run`](crate::Guest::run).
pub fn prepared(key: &str, build: impl FnOnce() -> PathBuf) -> PathBuf {
    let variable = format!("IBVRS_TESTS_PATH_{key}");
    if inside_guest() {
        let path = env::var_os(variable);
        return path
            .unwrap_or_else(|| panic!("ask for {key} before `Guest::run`, not in it"))
            .into();
    }
    let lock = Lock::take(&variable);
    let path = lock.take_path().unwrap_or_else(build);
    lock.keep_path(&path);
    PATHS.lock().unwrap_or_else(PoisonError::into_inner).insert(variable, path.clone());
    path
}

/// The `NAME=value` words, for `env`, that let a guest find all that this process has asked for.
pub(crate) fn environment() -> Vec<String> {
    let paths = PATHS.lock().unwrap_or_else(PoisonError::into_inner);
    paths.iter().map(|(name, path)| format!("{name}={}", path.display())).collect()
}
