//! The manager's part of the fabric's folder.
//!
//! - `processes/ID` is the FIFO on which a process takes its messages. Only that process reads it,
//!   so it can be opened for writing just while the process lives, whether stopped or not.
//! - `ports/NAMESPACE-SPACE-PORT/` has an entry for each binding of that port.
//!
//! Everything is made under a draft's name and then renamed, so nobody sees it half made, or with the
//! mode that the umask gave it. Calls that open a descriptor are for the keeper's table.

use std::{
    fmt,
    fs::{self, Permissions},
    hash::{BuildHasher, RandomState},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use ibvrs_core::{Doing, Errno, PrivateFd, Result};
use ibvrs_shm::Fabric;
use nix::{
    fcntl::{OFlag, open},
    sys::stat::Mode,
    unistd::mkfifo,
};

const FLAGS: OFlag = OFlag::O_NONBLOCK.union(OFlag::O_CLOEXEC);

/// Names a process's manager. Unlike a PID, it is never used again and is the same in any namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId(pub u64);

impl ProcessId {
    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self)
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

#[derive(Clone)]
pub struct Folder {
    pub own: ProcessId,
    pub ports: PathBuf,
    processes: PathBuf,
}

impl Folder {
    pub fn prepare(fabric: &Fabric) -> Result<Self> {
        let root = fabric.file("cm");
        let (ports, processes) = (root.join("ports"), root.join("processes"));
        for folder in [&root, &ports, &processes] {
            make_folder(folder).doing(format_args!("make {}", folder.display()))?;
        }
        // A forked child has its parent's random keys.
        let own = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
        Ok(Self { own: ProcessId(own), ports, processes })
    }

    fn fifo(&self, process: ProcessId) -> PathBuf {
        self.processes.join(process.to_string())
    }

    /// Where a process puts a port's folder together.
    pub fn port_draft(&self, process: ProcessId) -> PathBuf {
        self.ports.join(format!("draft-{process}"))
    }

    /// Makes this process's FIFO. It is open for writing too, so that it never reads as ended.
    pub fn create_fifo(&self) -> Result<PrivateFd> {
        let path = self.fifo(self.own);
        let draft = path.with_extension("draft");
        let create = || -> io::Result<_> {
            mkfifo(&draft, Mode::S_IRUSR | Mode::S_IWUSR)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
            let fifo = PrivateFd::from(open(&draft, OFlag::O_RDWR | FLAGS, Mode::empty())?);
            fs::rename(&draft, &path).map(|()| fifo)
        };
        let created = create().inspect_err(|_| _ = fs::remove_file(&draft));
        created.doing(format_args!("make {}", path.display()))
    }

    /// Opens a process's FIFO for writing, or returns `None` if the process has ended.
    pub fn open_fifo(&self, process: ProcessId) -> Result<Option<PrivateFd>> {
        match open(&self.fifo(process), OFlag::O_WRONLY | FLAGS, Mode::empty()) {
            Err(Errno::ENXIO | Errno::ENOENT) => {
                self.remove(process);
                Ok(None)
            }
            opened => opened.map(|fifo| Some(fifo.into())).doing("reach another process"),
        }
    }

    pub fn is_alive(&self, process: ProcessId) -> Result<bool> {
        Ok(process == self.own || self.open_fifo(process)?.is_some())
    }

    /// Removes the files of a process that has ended. Another may have done so already.
    pub fn remove(&self, process: ProcessId) {
        let _ = fs::remove_dir_all(self.port_draft(process));
        let _ = fs::remove_file(self.fifo(process));
    }

    /// Removes some of the FIFOs of processes that have ended.
    pub fn sweep(&self) {
        let some = sample(&self.processes);
        some.iter().filter_map(|name| ProcessId::parse(name)).for_each(|it| _ = self.is_alive(it));
    }
}

/// Makes a folder for this user alone, whatever the umask. It may exist already.
pub fn make_folder(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => fs::set_permissions(path, Permissions::from_mode(0o700)),
    }
}

/// A few of the names in a folder. Each new process examines that many, which keeps what the dead leave
/// from piling up, at a cost that does not grow with the number of the living.
pub fn sample(folder: &Path) -> Vec<String> {
    const LISTED: usize = 256;
    const CHOSEN: usize = 8;

    let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(LISTED);
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    fastrand::choose_multiple(names, CHOSEN)
}
