//! The folder in which the preload shows shm0's devices beside the machine's.
//!
//! It holds names alone, since the text of each file is made when that is opened. So it does not change,
//! all runs with the same devices share it, and no process has to stay behind to remove it.

use std::{
    collections::BTreeSet,
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::Result;
use ibvrs_abi::kernel::write::IB_USER_VERBS_ABI_VERSION;
use ibvrs_emulator::Tree;
use ibvrs_shm::{Adapter, MODALIAS};

use super::{emulation, say};
use crate::{libdir, private_folder};

const VARIABLE: &str = "IBVRS_VIEW";
const FOLDERS: [&str; 3] = ["dev/infiniband", "sys/class/infiniband", "sys/class/infiniband_verbs"];
/// Anyone may read and write it, and it is a character device, which is all that programs check.
const NODE: &str = "/dev/null";
/// Where ports keep their counters between runs, and how long those last without traffic.
const COUNTERS: &str = "counters";
const COUNTERS_LAST: Duration = Duration::from_secs(24 * 60 * 60);

/// The paths from the root of the entries of [`FOLDERS`].
type Entries = BTreeSet<String>;

/// Has `command` see these adapters, with the machine's devices or those of an emulator's view.
pub fn apply_to(command: &mut Command, adapters: &[Adapter], emulated: Option<PathBuf>) {
    let inherited = || env::var_os(VARIABLE).filter(|_| emulation::is_running()).map(PathBuf::from);
    let (view, outcome) = match emulated.or_else(inherited) {
        Some(view) => {
            (Some(view.clone()), add(&view, adapters, &entries(&view)).map_err(Into::into))
        }
        None if adapters.is_empty() => (None, Ok(())),
        None => match shared(adapters) {
            Ok(view) => (Some(view), Ok(())),
            Err(error) => (None, Err(error)),
        },
    };
    if let Err(error) = outcome {
        say(format_args!(
            "shm0 will not show in /sys; set XDG_CACHE_HOME to a folder of your own: {error:#}"
        ));
    }
    match view {
        Some(view) => command.env(VARIABLE, view),
        None => command.env_remove(VARIABLE),
    };
}

fn entries(root: &Path) -> Entries {
    let of = |folder: &'static str| {
        let found = fs::read_dir(root.join(folder)).into_iter().flatten().flatten();
        found.filter_map(move |entry| Some(format!("{folder}/{}", entry.file_name().to_str()?)))
    };
    FOLDERS.into_iter().flat_map(of).collect()
}

/// Finds or makes the view with the machine's devices. Any number of processes may do so at once.
fn shared(adapters: &[Adapter]) -> Result<PathBuf> {
    let (real, mut digest) =
        (entries(&ibvrs_devices::past_the_view("/".as_ref())), DefaultHasher::new());
    (libdir::DIGEST, &real, adapters.len(), adapters[0].files()).hash(&mut digest);
    let make = |base: PathBuf| {
        let views = private_folder::create(&base.join("views"))?;
        let view = views.join(format!("{:016x}", digest.finish()));
        forget_old_counters(&private_folder::create(&views.join(COUNTERS))?);
        if !view.exists() {
            let draft = tempfile::tempdir_in(&views)?;
            fs::set_permissions(&draft, fs::Permissions::from_mode(0o700))?;
            let tree = Tree::new(draft.path());
            tree.symlink(COUNTERS, Path::new("..").join(COUNTERS))?;
            real.iter().try_for_each(|entry| tree.symlink(entry, Path::new("/").join(entry)))?;
            add(draft.path(), adapters, &real)?;
            match fs::rename(&draft, &view) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                renamed => libdir::first_wins(renamed)?,
            }
        }
        Ok(view)
    };
    let mut bases = libdir::bases();
    let first = make(bases.next().expect("there is a temporary folder"));
    bases.fold(first, |found, base| found.or_else(|_| make(base)))
}

fn forget_old_counters(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = entry.metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok());
        if age > Some(COUNTERS_LAST) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Adds the adapters to a view that has these entries.
fn add(root: &Path, adapters: &[Adapter], present: &Entries) -> io::Result<()> {
    let (tree, is_absent) = (Tree::new(root), |entry: &str| !present.contains(entry));
    let is_free =
        |verbs: &String| FOLDERS.iter().all(|folder| is_absent(&format!("{folder}/{verbs}")));
    let new = adapters.iter().filter(|it| is_absent(&format!("dev/infiniband/{}", it.name())));
    let free = (0..).map(|number| format!("uverbs{number}")).filter(is_free);
    for (adapter, verbs) in new.zip(free) {
        let (name, device) = (adapter.name(), format!("devices/platform/ibvrs-{}", adapter.name()));
        tree.file(format_args!("{device}/modalias"), MODALIAS)?;
        tree.file(format_args!("{device}/numa_node"), -1)?;
        for (class, entry) in [("infiniband", name), ("infiniband_verbs", &verbs)] {
            tree.link(format_args!("{device}/{class}/{entry}/device"), &device)?;
            if is_absent(&format!("sys/class/{class}/{entry}")) {
                tree.link(
                    format_args!("class/{class}/{entry}"),
                    format_args!("{device}/{class}/{entry}"),
                )?;
            }
            tree.symlink(&format!("dev/infiniband/{entry}"), NODE)?;
        }
        for (file, text) in [("ibdev", name), ("abi_version", "1"), ("dev", "1:3")] {
            tree.file(format_args!("{device}/infiniband_verbs/{verbs}/{file}"), text)?;
        }
        for file in adapter.files() {
            tree.attribute(
                format_args!("{device}/infiniband/{name}/{file}"),
                format_args!("{name}/{file}"),
            )?;
        }
    }
    // Among the machine's devices, the connection manager's node must be the kernel's or none.
    if present.is_empty() {
        tree.symlink("dev/infiniband/rdma_cm", NODE)?;
    }
    if is_absent("sys/class/infiniband_verbs/abi_version") {
        tree.file("class/infiniband_verbs/abi_version", IB_USER_VERBS_ABI_VERSION)?;
    }
    Ok(())
}
