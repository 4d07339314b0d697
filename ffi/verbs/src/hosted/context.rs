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
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ibvrs_abi::{kernel::ioctl::rdma_driver_id, verbs::*};
use ibvrs_core::{Doing, Errno, Error, Result, lock};
use ibvrs_uverbs::{EventFile, Uverbs, refused};

use super::{
    CProvider,
    ops::{kernel_ops, refusal},
};
use crate::{
    args::{Handle, Live},
    context::{InContext, Private},
    device::Device,
    ops::{Outcome, op},
    slots,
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
    pub(super) provider: CProvider,
    /// `None` where the provider drives the hardware without the kernel.
    uverbs: Option<Uverbs>,
    imported: AtomicBool,
}

impl Hosted {
    pub(super) fn uverbs(&self) -> Result<&Uverbs> {
        self.uverbs.as_ref().ok_or_else(|| Error::unsupported("the kernel's commands"))
    }

    pub(super) fn events(&self) -> EventFile {
        let context = self.context;
        EventFile { fd: get!(context.async_fd), is_later: self.imported.load(Relaxed) }
    }
}

fn provider_of(device: &Device) -> Result<CProvider> {
    CProvider::with(device.ops().ok_or(Error::unsupported("what only a C provider does"))?)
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
    // SAFETY: the provider made the device, and this function's contract gives it the descriptor.
    complete(provider_of(device)?, unsafe { make(device.public().as_ptr(), fd) }, true)
}

fn complete(
    provider: CProvider,
    made: *mut verbs_context,
    imported: bool,
) -> Result<Live<ibv_context>> {
    let made = made.outcome().map_err(|errno| refusal(provider, errno))?;
    let context = Extended(made.as_ptr().cast()).context()?;
    let hosted = context.private().provider::<Hosted>()?;
    hosted.imported.store(imported, Relaxed);
    if let Some(uverbs) = hosted.uverbs.as_ref().filter(|_| get!(context.async_fd) == -1) {
        let file = uverbs.alloc_async_fd().inspect_err(|_| _ = op!(context.free_context?()));
        set!(context.async_fd = file.map_err(refused)?.into_raw_fd());
    }
    Ok(context)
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
    // SAFETY: `open` or `import` gave the provider this descriptor, and it hands that on.
    let file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) });
    call!(_verbs_init_and_alloc_context(device, fd, size, driver)).or_null(|| {
        let device = Device::share(device.get()?);
        let provider = provider_of(&device)?;
        let layout = provider.layout();
        let length = layout.context;
        if offset.checked_add(length).is_none_or(|end| end > size) {
            let (name, release) = (provider.name(), provider.release());
            return Err(Error::invalid(format!(
                "the provider {name} has a smaller context than one of rdma-core {release} has"
            )));
        }
        let uverbs = file.zip(device.node()).map(|(file, node)| Uverbs::adopt(file, node, driver));
        let mut slots = slots::with_defaults(layout);
        slots.context.cmd_fd = uverbs.as_ref().map_or(-1, |it| it.as_fd().as_raw_fd());
        slots.context.async_fd = -1;

        // SAFETY: the block has room at `offset` for the last `length` bytes of the slots.
        unsafe {
            let block = NonNull::new(libc::calloc(1, size));
            let block = block.ok_or(Errno::ENOMEM).doing("allocate a context")?;
            let start = block.byte_add(offset).cast::<u8>();
            start.as_ptr().copy_from((&raw const slots).add(1).cast::<u8>().sub(length), length);
            let context = Live::<ibv_context>::at(start.add(length).cast().sub(1));
            let provider = Box::new(Hosted { context, provider, uverbs, imported: false.into() });
            Private { ops: kernel_ops(), layer: None, layout, pins_pages: true, provider, device }
                .attach(context);
            lock(&CONTEXTS).insert(start.addr().get(), context.as_ptr().addr());
            Ok(Live::at(block))
        }
    })
}

/// Takes each operation that `given` has, and keeps the others.
///
/// # Safety
///
/// `given` is a table of the provider's release, and no other thread uses the context yet.
pub unsafe extern "C" fn verbs_set_ops(extended: Extended, given: *const *const c_void) {
    call!(verbs_set_ops(extended, given))
        // SAFETY: the context's layout is that of the release which its provider was identified as.
        .or_nothing(|| extended.context().map(|it| unsafe { Private::set_ops(it, given) }));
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
        // SAFETY: the context owns its private part and its event file, and its provider is closing it.
        unsafe {
            let events = get!(context.async_fd);
            drop((events != -1).then(|| OwnedFd::from_raw_fd(events)));
            Private::free(context);
        }
        Ok(())
    });
    Errno::set_raw(errno);
}
