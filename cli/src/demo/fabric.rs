//! The demo's child processes: on a fabric of their own, for a limited time, and never orphaned.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::{Signal, raise};
use nix::unistd::getppid;
use tempfile::TempDir;
use wait_timeout::ChildExt;

use crate::libdir::{self, Libdir};
use crate::shm;

/// Many times what any child needs, even on a busy machine.
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// A shm0 fabric that no other program is on. Its files go when it is dropped or we are
/// interrupted, as processes that are killed or never close their device leave theirs.
pub struct Fabric {
    /// The fabric is a folder in this one, so that no straggler can create it again.
    folder: TempDir,
    libdir: Libdir,
}

/// A running child. Dropping it kills the process.
pub struct ChildProcess {
    child: Child,
    deadline: Instant,
    /// Unnamed files, which unlike pipes never make the child wait for us.
    stdout: File,
    stderr: File,
}

impl Fabric {
    pub fn new() -> Result<Self> {
        let libdir = libdir::unpack()?;
        let interruptions = Signal::SIGHUP | Signal::SIGINT | Signal::SIGTERM;
        // Children inherit the mask, which leaves their end to `die_with`.
        interruptions.thread_block()?;
        let folder =
            TempDir::with_prefix_in("ibvrs-demo-", "/dev/shm").context("shm0 needs /dev/shm")?;
        let path = folder.path().to_owned();
        thread::spawn(move || {
            let signal = interruptions.wait().expect("the set holds valid signals");
            let _ = fs::remove_dir_all(path);
            // Die of the signal itself, so that a calling shell stops too.
            let _ = interruptions.thread_unblock().and_then(|()| raise(signal));
        });
        Ok(Self { folder, libdir })
    }

    /// Starts this program again, in the [`Role`](super::Role) that the words `role` name.
    pub fn start<S: AsRef<OsStr>>(
        &self,
        role: impl IntoIterator<Item = S>,
        stdin: Stdio,
    ) -> Result<ChildProcess> {
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let mut command = Command::new(env::current_exe()?);
        command.args(["demo-child", &process::id().to_string()]).args(role);
        command.env(shm::VARIABLE, "1").env("IBVRS_FABRIC", self.folder.path().join("fabric"));
        command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        self.libdir.apply_to(&mut command, true);
        let child = command.spawn().context("cannot start a process")?;
        Ok(ChildProcess { child, deadline: Instant::now() + TIME_LIMIT, stdout, stderr })
    }
}

/// In a child, has the kernel kill it when `parent` ends, however that comes about. This
/// outlasts `exec`.
pub fn die_with(parent: i32) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(getppid().as_raw() == parent, "the demo has ended");
    Ok(())
}

impl ChildProcess {
    /// Whether the process is alive and has time left.
    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_none() && Instant::now() < self.deadline)
    }

    /// Waits for success and returns the standard output. An error carries the standard error.
    pub fn finish(&mut self) -> Result<String> {
        let time_left = self.deadline.saturating_duration_since(Instant::now());
        let status = self.child.wait_timeout(time_left)?;
        let status = status.with_context(|| format!("no result after {TIME_LIMIT:?}"))?;
        let complaint = contents(&mut self.stderr)?;
        ensure!(status.success(), "{} ({status})", complaint.trim_start_matches("ibvrs: ").trim());
        Ok(contents(&mut self.stdout)?)
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // Both do nothing once the child has been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn contents(file: &mut File) -> io::Result<String> {
    file.rewind()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
