//! The project's own files.

use std::path::Path;

use crate::shell::shell;

/// The root of the checkout that is being tested.
pub const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Copies the files that git does not ignore, as they are now and with their times, to a new folder.
pub fn copy_checkout(to: &Path) {
    shell(&format!(
        "mkdir '{0}'
         git -C '{CHECKOUT}' ls-files -z --cached --others --exclude-standard |
             tar -C '{CHECKOUT}' --null --ignore-failed-read -cT - | tar -xC '{0}'",
        to.display()
    ));
}
