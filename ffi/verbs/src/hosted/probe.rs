//! Measuring the layouts of the libibverbs that a provider is installed with.
//!
//! Three of its functions do nothing but move words between structs. Called on buffers that are far
//! larger than any of those, they show where its build has the fields. No provider and no device is
//! involved, and the library is unloaded again.

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
    path::Path,
};

use ibvrs_abi::{
    private::{Layout, VERBS_QP_EX, verbs_device, verbs_sysfs_dev},
    verbs::{ibv_port_attr, verbs_context},
};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use super::loading::keep_loaded;
use crate::verbs::COPIES;

const WORD: usize = size_of::<usize>();
/// The length of each buffer, in words.
const ROOM: usize = 512;

/// What was found. Offsets are in bytes.
pub struct Measurements {
    /// The length of its table of verbs.
    ops: usize,
    /// Each offset in its `verbs_context` that gets a verb, with that verb's index in the table.
    slots: Vec<(usize, usize)>,
    qp_ex: Option<usize>,
    /// Whether `verbs_device` and `verbs_sysfs_dev` are as in every release.
    usual_device: bool,
    has_active_speed_ex: bool,
}

impl Measurements {
    /// # Safety
    ///
    /// `file` is a libibverbs of rdma-core or of a fork, and is trusted as its providers are.
    pub unsafe fn of(file: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: such a library has no constructor of its own. It is local, so nothing binds to it,
        // and it has had these three functions with these signatures since release 30.
        unsafe {
            let library = Library::open(Some(file), RTLD_LAZY | RTLD_LOCAL)?;
            // Its constructors allocate, so unloading it could leave what a leak checker reports.
            keep_loaded(Path::new("libnl-route-3.so.200"));
            let (ops, slots) = place_verbs(*library.get(c"verbs_set_ops")?);
            Ok(Self {
                ops,
                slots,
                qp_ex: find_qp_tail(*library.get(c"ibv_qp_to_qp_ex")?),
                usual_device: finds_index(*library.get(c"ibv_get_device_index")?),
                // No function shows the size of `ibv_port_attr`. This one came with the field.
                has_active_speed_ex: library.get::<*const c_void>(c"ibv_wr_opcode_str").is_ok(),
            })
        }
    }

    pub fn fit(&self, row: &Layout) -> bool {
        let (ops, lacking) = (Vec::from_iter(row.ops()), size_of::<verbs_context>() - row.context);
        let is_in_place = |&(slot, index): &(usize, usize)| {
            ops.get(index).is_some_and(|&op| COPIES.contains(&(op, lacking + slot)))
        };
        self.ops == ops.len()
            && !self.slots.is_empty()
            && self.slots.iter().all(is_in_place)
            && self.qp_ex == Some(row.qp_ex)
            && self.usual_device
            && self.has_active_speed_ex == (row.port_attr == size_of::<ibv_port_attr>())
    }
}

/// Has a table of serial numbers copied into a context, and sees where they land.
///
/// # Safety
///
/// The function is `verbs_set_ops`.
unsafe fn place_verbs(
    set_ops: unsafe extern "C" fn(*mut usize, *const usize),
) -> (usize, Vec<(usize, usize)>) {
    let table = Vec::from_iter(1..=ROOM);
    let mut private = vec![0usize; ROOM];
    // Whichever word is `priv`, it leads to the private copy of the table.
    let mut context = vec![private.as_mut_ptr().expose_provenance(); ROOM];
    // SAFETY: it copies the table's words to those two, and calls none of them.
    unsafe { set_ops(context.as_mut_ptr(), table.as_ptr()) };
    let filled = context.into_iter().enumerate().filter(|(_, number)| (1..=ROOM).contains(number));
    let slots = filled.map(|(slot, number)| (slot * WORD, number - 1)).collect();
    (private.into_iter().max().unwrap_or(0), slots)
}

/// Finds the word that marks a QP as extended, which follows `ibv_qp_ex`.
///
/// # Safety
///
/// The function is `ibv_qp_to_qp_ex`.
unsafe fn find_qp_tail(
    to_extended: unsafe extern "C" fn(*mut usize) -> *mut usize,
) -> Option<usize> {
    let mut qp = vec![0; ROOM];
    let marks = |&word: &usize| {
        qp[word] = VERBS_QP_EX as usize;
        // SAFETY: it reads one field of the QP.
        !unsafe { to_extended(qp.as_mut_ptr()) }.is_null()
    };
    (0..ROOM).find(marks).map(|word| word * WORD)
}

/// Whether the way from a device to its index is through the two offsets that we have.
///
/// # Safety
///
/// The function is `ibv_get_device_index`.
unsafe fn finds_index(index_of: unsafe extern "C" fn(*const usize) -> c_int) -> bool {
    const INDEX: c_int = 0x1d;

    let (blank, mut sysfs) = (vec![0usize; ROOM], vec![0; 2 * ROOM]);
    sysfs[offset_of!(verbs_sysfs_dev, ibdev_idx) / size_of::<c_int>()] = INDEX;
    let mut device = vec![blank.as_ptr().expose_provenance(); ROOM];
    device[offset_of!(verbs_device, sysfs) / WORD] = sysfs.as_ptr().expose_provenance();
    // SAFETY: it follows one word of the device, and each leads to a buffer.
    unsafe { index_of(device.as_ptr()) == INDEX }
}
