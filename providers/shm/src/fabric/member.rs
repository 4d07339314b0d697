//! Membership, kept by the kernel as locks on bytes of the file `members`.
//!
//! A member locks three bytes: its version's (shared), its slot's and its id's. The locks belong
//! to an open file that only a mapping keeps open, and forked children do not inherit that mapping.
//! So they last exactly as long as the member's address space: when they are gone, no thread of it
//! can still be copying, and nothing has to be cleaned up for the slot to be used again. (A child
//! that another thread forks in the middle of a join keeps them until it execs or exits. That only
//! delays the news of a death.)
//!
//! On overlayfs a mapping keeps another open file than the one that was mapped, so there a descriptor
//! keeps the locks, and every forked child may cause that delay.

use std::{
    fs::File,
    io::ErrorKind,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    thread,
    time::Duration,
};

use ibvrs_core::{Doing, Errno, Error, Result};
use libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use nix::{
    fcntl::posix_fallocate,
    sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs},
};

use super::{
    Fabric, Groups, Port,
    locks::{holder, lock},
    port::REMOVED,
};
use crate::{
    limits::{SLOT_BITS, SLOTS, VERSION},
    os::Mapped,
    shared::Claim,
};

/// A member's id is random bits above its slot.
pub const MEMBER_BITS: u32 = 40;

/// The bytes that stand for versions. They never move, so that any two versions notice each other.
const VERSIONS: Range<u64> = 0..1 << 16;
const FIRST_SLOT: u64 = VERSIONS.end;
const FIRST_ID: u64 = FIRST_SLOT + (1 << SLOT_BITS);
const FIRST_NAME: u64 = FIRST_ID + (1 << MEMBER_BITS);

crate::shared_struct! {
    /// The contents of `members`.
    pub struct Commons {
        port: Port,
        groups: Groups,
        /// The locks that make atomics exclude each other, one for each word of a 4 KiB page. Any two
        /// mappings of a word agree on that, so it holds for memory that several members have registered.
        by_word: [Claim; 512],
    }
}

/// This process's place in a fabric, until it is dropped.
pub struct Member {
    id: u64,
    /// Keeps the locks.
    mapping: Mapped<Commons>,
    /// Keeps them where the mapping does not.
    _descriptor: Option<File>,
    /// The file again, without locks, to ask about those of others and our own.
    probe: File,
    /// Last, so that it is dropped once the locks are gone.
    fabric: LastOut,
}

impl Member {
    pub fn join(fabric: &Fabric) -> Result<Self> {
        Self::join_as(fabric, VERSION)
    }

    fn join_as(fabric: &Fabric, version: u64) -> Result<Self> {
        fabric.prepare()?;
        let last_out = LastOut(fabric.clone());
        let file = enter(fabric, version)?;
        let (path, others) =
            (fabric.members(), [VERSIONS.start..version, version + 1..VERSIONS.end]);
        let doing = format_args!("lock {}", path.display());
        for range in others.into_iter().filter(|range| !range.is_empty()) {
            if let Some(Range { start: theirs, .. }) = holder(&file, range).doing(doing)? {
                return Err(Error::new(
                    Errno::EPROTO,
                    format!(
                        "the fabric {} is in use by shm0 version {theirs}, and this is version \
                         {version}; use one version, or another IBVRS_FABRIC",
                        fabric.folder.display()
                    ),
                ));
            }
        }

        let mut free = SLOTS.filter_map(|slot| {
            lock(&file, F_WRLCK, byte(FIRST_SLOT + u64::from(slot)))
                .map(|ours| ours.then_some(slot))
                .transpose()
        });
        let slot = free.next().transpose().doing(doing)?.ok_or_else(|| {
            Error::new(
                Errno::EUSERS,
                format!("the fabric has its limit of {} open devices", SLOTS.len()),
            )
        })?;
        let random = getrandom::u64().map_err(|_| Errno::EIO).doing("get a random number")?;
        let id = (random << SLOT_BITS | u64::from(slot)) & ((1 << MEMBER_BITS) - 1);
        lock(&file, F_WRLCK, byte(FIRST_ID + id)).doing(doing)?;

        // Allocated now, since a full file system would otherwise be a signal at the first atomic.
        posix_fallocate(&file, 0, size_of::<Commons>() as i64)
            .doing(format_args!("allocate {}", path.display()))?;
        let mapping = Mapped::<Commons>::new(&file)?;
        mapping.keep_from_children()?;
        let probe = File::open(&path).doing(doing)?;
        let is_overlay = fstatfs(&file).doing(doing)?.filesystem_type() == OVERLAYFS_SUPER_MAGIC;
        let _descriptor = is_overlay.then_some(file);
        // Without the locks, the next to join would take this slot, and empty the file under us.
        if holder(&probe, byte(FIRST_ID + id)).doing(doing)?.is_none() {
            return Err(Error::new(
                Errno::ENOLCK,
                format!(
                    "the file system of {} does not keep a mapped file's locks; set IBVRS_FABRIC \
                     to a folder on tmpfs",
                    fabric.folder.display()
                ),
            ));
        }
        Ok(Self { id, mapping, _descriptor, probe, fabric: last_out })
    }

