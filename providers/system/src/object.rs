//! Ownership of the library's objects.

#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ffi::c_int,
    ptr::NonNull,
    sync::{Arc, Mutex},
};

use ibvrs_core::{Errno, Error, Result, lock};

use crate::status::{done, made, refused};

/// The address of an object, which says nothing of whether it is live.
#[derive(Debug)]
pub struct Raw<T>(NonNull<T>);

// SAFETY: verbs may be called from any thread, and from several at once.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    /// Its name in a [`Table`].
    fn name(&self) -> usize {
        self.0.addr().get()
    }
}

/// A live object, which is destroyed on drop, and then what it `keeps` alive.
#[derive(Debug)]
pub struct Owned<T, Keeps = ()> {
    raw: Raw<T>,
    /// `None` once it has been called with success.
    destroy: Option<unsafe extern "C" fn(*mut T) -> c_int>,
    /// What work requests call the object, if they name it by a number.
    pub key: Option<u32>,
    pub keeps: Keeps,
}

impl<T, Keeps> Owned<T, Keeps> {
    /// Calls a verb that makes an object.
    ///
    /// # Safety
    ///
    /// `create` returns NULL or a new object, which `destroy` destroys. Its context outlives the
    /// result.
    pub unsafe fn new(
        create: impl FnOnce() -> *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        keeps: Keeps,
    ) -> Result<Self> {
        Ok(Self { raw: Raw(made(create)?), destroy: Some(destroy), key: None, keeps })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }

    pub fn raw(&self) -> Raw<T> {
        Raw(self.raw.0)
    }

    fn end(&mut self) -> Result<()> {
        if let Some(destroy) = self.destroy {
            // SAFETY: the promise of `new`, and nothing else is using the object.
            done(|| unsafe { destroy(self.as_ptr()) })?;
        }
        self.destroy = None;
        Ok(())
    }
}

impl<T, Keeps> Drop for Owned<T, Keeps> {
    fn drop(&mut self) {
        // Objects are dropped before those that they use, so only a removed device refuses. The
        // kernel has ended its objects already.
        let _ = self.end();
    }
}

/// A device's live objects of one kind, each under its address. No verb is called under its lock.
#[derive(Debug)]
pub struct Table<T, Keeps = ()>(Mutex<Entries<T, Keeps>>);

#[derive(Debug)]
struct Entries<T, Keeps> {
    objects: HashMap<usize, Arc<Owned<T, Keeps>>>,
    /// The names of those that have a [key](Owned::key).
    names: HashMap<u32, usize>,
}

impl<T, Keeps> Default for Table<T, Keeps> {
    fn default() -> Self {
        Self(Mutex::new(Entries { objects: HashMap::new(), names: HashMap::new() }))
    }
}

impl<T, Keeps> Table<T, Keeps> {
    fn insert(&self, object: Arc<Owned<T, Keeps>>) {
        let (name, mut entries) = (object.raw.name(), lock(&self.0));
        entries.names.extend(object.key.map(|key| (key, name)));
        entries.objects.insert(name, object);
    }

    /// Adds an object under its address, and returns that.
    pub fn adopt(&self, object: Owned<T, Keeps>) -> Raw<T> {
        let raw = object.raw();
        self.insert(object.into());
        raw
    }

    /// An object, which cannot be destroyed while the result is held.
    pub fn get(&self, object: &Raw<T>) -> Result<Arc<Owned<T, Keeps>>> {
        lock(&self.0).objects.get(&object.name()).cloned().ok_or_else(Self::unknown)
    }

    /// The object that has this key. It allocates nothing.
    pub fn by_key(&self, key: u32) -> Option<Arc<Owned<T, Keeps>>> {
        let entries = lock(&self.0);
        entries.objects.get(entries.names.get(&key)?).cloned()
    }

    /// Lends `body` an object that no other call is using.
    pub fn exclusively<R>(
        &self,
        object: &Raw<T>,
        body: impl FnOnce(&mut Owned<T, Keeps>) -> Result<R>,
    ) -> Result<R> {
        // It leaves the table first: once it is destroyed, a new object may get its name or key.
        let mut entries = lock(&self.0);
        let mut object = entries.objects.remove(&object.name()).ok_or_else(Self::unknown)?;
        object.key.map(|key| entries.names.remove(&key));
        drop(entries);

        let result = Arc::get_mut(&mut object).ok_or_else(|| refused(Errno::EBUSY)).and_then(body);
        if object.destroy.is_some() {
            self.insert(object);
        }
        result
    }

    /// Destroys an object, and returns what it kept. If that fails, the object stays.
    pub fn destroy(&self, object: &Raw<T>) -> Result<Keeps>
    where
        Keeps: Clone,
    {
        self.exclusively(object, |object| object.end().map(|()| object.keeps.clone()))
    }

    fn unknown() -> Error {
        let kind = std::any::type_name::<T>().rsplit(':').next().unwrap_or_default();
        Error::invalid(format!("the device has no such {kind}"))
    }
}
