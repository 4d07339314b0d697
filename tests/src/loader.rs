//! The proof of which libraries and C providers a program used.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::library::Library;

const VERBS: &str = "libibverbs.so";
pub(crate) const CM: &str = "librdmacm.so";
const PROVIDER: &str = "-rdmav";

/// The C providers that must be opened as such. One that a program links goes by another name.
#[derive(Clone, Debug)]
pub(crate) enum Providers {
    AtLeastOne,
    Exactly(BTreeSet<PathBuf>),
}

impl Providers {
    pub(crate) fn of(library: Library) -> Self {
        if library == Library::Ours { Self::Exactly(BTreeSet::new()) } else { Self::AtLeastOne }
    }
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
            objects.extend(started(&log));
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
    /// source, and which C providers were opened.
    pub(crate) fn verify(&self, sources: &Sources, providers: &Providers) -> Result<(), String> {
        if self.named(VERBS).is_empty() {
            return Err("no libibverbs was loaded".to_owned());
        }
        self.verify_source(VERBS, sources.verbs.as_deref())?;
        self.verify_source(CM, sources.cm.as_deref())?;
        let opened = self.named(PROVIDER);
        match providers {
            Providers::AtLeastOne if opened.is_empty() => Err("opened no C provider".to_owned()),
            Providers::Exactly(wanted) if !wanted.iter().eq(&opened) => {
                Err(format!("opened the C providers {opened:?}, not {wanted:?}"))
            }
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

/// The objects whose constructors ran, less each libibverbs that ours loaded only to measure it.
fn started(log: &str) -> impl Iterator<Item = PathBuf> {
    let measured = Vec::from_iter(log.lines().filter_map(|line| {
        let (file, opener) =
            line.split_once("file=")?.1.split_once(" [0];  dynamically loaded by ")?;
        (file.contains(VERBS) && opener.contains(VERBS)).then_some(file)
    }));
    let files = log.lines().filter_map(|line| Some(line.split_once("calling init: ")?.1));
    files.filter(move |file| !measured.contains(file)).map(without_detours)
}

/// Takes out each `folder/..`, which an `RPATH` leaves in a path. Links stay as they are.
fn without_detours(path: &str) -> PathBuf {
    let mut direct = PathBuf::new();
    for step in Path::new(path) {
        if step != ".." || !direct.pop() {
            direct.push(step);
        }
    }
    direct
}

#[cfg(test)]
mod tests {
    use super::Library::{Hosted, Ours, RdmaCore};
    use super::*;

    const OURS: &str = "/ours/libibverbs.so.1";
    const OUR_CM: &str = "/ours/librdmacm.so.1";
    const THEIRS: &str = "/lib/libibverbs.so.1";
    const THEIR_CM: &str = "/usr/lib/librdmacm.so.1";
    const RXE: &str = "/lib/libibverbs/librxe-rdmav34.so";

    fn accepted_with(objects: &[&str], libraries: [Library; 2], providers: &Providers) -> bool {
        let [verbs, cm] = libraries.map(|library| (library != RdmaCore).then(|| "/ours".into()));
        let loaded = Loaded(objects.iter().copied().map(without_detours).collect());
        loaded.verify(&Sources { verbs, cm }, providers).is_ok()
    }

    fn accepted(objects: &[&str], verbs: Library, cm: Library) -> bool {
        accepted_with(objects, [verbs, cm], &Providers::of(verbs))
    }

    #[test]
    fn only_our_library_alone_counts_as_ours() {
        assert!(accepted(&[OURS, "/lib/libmlx5.so.1"], Ours, Ours));
        for objects in [&[][..], &[THEIRS], &[OURS, THEIRS], &[OURS, RXE]] {
            assert!(!accepted(objects, Ours, Ours), "{objects:?}");
        }
    }

    #[test]
    fn only_what_a_libibverbs_opened_counts_as_measured() {
        let started_by = |opener| {
            let opening = format!("file={THEIRS} [0];  dynamically loaded by {opener} [0]");
            started(&format!("{opening}\ncalling init: {THEIRS}")).count()
        };
        assert_eq!([started_by(OURS), started_by("./program")], [0, 1]);
    }

    #[test]
    fn rdma_core_is_known_by_its_place_and_its_providers() {
        assert!(accepted(&[THEIRS, RXE], RdmaCore, RdmaCore));
        assert!(!accepted(&[THEIRS], RdmaCore, RdmaCore));
        assert!(!accepted(&[OURS, RXE], RdmaCore, RdmaCore));
    }

    #[test]
    fn hosting_takes_our_library_and_a_provider() {
        assert!(accepted(&[OURS, RXE], Hosted, Hosted));
        assert!(!accepted(&[OURS], Hosted, Hosted));
        assert!(!accepted(&[THEIRS, RXE], Hosted, Hosted));
    }

    #[test]
    fn a_named_provider_must_be_the_only_one() {
        const OTHER: &str = "/59/lib/libibverbs/librxe-rdmav59.so";
        let named = Providers::Exactly([RXE.into()].into());
        assert!(accepted_with(&["/ours/bin/../libibverbs.so.1", RXE], [Hosted; 2], &named));
        for objects in [&[OURS][..], &[OURS, OTHER], &[OURS, RXE, OTHER]] {
            assert!(!accepted_with(objects, [Hosted; 2], &named), "{objects:?}");
        }
    }

    #[test]
    fn librdmacm_is_judged_on_its_own() {
        for (verbs, below) in [(Ours, &[OURS][..]), (RdmaCore, &[THEIRS, RXE])] {
            for (cm, right, wrong) in [(Ours, OUR_CM, THEIR_CM), (RdmaCore, THEIR_CM, OUR_CM)] {
                assert!(accepted(&[below, &[right]].concat(), verbs, cm));
                assert!(!accepted(&[below, &[wrong]].concat(), verbs, cm));
                assert!(!accepted(&[below, &[right, wrong]].concat(), verbs, cm));
            }
        }
    }
}
