//! Giving a kernel device to the provider that claims it.

use std::{
    ffi::{CStr, CString, c_char},
    os::unix::ffi::OsStrExt,
    ptr::NonNull,
    time::UNIX_EPOCH,
};

use ibvrs_abi::{
    kernel::ioctl::{RDMA_DRIVER_QIB, RDMA_DRIVER_UNKNOWN},
    private::*,
};
use ibvrs_core::c_text;
use ibvrs_installation::REFUSED;
use ibvrs_uverbs::{Node, read_attribute};

use super::{
    loading::load_more,
    registry::{CProvider, Registration, Unfit},
};
use crate::device::{Binding, Device, Record};

/// The device as its C provider makes it, if there is one. No more providers are loaded than it
/// takes to find that. An error says why the provider that claims it does not drive it.
pub fn bind(node: &Node) -> Result<Option<Device>, String> {
    let mut candidate = Candidate::new(node);
    loop {
        let mut providers = Registration::all();
        // The kernel's word on the driver counts for more than any pattern.
        providers.sort_by_key(|provider| candidate.by_driver(provider.ops).is_none());
        for provider in providers {
            if let Some(device) = candidate.offer_to(provider)? {
                return Ok(Some(device));
            }
        }
        if !load_more() {
            return unfit_provider(node).or(candidate.declined).map_or(Ok(None), Err);
        }
    }
}

/// Why a provider that may be this device's is of no use. Its claims cannot be read, but most are
/// named after the kernel's driver. Where that tells nothing, any may be the one.
fn unfit_provider(node: &Node) -> Option<String> {
    let driver = format!("{:?}", node.driver).to_lowercase();
    let is_telling = ![RDMA_DRIVER_UNKNOWN, RDMA_DRIVER_QIB].contains(&node.driver);
    let name = driver.strip_prefix("rdma_driver_").filter(|_| is_telling);
    let start = format!("lib{}", name.unwrap_or_default());
    let is_its = |it: &Unfit| {
        it.file.file_name().is_some_and(|name| name.as_bytes().starts_with(start.as_bytes()))
    };
    let Unfit { file, why } = Unfit::all().into_iter().find(is_its)?;
    Some(format!("{REFUSED}: {} {why}", file.display()))
}

struct Candidate<'a> {
    node: &'a Node,
    /// The device's name, in the form that patterns match.
    name: CString,
    modalias: CString,
    /// Why a provider that claimed it has not taken it. Another still may.
    declined: Option<String>,
}

impl<'a> Candidate<'a> {
    fn new(node: &'a Node) -> Self {
        let modalias = read_attribute(node.sysfs.join("device/modalias")).unwrap_or_default();
        let [name, modalias] = [format!("rdma_device:N{}", node.name), modalias]
            .map(|text| CString::new(text).unwrap_or_default());
        Self { node, name, modalias, declined: None }
    }

