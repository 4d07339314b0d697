//! Tells the linker the soname and the symbol versions, and what to import from libibverbs.

fn main() -> ibvrs_link::Result {
    ibvrs_link::shared_object("libefa.so.1", (0..=7).map(|minor| format!("EFA_1.{minor}")))?;
    ibvrs_link::import_from_libibverbs(&[("IBVRS_PRIVATE", "ibvrs_efadv")])
}
