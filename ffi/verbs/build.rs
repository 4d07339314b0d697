//! Tells the linker the soname and the symbol versions. `src/verbs.rs` assigns the symbols.

use std::collections::BTreeSet;

fn main() -> ibvrs_link::Result {
    let after_each_mark = include_str!("src/verbs.rs").split(" @ 1.").skip(1);
    let minors = after_each_mark.map(|rest| rest.split([' ', ';']).next().unwrap_or(rest).parse());
    let minors: BTreeSet<u32> = minors.collect::<Result<_, _>>()?;
    let public = minors.into_iter().map(|minor| format!("IBVERBS_1.{minor}"));
    // The last are of releases to come, so that programs which link their libmlx5 still start.
    let private =
        [34, 57, 59, 64, 65].into_iter().chain(66..=71).map(|abi| format!("IBVERBS_PRIVATE_{abi}"));
    ibvrs_link::shared_object(
        "libibverbs.so.1",
        public.chain(private).chain(["IBVRS_PRIVATE".into()]),
    )
}