    fn by_driver(&self, ops: &'static verbs_device_ops) -> Option<&'static verbs_match_ent> {
        let driver = Some(self.node.driver).filter(|&driver| driver != RDMA_DRIVER_UNKNOWN)?;
        // The id shares its place with a pointer, of which it fills only the start.
        let id = |entry: &verbs_match_ent| zerocopy::transmute!(entry.value);
        table(ops).find(|entry| {
            let [id, _]: [u32; 2] = id(entry);
            entry.kind == VERBS_MATCH_DRIVER_ID && id == driver.0
        })
    }

    fn entry_in(&self, ops: &'static verbs_device_ops) -> Option<&'static verbs_match_ent> {
        let by_text = |text: &CStr| table(ops).find(|entry| !text.is_empty() && fits(entry, text));
        self.by_driver(ops).or_else(|| by_text(&self.name)).or_else(|| by_text(&self.modalias))
    }

    fn offer_to(&mut self, registration: &Registration) -> Result<Option<Device>, String> {
        let (ops, entry) = (registration.ops, self.entry_in(registration.ops));
        if entry.is_none() && ops.match_device.is_none() {
            return Ok(None);
        }
        let provider = match registration.identify() {
            // Its function cannot be asked without the layouts, so its table has to tell.
            Err(_) if entry.is_none() => return Ok(None),
            identified => identified?,
        };
        let binding = Binding::Hosted(self.node.clone(), provider);
        let record = Box::new(Record { c: self.describe(provider, entry), binding });
        let record = NonNull::from(Box::leak(record));
        // SAFETY: the record has the layout of the provider's release, and is freed here unless a
        // device takes it.
        unsafe {
            let device = self.ask(provider, record.as_ptr().cast());
            if device.is_none() {
                drop(Box::from_raw(record.as_ptr()));
            }
            Ok(device.map(|device| Device::bind(device, Some(ops), record)))
        }
    }

    /// # Safety
    ///
    /// `sysfs` is what [`describe`](Self::describe) gave for this provider.
    unsafe fn ask(
        &mut self,
        provider: CProvider,
        sysfs: *mut verbs_sysfs_dev,
    ) -> Option<NonNull<verbs_device>> {
        let (ops, Node { abi, .. }) = (provider.ops, self.node);
        // SAFETY: the function is the provider's own, and `sysfs` has the layout of its release.
        if ops.match_device.is_some_and(|wants| !unsafe { wants(sysfs) }) {
            return None;
        }
        let abis = u64::from(ops.match_min_abi_version)..=ops.match_max_abi_version.into();
        let failure = if abis.contains(abi) {
            // SAFETY: the function is the provider's own, and `sysfs` has the layout of its release.
            let made = ops.alloc_device.map(|make| unsafe { make(sysfs) });
            if let Some(device) = made.and_then(NonNull::new) {
                return Some(device);
            }
            "failed to set it up".to_owned()
        } else {
            format!("knows the driver ABIs {abis:?}, and the kernel has {abi}")
        };
        self.declined = Some(format!("the provider {} claims it, but {failure}", provider.name()));
        None
    }

    fn describe(&self, provider: CProvider, entry: Option<&verbs_match_ent>) -> verbs_sysfs_dev {
        let node = self.node;
        let created = node.created.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let created = created.unwrap_or_default();
        let (ports, abi) = (node.ports.unwrap_or(0), node.abi as u32);
        let (num_ports, abi_ver) =
            if provider.layout().has_num_ports { (ports, abi) } else { (abi, 0) };
        verbs_sysfs_dev {
            matched: entry.map_or(std::ptr::null(), std::ptr::from_ref),
            flags: VSYSFS_READ_MODALIAS | VSYSFS_READ_NODE_GUID,
            sysfs_name: c_text(node.file_name.as_bytes()),
            sysfs_cdev: node.number,
            ibdev_name: c_text(node.name.as_bytes()),
            ibdev_path: c_text(node.sysfs.as_os_str().as_bytes()),
            modalias: c_text(self.modalias.as_bytes()),
            node_guid: node.guid,
            driver_id: node.driver.0,
            node_type: node.kind,
            ibdev_idx: node.index.map_or(-1, u32::cast_signed),
            num_ports,
            abi_ver,
            time_created: [created.as_secs().cast_signed(), created.subsec_nanos().into()],
            ..Default::default()
        }
    }
}

fn table(ops: &'static verbs_device_ops) -> impl Iterator<Item = &'static verbs_match_ent> {
    // SAFETY: the table is NULL, or a constant that ends with the sentinel.
    let entry =
        |index| (!ops.match_table.is_null()).then(|| unsafe { &*ops.match_table.add(index) });
    (0..).map_while(entry).take_while(|entry| entry.kind != VERBS_MATCH_SENTINEL)
}

fn fits(entry: &verbs_match_ent, text: &CStr) -> bool {
    match entry.kind {
        VERBS_MATCH_PCI => {
            let start = format!("pci:v{:08X}d{:08X}sv", entry.vendor, entry.device);
            text.to_bytes().starts_with(start.as_bytes())
        }
        // SAFETY: an entry of this kind points to a C string.
        VERBS_MATCH_MODALIAS => unsafe {
            libc::fnmatch(entry.value as *const c_char, text.as_ptr(), 0) == 0
        },
        _ => false,
    }
}
