//! The numbers by which an adapter knows its objects.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ops::Range,
    rc::{Rc, Weak},
};

use ibvrs_core::Errno;

use super::Result;

type Entries<T> = Rc<RefCell<BTreeMap<u32, Weak<T>>>>;

pub struct Table<T> {
    entries: Entries<T>,
    range: Range<u32>,
    /// Where the search for a free number starts, unless it takes the lowest.
    next: Option<Cell<u32>>,
}

/// An object's number, which is free again when this is dropped.
pub struct Number<T> {
    value: u32,
    entries: Entries<T>,
}

impl<T> Table<T> {
    /// A table that comes back to a number as late as it can, which shows the use of a stale one.
    pub fn cyclic(range: Range<u32>) -> Self {
        Self { entries: Entries::default(), next: Some(range.start.into()), range }
    }

    pub fn lowest_first(range: Range<u32>) -> Self {
        Self { entries: Entries::default(), next: None, range }
    }

    /// Gives a number to what `make` returns.
    pub fn add(&self, make: impl FnOnce(Number<T>) -> Result<T>) -> Result<Rc<T>> {
        let start = self.next.as_ref().map_or(self.range.start, Cell::get);
        let mut candidates = (start..self.range.end).chain(self.range.start..start);
        let value =
            candidates.find(|it| !self.entries.borrow().contains_key(it)).ok_or(Errno::ENOMEM)?;
        let object = Rc::new(make(Number { value, entries: self.entries.clone() })?);
        self.next.iter().for_each(|next| next.set(value + 1));
        self.entries.borrow_mut().insert(value, Rc::downgrade(&object));
        Ok(object)
    }

    pub fn get(&self, number: u32) -> Option<Rc<T>> {
        self.entries.borrow().get(&number)?.upgrade()
    }

    pub fn all(&self) -> Vec<Rc<T>> {
        self.entries.borrow().values().filter_map(Weak::upgrade).collect()
    }

    pub fn len(&self) -> usize {
        self.entries.borrow().len()
    }
}

impl<T> Number<T> {
    pub fn get(&self) -> u32 {
        self.value
    }
}

impl<T> Drop for Number<T> {
    fn drop(&mut self) {
        self.entries.borrow_mut().remove(&self.value);
    }
}

impl<T> std::fmt::Display for Number<T> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.value.fmt(out)
    }
}
