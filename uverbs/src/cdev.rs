//! Opening the kernel's character devices, whose files may be late or out of date.
//!
//! A file in `/dev/infiniband` that was made by hand, or copied into a container, keeps its number
//! when the device gets another. udev also links each device from `/dev/char/MAJOR:MINOR`, some time
//! after the kernel has announced it.

use std::{
    fs::File,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use ibvrs_abi::kernel::netlink::*;
use ibvrs_core::{Doing, Errno, Error, Result};

use crate::netlink::{Attributes, Nldev};

/// Where the files should be.
pub const FOLDER: &str = "/dev/infiniband";
const UDEV_LINKS: &str = "/dev/char";
/// How long udev has to make its link, and how often that is looked for.
const UDEV_TIMEOUT: Duration = Duration::from_secs(5);
const UDEV_PAUSE: Duration = Duration::from_millis(10);

/// udev's link to the character device with this number.
pub fn udev_link(number: u64) -> PathBuf {
    Path::new(UDEV_LINKS).join(major_and_minor(number))
}

fn major_and_minor(number: u64) -> String {
    format!("{}:{}", libc::major(number), libc::minor(number))
}

/// Opens the character device with this number, which should be at `path`. It waits for udev only
/// on a machine that has udev's folder, and while the kernel has the device. The error is `path`'s.
pub fn open(path: &Path, number: u64) -> Result<File> {
    let mut deadline = None;
    loop {
        let error = match open_exactly(path, Some(number)) {
            Ok(file) => return Ok(file),
            Err(error) => error,
        };
        match open_exactly(&udev_link(number), Some(number)) {
            Ok(file) => return Ok(file),
            Err(link) if is_absence(&link) && udev_may_come(number) => {}
            Err(_) => return Err(error),
        }
        if Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + UDEV_TIMEOUT) {
            return Err(error);
        }
        thread::sleep(UDEV_PAUSE);
    }
}

fn is_absence(error: &Error) -> bool {
    matches!(error.errno(), Errno::ENOENT | Errno::ENODEV | Errno::ENXIO)
}

fn udev_may_come(number: u64) -> bool {
    let known = Path::new("/sys/dev/char");
    let is_gone = known.exists() && !known.join(major_and_minor(number)).exists();
    Path::new(UDEV_LINKS).is_dir() && !is_gone
}

/// Opens `path` if it is a character device, and has the `number` if that is known.
fn open_exactly(path: &Path, number: Option<u64>) -> Result<File> {
    let opening = format_args!("open {}", path.display());
    let file = File::options().read(true).write(true).open(path).doing(opening)?;
    let found = file.metadata().doing(opening)?;
    if found.file_type().is_char_device() && number.is_none_or(|number| number == found.rdev()) {
        return Ok(file);
    }
    let wanted = number.map_or("that it should be".to_owned(), major_and_minor);
    let cause = format!("{} is not the character device {wanted}", path.display());
    Err(Error::new(Errno::ENODEV, cause))
}

/// The number of the connection manager's device, if netlink tells it. The question makes the
/// kernel load the module `rdma_ucm`, whoever asks.
pub fn request_rdma_cm() -> Option<u64> {
    let question = [(RDMA_NLDEV_ATTR_CHARDEV_TYPE, &b"rdma_cm\0"[..])];
    let answer = Nldev::open()?.get(RDMA_NLDEV_CMD_GET_CHARDEV, &question)?;
    Attributes(&answer).get(RDMA_NLDEV_ATTR_CHARDEV)
}

/// Opens the connection manager's device, and has its module loaded if need be.
pub fn open_rdma_cm() -> Result<File> {
    /// The kernel's last answer, or 0. Each load of the module may give another.
    static NUMBER: AtomicU64 = AtomicU64::new(0);

    let (path, known) = (Path::new(FOLDER).join("rdma_cm"), NUMBER.load(Relaxed));
    if known != 0
        && let Ok(file) = open_exactly(&path, Some(known))
    {
        return Ok(file);
    }
    if let Some(number) = request_rdma_cm() {
        NUMBER.store(number, Relaxed);
        return open(&path, number);
    }
    open_exactly(&path, None).map_err(|error| match error.errno() {
        Errno::ENOENT => {
            Error::new(Errno::ENOENT, format!("{}; the module rdma_ucm provides it", error.cause()))
        }
        _ => error,
    })
}
