//! When a program is better off on the system's libibverbs than on ours.
//!
//! That is so if we would refuse one of its devices, or if a vendor's library that it may link does
//! not load on ours. A child process finds that out, with the libraries that the program would have.
//! It is started only if a device needs a C provider or the machine's rdma-core is a new one.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, fs};

use anyhow::{Result, bail};
use ibvrs_abi::private::Layout;
use ibvrs_installation::{Installation, REFUSED, SONAME, named_release};
use libibverbs_rs::Discovery;
use libloading::os::unix::{Library, RTLD_NOW};
use serde::{Deserialize, Serialize};

use crate::libdir::Libdir;
use crate::shm;

/// What the user has asked for that rdma-core does not have, if anything. `shm` is the flag.
pub fn demand(shm: Option<bool>, explain: bool) -> Option<&'static str> {
    let is = |name, wanted: fn(OsString) -> bool| env::var_os(name).is_some_and(wanted);
    let demands = [
        ("--explain", explain),
        ("--shm", shm == Some(true)),
        ("IBVRS_SHM=1", shm.or_else(shm::setting) == Some(true)),
        ("IBVRS_LOG", is("IBVRS_LOG", |level| !level.is_empty() && level != "off")),
        ("IBVRS_PROVIDERS=native", is("IBVRS_PROVIDERS", |choice| choice == "native")),
    ];
    demands.into_iter().find_map(|(demand, is_made)| is_made.then_some(demand))
}

/// A program that is about to run.
pub struct Job<'a> {
    pub program: &'a OsStr,
    /// From [`demand`].
    pub demand: Option<&'static str>,
    pub shm: bool,
    pub needs_c_provider: bool,
}

impl Job<'_> {
    /// The library to run it on, if not ours. It is an error if the user's demand rules that out.
    pub fn fallback(&self, libdir: &Libdir) -> Result<Option<Fallback>> {
        let Some(system) = Installation::all().next() else { return Ok(None) };
        let named = named_release(&system.library).and_then(Layout::of);
        if !self.needs_c_provider && named.is_some_and(|row| row.abi == system.abi) {
            return Ok(None);
        }
        // Where the child cannot be started, our library says for itself what it refuses.
        let obstacles = find_obstacles(libdir).unwrap_or_default();
        let Some(Obstacle { reason, .. }) = obstacles.into_iter().find(|it| self.meets(it)) else {
            return Ok(None);
        };
        if let Some(demand) = self.demand {
            bail!("{demand} needs our libibverbs, but {reason}");
        }
        Ok(Some(Fallback { system, reason }))
    }

    /// Any descendant may link a vendor's library. But where that doubt would cost shm0 or what the
    /// user has asked for, only the program itself counts.
    fn meets(&self, obstacle: &Obstacle) -> bool {
        let Some(library) = &obstacle.library else { return true };
        !self.shm && self.demand.is_none() || links(self.program, library)
    }
}

fn links(program: &OsStr, library: &str) -> bool {
    let ask = |file| Command::new("ldd").arg(file).stdin(Stdio::null()).output().ok();
    let listing = which::which(program).ok().and_then(ask);
    listing.is_some_and(|it| String::from_utf8_lossy(&it.stdout).contains(library))
}

/// The decision to leave a program to rdma-core. `Display` gives the line that says so.
pub struct Fallback {
    system: Installation,
    reason: String,
}

impl Fallback {
    /// Leaves the environment as it is, unless that would lead back to our library.
    pub fn apply_to(&self, command: &mut Command) {
        if !self.system.is_default() {
            let preloads = env::var_os("LD_PRELOAD").unwrap_or_default();
            let mut kept = OsString::new();
            for file in env::split_paths(&preloads).filter(|file| !file.ends_with(SONAME)) {
                kept.extend([file.as_os_str(), ":".as_ref()]);
            }
            kept.push(&self.system.library);
            command.env("LD_PRELOAD", kept);
        }
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "running on the system's libibverbs, not on ours, because {}", self.reason)
    }
}

#[derive(Serialize, Deserialize)]
struct Obstacle {
    reason: String,
    /// The start of a soname, if it stops only the programs which link that.
    library: Option<String>,
}

fn find_obstacles(libdir: &Libdir) -> io::Result<Vec<Obstacle>> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("run-child").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    libdir.apply_to(&mut command, false);
    let mut child = command.spawn()?;
    let output = child.stdout.take().map(io::read_to_string);
    // There is no status to be had if the program is to start with `SIGCHLD` ignored.
    let ending = child.wait().map_or(String::new(), |status| format!(" ({status})"));
    let output = output.transpose()?.unwrap_or_default();
    let report = output.lines().find_map(|line| serde_json::from_str(line).ok());
    Ok(report.unwrap_or_else(|| {
        let reason = format!("loading the machine's providers on ours ended a process{ending}");
        vec![Obstacle { reason, library: None }]
    }))
}

/// The child's part. Its report has a line of its own, whatever the providers print.
pub fn report_obstacles(out: &mut impl Write) -> Result<()> {
    let scan = Discovery::new().shm(false).scan();
    let unusable = scan.iter().flat_map(|scan| scan.unusable());
    let devices = unusable.filter(|it| it.reason().starts_with(REFUSED)).map(|it| Obstacle {
        reason: format!("{} is not listed: {}", it.name(), it.reason()),
        library: None,
    });
    let libraries = vendor_libraries().into_iter().filter_map(|file| try_loading(&file));
    let obstacles = Vec::from_iter(devices.chain(libraries));
    Ok(writeln!(out, "\n{}", serde_json::to_string(&obstacles)?)?)
}

/// The providers that programs link too, such as libmlx5. Their folder has only links to them.
fn vendor_libraries() -> Vec<PathBuf> {
    let folder = Installation::all().next().and_then(|system| system.providers);
    let entries = folder.into_iter().flat_map(fs::read_dir).flatten().flatten();
    entries.map(|it| it.path()).filter(|it| it.is_symlink()).flat_map(fs::canonicalize).collect()
}

#[allow(unsafe_code)]
fn try_loading(file: &Path) -> Option<Obstacle> {
    // SAFETY: it is one of the machine's providers, whose constructors only register them.
    let error = unsafe { Library::open(Some(file), RTLD_NOW) }.map(std::mem::forget).err()?;
    let cause = std::error::Error::source(&error)?.to_string();
    let (name, _) = file.file_name()?.to_str()?.split_once(".so")?;
    // What it misses of another library, it misses on rdma-core as well.
    cause.contains("IBVERBS_").then(|| Obstacle {
        reason: format!("the system's {name} needs a newer libibverbs: {cause}"),
        library: Some(format!("{name}.so")),
    })
}
