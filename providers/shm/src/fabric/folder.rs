//! The birth and the end of a fabric's files. Neither makes anyone wait for another process, which may
//! be stopped half-way.
//!
//! The files are in a subfolder, which is made under another name with its [`Commons`] and then renamed
//! into place. So it is never empty while it is in use. Whoever finds that no slot is locked *dooms* it,
//! by a compare-and-swap that fails if anyone has joined since. Anyone who finds it doomed removes it,
//! through a descriptor, so that a slow one cannot hit its successor.
//!
//! The fabric's own folder keeps other users out. The subfolder and its files do not, so that an
//! endpoint which has dropped its privileges still reaches them through its descriptor.
//!
//! What keeps a descriptor runs on the [`Keeper`](ibvrs_core::Keeper)'s thread.

use std::{
    ffi::CString,
    fs::{self, DirBuilder, Permissions},
    io::ErrorKind,
    ops::Range,
    os::{
        fd::AsFd,
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
    time::Duration,
};

use ibvrs_core::{Doing, Errno, Error, PrivateFd, Result};
use nix::{
    dir::Dir,
    fcntl::{AT_FDCWD, OFlag, renameat},
    sys::stat::{Mode, fchmod},
    unistd::{UnlinkatFlags, geteuid, unlinkat},
};

use super::{Fabric, Groups};
use crate::{
    limits::{SLOT_BITS, SLOTS},
    os::{self, Growing, Hold},
    shared::{Aliases, Joins, Segment},
    subnet::{Adapter, Directory, Subnet},
};

/// The name of the file of the [`Commons`]. An endpoint locks the byte of its slot there.
pub const COMMONS: &str = "port";
/// The file in which endpoints lock the byte of their version. That has never moved, so any two
/// versions notice each other.
const VERSIONS: &str = "members";
const ALL_VERSIONS: Range<u64> = 0..1 << 16;
/// How the name of a subfolder starts that is not in place yet, or no longer.
const ASIDE: &str = "aside-";
/// Each further try at joining means that the last endpoint was removing the fabric just then.
const ROUNDS: usize = 1000;

crate::shared_struct! {
    /// What all endpoints share. It starts as zeros, and the ports follow it in its file.
    pub struct Commons {
        pub directory: Directory,
        joins: Joins,
        /// A bit for each slot that seems to be taken. Only the locks know.
        taken: [AtomicU64; (1 << SLOT_BITS) / 64],
        pub groups: Groups,
        /// The id of each slot's latest endpoint. The one before may still be in the middle of ending.
        pub occupants: [AtomicU64; 1 << SLOT_BITS],
        /// The number of that endpoint's port, or of the last to have had one.
        ports: [AtomicU32; 1 << SLOT_BITS],
        pub aliases: Aliases,
    }
}

/// A subfolder, as it was found.
pub struct Folder {
    pub folder: PrivateFd,
    /// The file of the commons, for locks. A mapping would keep those in forked children.
    pub locks: PrivateFd,
    pub subnet: Subnet,
}

impl Folder {
    /// `None` if there is none, or it is being removed.
    pub fn open(fabric: &Fabric) -> Result<Option<Self>> {
        let path = fabric.subfolder();
        let doing = format_args!("open {}", path.display());
        let folder = match os::open(&path, OFlag::O_DIRECTORY) {
            Err(Errno::ENOENT) => return Ok(None),
            folder => folder.doing(doing)?,
        };
        let open = || os::open_in(&folder, COMMONS, OFlag::O_RDWR);
        let (locks, mapped) = match open().and_then(|locks| Ok((locks, open()?))) {
            Err(Errno::ENOENT) => return remove(fabric, &folder).map(|()| None),
            files => files.doing(doing)?,
        };
        let has_bytes = os::inspect(&mapped).doing(doing)?.st_size != 0;
        let memory = has_bytes.then(|| Growing::new(mapped.as_fd())).transpose()?;
        let subnet = memory.and_then(|memory| Subnet::new(fabric, memory)).ok_or_else(|| {
            Error::new(Errno::EPROTO, format!("{} is damaged; remove it", path.display()))
        })?;
        Ok(Some(Self { subnet, folder, locks }))
    }

    /// Whether any other open file has a slot.
    pub fn has_endpoints(&self) -> Result<bool> {
        let slots = SLOTS.start.into()..SLOTS.end.into();
        Ok(os::locked_byte(&self.locks, slots).doing("look for the fabric's endpoints")?.is_some())
    }

    /// Removes the fabric if it has had endpoints and has none now. Returns whether it is doomed.
    pub fn remove_if_abandoned(&self, fabric: &Fabric) -> Result<bool> {
        let is_doomed = self.subnet.joins.doom_unless(|| self.has_endpoints())?;
        if is_doomed {
            names_in(&self.folder)
                .filter_map(|it| it.to_str().ok()?.parse().ok())
                .for_each(|it| self.remove_segment(it));
            self.subnet.ports().for_each(|port| port.store_counters(fabric));
            remove(fabric, &self.folder)?;
        }
        Ok(is_doomed)
    }

    /// Locks a slot. `None` means that the fabric has been doomed meanwhile.
    fn take_slot(&self) -> Result<Option<u32>> {
        let (commons, joins) = (&*self.subnet, self.subnet.joins.count());
        let is_taken = |slot: &u32| commons.taken_word(*slot).load(Relaxed) >> (slot % 64) & 1 != 0;
        // Two that seem taken are tried first, by turns, so that those of the dead are used again.
        let suspects = SLOTS.filter(is_taken);
        let first = joins as usize / 2 * 2 % suspects.clone().count().max(1);
        let unused = SLOTS.filter(|slot| !is_taken(slot));
        for slot in suspects.skip(first).take(2).chain(unused).chain(SLOTS) {
            if os::lock_byte(&self.locks, Hold::Alone, slot.into()).doing("lock a slot")? {
                commons.taken_word(slot).fetch_or(1 << (slot % 64), Relaxed);
                return Ok(commons.joins.add().then_some(slot));
            }
        }
        let cause = format!("the fabric has its limit of {} open devices", SLOTS.len());
        Err(Error::new(Errno::EUSERS, cause))
    }

    /// Joins the fabric, which is made if need be. Returns the slot too.
    pub fn join(fabric: &Fabric) -> Result<(Self, u32)> {
        for _ in 0..ROUNDS {
            match Self::open(fabric)? {
                None => create(fabric)?,
                Some(folder) if folder.remove_if_abandoned(fabric)? => {}
                Some(folder) => {
                    if let Some(slot) = folder.take_slot()? {
                        // The peers of a dead endpoint may still have its file mapped.
                        folder.remove_segment(slot);
                        return Ok((folder, slot));
                    }
                }
            }
        }
        let cause = format!("{} cannot be cleared; remove it", fabric.subfolder().display());
        Err(Error::new(Errno::EBUSY, cause))
    }

    /// Puts the endpoint in a slot on an adapter, whose host joins the subnet if it is new.
    pub fn plug_in(&self, slot: u32, adapter: &Adapter) -> Result<u16> {
        let number = self.subnet.add(adapter, |memory, length| {
            let file = os::open_in(&self.folder, COMMONS, OFlag::O_RDWR).doing("add a port")?;
            os::allocate(&file, 0..length)
                .map_err(|it| super::out_of_room(adapter.fabric(), length, it))?;
            memory.cover(file.as_fd())
        })?;
        self.subnet.ports[slot as usize].store(number.into(), SeqCst);
        Ok(number)
    }

    /// Removes the segment in a slot that is ours, or of a doomed fabric. Its port keeps its counts.
    pub fn remove_segment(&self, slot: u32) {
        let name = slot.to_string();
        if let Some(segment) = map_segment(&self.folder, name.as_ref()) {
            let port = self.subnet.port(segment.identity.port.load(Relaxed) as u16);
            port.inspect(|port| port.retire(&segment));
        }
        let _ = unlinkat(&self.folder, &*name, UnlinkatFlags::NoRemoveDir);
    }
}

/// Maps as much of a segment as there is now.
pub fn map_segment(folder: impl AsFd, path: &Path) -> Option<Segment> {
    let file = os::open_in(folder, path, OFlag::O_RDWR).ok()?;
    Segment::new(Growing::new(file.as_fd()).ok()?.into(), Box::new(|_| ()))
}

impl Commons {
    /// The number of the port that the endpoint in a slot is on.
    pub fn port_of_slot(&self, slot: u32) -> u32 {
        self.ports.get(slot as usize).map_or(0, |number| number.load(SeqCst))
    }

    fn taken_word(&self, slot: u32) -> &AtomicU64 {
        &self.taken[slot as usize / 64]
    }

    /// Notes that a slot is about to be unlocked.
    pub fn vacate(&self, slot: u32) {
        self.taken_word(slot).fetch_and(!(1 << (slot % 64)), Relaxed);
    }
}

/// Makes a folder with this mode, whatever the umask.
fn make_folder(path: &Path, mode: u32) -> std::io::Result<()> {
    DirBuilder::new().mode(mode).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Makes the fabric's folder if need be, and checks that it is closed to other users. Returns `false`
/// if its last endpoint removed it meanwhile.
fn prepare(fabric: &Fabric) -> Result<bool> {
    let (path, folder) = (fabric.folder(), fabric.folder().display());
    let has_parent = || path.parent().is_some_and(Path::exists);
    match make_folder(path, 0o700) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        Err(error) if error.kind() == ErrorKind::NotFound && has_parent() => return Ok(false),
        made => made.doing(format_args!("make the fabric {folder}"))?,
    }
    let found = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        found => found.doing(format_args!("inspect the fabric {folder}"))?,
    };
    if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o077 != 0 {
        let cause = format!("the fabric {folder} is not a folder of this user's with mode 0700");
        return Err(Error::new(Errno::EACCES, cause));
    }
    // Its maker may be stopped between its two calls.
    if found.mode() & 0o700 != 0o700 {
        let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
    }
    Ok(true)
}

