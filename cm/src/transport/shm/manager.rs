//! The thread that does for a fabric's ids what the kernel does for an adapter's: it answers their
//! peers and keeps their timers while the application is busy.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    thread::JoinHandle,
};

use ibvrs_core::{PerProcess, Result, generation, lock, spawn};
use ibvrs_shm::{Fabric, first_sibling};

use super::id_table::IdTable;

/// This process's connection manager for one host of a fabric. Dropping it ends its threads.
pub struct Manager {
    fabric: Fabric,
    /// That of the host's first device.
    guid: u64,
    generation: u32,
    running: Mutex<Option<Running>>,
}

struct Running {
    table: Arc<Mutex<IdTable>>,
    thread: JoinHandle<()>,
}

impl Manager {
    /// That of the device with this GUID, which all of its host's users in this process share.
    pub(crate) fn of(fabric: &Fabric, guid: u64) -> Result<Arc<Self>> {
        type Known = Vec<((PathBuf, u64), Weak<Manager>)>;
        static ALL: PerProcess<Mutex<Known>> = PerProcess::new();
        let mut all = lock(ALL.get_or_make(|| Ok(Mutex::default()))?);
        all.retain(|(_, manager)| manager.strong_count() > 0);
        let guid = first_sibling(guid);
        let key = (fabric.folder().to_owned(), guid);
        let known = all.iter().find(|(served, _)| *served == key);
        Ok(known.and_then(|(_, manager)| manager.upgrade()).unwrap_or_else(|| {
            let (generation, running) = (generation(), Mutex::default());
            let manager = Arc::new(Self { fabric: fabric.clone(), guid, generation, running });
            all.push((key, Arc::downgrade(&manager)));
            manager
        }))
    }

    /// Whether this process made it, rather than one that it was forked from.
    pub(super) fn is_ours(&self) -> bool {
        self.generation == generation()
    }

    /// The ids. The first call starts the threads.
    pub(super) fn table(&self) -> Result<Arc<Mutex<IdTable>>> {
        Ok(match &mut *lock(&self.running) {
            Some(running) => running.table.clone(),
            idle => idle.insert(Running::start(&self.fabric, self.guid)?).table.clone(),
        })
    }
}

impl Running {
    fn start(fabric: &Fabric, guid: u64) -> Result<Self> {
        let table = IdTable::new(fabric, guid)?;
        let (arrivals, table) = (table.network.arrivals.clone(), Arc::new(Mutex::new(table)));
        let served = table.clone();
        // It has the program's descriptor table, where the channels are.
        let thread = spawn("shm0-cm", move || {
            while !lock(&served).is_retired() {
                let deadline = lock(&served).progress();
                arrivals.wait(deadline);
            }
        })?;
        Ok(Self { table, thread })
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        // A forked child has neither the threads nor their descriptors.
        if !self.is_ours() {
            return std::mem::forget(std::mem::take(&mut self.running));
        }
        if let Some(Running { table, thread }) = lock(&self.running).take() {
            lock(&table).retire();
            // If it panicked, that has been reported.
            let _ = thread.join();
        }
    }
}
