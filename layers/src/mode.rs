//! Which layers a process has asked for.

use std::{ffi::OsString, sync::LazyLock};

use ibvrs_core::{log, secure_env};

/// The environment's wishes. Any layer brings the counters with it.
#[derive(Clone, Copy)]
pub struct Mode {
    /// Whether there is a layer at all.
    pub is_on: bool,
    /// Whether each request is followed from its post to its completion.
    pub tracks: bool,
    /// Whether failures and hangs get their causes.
    pub explains: bool,
    /// Whether mistakes are looked for before they fail, and reported as findings.
    pub checks: bool,
    /// Whether there is a timeline.
    pub traces: bool,
}

impl Mode {
    /// Names the folder of the [`Job`](crate::finding::Job), or is `1`.
    pub const CHECK: &str = "IBVRS_CHECK";
    /// Names the file of the [`Timeline`](crate::trace::Timeline).
    pub const TRACE: &str = "IBVRS_TRACE";
    /// Is `1`.
    pub const TOP: &str = "IBVRS_TOP";
}

/// The value of one of those variables, unless it is off.
pub(crate) fn setting(name: &str) -> Option<OsString> {
    secure_env(name).filter(|value| !matches!(value.as_encoded_bytes().trim_ascii(), b"" | b"0"))
}

/// This process's mode.
#[inline]
pub fn mode() -> Mode {
    static MODE: LazyLock<Mode> = LazyLock::new(|| {
        let [checks, traces, counts] =
            [Mode::CHECK, Mode::TRACE, Mode::TOP].map(|name| setting(name).is_some());
        let explains = checks || log::explaining();
        let tracks = explains || traces;
        Mode { is_on: tracks || counts, tracks, explains, checks, traces }
    });
    *MODE
}