/// Says which version is in use for as long as the file is open, and refuses any other.
pub fn declare_version(fabric: &Fabric, version: u64) -> Result<PrivateFd> {
    let path = fabric.folder().join(VERSIONS);
    let doing = format_args!("lock {}", path.display());
    let mut file = Err(Errno::ENOENT);
    for _ in 0..ROUNDS {
        // Its maker, under a strict umask, may not have given it its mode yet.
        if matches!(file, Err(Errno::EACCES)) {
            let _ = fs::set_permissions(&path, Permissions::from_mode(0o600));
        }
        if matches!(file, Err(Errno::ENOENT | Errno::EACCES)) && prepare(fabric)? {
            file = os::open(&path, OFlag::O_RDWR | OFlag::O_CREAT);
        }
    }
    let file = file.doing(format_args!("make the fabric {}", fabric.folder().display()))?;
    os::lock_byte(&file, Hold::Shared, version).doing(doing)?;
    for others in [ALL_VERSIONS.start..version, version + 1..ALL_VERSIONS.end] {
        if let Some(theirs) = os::locked_byte(&file, others).doing(doing)? {
            let cause = format!(
                "the fabric {} is in use by shm0 version {theirs}, and this is version {version}; \
                 use one version, or another IBVRS_FABRIC",
                fabric.folder().display()
            );
            return Err(Error::new(Errno::EPROTO, cause));
        }
    }
    Ok(file)
}