    /// Never zero, and not that of any member before or since.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn slot(&self) -> u32 {
        (self.id % (1 << SLOT_BITS)) as u32
    }

    pub fn fabric(&self) -> &Fabric {
        &self.fabric.0
    }

    /// Whether the member with this id has closed the device, or its process has ended entirely.
    pub fn is_gone(&self, id: u64) -> bool {
        id != self.id && holder(&self.probe, byte(FIRST_ID + id)) == Ok(None)
    }

    #[inline(always)]
    pub fn port(&self) -> &Port {
        &self.mapping.port
    }

    pub fn groups(&self) -> &Groups {
        &self.mapping.groups
    }

    /// Holds a name in the fabric until the file is closed. Also says whether anyone held it before.
    pub fn hold_name(&self, name: u64) -> Result<(File, bool)> {
        let (path, place) = (self.fabric().members(), byte(FIRST_NAME + (name >> 2)));
        let doing = format_args!("lock {}", path.display());
        let file = File::open(&path).doing(doing)?;
        lock(&file, F_RDLCK, place.clone()).doing(doing)?;
        let held = holder(&file, place).doing(doing)?.is_some();
        Ok((file, held))
    }

    /// The lock of atomics on the word at `address`, in any process.
    pub fn atomic_lock(&self, address: usize) -> &Claim {
        let locks = &self.mapping.by_word;
        &locks[address / 8 % locks.len()]
    }
}

/// Opens `members` with the byte of `version` locked, which keeps the fabric from being removed.
fn enter(fabric: &Fabric, version: u64) -> Result<File> {
    let path = fabric.members();
    let doing = format_args!("open {}", path.display());
    // Each retry means that the last member was removing the fabric just then.
    for _ in 0..1000 {
        if fabric.prepare()? {
            match File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path)
            {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                file => {
                    let file = file.doing(doing)?;
                    // What members that died have left of the port's state is not inherited.
                    if lock(&file, F_WRLCK, VERSIONS).doing(doing)? {
                        file.set_len(0).doing(doing)?;
                        lock(&file, F_UNLCK, VERSIONS).doing(doing)?;
                    }
                    if lock(&file, F_RDLCK, byte(version)).doing(doing)?
                        && file.metadata().doing(doing)?.nlink() > 0
                    {
                        return Ok(file);
                    }
                }
            }
        }
        thread::sleep(Duration::from_millis(2));
    }
    Err(Error::new(Errno::EBUSY, format!("a stopped process has {} locked", path.display())))
}

impl Fabric {
    /// Whether it has members, from whom its device has been removed.
    pub fn is_removed(&self) -> bool {
        let (Ok(file), mut flags) = (File::open(self.members()), [0; 4]) else { return false };
        file.read_exact_at(&mut flags, 0).is_ok()
            && u32::from_ne_bytes(flags) & REMOVED != 0
            && holder(&file, byte(VERSION)).is_ok_and(|found| found.is_some())
    }
}

/// Removes the fabric when dropped, if it has no members.
struct LastOut(Fabric);

impl Drop for LastOut {
    fn drop(&mut self) {
        if let Ok(file) = File::options().write(true).open(self.0.members())
            && lock(&file, F_WRLCK, VERSIONS) == Ok(true)
            && file.metadata().is_ok_and(|found| found.nlink() > 0)
        {
            self.0.remove();
        }
    }
}

fn byte(at: u64) -> Range<u64> {
    at..at + 1
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    fn fabric() -> (tempfile::TempDir, Fabric) {
        let parent = tempfile::tempdir().unwrap();
        let fabric = Fabric::at(parent.path().join("fabric")).unwrap();
        (parent, fabric)
    }

    #[test]
    fn a_slot_is_used_again_under_a_new_id_and_the_last_member_removes_the_folder() {
        let (_parent, fabric) = fabric();
        let [first, second] = [(); 2].map(|()| Member::join(&fabric).unwrap());
        let (id, slot) = (first.id(), first.slot());
        assert!(slot != second.slot() && !second.is_gone(id));
        drop(first);
        let third = Member::join(&fabric).unwrap();
        assert!(third.slot() == slot && second.is_gone(id) && !second.is_gone(third.id()));
        drop((second, third));
        assert!(!fabric.folder.exists());
    }

    #[test]
    fn another_version_is_refused_only_while_it_is_there() {
        let (_parent, fabric) = fabric();
        let newer = Member::join_as(&fabric, VERSION + 6).unwrap();
        let refusal = Member::join(&fabric).err().unwrap();
        assert!(refusal.cause().contains(&format!("in use by shm0 version {}", VERSION + 6)));
        drop(newer);
        Member::join(&fabric).unwrap();
    }

    #[test]
    fn a_folder_that_others_can_enter_is_refused() {
        let (_parent, fabric) = fabric();
        fs::create_dir(&fabric.folder).unwrap();
        fs::set_permissions(&fabric.folder, fs::Permissions::from_mode(0o750)).unwrap();
        assert_eq!(Member::join(&fabric).err().unwrap().errno(), Errno::EACCES);
    }

    #[test]
    fn members_that_come_and_go_together_are_always_in_one_fabric() {
        let (_parent, fabric) = fabric();
        let churn = || {
            for _ in 0..300 {
                let member = Member::join(&fabric).unwrap();
                let current = File::open(fabric.members()).unwrap();
                assert!(holder(&current, byte(FIRST_ID + member.id())).unwrap().is_some());
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(churn)));
        assert!(!fabric.folder.exists());
    }
}
