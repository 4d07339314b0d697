//! Folders in which no other user can put a file, as code is loaded from them.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::geteuid;

const SHARED: u32 = Mode::S_IWGRP.union(Mode::S_IWOTH).bits();
const STICKY: u32 = Mode::S_ISVTX.bits();

/// Creates `folder` with its parents as needed, and returns its path free of symbolic links.
pub fn create(folder: &Path) -> Result<PathBuf> {
    let folder = path::absolute(folder)?;
    // Checking first keeps root, under `sudo -E`, from creating folders in a user's home.
    let existing = folder.ancestors().find(|path| path.exists()).context("no root folder")?;
    check_ancestry(&existing.canonicalize()?)?;

    // A umask such as 0177 would leave folders that cannot be entered. The command has one thread.
    let inherited = umask(Mode::empty());
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    umask(inherited);
    created?;
    let folder = folder.canonicalize()?;
    check_ancestry(&folder)?;
    ensure!(folder.metadata()?.mode() & SHARED == 0, "others can write to {}", folder.display());
    Ok(folder)
}

/// Checks that only we and root can replace `path` or any folder above it.
fn check_ancestry(path: &Path) -> Result<()> {
    // In a rootless container the host's root has another number. It always owns /proc.
    let host_root = fs::metadata("/proc").map_or(0, |proc| proc.uid());
    let trusted = [geteuid().as_raw(), 0, host_root];
    for folder in path.ancestors() {
        let (status, name) = (folder.symlink_metadata()?, folder.display());
        ensure!(status.is_dir(), "{name} is not a folder");
        ensure!(trusted.contains(&status.uid()), "{name} belongs to another user");
        // In a sticky folder, such as /tmp, others can add names but not replace ours.
        let protected = status.mode() & SHARED == 0 || status.mode() & STICKY != 0;
        ensure!(protected, "others can write to {name}");
    }
    Ok(())
}