fn aside(fabric: &Fabric) -> Result<PathBuf> {
    Ok(fabric.folder().join(format!("{ASIDE}{:x}", super::random()?)))
}

/// Makes the subfolder, unless somebody else does so first.
fn create(fabric: &Fabric) -> Result<()> {
    let (path, doing) =
        (aside(fabric)?, format_args!("make the fabric {}", fabric.folder().display()));
    match prepare(fabric)?.then(|| make_folder(&path, 0o711)) {
        None => return Ok(()),
        Some(Err(error)) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Some(made) => made.doing(doing)?,
    }
    let file = os::open(&path.join(COMMONS), OFlag::O_RDWR | OFlag::O_CREAT);
    let made = file.and_then(|file| {
        fchmod(&file, Mode::from_bits_truncate(0o666))?;
        os::allocate(file, 0..size_of::<Commons>())
    });
    if made.is_err() || fs::rename(&path, fabric.subfolder()).is_err() {
        let _ = fs::remove_file(path.join(COMMONS));
        let _ = fs::remove_dir(&path);
    }
    made.map_err(|errno| super::out_of_room(fabric, size_of::<Commons>(), errno))
}

fn names_in(folder: &PrivateFd) -> impl Iterator<Item = CString> {
    let listing = Dir::openat(folder, ".", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty());
    let names = listing.into_iter().flatten().flatten().map(|entry| entry.file_name().to_owned());
    // The listing is closed first, since the caller needs descriptors too.
    Vec::from_iter(names.filter(|name| ![c".", c".."].contains(&name.as_c_str()))).into_iter()
}

/// Removes a doomed subfolder.
fn remove(fabric: &Fabric, folder: &PrivateFd) -> Result<()> {
    for name in names_in(folder) {
        let name = name.as_c_str();
        if unlinkat(folder, name, UnlinkatFlags::NoRemoveDir) == Err(Errno::EISDIR) {
            // A tree can be removed only by its path, so it gets one that is ours alone.
            let path = aside(fabric)?;
            let _ = renameat(folder, name, AT_FDCWD, &path).map(|()| fs::remove_dir_all(&path));
        }
    }
    let _ = fs::remove_dir(fabric.subfolder());
    Ok(())
}

/// Removes the fabric's folder if nobody uses it, and it holds nothing that is not ours.
pub fn tidy(fabric: &Fabric) {
    /// What is so old was left by a process that died while it made or removed the subfolder.
    const ABANDONED: Duration = Duration::from_secs(600);

    let (folder, versions) = (fabric.folder(), fabric.folder().join(VERSIONS));
    let file = os::open(&versions, OFlag::O_RDONLY);
    if file.is_ok_and(|file| os::locked_byte(file, ALL_VERSIONS) != Ok(None)) {
        return;
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = entry.metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok());
        if entry.file_name().to_string_lossy().starts_with(ASIDE) && age > Some(ABANDONED) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    let _ = fs::remove_file(versions);
    let _ = fs::remove_dir(folder);
}
