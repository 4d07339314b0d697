//! The two libraries that tests compare, and the proof of which one a program used.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::prepared::prepared;
use crate::shell::stdout_of;

/// Names the library that tests judge.
pub(crate) const LIBRARY_VARIABLE: &str = "IBVRS_TESTS_LIBRARY";

const VERBS: &str = "libibverbs.so";
pub(crate) const CM: &str = "librdmacm.so";

/// An implementation of `libibverbs.so.1` and `librdmacm.so.1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// This project's, in the release build.
    Ours,
    /// The distribution's.
    RdmaCore,
}

impl Library {
    /// Ours, unless `IBVRS_TESTS_LIBRARY=rdma-core` asks how the original fares in the same test.
    #[must_use]
    pub fn under_test() -> Self {
        match env::var(LIBRARY_VARIABLE).as_deref() {
            Err(_) | Ok("ours") => Self::Ours,
            Ok("rdma-core") => Self::RdmaCore,
            Ok(other) => panic!("{LIBRARY_VARIABLE} is `ours` or `rdma-core`, not `{other}`"),
        }
    }

    /// The folder to put in `LD_LIBRARY_PATH`, or `None` for the loader's own choice.
    #[must_use]
    pub fn folder(self) -> Option<PathBuf> {
        (self == Self::Ours).then(|| {
            let ibvrs = ibvrs();
            prepared("libdir", || stdout_of(Command::new(ibvrs).arg("libdir")).into())
        })
    }
}

/// Builds the release `ibvrs`, as users do, and returns its path.
#[must_use]
pub fn ibvrs() -> PathBuf {
    prepared("ibvrs", || {
        let build = escargot::CargoBuild::new()
            .manifest_path(concat!(env!("CARGO_MANIFEST_DIR"), "/../Cargo.toml"))
            .package("ibvrs")
            .bin("ibvrs")
            .release();
        build.run().unwrap_or_else(|error| panic!("building ibvrs: {error}")).path().to_owned()
    })
}

/// The folder that each library must come from, or `None` where the distribution's is wanted.
#[derive(Debug)]
pub(crate) struct Sources {
    verbs: Option<PathBuf>,
    cm: Option<PathBuf>,
}

impl Sources {
    /// Both libraries from the same place.
    pub(crate) fn both(folder: Option<PathBuf>) -> Self {
        Self { verbs: folder.clone(), cm: folder }
    }

    /// Each library as chosen. If only one is ours, it gets a link in the new folder `scratch`.
    pub(crate) fn arrange(verbs: Library, cm: Library, scratch: &Path) -> io::Result<Self> {
        let alone = |folder: PathBuf, name| {
            let soname = format!("{name}.1");
            fs::create_dir(scratch)?;
            symlink(folder.join(&soname), scratch.join(&soname)).map(|()| Some(scratch.to_owned()))
        };
        Ok(match (verbs.folder(), cm.folder()) {
            (Some(folder), None) => Self { verbs: alone(folder, VERBS)?, cm: None },
            (None, Some(folder)) => Self { verbs: None, cm: alone(folder, CM)? },
            (folder, _) => Self::both(folder),
        })
    }

    /// What `LD_LIBRARY_PATH` must be.
    pub(crate) fn search_path(&self) -> Option<&Path> {
        self.verbs.as_deref().or(self.cm.as_deref())
    }
}

/// The dynamic loader's record of every object that a program and its children started.
#[derive(Debug)]
pub(crate) struct Loaded(BTreeSet<PathBuf>);

