//! Tells the linker the soname and the symbol versions. `src/exports.rs` assigns the symbols.

fn main() -> ibvrs_link::Result {
    let public = [0, 1].into_iter().chain(5..=18).map(|minor| format!("IBVERBS_1.{minor}"));
    let private = [34, 57, 59, 64, 65].map(|abi| format!("IBVERBS_PRIVATE_{abi}"));
    ibvrs_link::shared_object(
        "libibverbs.so.1",
        public.chain(private).chain(["IBVRS_PRIVATE".into()]),
    )
}
