//! shm0 in a process that is short of descriptors. The limit is the process's, so this is one test.

use std::{fs, sync::mpsc, thread, time::Duration};

use ibvrs_core::Errno;
use ibvrs_shm::{Fabric, Host, Shm};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};

fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn under_limit<T: Send + 'static>(limit: u64, call: impl FnOnce() -> T + Send + 'static) -> T {
    let ((soft, hard), (report, result)) = (getrlimit(RLIMIT_NOFILE).unwrap(), mpsc::channel());
    setrlimit(RLIMIT_NOFILE, limit, hard).unwrap();
    thread::spawn(move || report.send(call()));
    let result = result.recv_timeout(Duration::from_secs(20));
    setrlimit(RLIMIT_NOFILE, soft, hard).unwrap();
    result.unwrap_or_else(|_| panic!("no return under a limit of {limit}"))
}

#[test]
fn opening_fails_cleanly_and_closing_returns_under_every_limit() {
    let parent = tempfile::tempdir().unwrap();
    let host = Host::new(Fabric::at(parent.path().join("fabric")).unwrap());
    let adapter = host.adapters().unwrap().remove(0);
    let before = open_descriptors();
    let mut outcomes = Vec::new();
    for limit in 0..before as u64 + 16 {
        let (device, adapter) = (Shm::open(&adapter).unwrap(), adapter.clone());
        under_limit(limit, || drop(device));
        let opened = under_limit(limit, move || Shm::open(&adapter).map(drop));
        outcomes.push(opened.map_err(|error| error.errno()));
        assert_eq!(open_descriptors(), before, "a leak under a limit of {limit}");
    }
    outcomes.dedup();
    assert_eq!(outcomes, [Err(Errno::EMFILE), Ok(())]);
}
