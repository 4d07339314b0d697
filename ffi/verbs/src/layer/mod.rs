//! The ops table that tells `ibvrs-layers` of each call, and then calls the table below it.
//!
//! It is put over a context's table only if a layer is asked for, so otherwise it costs nothing. Objects stay the
//! provider's own, which vendors' libraries rely on. They are known to the layers by their addresses and numbers.
//!
//! - `create`, `change`, `destroy`: the control verbs, with `call` around each.
//! - `post`, `builder`, `poll`: the data path.
//! - `quarantine`: keeping the memory of destroyed objects, so that a use of one can be told.
//!
//! # Safety
//!
//! Each function here is an operation of a context that has a [`Layer`], and is called as the one below it would be.
//! The objects may also be destroyed ones whose memory is in quarantine.

#![allow(unsafe_code)]

/// Sets each named operation to the function of that name, if the table has one there.
macro_rules! wrap {
    ($table:ident, $below:ident: $($op:ident)+) => {$(
        // SAFETY: a slot is a pointer to a function or NULL, and ours has the operation's signature but for
        // the types of `args` in place of pointers, which have the same ABI.
        #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute)]
        unsafe {
            if !std::mem::transmute::<_, *const ()>($below.$op).is_null() {
                $table.$op = std::mem::transmute($op as *const ());
            }
        }
    )+};
}

/// Calls the operation below, which exists since ours does. It takes the arguments that ours was given.
macro_rules! below {
    ($table:expr, $op:tt($($argument:expr),*) $(-> $output:ty)?) => {{
        #[allow(clippy::missing_transmute_annotations)]
        let function: unsafe extern "C" fn($(below!(@ $argument)),*) $(-> $output)? =
            std::mem::transmute($table.$op);
        function($($argument),*)
    }};
    (@ $argument:expr) => { _ };
}

mod builder;
mod call;
mod change;
mod create;
mod destroy;
mod poll;
mod post;
pub mod quarantine;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    sync::Mutex,
};

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{Errno, Result, lock};
use ibvrs_layers::{Context, Device, Port, mode, objects};
use ibvrs_shm::Fabric;

pub use self::create::adopt_cq;
use crate::{
    args::Live,
    context::{InContext, Private},
    device::Binding,
    ops::{Ops, op},
};

/// A context's layer.
pub struct Layer {
    below: Ops,
    context: Context,
    /// Whether the context has been closed, and is in quarantine.
    is_closed: bool,
}

/// Puts the layers over a context that has just been opened, if any is asked for. If that fails, it is closed.
pub fn install(context: Live<ibv_context>) -> Result<Live<ibv_context>> {
    if !mode().is_on {
        return Ok(context);
    }
    let (private, made) = (context.private(), Context::new(address(context), describe(context)));
    let layers = made.inspect_err(|_| _ = op!(context.free_context?()))?;
    if let Some(ops) = private.device.ops().filter(|_| mode().checks) {
        quarantine::intercept_free(std::ptr::from_ref(ops).cast());
    }
    let layer = Layer { below: private.ops, context: layers, is_closed: false };
    // SAFETY: the context is still this thread's alone.
    unsafe { layer.put_over(context) };
    Ok(context)
}

fn describe(context: Live<ibv_context>) -> Device {
    let (device, mut network) = (&context.private().device, DefaultHasher::new());
    let (name, (release, provider)) =
        device.binding().map(|it| (it.name().to_owned(), it.provider())).unwrap_or_default();
    match device.binding() {
        Some(Binding::Native(native)) if native.node().is_none() => {
            Fabric::from_env().ok().as_ref().map(Fabric::folder).hash(&mut network)
        }
        _ => std::env::var_os("IBVRS_EMULATOR").hash(&mut network),
    }
    let is_hosted = release != 0;
    Device {
        name,
        network: network.finish(),
        is_hosted,
        has_other_keys: is_hosted && provider == "mlx5",
    }
}

