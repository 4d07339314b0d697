//! Tells the linker the soname and the symbol versions, and which versions of libibverbs' to import.

macro_rules! imports {
    ($($need:ident $abi:tt $version:literal { $(fn $name:ident $arguments:tt $(-> $result:ty)?;)* })*) => {
        /// Each function's version and name. The library imports only those that it calls.
        const IMPORTS: &[(&str, &str)] = &[$($(($version, stringify!($name)),)*)*];
    };
}

ibvrs_bindings::with_functions!(imports);

fn main() -> ibvrs_link::Result {
    ibvrs_link::shared_object("librdmacm.so.1", (0..=5).map(|minor| format!("RDMACM_1.{minor}")))?;
    ibvrs_link::import_from_libibverbs(IMPORTS)
}
