//! What the emulator says: broken rules on standard error, and everything in the trace.

use std::{
    cell::{Cell, OnceCell},
    fmt::{self, Arguments, Display},
    fs::File,
    io::{self, Write},
};

use ibvrs_core::{Errno, log};

use crate::process::Memory;

/// A library that is wrong once is usually wrong for each request.
const MOST_PRINTED: u32 = 20;

thread_local! {
    static DEVICE: Cell<&'static str> = const { Cell::new("") };
    static PRINTED: Cell<u32> = const { Cell::new(0) };
    static TRACE: OnceCell<File> = const { OnceCell::new() };
}

/// Adds text to the trace, if there is one.
macro_rules! trace {
    ($($text:tt)*) => {
        $crate::report::trace(format_args!($($text)*))
    };
}

/// Names a rule of the adapter's or the kernel's that the program's library has broken.
macro_rules! violation {
    ($($text:tt)*) => {
        $crate::report::say(format_args!($($text)*))
    };
}

pub fn start(device: &'static str, trace: Option<File>) {
    DEVICE.set(device);
    TRACE.with(|cell| trace.map(|file| cell.set(file)));
}

pub fn is_tracing() -> bool {
    TRACE.with(|trace| trace.get().is_some())
}

pub fn trace(text: Arguments<'_>) {
    TRACE.with(|trace| trace.get().map(|mut file| file.write_all(text.to_string().as_bytes())));
}

pub fn say(text: Arguments<'_>) {
    trace!(" REPORT: {text}\n");
    let line = match PRINTED.replace(PRINTED.get().saturating_add(1)) {
        ..MOST_PRINTED => format!("ibvrs: emulated {}: {text}\n", DEVICE.get()),
        MOST_PRINTED => format!("ibvrs: emulated {}: further reports are left out\n", DEVICE.get()),
        _ => return,
    };
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Refuses a feature as an adapter that lacks it does. Programs probe for those, so it is no report.
pub fn not_modelled(feature: &str) -> Errno {
    trace!(" (not modelled: {feature})");
    log::warn(format_args!("emulated {}: the emulator lacks {feature}", DEVICE.get()));
    Errno::EOPNOTSUPP
}

/// Bytes in memory order, in words of eight. With a program's memory, a word that points into it shows
/// as `pointer`, since that differs from run to run.
pub struct Hex<'a>(pub &'a [u8], pub Option<&'a Memory>);

impl Display for Hex<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, word) in self.0.chunks(8).enumerate() {
            out.write_str(if index == 0 { "" } else { "." })?;
            let address = word.try_into().map(u64::from_ne_bytes).ok().filter(|it| it >> 22 != 0);
            match self.1.zip(address).and_then(|(memory, address)| memory.get::<u8>(address)) {
                Some(_) => out.write_str("pointer")?,
                None => word.iter().try_for_each(|byte| write!(out, "{byte:02x}"))?,
            }
        }
        Ok(())
    }
}
