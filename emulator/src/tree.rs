//! Writing a folder that stands in for the root, for the preload of `ibvrs run`.

use std::{
    fmt::Display,
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

/// Such a folder. The modes in it do not depend on the umask, since the program may change its user.
pub struct Tree<'a>(&'a Path);

impl<'a> Tree<'a> {
    /// The one in this folder, which exists.
    pub fn new(root: &'a Path) -> Self {
        Self(root)
    }

    fn make_parents(&self, path: &str) -> io::Result<()> {
        for (end, _) in path.match_indices('/') {
            let folder = self.0.join(&path[..end]);
            if !folder.exists() {
                fs::create_dir(&folder)?;
                fs::set_permissions(folder, Permissions::from_mode(0o755))?;
            }
        }
        Ok(())
    }

    fn write(&self, path: impl Display, text: &str, mode: u32) -> io::Result<()> {
        let path = format!("sys/{path}");
        self.make_parents(&path)?;
        fs::write(self.0.join(&path), text)?;
        fs::set_permissions(self.0.join(path), Permissions::from_mode(mode))
    }

    /// Adds a file with one line. The path is from the root of sysfs.
    pub fn file(&self, path: impl Display, text: impl Display) -> io::Result<()> {
        self.write(path, &format!("{text}\n"), 0o444)
    }

    /// Adds one whose text the preload gets from libibverbs each time, under this name.
    pub fn attribute(&self, path: impl Display, name: impl Display) -> io::Result<()> {
        self.write(path, &format!("ibvrs attribute {name}"), libc::S_ISVTX | 0o444)
    }

    /// Both paths are from the root of sysfs, and the link is relative, as the kernel's are.
    pub fn link(&self, path: impl Display, target: impl Display) -> io::Result<()> {
        let path = format!("sys/{path}");
        self.symlink(&path, format!("{}{target}", "../".repeat(path.matches('/').count() - 1)))
    }

    /// Adds any link. The path is from the root.
    pub fn symlink(&self, path: &str, target: impl AsRef<Path>) -> io::Result<()> {
        self.make_parents(path)?;
        symlink(target, self.0.join(path))
    }
}
