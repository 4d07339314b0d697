//! Tells the linker the soname and the symbol versions. `src/exports.rs` assigns the symbols.

fn main() -> ibvrs_link::Result {
    let public = [0, 1].into_iter().chain(5..=18).map(|minor| format!("IBVERBS_1.{minor}"));
    // The last are of releases to come, so that programs which link their libmlx5 still start.
    let private =
        [34, 57, 59, 64, 65].into_iter().chain(66..=71).map(|abi| format!("IBVERBS_PRIVATE_{abi}"));
    ibvrs_link::shared_object(
        "libibverbs.so.1",
        public.chain(private).chain(["IBVRS_PRIVATE".into()]),
    )
}
