//! Compares our items with another description of them.

use std::collections::HashMap;

use crate::ours::{Abi, Field, Place, Record, Shape};

/// What a witness says about those of our items that it knows, under our names.
#[derive(Default)]
pub struct Testimony {
    /// By record.
    pub shapes: HashMap<&'static str, Shape>,
    /// By record and field.
    pub places: HashMap<(&'static str, &'static str), Place>,
    /// By constant.
    pub values: HashMap<&'static str, i64>,
}

/// The result of a comparison.
#[derive(Debug, Default)]
pub struct Verdict {
    /// How many records, fields and constants agree.
    pub confirmed: usize,
    /// The items that the witness does not know, as one from an earlier release may not.
    pub unknown: Vec<String>,
    /// The items that it contradicts, and how.
    pub wrong: Vec<String>,
}

impl Verdict {
    /// Judges every item of `abi`.
    ///
    /// A record with fields that the witness does not know has grown since. It may be the larger,
    /// and may have used up reserved space, but all other fields must be where they were.
    #[must_use]
    pub fn reach(abi: &Abi, witness: &Testimony) -> Self {
        let mut verdict = Self::default();
        for record in &abi.records {
            verdict.record(record, witness);
        }
        for constant in &abi.constants {
            let theirs = witness.values.get(constant.name).copied();
            verdict.item(constant.name, constant.value, theirs);
        }
        verdict
    }

    /// Fails the test if anything is wrong, or if the witness knows too little to be believed.
    #[track_caller]
    pub fn assert_consistent(&self) {
        let Self { confirmed, unknown, wrong } = self;
        println!("{confirmed} items agree. Unknown to the witness: {unknown:#?}");
        assert!(wrong.is_empty(), "{} differences:\n{}", wrong.len(), wrong.join("\n"));
        assert!(*confirmed > 4 * unknown.len(), "the witness knows too few of our items");
    }

    fn record(&mut self, record: &Record, witness: &Testimony) {
        let Some(&theirs) = witness.shapes.get(record.name) else {
            return self.unknown.push(record.name.to_owned());
        };
        let their_place = |field: &Field| witness.places.get(&(record.name, field.name)).copied();
        let added: Vec<_> = record.fields.iter().filter(|f| their_place(f).is_none()).collect();

        let growth = record.shape.size.saturating_sub(theirs.size);
        let shift = if record.doc.contains("Grows at the front") { growth } else { 0 };
        let outside_theirs =
            |Place { offset, size }| offset < shift || offset + size > shift + theirs.size;
        let explained = added.iter().any(|field| outside_theirs(field.place));
        let size = theirs.size + if explained { growth } else { 0 };
        self.item(record.name, record.shape, Some(Shape { size, ..theirs }));

        for field in &record.fields {
            let theirs = their_place(field).map(|p| Place { offset: p.offset + shift, ..p });
            let spent = field.name.starts_with("reserved") && !added.is_empty();
            let theirs = theirs.filter(|&theirs| theirs == field.place || !spent);
            self.item(&format!("{}.{}", record.name, field.name), field.place, theirs);
        }
    }

    fn item<T: PartialEq + std::fmt::Debug>(&mut self, name: &str, ours: T, theirs: Option<T>) {
        match theirs {
            None => self.unknown.push(name.to_owned()),
            Some(theirs) if theirs == ours => self.confirmed += 1,
            Some(theirs) => self.wrong.push(format!("{name}: ours {ours:?}, theirs {theirs:?}")),
        }
    }
}
