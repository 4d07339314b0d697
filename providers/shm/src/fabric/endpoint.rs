//! A process's place in a fabric.
//!
//! The kernel keeps it, as a lock on the byte of its *slot*. The lock belongs to a descriptor that the
//! program cannot see and its children do not inherit, so it ends with the process, and nothing has
//! to be cleaned up for the slot to be used again.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, atomic::Ordering::*},
};

use ibvrs_core::{Doing, Keeper, Kept, PerProcess, PrivateFd, Result, lock};
use nix::fcntl::OFlag;

use super::{
    Fabric,
    folder::{self, COMMONS, Folder},
    peer::follow,
};
use crate::{
    limits::{SLOT_BITS, VERSION},
    os::{self, Hold},
    subnet::{Adapter, Subnet},
};

/// The bytes of the file of the commons that stand for names.
const FIRST_NAME: u64 = 1 << SLOT_BITS;

pub struct Endpoint {
    id: u64,
    subnet: Subnet,
    fabric: Fabric,
    /// The inode of the commons.
    fabric_id: u64,
    /// It leads to the segments after the program has changed its root or its user.
    folder: Arc<Kept<PrivateFd>>,
}

/// What an endpoint holds. It leaves the fabric when this is dropped.
struct Locks {
    fabric: Fabric,
    version: Option<PrivateFd>,
    /// With the slot.
    commons: Option<(PrivateFd, u32)>,
}

/// The locks of this process's endpoints, by id.
static OPEN: PerProcess<Mutex<HashMap<u64, Kept<Locks>>>> = PerProcess::new();

/// Few programs close their device before they exit, and librdmacm never does. This runs after their
/// own exit handlers, which may still use it.
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".fini_array")]
static LEAVE_AT_EXIT: extern "C" fn() = {
    extern "C" fn leave() {
        // A signal's handler may call `exit` in a thread that has the lock.
        if let Some(Ok(mut open)) = OPEN.get().map(Mutex::try_lock) {
            open.clear();
        }
    }
    leave
};

impl Endpoint {
    /// Joins with no port, as an operator does.
    pub fn join(fabric: &Fabric) -> Result<Self> {
        Self::join_as(fabric, None, VERSION)
    }

    /// Joins on an adapter's port.
    pub fn on(adapter: &Adapter) -> Result<Self> {
        Self::join_as(adapter.fabric(), Some(adapter), VERSION)
    }

    fn join_as(fabric: &Fabric, adapter: Option<&Adapter>, version: u64) -> Result<Self> {
        // The linker keeps only those parts of a library that something refers to.
        std::hint::black_box(&LEAVE_AT_EXIT);
        let (keeper, mut joined) = (Keeper::get()?, None);
        let mut subfolder = None;
        let locks = keeper.keep(|| {
            let version = Some(folder::declare_version(fabric, version)?);
            let mut locks = Locks { fabric: fabric.clone(), version, commons: None };
            let (found, slot) = Folder::join(fabric)?;
            let plugged = adapter.map(|adapter| found.plug_in(slot, adapter));
            let Folder { locks: file, subnet, folder } = found;
            let file = &locks.commons.insert((file, slot)).0;
            plugged.transpose()?;
            joined = Some((subnet, slot, os::inspect(file).doing("inspect the fabric")?.st_ino));
            subfolder = Some(folder);
            Ok(locks)
        })?;
        let folder = Arc::new(keeper.keep(|| Ok(subfolder.expect("the locks were taken")))?);
        let (subnet, slot, fabric_id) = joined.expect("the locks were taken");
        let subnet = subnet.following(follow(folder.clone(), COMMONS.to_owned(), fabric_id));
        let id = super::random()? << SLOT_BITS | u64::from(slot);
        subnet.occupants[slot as usize].store(id, SeqCst);
        lock(OPEN.get_or_make(|| Ok(Mutex::default()))?).insert(id, locks);
        Ok(Self { id, subnet, fabric: fabric.clone(), fabric_id, folder })
    }

