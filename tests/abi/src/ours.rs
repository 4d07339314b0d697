//! Every item of `abi/`. The build script lists them, and the compiler measures them.

/// All that `abi/` declares.
pub struct Abi {
    /// The structs and unions.
    pub records: Vec<Record>,
    /// The enumerators, flags and plain constants.
    pub constants: Vec<Constant>,
    /// The C headers that its modules say they mirror.
    pub headers: &'static [(&'static str, &'static str)],
    /// Where it declares an item without its macros, which would escape every check.
    pub strays: &'static [&'static str],
}

/// A struct or a union.
#[derive(Clone)]
pub struct Record {
    /// The path of its module.
    pub module: &'static str,
    /// Its name in Rust.
    pub name: &'static str,
    /// Its type in C.
    pub c_type: &'static str,
    /// Its documentation, on one line.
    pub doc: &'static str,
    /// Its size and alignment.
    pub shape: Shape,
    /// Its fields, in order.
    pub fields: Vec<Field>,
}

/// A field of a [`Record`].
#[derive(Clone)]
pub struct Field {
    /// Its name in Rust.
    pub name: &'static str,
    /// The same member as C's `offsetof` takes it.
    pub designator: &'static str,
    /// Its documentation, on one line.
    pub doc: &'static str,
    /// Its offset and size.
    pub place: Place,
}

/// An integer constant.
#[derive(Clone)]
pub struct Constant {
    /// The path of its module.
    pub module: &'static str,
    /// Its name in both languages.
    pub name: &'static str,
    /// Its value.
    pub value: i64,
}

/// The size and alignment of a type, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Shape {
    pub size: usize,
    pub align: usize,
}

/// The offset and size of a field, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Place {
    pub offset: usize,
    pub size: usize,
}

impl Shape {
    /// Measures `T`.
    #[must_use]
    pub fn of<T>() -> Self {
        Self { size: size_of::<T>(), align: align_of::<T>() }
    }
}

impl Place {
    /// The field at `offset`, whose type is the one that `project` points to. See `place!`.
    pub fn new<T, F>(offset: usize, _project: fn(&T) -> *const F) -> Self {
        Self { offset, size: size_of::<F>() }
    }
}

/// Measures a field: `place!(ibv_wc, status)`.
#[macro_export]
macro_rules! place {
    ($record:ty, $($field:ident).+) => {
        $crate::ours::Place::new(
            std::mem::offset_of!($record, $($field).+),
            |record: &$record| &raw const record.$($field).+,
        )
    };
}

impl Abi {
    /// Measures everything.
    #[must_use]
    pub fn measure() -> Self {
        include!(concat!(env!("OUT_DIR"), "/ours.rs"))
    }

    /// The record of this name, which must exist.
    pub fn record(&mut self, name: &str) -> &mut Record {
        let record = self.records.iter_mut().find(|record| record.name == name);
        record.unwrap_or_else(|| panic!("abi/ declares no {name}"))
    }
}
