//! What drives a [`Device`](crate::Device): a native provider, or a `libibverbs.so.1`.

use std::{cell::OnceCell, path::Path};

use ibvrs_core::{Errno, Result, log};
use ibvrs_devices::Native;
use ibvrs_system::{Driven, Library};
use ibvrs_uverbs::Node;

use crate::backend::{Backend, Erase, erase};

/// A provider, with the device that it is bound to.
#[derive(Clone, Debug)]
pub(crate) enum Binding {
    Native(Native),
    System { library: Library, node: Node, driven: Driven },
}

impl Binding {
    /// How the kernel lists the device, if it does.
    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::Native(native) => native.node(),
            Self::System { node, .. } => Some(node),
        }
    }

    /// Opens the device.
    pub fn open(&self) -> Result<Box<dyn Backend>> {
        match self {
            Self::Native(native) => native.open(Erase),
            Self::System { library, node, .. } => library.open(&node.name).map(erase),
        }
    }
}

/// The `libibverbs.so.1` of one search, which is loaded when a device first needs it.
pub(crate) struct SystemLibrary<'a> {
    file: Option<&'a Path>,
    library: OnceCell<Result<Option<Library>>>,
}

impl<'a> SystemLibrary<'a> {
    pub fn new(file: Option<&'a Path>) -> Self {
        Self { file, library: OnceCell::new() }
    }

    /// Binds a device to the library, unless that has no provider for it that we lack.
    pub fn bind(&self, node: &Node) -> Result<Option<Binding>> {
        let Some(library) = self.library.get_or_init(|| self.load()).clone()? else {
            return Ok(None);
        };
        Ok(match library.provider_of(&node.name)? {
            Some(Driven::Natively(_)) if Native::bind(node).is_some() => None,
            driven => driven.map(|driven| Binding::System { library, node: node.clone(), driven }),
        })
    }

    /// A machine need not have the library, but a file that the program names has to load.
    fn load(&self) -> Result<Option<Library>> {
        match Library::load(self.file) {
            Err(error) if self.file.is_none() && error.errno() == Errno::ELIBACC => {
                log::warn(format_args!("{}", error.cause()));
                Ok(None)
            }
            loaded => loaded.map(Some),
        }
    }
}