    /// Random bits above the slot. It is never zero, and not that of any endpoint before or since.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn slot(&self) -> u32 {
        slot_of(self.id)
    }

    /// Whether no later endpoint has taken the slot of the one with this id.
    #[inline]
    pub fn is_occupant(&self, id: u64) -> bool {
        self.subnet.occupants[slot_of(id) as usize].load(Acquire) == id
    }

    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// Differs if the fabric's folder was deleted and made anew.
    pub fn fabric_id(&self) -> u64 {
        self.fabric_id
    }

    pub fn keeper(&self) -> &Arc<Keeper> {
        self.folder.keeper()
    }

    pub fn folder(&self) -> &Arc<Kept<PrivateFd>> {
        &self.folder
    }

    #[inline(always)]
    pub fn subnet(&self) -> &Subnet {
        &self.subnet
    }

    /// Holds a name in the fabric until the file is dropped. Also says whether anyone held it before.
    pub fn hold_name(&self, name: u64) -> Result<(Kept<PrivateFd>, bool)> {
        let (path, byte, mut was_held) =
            (self.fabric.file(COMMONS), FIRST_NAME + (name >> 2), false);
        let file = self.keeper().keep(|| {
            let doing = format_args!("lock {}", path.display());
            let file = os::open(&path, OFlag::O_RDONLY).doing(doing)?;
            os::lock_byte(&file, Hold::Shared, byte).doing(doing)?;
            was_held = os::locked_byte(&file, byte..byte + 1).doing(doing)?.is_some();
            Ok(file)
        })?;
        Ok((file, was_held))
    }
}

/// The slot of the endpoint with this id.
pub fn slot_of(id: u64) -> u32 {
    (id % (1 << SLOT_BITS)) as u32
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        drop(OPEN.get().map(|open| lock(open).remove(&self.id)));
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        // First, since the rest needs a descriptor or two.
        self.version = None;
        let found = Folder::open(&self.fabric).ok().flatten();
        if let Some((file, slot)) = self.commons.take() {
            let inode = |file| os::inspect(file).map(|found| found.st_ino);
            if let Some(ours) = found.as_ref().filter(|it| inode(&it.locks) == inode(&file)) {
                ours.remove_segment(slot);
                let port = ours.subnet.port(ours.subnet.port_of_slot(slot) as u16);
                port.inspect(|port| port.store_counters(&self.fabric));
                ours.subnet.vacate(slot);
            }
            let _ = os::lock_byte(&file, Hold::Not, slot.into());
        }
        if found.is_none_or(|found| found.remove_if_abandoned(&self.fabric).unwrap_or(false)) {
            folder::tidy(&self.fabric);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt, thread};

    use ibvrs_core::Errno;

    use super::*;

    fn fabric() -> (tempfile::TempDir, Fabric) {
        let parent = tempfile::tempdir().unwrap();
        let fabric = Fabric::at(parent.path().join("fabric")).unwrap();
        (parent, fabric)
    }

    #[test]
    fn a_slot_is_used_again_under_a_new_id_and_the_last_endpoint_removes_the_folder() {
        let (_parent, fabric) = fabric();
        let [first, second] = [(); 2].map(|()| Endpoint::join(&fabric).unwrap());
        let (id, slot) = (first.id(), first.slot());
        assert_ne!(slot, second.slot());
        drop(first);
        let third = Endpoint::join(&fabric).unwrap();
        assert!(third.slot() == slot && third.id() != id);
        assert!(second.is_occupant(third.id()) && !second.is_occupant(id));
        fs::create_dir_all(fabric.file("another").join("library")).unwrap();
        drop((second, third));
        assert!(!fabric.folder.exists());
    }

    #[test]
    fn another_version_is_refused_only_while_it_is_there() {
        let (_parent, fabric) = fabric();
        let newer = Endpoint::join_as(&fabric, None, VERSION + 6).unwrap();
        let refusal = Endpoint::join(&fabric).err().unwrap();
        assert!(refusal.cause().contains(&format!("in use by shm0 version {}", VERSION + 6)));
        drop(newer);
        Endpoint::join(&fabric).unwrap();
    }

    #[test]
    fn a_folder_that_others_can_enter_is_refused_and_left_alone() {
        let (_parent, fabric) = fabric();
        fs::create_dir(&fabric.folder).unwrap();
        fs::set_permissions(&fabric.folder, fs::Permissions::from_mode(0o750)).unwrap();
        assert_eq!(Endpoint::join(&fabric).err().unwrap().errno(), Errno::EACCES);
        assert!(fabric.folder.exists());
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_an_error() {
        let fabric = Fabric::at("/proc/fabric".into()).unwrap();
        assert!(Endpoint::join(&fabric).err().unwrap().cause().contains("make the fabric /proc"));
    }

    #[test]
    fn endpoints_that_come_and_go_together_are_always_in_one_fabric() {
        let (_parent, fabric) = fabric();
        // Without the keeper, whose one thread would make them take turns.
        let churn = || {
            for _ in 0..300 {
                let version = Some(folder::declare_version(&fabric, VERSION).unwrap());
                let (Folder { locks, .. }, slot) = Folder::join(&fabric).unwrap();
                let current = Folder::open(&fabric).unwrap().unwrap().locks;
                assert!(
                    os::locked_byte(current, slot.into()..u64::from(slot) + 1).unwrap().is_some()
                );
                drop(Locks { fabric: fabric.clone(), version, commons: Some((locks, slot)) });
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(churn)));
        assert!(!fabric.folder.exists());
    }
}
