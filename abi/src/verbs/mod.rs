//! The public C interface: `<infiniband/verbs.h>` and `<infiniband/sa.h>`.
//!
//! Fields that C declares as `__be16`, `__be32` or `__be64` hold network byte order here too.

mod address;
mod context;
mod cq;
mod device;
mod event;
mod memory;
mod port;
mod qp;
mod srq;
mod work;

pub use self::{
    address::*, context::*, cq::*, device::*, event::*, memory::*, port::*, qp::*, srq::*, work::*,
};
