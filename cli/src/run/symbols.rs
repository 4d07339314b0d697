//! The functions and lines of source that a finding's frames stand for.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use addr2line::Loader;
use ibvrs_layers::finding::Frame;

/// How many calls of a site are shown.
const SHOWN: usize = 4;
/// The headers whose inline functions are part of a verb.
const HEADERS: [&str; 2] = ["infiniband/verbs.h", "rdma/rdma_verbs.h"];

/// The files that have been read so far.
#[derive(Default)]
pub struct Symbols(HashMap<PathBuf, Option<Loader>>);

impl Symbols {
    /// The calls from the innermost up to `main`, each as well as its file tells.
    pub fn name(&mut self, frames: &[Frame]) -> Vec<String> {
        let mut calls =
            Vec::from_iter(frames.iter().flat_map(|frame| self.calls_at(frame)).take(SHOWN));
        calls.truncate(
            calls.iter().position(|it| it.starts_with("main ")).map_or(SHOWN, |main| main + 1),
        );
        calls
    }

    /// There are several where functions were inlined.
    fn calls_at(&mut self, frame: &Frame) -> Vec<String> {
        let loader =
            self.0.entry(frame.file.clone()).or_insert_with(|| Loader::new(&frame.file).ok());
        let Some(loader) = loader else { return vec![frame.to_string()] };
        let (mut inlined, mut calls, mut is_known) =
            (loader.find_frames(frame.address).ok(), Vec::new(), false);
        while let Some(call) = inlined.as_mut().and_then(|it| it.next().ok()?) {
            let Some((function, location)) = call.function.zip(call.location) else { continue };
            let (function, file) = (
                function.demangle().unwrap_or_default(),
                Path::new(location.file.unwrap_or_default()),
            );
            is_known = true;
            if !HEADERS.iter().any(|header| file.ends_with(header)) {
                calls.push(format!(
                    "{function} ({}:{})",
                    file.file_name().unwrap_or_default().display(),
                    location.line.unwrap_or(0)
                ));
            }
        }
        match loader.find_symbol(frame.address) {
            _ if is_known => calls,
            // A stripped file has only some symbols, and the nearest may be another function's.
            Some(symbol) if !is_stripped(loader) => {
                vec![format!("{} ({frame})", addr2line::demangle_auto(symbol.into(), None))]
            }
            _ => vec![frame.to_string()],
        }
    }
}

fn is_stripped(loader: &Loader) -> bool {
    loader.get_section_range(b".symtab").is_none()
}
