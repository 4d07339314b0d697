//! A provider, and the devices that it drives.

use core::ffi::{c_char, c_int, c_void};

use crate::verbs::*;

c_const! {
    u8 {
        VERBS_MATCH_SENTINEL = 0,
        VERBS_MATCH_PCI = 1,
        VERBS_MATCH_MODALIAS = 2,
        VERBS_MATCH_DRIVER_ID = 3,
    }
    u32 {
        VSYSFS_READ_MODALIAS = 1 << 0,
        VSYSFS_READ_NODE_GUID = 1 << 1,
    }
}

c_struct! {
    /// `value` is a driver's id or the address of a pattern, as `kind` says.
    struct verbs_match_ent {
        driver_data: *mut c_void,
        value as "u": u64,
        vendor: u16,
        device: u16,
        kind: u8,
    }

    struct verbs_sysfs_dev {
        entry: [*mut c_void; 2],
        provider_data: *mut c_void,
        matched as "match": *const verbs_match_ent,
        flags: u32,
        sysfs_name: [c_char; IBV_SYSFS_NAME_MAX],
        sysfs_cdev: u64,
        ibdev_name: [c_char; IBV_SYSFS_NAME_MAX],
        ibdev_path: [c_char; IBV_SYSFS_PATH_MAX],
        modalias: [c_char; 512],
        node_guid: u64,
        driver_id: u32,
        node_type: ibv_node_type,
        ibdev_idx: i32,
        num_ports: u32,
        abi_ver: u32,
        time_created: [i64; 2],
    }

    struct verbs_device_ops {
        name: *const c_char,
        match_min_abi_version: u32,
        match_max_abi_version: u32,
        match_table: *const verbs_match_ent,
        static_providers: *const c_void,
        match_device: Option<unsafe extern "C" fn(*mut verbs_sysfs_dev) -> bool>,
        alloc_context: Option<unsafe extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut verbs_context>,
        import_context: Option<unsafe extern "C" fn(*mut ibv_device, c_int) -> *mut verbs_context>,
        alloc_device: Option<unsafe extern "C" fn(*mut verbs_sysfs_dev) -> *mut verbs_device>,
        uninit_device: Option<unsafe extern "C" fn(*mut verbs_device)>,
    }

    struct verbs_device {
        device: ibv_device,
        ops: *const verbs_device_ops,
        refcount: i32,
        entry: [*mut c_void; 2],
        sysfs: *mut verbs_sysfs_dev,
        core_support: u64,
    }
}
