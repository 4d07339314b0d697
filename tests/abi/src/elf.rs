//! What a shared object offers to the dynamic loader and asks of it, as binutils reads it.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

/// The dynamic section and symbols of a shared object.
pub struct SharedObject {
    /// `DT_SONAME`.
    pub soname: Option<String>,
    /// Each `DT_NEEDED`.
    pub needed: Vec<String>,
    /// The symbols that it defines.
    pub exports: BTreeSet<Symbol>,
    /// The name and version of each symbol that it leaves to others. A version may be empty.
    pub imports: BTreeSet<(String, String)>,
}

/// A defined symbol.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Symbol {
    /// Its version node, or nothing if it is unversioned.
    pub version: String,
    /// Its bare name.
    pub name: String,
    /// Whether new programs and `dlsym` bind to this version of the name: `@@`, not `@`.
    pub default: bool,
    /// Whether it is a variable, not a function.
    pub data: bool,
}

impl Symbol {
    /// Whether it belongs to the interface between rdma-core and its providers.
    #[must_use]
    pub fn is_private(&self) -> bool {
        self.version.starts_with("IBVERBS_PRIVATE_")
    }
}

impl SharedObject {
    /// Reads the file at `path`.
    #[must_use]
    pub fn read(path: &Path) -> Self {
        let headers = binutils("objdump", &["--private-headers"], path);
        let tagged = |tag| {
            let values = headers.lines().filter_map(move |line| line.trim().strip_prefix(tag));
            values.map(|value| value.trim().to_owned())
        };
        let mut object = Self {
            soname: tagged("SONAME").next(),
            needed: tagged("NEEDED").collect(),
            exports: BTreeSet::new(),
            imports: BTreeSet::new(),
        };

        for line in binutils("nm", &["--dynamic", "--portability"], path).lines() {
            let words: Vec<_> = line.split(' ').collect();
            let (name, version) = words[0].split_once('@').unwrap_or((words[0], ""));
            match words[1] {
                // GNU ld marks each version node with an absolute symbol, which is no export.
                "A" => {}
                "U" | "w" | "v" => _ = object.imports.insert((name.into(), version.into())),
                kind => {
                    object.exports.insert(Symbol {
                        version: version.trim_start_matches('@').to_owned(),
                        name: name.to_owned(),
                        default: version.starts_with('@'),
                        data: !matches!(kind, "T" | "W"),
                    });
                }
            }
        }
        object
    }
}

fn binutils(tool: &str, options: &[&str], path: &Path) -> String {
    let output = Command::new(tool).args(options).arg(path).env("LC_ALL", "C").output();
    let output = output.unwrap_or_else(|error| panic!("{tool}: {error}; install binutils"));
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{complaint}`tests/run install` installs what is needed");
    String::from_utf8_lossy(&output.stdout).into_owned()
}
