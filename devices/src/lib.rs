//! What the C library and the Rust API both need to know of devices.
//!
//! Internal to libibverbs-rs; nothing here is a stable interface.
//!
//! - `discovery` lists the devices, and chooses between a native provider and one in C.
//! - `native` knows which native provider drives a device.
//! - `tables` reads a port's GIDs and P_Keys.
//! - `route` works out how to reach a peer.

mod discovery;
mod native;
mod route;
mod tables;

#[cfg(feature = "ethernet")]
pub use self::route::resolve_ethernet;
pub use self::{
    discovery::{
        Choice, Found, Unusable, copies_on_fork, is_omni_path, is_shms, past_the_view,
        read_node_type, search, shm_is_asked_for, sysfs_root,
    },
    native::{Native, Opener},
    route::reply_address,
    tables::{PKey, PKeyTable, Tables, interface_name},
};
