//! Lines on standard error. The libraries print nothing unless `IBVRS_LOG` asks, a call is
//! about to hang, or a device's C provider is refused.

use std::{fmt::Arguments, fs::File, io::Write, sync::LazyLock, time::Duration};

use crate::{secure_env, uncancellable};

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

/// rdma-core's way to ask for messages: `VERBS_LOG_FILE`, with a `VERBS_LOG_LEVEL` from 1 for errors
/// to 4 for everything.
static FILE: LazyLock<Option<(File, u32)>> = LazyLock::new(|| {
    let level = std::env::var("VERBS_LOG_LEVEL").ok()?.parse().unwrap_or(1);
    let path = secure_env("VERBS_LOG_FILE").filter(|_| level != 0)?;
    Some((uncancellable(|| File::options().create(true).append(true).open(path).ok())?, level))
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

/// Whether failures are explained on standard error.
pub fn explaining() -> bool {
    *LEVEL >= Level::Warn
}

/// Explains a failure, wherever that was asked for.
#[cold]
pub fn warn(line: Arguments<'_>) {
    if explaining() {
        say(line);
    }
    if let Some((file, _)) = &*FILE {
        write(file, line);
    }
}

/// Passes on a C provider's message, of one of `VERBS_LOG_LEVEL`'s levels, if anyone wants it.
pub fn relay(level: u32, message: impl FnOnce() -> Option<Vec<u8>>) {
    const WARNING: u32 = 2;

    let file = FILE.as_ref().filter(|(_, wanted)| level <= *wanted);
    let shown = tracing() || explaining() && level <= WARNING;
    let Some(message) = (shown || file.is_some()).then(message).flatten() else { return };
    if shown {
        say(format_args!("{}", String::from_utf8_lossy(&message).trim_end()));
    }
    if let Some((file, _)) = file {
        let _ = uncancellable(|| Write::write_all(&mut &*file, &message));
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
