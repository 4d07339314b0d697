//! What the tests of one run share. Under `cargo test` they are threads of one process, and under
//! nextest each is a process, so they meet in files.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;
use std::{env, process};

const RUN_VARIABLE: &str = "NEXTEST_RUN_ID";

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let run = env::var(RUN_VARIABLE).unwrap_or_else(|_| {
        let now = UNIX_EPOCH.elapsed().expect("the clock is set");
        format!("{}-{}", now.as_secs(), process::id())
    });
    let folder = env::current_exe().expect("the test's own path").with_file_name("runs").join(run);
    fs::create_dir_all(&folder).expect("the target folder is writable");
    folder
});

/// The process whose end is the end of the run.
pub(crate) fn runner() -> u32 {
    if env::var_os(RUN_VARIABLE).is_some() { parent_id() } else { process::id() }
}

/// A lock that one test of the run holds at a time. It can keep a path for the next holder.
#[derive(Debug)]
#[must_use]
pub struct Lock {
    path: PathBuf,
    _held: File,
}

impl Lock {
    /// Waits for the lock of this name.
    pub(crate) fn take(name: &str) -> Self {
        let path = FOLDER.join(name.replace('/', "-"));
        let file = File::options().create(true).append(true).open(&path).expect("a lock file");
        file.lock().expect("locking a file");
        Self { path, _held: file }
    }

    /// Removes and returns the path that an earlier holder has kept.
    pub(crate) fn take_path(&self) -> Option<PathBuf> {
        let kept = fs::read(&self.path).expect("reading a lock file");
        self.keep_path(Path::new(""));
        (!kept.is_empty()).then(|| OsString::from_vec(kept).into())
    }

    pub(crate) fn keep_path(&self, path: &Path) {
        fs::write(&self.path, path.as_os_str().as_encoded_bytes()).expect("writing a lock file");
    }
}
