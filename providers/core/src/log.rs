//! Lines on standard error. The libraries print nothing unless `IBVRS_LOG` asks, or a call is
//! about to hang.

use std::{fmt::Arguments, fs::File, io::Write, sync::LazyLock, time::Duration};

use crate::{env_flag, secure_env, uncancellable};

/// How long a call waits for someone else before it says, once, what it waits for.
pub const PATIENCE: Duration = Duration::from_secs(3);

/// How much `IBVRS_LOG` asks for.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Level {
    /// Nothing.
    Off,
    /// Why a call failed.
    Warn,
    /// Each control call too.
    Trace,
}

/// rdma-core's way to ask for errors: `VERBS_LOG_FILE` with a `VERBS_LOG_LEVEL` other than 0.
static FILE: LazyLock<Option<File>> = LazyLock::new(|| {
    let path = secure_env("VERBS_LOG_FILE").filter(|_| env_flag("VERBS_LOG_LEVEL"))?;
    uncancellable(|| File::options().create(true).append(true).open(path).ok())
});

static LEVEL: LazyLock<Level> = LazyLock::new(|| match std::env::var("IBVRS_LOG").as_deref() {
    Ok("trace") => Level::Trace,
    Ok("warn") => Level::Warn,
    Ok("off" | "") | Err(_) => Level::Off,
    Ok(other) => {
        say(format_args!("IBVRS_LOG is {other:?}, not off, warn or trace; taking it as warn"));
        Level::Warn
    }
});

/// Whether each control call is to be shown.
#[inline]
pub fn tracing() -> bool {
    *LEVEL == Level::Trace
}

/// Explains a failure, wherever that was asked for.
#[cold]
pub fn warn(line: Arguments<'_>) {
    if *LEVEL >= Level::Warn {
        say(line);
    }
    if let Some(file) = &*FILE {
        write(file, line);
    }
}

/// Prints a line on standard error.
#[cold]
pub fn say(line: Arguments<'_>) {
    write(std::io::stderr(), line);
}

/// One write, so that threads and processes do not mix their lines.
fn write(mut to: impl Write, line: Arguments<'_>) {
    // There is nowhere left to report a failure to write.
    let _ = uncancellable(|| to.write_all(format!("ibvrs: {line}\n").as_bytes()));
}
