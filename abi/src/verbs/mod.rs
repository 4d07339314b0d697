//! The public C interface: `<infiniband/verbs.h>` and `<infiniband/sa.h>`.
//!
//! Fields that C declares as `__be16`, `__be32` or `__be64` hold network byte order here too.

mod address;
mod context;
mod counters;
mod cq;
mod device;
mod event;
mod flow;
mod memory;
mod port;
mod qp;
mod srq;
mod work;
mod wq;
mod xrc;

pub use self::{
    address::*, context::*, counters::*, cq::*, device::*, event::*, flow::*, memory::*, port::*,
    qp::*, srq::*, work::*, wq::*, xrc::*,
};