impl Layer {
    /// # Safety
    ///
    /// No verb is running on the context.
    unsafe fn put_over(self, context: Live<ibv_context>) {
        let (mut ops, below) = (self.below, &self.below.verbs);
        if self.is_closed {
            ops.verbs = verbs_context_ops::default();
        }
        create::wrap(&mut ops, below);
        change::wrap(&mut ops, below);
        destroy::wrap(&mut ops, below);
        post::wrap(&mut ops.verbs, below);
        poll::wrap(&mut ops, below);
        // SAFETY: by this function's contract nothing else refers to the table.
        unsafe { Private::set_layer(context, self, ops) };
    }

    /// The layer of an object's context.
    #[inline(always)]
    fn of<'a>(object: impl InContext) -> &'a Self {
        // SAFETY: as the module requires there is one, and a context's private part outlives calls on it.
        unsafe { &*std::ptr::from_ref(object.private().layer.as_ref().unwrap_unchecked()) }
    }

    /// Whether a call is to be recorded. If not, it is only passed on, or else fails with `errno` set.
    #[inline(always)]
    fn admits(&self, call: &str, context: Live<ibv_context>) -> Admission {
        if self.is_closed || self.context.is_inherited() {
            return self.turn_away(call, context);
        }
        Admission::Record
    }

    #[cold]
    fn turn_away(&self, call: &str, context: Live<ibv_context>) -> Admission {
        if self.context.is_inherited() {
            self.context.report_fork(call);
        } else {
            objects::is_usable(call, address(context));
        }
        if self.is_closed { Admission::refusal() } else { Admission::Pass }
    }

    /// What the layers need to know of a port.
    fn port(context: Live<ibv_context>, number: u8) -> Option<Port> {
        let queries = context.queries().ok()?;
        let port = queries.query_port(number).ok()?;
        let lid = Some(port.lid).filter(|_| port.link_layer == IBV_LINK_LAYER_INFINIBAND);
        let gids = lid.map_or_else(|| queries.query_gids().unwrap_or_default(), |_| Vec::new());
        let own = gids
            .iter()
            .filter(|it| it.port_num == u32::from(number))
            .map(|it| (it.gid_index, it.gid));
        Some(Port { lid, mtu: port.active_mtu, gids: own.collect() })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Admission {
    Record,
    Pass,
    Refuse,
}

impl Admission {
    fn refusal() -> Self {
        Errno::EINVAL.set();
        Self::Refuse
    }
}

#[inline(always)]
fn address<T>(object: Live<T>) -> u64 {
    object.as_ptr() as u64
}

/// Replaces an object's functions in the `slots` with `ours`, which come with their offsets, and returns the address of
/// a table of the provider's. `earlier` is 0, or what this last returned for the object.
///
/// Providers have few such tables, so each is kept once, and for ever.
///
/// # Safety
///
/// Those bytes of the object are pointers to functions, and no other thread is changing them.
unsafe fn interpose(
    object: *mut u8,
    slots: Range<usize>,
    ours: &[(usize, *const ())],
    earlier: usize,
) -> usize {
    static TABLES: Mutex<Vec<&'static [usize]>> = Mutex::new(Vec::new());

    let replace = |offset: usize| {
        let own = ours.iter().find(|it| it.0 == offset).map_or(0, |it| it.1.expose_provenance());
        // SAFETY: by this function's contract. A function of ours is there only if there is an earlier table.
        unsafe {
            let slot = object.add(offset).cast::<usize>();
            match slot.read() {
                0 => 0,
                present if present == own => interposed(earlier, offset - slots.start).0,
                _ => slot.replace(own),
            }
        }
    };
    let theirs = Vec::from_iter(slots.clone().step_by(size_of::<usize>()).map(replace));
    let mut tables = lock(&TABLES);
    let known = tables.iter().copied().find(|it| *it == theirs);
    known.unwrap_or_else(|| *tables.push_mut(theirs.leak())).as_ptr().expose_provenance()
}

/// The function at this offset of such a table, as [`below!`] takes it.
///
/// # Safety
///
/// [`interpose`] has returned the table, and replaced that function.
#[inline(always)]
unsafe fn interposed(table: usize, offset: usize) -> (usize,) {
    // SAFETY: by this function's contract it is within a table, and those are never freed.
    (unsafe { std::ptr::with_exposed_provenance::<usize>(table + offset).read() },)
}
