//! Holds our private ABI against rdma-core's, release by release.
//!
//! The program in `tests/differential` is a pretend provider on a pretend kernel. It runs once on
//! each library with the same random numbers, and the two transcripts must be equal.
//! `DIFFERENTIAL_SEED` chooses other numbers.

mod program;
mod transcript;

use std::collections::BTreeSet;
use std::path::Path;

use ibvrs_abi_tests::elf::SharedObject;
use ibvrs_tests::Release;
use rstest::rstest;

use self::program::{Differential, Side};

/// The commands that a file exports or imports.
fn commands(file: &Path) -> BTreeSet<String> {
    let object = SharedObject::read(file);
    let exports = object.exports.into_iter().map(|symbol| symbol.name);
    let names = exports.chain(object.imports.into_iter().map(|(name, _)| name));
    names.filter(|name| name.starts_with("ibv_cmd_") || name == "execute_ioctl").collect()
}

#[rstest]
fn we_do_what_rdma_core_does(#[values(44, 53, 56, 57, 59, 63, 64, 65)] number: u32) {
    let program = Differential::build(number);
    let theirs = program.run(Side::RdmaCore, &[]);

    let release = Release::new(number);
    let files = [release.provider("mlx5"), release.provider("efa"), program.original()];
    for file in files {
        let commands = commands(&file);
        assert!(commands.len() > 15, "{}: {commands:?}", file.display());
        let missed: Vec<_> = commands.iter().filter(|name| !theirs.exercises(name)).collect();
        assert!(
            missed.is_empty(),
            "{} has commands that no case exercises: {missed:?}",
            file.display()
        );
    }

    let differences = theirs.differences(&program.run(Side::Ours, &[]));
    assert!(differences.is_empty(), "< rdma-core {number}, > ours\n{}", differences.join("\n"));
}

/// Each of these cases meets an intended difference, so rdma-core cannot pass for us in it.
#[test]
fn the_comparison_can_fail() {
    let cases = ["ibv_cmd_create_counters", "ibv_cmd_modify_qp", "ibv_cmd_post_send"];
    let program = Differential::build(Release::DEBIAN);
    let theirs = program.run(Side::RdmaCore, &cases);
    assert_eq!(theirs.differences(&program.run(Side::RdmaCore, &cases)), [""; 0]);
    assert_eq!(theirs.differences(&program.run(Side::RdmaCoreAsOurs, &cases)).len(), cases.len());
}
