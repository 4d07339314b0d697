//! The life of a hosted context.
//!
//! The provider asks for one block of memory, which holds its own fields around a `verbs_context`
//! as long as its release had it. It then sets its functions, and frees the block itself.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    fs::File,
    os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd},
    ptr::NonNull,
    sync::{
        Mutex, PoisonError, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ibvrs_abi::{kernel::ioctl::rdma_driver_id, private::*, verbs::*};
use ibvrs_core::{Doing, Errno, Error, Result, lock};
use ibvrs_uverbs::{EventFile, Uverbs, refused};

use super::{Outcome, Provider};
use crate::{
    args::{Handle, Live},
    context::{Driver, InContext, driver_field},
    device::Device,
    entry::slots::hosted_slots,
};

/// Where the `verbs_context` of some release starts. Its fields are at fixed distances from its end.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Extended(*mut c_void);

/// The address of each `ibv_context`, by that of its `verbs_context`.
static CONTEXTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

impl Extended {
    pub fn context(self) -> Result<Live<ibv_context>> {
        let address = lock(&CONTEXTS).get(&self.0.addr()).copied();
        let address = address.ok_or(Error::invalid("the context is not a C provider's"))?;
        // SAFETY: a context is in the map while it is live.
        unsafe { Handle::new(self.0.with_addr(address).cast()) }.get()
    }
}

/// What the library keeps for a context of a C provider.
pub struct Hosted {
    pub(super) context: Live<ibv_context>,
    pub(super) provider: Provider,
    device: Device,
    /// In the layout of the newest release.
    pub(super) ops: RwLock<verbs_context_ops>,
    /// `None` where the provider drives the hardware without the kernel.
    uverbs: Option<Uverbs>,
    imported: AtomicBool,
}

impl Hosted {
    pub fn layout(&self) -> &'static Layout {
        self.provider.layout()
    }

    pub fn ops(&self) -> impl std::ops::Deref<Target = verbs_context_ops> {
        self.ops.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn uverbs(&self) -> Result<&Uverbs> {
        self.uverbs.as_ref().ok_or_else(|| Error::unsupported("the kernel's commands"))
    }

    pub(super) fn events(&self) -> EventFile {
        let context = self.context;
        EventFile { fd: get!(context.async_fd), is_later: self.imported.load(Relaxed) }
    }

    pub(super) fn device(&self) -> Live<verbs_device> {
        // SAFETY: every device starts one.
        unsafe { self.device.public().cast() }
    }
}

fn provider_of(device: &Device) -> Result<Provider> {
    Provider::with(device.ops().ok_or(Error::unsupported("what only a C provider does"))?)
}

pub fn open(device: &Device, request: *mut c_void) -> Result<Live<ibv_context>> {
    let provider = provider_of(device)?;
    let make = provider.ops.alloc_context.ok_or(Error::unsupported("being opened"))?;
    let file = device.node().map(|node| node.open()).transpose()?;
    // SAFETY: the provider made the device, and takes the descriptor even if it fails.
    let made =
        unsafe { make(device.public().as_ptr(), file.map_or(-1, File::into_raw_fd), request) };
    complete(provider, made, false)
}

/// # Safety
///
/// The caller gives up `fd`, which is an open file of the device, if the provider can import it.
pub unsafe fn import(device: &Device, fd: RawFd) -> Result<Live<ibv_context>> {
    let make = device.ops().and_then(|ops| ops.import_context);
    let make = make.ok_or(Error::unsupported("importing a context"))?;
    // SAFETY: the caller's promise.
    complete(provider_of(device)?, unsafe { make(device.public().as_ptr(), fd) }, true)
}

fn complete(
    provider: Provider,
    made: *mut verbs_context,
    imported: bool,
) -> Result<Live<ibv_context>> {
    let context = Extended(made.outcome(provider)?.as_ptr().cast()).context()?;
    let hosted = context.hosted("a C provider's context")?;
    hosted.imported.store(imported, Relaxed);
    if let Some(uverbs) = hosted.uverbs.as_ref().filter(|_| get!(context.async_fd) == -1) {
        // SAFETY: nobody else has the context yet.
        let file = uverbs.alloc_async_fd().inspect_err(|_| unsafe { close(context) });
        set!(context.async_fd = file.map_err(refused)?.into_raw_fd());
    }
    Ok(context)
}

/// # Safety
///
/// Neither the context nor its objects are used again.
pub unsafe fn close(context: Live<ibv_context>) {
    // No reference to the driver may outlast the call, which frees it.
    let free = context.hosted("closing").ok().and_then(|hosted| hosted.ops().free_context);
    // SAFETY: the caller's promise.
    free.inspect(|free| unsafe { free(context.as_ptr()) });
}

/// Allocates `size` bytes with a `verbs_context` at `offset`.
///
/// # Safety
///
/// The caller gives up `fd`, which is -1 or an open file of the device.
pub unsafe extern "C" fn _verbs_init_and_alloc_context(
    device: Handle<ibv_device>,
    fd: c_int,
    size: usize,
    offset: usize,
    driver: rdma_driver_id,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    let file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) });
    call!(_verbs_init_and_alloc_context(device, fd, size, driver)).or_null(|| {
        let device = Device::share(device.get()?);
        let provider = provider_of(&device)?;
        let length = provider.layout().context;
        if offset.checked_add(length).is_none_or(|end| end > size) {
            let (name, release) = (provider.name(), provider.release());
            return Err(Error::invalid(format!(
                "the provider {name} has a smaller context than one of rdma-core {release} has"
            )));
        }
        let uverbs = file.zip(device.node()).map(|(file, node)| Uverbs::adopt(file, node, driver));
        let mut slots = hosted_slots();
        slots.sz = length;
        slots.context.device = device.public().as_ptr();
        slots.context.cmd_fd = uverbs.as_ref().map_or(-1, |it| it.as_fd().as_raw_fd());
        slots.context.async_fd = -1;

        // SAFETY: the block has room at `offset` for the last `length` bytes of the slots.
        unsafe {
            let block = NonNull::new(libc::calloc(1, size));
            let block = block.ok_or(Errno::ENOMEM).doing("allocate a context")?;
            let start = block.byte_add(offset).cast::<u8>();
            start.as_ptr().copy_from((&raw const slots).add(1).cast::<u8>().sub(length), length);
            let context = Live::<ibv_context>::at(start.add(length).cast().sub(1));
            let (ops, imported) = Default::default();
            let hosted = Hosted { context, provider, device, ops, uverbs, imported };
            *driver_field(context.as_ptr()) = Box::into_raw(Box::new(Driver::Hosted(hosted)));
            lock(&CONTEXTS).insert(start.addr().get(), context.as_ptr().addr());
            Ok(Live::at(block))
        }
    })
}

/// Releases all of a context but its block.
///
/// # Safety
///
/// The context is not used again.
pub unsafe extern "C" fn verbs_uninit_context(extended: Extended) {
    // A provider that failed to open a device comes here with the reason in `errno`.
    let errno = Errno::last_raw();
    call!(verbs_uninit_context(extended)).or_nothing(|| {
        let context = extended.context()?;
        lock(&CONTEXTS).remove(&extended.0.addr());
        // SAFETY: the context owns its driver and its event file, and the caller gives it up.
        unsafe {
            let events = get!(context.async_fd);
            drop((events != -1).then(|| OwnedFd::from_raw_fd(events)));
            drop(Box::from_raw(*driver_field(context.as_ptr())));
        }
        Ok(())
    });
    Errno::set_raw(errno);
}
