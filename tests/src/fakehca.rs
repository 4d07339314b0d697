//! The lab's pretend InfiniBand adapter, `fake0`.

use std::fs;
use std::path::PathBuf;

use crate::lab::modules;
use crate::shell::shell;

/// The kernel module behind `fake0`, for [`Kernel::Linux6_12`](crate::Kernel).
#[derive(Debug)]
pub struct FakeHca(PathBuf);

impl FakeHca {
    /// Builds the module if need be. Call it before [`Guest::run`](crate::Guest::run).
    #[must_use]
    pub fn build() -> Self {
        Self(modules().join("fakehca.ko"))
    }

    /// In a guest, makes a new `fake0` with these parameters of the module, in place of any other.
    #[track_caller]
    pub fn load(&self, parameters: &str) {
        let module = self.0.display();
        shell(&format!(
            "[[ ! -e /sys/module/fakehca ]] || rmmod fakehca; insmod '{module}' {parameters}"
        ));
    }
}

/// In a guest, gives fakehca one of the commands at the top of `fakehca.c`. When this returns, the
/// kernel's tables have changed and the events are queued. IPoIB reacts a little later.
#[track_caller]
pub fn control_fakehca(command: &str) {
    fs::write("/sys/class/infiniband/fake0/ctl", command)
        .unwrap_or_else(|error| panic!("fakehca refuses `{command}`: {error}"));
}
