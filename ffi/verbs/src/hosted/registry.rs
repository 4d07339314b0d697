//! The providers in this process. Each registers itself from its library's constructor.

use std::{
    ffi::{CStr, OsStr, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::{Mutex, OnceLock},
};

use ibvrs_abi::private::{Layout, RELEASES, verbs_device_ops};
use ibvrs_core::{Errno, Error, Result, lock, log};
use ibvrs_installation::REFUSED;

use super::{
    image::Image,
    loading::keep_loaded,
    release::{Release, span},
};
use crate::args::In;

static REGISTERED: Mutex<Vec<&'static Registration>> = Mutex::new(Vec::new());
static UNFIT: Mutex<Vec<Unfit>> = Mutex::new(Vec::new());

/// A provider of which not even the devices that it claims can be known.
#[derive(Clone)]
pub struct Unfit {
    pub file: PathBuf,
    /// It completes a sentence about the file.
    pub why: String,
}

impl Unfit {
    pub fn all() -> Vec<Self> {
        lock(&UNFIT).clone()
    }

    pub fn record(self) {
        log::warn(format_args!("{} {}", self.file.display(), self.why));
        lock(&UNFIT).push(self);
    }
}

/// A provider, which is hosted only once its release is known.
pub struct Registration {
    pub ops: &'static verbs_device_ops,
    abi: u32,
    file: PathBuf,
    release: OnceLock<Result<Release, String>>,
}

// SAFETY: the operations and what they point to are constants.
unsafe impl Sync for Registration {}

impl Registration {
    pub fn all() -> Vec<&'static Self> {
        lock(&REGISTERED).clone()
    }

    /// Looks at the files on first use, which a program that only links a provider never makes.
    pub fn identify(&self) -> Result<CProvider, String> {
        let release = self.release.get_or_init(|| {
            // SAFETY: registering has made its library stay.
            let image = unsafe { Image::holding(std::ptr::from_ref(self.ops).cast()) };
            Release::of(&self.file, &image, self.abi)
        });
        let release = release.clone().map_err(|why| format!("{REFUSED}: {why}"))?;
        Ok(CProvider { ops: self.ops, release })
    }
}

/// A provider whose layouts are known.
#[derive(Clone, Copy)]
pub struct CProvider {
    pub ops: &'static verbs_device_ops,
    release: Release,
}

impl CProvider {
    /// The provider that has these operations. Those of a device that it lists itself were never
    /// registered, but are in the same file as some that were.
    pub fn with(ops: &'static verbs_device_ops) -> Result<Self> {
        let registered = Registration::all();
        let known = registered.iter().find(|it| std::ptr::eq(it.ops, ops)).or_else(|| {
            let file = file_holding(std::ptr::from_ref(ops).cast())?;
            registered.iter().find(|it| it.file == file)
        });
        let known = known.ok_or(Error::invalid("the device's provider has not registered"))?;
        let provider = known.identify().map_err(|reason| Error::new(Errno::ENODEV, reason))?;
        Ok(Self { ops, ..provider })
    }

    pub fn name(&self) -> String {
        // SAFETY: each provider has a name, which is a constant.
        unsafe { CStr::from_ptr(self.ops.name) }.to_string_lossy().into_owned()
    }

    pub fn release(&self) -> u32 {
        self.release.number
    }

    pub fn layout(&self) -> &'static Layout {
        self.release.layout
    }
}

/// The file that the dynamic loader mapped at `address`, by the name that it was opened under.
pub fn file_holding(address: *const c_void) -> Option<PathBuf> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: `dladdr` takes any address, and on success gives a name that lasts with the mapping.
    let name = unsafe {
        (libc::dladdr(address, found.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(found.assume_init().dli_fname))
    }?;
    std::path::absolute(OsStr::from_bytes(name.to_bytes())).ok()
}

extern "C" fn register<const ABI: u32>(ops: In<'static, verbs_device_ops>) {
    crate::call::Call("verbs_register_driver").or_nothing(|| {
        let ops = ops.get()?;
        let file = file_holding(std::ptr::from_ref(ops).cast()).unwrap_or_default();
        // A provider cannot unregister, so a `dlclose` must not unmap it. This fails for one that is
        // part of the program, which stays anyway.
        keep_loaded(&file);
        let registration = Registration { ops, abi: ABI, file, release: OnceLock::new() };
        lock(&REGISTERED).push(Box::leak(Box::new(registration)));
        Ok(())
    });
}

/// Registers a provider of an ABI that is still to come. Nothing of it is read or called: its
/// library only has to load, for the programs that link it and use another device.
fn register_future<const ABI: u32>(ops: *const c_void) {
    crate::call::Call("verbs_register_driver").or_nothing(|| {
        let why = format!("has the private ABI {ABI}, and only {} are known here", span(RELEASES));
        Unfit { file: file_holding(ops).unwrap_or_default(), why }.record();
        Ok(())
    });
}

macro_rules! abis {
    ($($name:ident $abi:literal)*; $($future:ident $next:literal)*) => {
        $(pub extern "C" fn $name(ops: In<'static, verbs_device_ops>) {
            register::<$abi>(ops);
        })*
        $(pub extern "C" fn $future(ops: *const c_void) {
            register_future::<$next>(ops);
        })*
    };
}

abis! {
    verbs_register_driver_34 34 verbs_register_driver_57 57 verbs_register_driver_59 59
    verbs_register_driver_64 64 verbs_register_driver_65 65;

    verbs_register_driver_66 66 verbs_register_driver_67 67 verbs_register_driver_68 68
    verbs_register_driver_69 69 verbs_register_driver_70 70 verbs_register_driver_71 71
}
