//! Reading sysfs, where what cannot be read counts as absent. Paths start at its root.

use std::fs;

use ibvrs_devices::{is_shms, sysfs_root};

/// The names in a folder, sorted. What `ibvrs run` shows of shm0 is not the kernel's, and is left out.
pub fn names_in(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(sysfs_root().join(folder)).into_iter().flatten().flatten();
    let entries = entries.filter(|entry| !is_shms(&entry.path()));
    let mut names: Vec<_> = entries.flat_map(|entry| entry.file_name().into_string()).collect();
    names.sort();
    names
}

/// A file of one line, without its newline.
pub fn read(file: &str) -> Option<String> {
    Some(fs::read_to_string(sysfs_root().join(file)).ok()?.trim_end().to_owned())
}

/// The last part of the path that a link points to.
pub fn link_name(link: &str) -> Option<String> {
    Some(sysfs_root().join(link).read_link().ok()?.file_name()?.to_str()?.to_owned())
}
