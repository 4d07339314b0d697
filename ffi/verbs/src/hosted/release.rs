//! Which release of rdma-core a provider has the layouts of.
//!
//! A provider does not say, and most changes of layout kept the ABI's number. So the rows of that
//! number are narrowed down by what the provider's `image` shows, and by a `probe` of the libibverbs
//! that it is installed with. One row must be left. File names choose nothing, but one that claims
//! other layouts is a reason to refuse.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use ibvrs_abi::private::{Layout, RELEASES};
use ibvrs_core::{log, secure_env};
use ibvrs_installation::{Installation, SONAME, named_release};

use super::{image::Image, loading::installations, probe::Measurements};

const OVERRIDE: &str = "IBVRS_PROVIDER_RELEASE";

/// A release whose layouts are known.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub number: u32,
    pub layout: &'static Layout,
}

impl Release {
    /// The release of the provider in `file`, which uses the private ABI `abi`, or why it cannot be
    /// hosted.
    pub fn of(file: &Path, image: &Image, abi: u32) -> Result<Self, String> {
        let of_abi = || RELEASES.iter().filter(|row| row.abi == abi);
        let rows = Vec::from_iter(of_abi().filter(|row| image.fits(row)));
        let Some(named) = Self::from_env()?.filter(|named| named.layout.abi == abi) else {
            return identify(file, image, abi, rows).map_err(|doubt| {
                format!(
                    "{} {doubt}, and the wrong layouts would corrupt memory; if it has those of \
                     {}, set {OVERRIDE} to that number",
                    file.display(),
                    span(of_abi())
                )
            });
        };
        // A provider that makes its table at run time fits no row, and is taken on the user's word.
        if rows.is_empty() || image.fits(named.layout) {
            return Ok(named);
        }
        let (file, number) = (file.display(), named.number);
        Err(format!("{file} has the verbs of {}, but {OVERRIDE} is {number}", span(rows)))
    }

    fn from_env() -> Result<Option<Self>, String> {
        let Some(value) = secure_env(OVERRIDE).filter(|value| !value.is_empty()) else {
            return Ok(None);
        };
        let number = value.to_str().and_then(|text| text.parse().ok());
        let named = number.and_then(|number| Some(Self { number, layout: Layout::of(number)? }));
        named.map(Some).ok_or_else(|| format!("{OVERRIDE} is {value:?}, not {}", span(RELEASES)))
    }
}

/// Words the range of releases that these rows have.
pub fn span(rows: impl IntoIterator<Item = &'static Layout>) -> String {
    let mut releases = rows.into_iter().flat_map(|row| row.first..=row.last);
    match (releases.next().unwrap_or_default(), releases.last()) {
        (first, Some(last)) => format!("rdma-core {first} to {last}"),
        (only, None) => format!("rdma-core {only}"),
    }
}

/// `rows` are those that the image fits. An error completes a sentence about the file.
fn identify(
    file: &Path,
    image: &Image,
    abi: u32,
    mut rows: Vec<&'static Layout>,
) -> Result<Release, String> {
    if rows.is_empty() {
        return Err("has the table of verbs of no known release".to_owned());
    }
    let real = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    let libraries = libraries_near(file, &real);
    let mut witnesses = vec![real];

    let near = libraries.iter().filter_map(Installation::at).find(|it| it.abi == abi);
    if near.is_none() {
        // These may tell that the machine's libibverbs is not the provider's.
        let suffix = format!("-rdmav{abi}.so");
        let providers = files(file.parent().unwrap_or(file), |name| name.ends_with(&suffix));
        let is_of_abi =
            |it: &PathBuf| named_release(it).and_then(Layout::of).is_none_or(|row| row.abi == abi);
        witnesses.extend(libraries.into_iter().chain(providers).filter(is_of_abi));
    }
    if let Some(own) = near.as_ref().or_else(|| installations().iter().find(|it| it.abi == abi)) {
        narrow(&mut rows, &own.library)?;
        witnesses.push(own.library.clone());
    }

    // Release 54 added a last argument to `ibv_cmd_reg_dmabuf_mr`, which no probe shows. Until the
    // next ABI only this function passed more than NULL, so for all others it is best left unread.
    let needs_chain = abi > 34 || image.has("mlx5dv_reg_dmabuf_mr");
    rows.retain(|row| row.dmabuf_chain == needs_chain);
    let layout = match rows[..] {
        [only] => only,
        [] => return Err("mixes the layouts of several releases".to_owned()),
        _ => return Err(format!("has no {SONAME} of its ABI that could confirm its layouts")),
    };

    let mut claims = witnesses.iter().filter_map(|file| Some((named_release(file)?, file)));
    let agrees = |number| Layout::of(number).is_some_and(|row| row.has_structs_of(layout));
    if let Some((number, witness)) = claims.clone().find(|&(number, _)| !agrees(number)) {
        let name = witness.file_name().unwrap_or_default().display();
        return Err(match Layout::of(number) {
            Some(_) => format!("fits {}, but the name {name} says {number}", span(rows)),
            None => format!("is from rdma-core {number}, to go by {name}, which is not known here"),
        });
    }
    Ok(Release { number: claims.next().map_or(layout.first, |claim| claim.0), layout })
}

/// Keeps the rows that `library` has too. One that does not load rules none out.
fn narrow(rows: &mut Vec<&'static Layout>, library: &Path) -> Result<(), String> {
    let name = library.display();
    // SAFETY: it is an `Installation`, which the loader would take or a trusted user has placed.
    let measured = match unsafe { Measurements::of(library) } {
        Ok(measured) => measured,
        Err(error) => {
            log::warn(format_args!("cannot examine {name}: {}", super::loading::cause(&error)));
            return Ok(());
        }
    };
    if rows.iter().any(|row| measured.fit(row)) {
        rows.retain(|row| measured.fit(row));
        return Ok(());
    }
    Err(match Vec::from_iter(RELEASES.iter().filter(|row| measured.fit(row))) {
        its if its.is_empty() => format!("goes with {name}, whose layouts are of no known release"),
        its => format!("fits {}, but {name} has the layouts of {}", span(rows.clone()), span(its)),
    })
}

/// Each libibverbs in the provider's folder or above a folder of providers, the soname's first.
///
/// One of them will be run, so a file is left out if a stranger could have put it there, as in `/tmp`.
fn libraries_near(file: &Path, real: &Path) -> Vec<PathBuf> {
    let folders = [file, real].into_iter().filter_map(Path::parent).flat_map(|folder| {
        [Some(folder), folder.parent().filter(|_| folder.ends_with("libibverbs"))]
    });
    let owner = |file: &Path| file.metadata().ok().map(|it| it.uid());
    let trusted = [Some(0), Some(nix::unistd::geteuid().as_raw()), owner(real)];
    let found = folders.flatten().flat_map(|folder| files(folder, |name| name.starts_with(SONAME)));
    found.filter(|file| trusted.contains(&owner(file))).collect()
}

/// The files in `folder` with such a name, in the order of the names and with links resolved.
fn files(folder: &Path, wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_str().is_some_and(&wanted));
    let mut paths = Vec::from_iter(named.map(|entry| entry.path()));
    paths.sort();
    paths.iter().flat_map(fs::canonicalize).collect()
}
