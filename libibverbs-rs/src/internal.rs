//! What the shared objects and `cm-client` need beyond the public API. Not a stable interface.

pub use crate::{
    discovery::{Choice, Found, copies_on_fork, search, sysfs_root},
    native::{Native, Opener},
    route::{reply_address, resolve_ethernet},
};