impl Loaded {
    /// The environment that makes the loader write its record into `folder`.
    pub(crate) fn recording(folder: &Path) -> [(&'static str, PathBuf); 2] {
        [("LD_DEBUG", "files".into()), ("LD_DEBUG_OUTPUT", folder.join("loader"))]
    }

    /// Reads the record back: one file per process.
    pub(crate) fn read(folder: &Path) -> Self {
        let mut objects = BTreeSet::new();
        for entry in fs::read_dir(folder).expect("the loader's folder") {
            let log = fs::read(entry.expect("a folder entry").path()).expect("the loader's log");
            let log = String::from_utf8_lossy(&log);
            objects.extend(
                log.lines()
                    .filter_map(|line| line.split_once("calling init: "))
                    .map(|(_, path)| PathBuf::from(path)),
            );
        }
        Self(objects)
    }

    /// The objects with `part` in their file name.
    pub(crate) fn named(&self, part: &str) -> Vec<&Path> {
        let matches = |path: &&Path| {
            path.file_name().is_some_and(|name| name.to_string_lossy().contains(part))
        };
        self.0.iter().map(PathBuf::as_path).filter(matches).collect()
    }

    /// Checks that libibverbs was loaded, that every copy of it and of librdmacm came from its
    /// source, and that C providers were opened by rdma-core alone, which does that unasked.
    pub(crate) fn verify(&self, sources: &Sources) -> Result<(), String> {
        if self.named(VERBS).is_empty() {
            return Err("no libibverbs was loaded".to_owned());
        }
        self.verify_source(VERBS, sources.verbs.as_deref())?;
        self.verify_source(CM, sources.cm.as_deref())?;
        let providers = self.named("-rdmav");
        match (&sources.verbs, providers.is_empty()) {
            (Some(_), false) => Err(format!("loaded C providers: {providers:?}")),
            (None, true) => Err("libibverbs opened no C provider".to_owned()),
            _ => Ok(()),
        }
    }

    fn verify_source(&self, name: &str, folder: Option<&Path>) -> Result<(), String> {
        let is_wanted = |path: &Path| match folder {
            Some(folder) => path.parent() == Some(folder),
            None => path.starts_with("/lib") || path.starts_with("/usr/lib"),
        };
        let Some(stray) = self.named(name).into_iter().find(|path| !is_wanted(path)) else {
            return Ok(());
        };
        let wanted = folder.unwrap_or(Path::new("/usr/lib"));
        Err(format!("loaded {}, not the one in {}", stray.display(), wanted.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::Library::{Ours, RdmaCore};
    use super::*;

    const OURS: &str = "/ours/libibverbs.so.1";
    const OUR_CM: &str = "/ours/librdmacm.so.1";
    const THEIRS: &str = "/lib/libibverbs.so.1";
    const THEIR_CM: &str = "/usr/lib/librdmacm.so.1";
    const PROVIDER: &str = "/lib/libibverbs/librxe-rdmav34.so";

    fn accepted(objects: &[&str], verbs: Library, cm: Library) -> bool {
        let [verbs, cm] = [verbs, cm].map(|library| (library == Ours).then(|| "/ours".into()));
        Loaded(objects.iter().map(PathBuf::from).collect()).verify(&Sources { verbs, cm }).is_ok()
    }

    #[test]
    fn only_our_library_alone_counts_as_ours() {
        assert!(accepted(&[OURS, "/lib/libmlx5.so.1"], Ours, Ours));
        for objects in [&[][..], &[THEIRS], &[OURS, THEIRS], &[OURS, PROVIDER]] {
            assert!(!accepted(objects, Ours, Ours), "{objects:?}");
        }
    }

    #[test]
    fn rdma_core_is_known_by_its_place_and_its_providers() {
        assert!(accepted(&[THEIRS, PROVIDER], RdmaCore, RdmaCore));
        assert!(!accepted(&[THEIRS], RdmaCore, RdmaCore));
        assert!(!accepted(&[OURS, PROVIDER], RdmaCore, RdmaCore));
    }

    #[test]
    fn librdmacm_is_judged_on_its_own() {
        for (verbs, below) in [(Ours, &[OURS][..]), (RdmaCore, &[THEIRS, PROVIDER])] {
            for (cm, right, wrong) in [(Ours, OUR_CM, THEIR_CM), (RdmaCore, THEIR_CM, OUR_CM)] {
                assert!(accepted(&[below, &[right]].concat(), verbs, cm));
                assert!(!accepted(&[below, &[wrong]].concat(), verbs, cm));
                assert!(!accepted(&[below, &[right, wrong]].concat(), verbs, cm));
            }
        }
    }
}
