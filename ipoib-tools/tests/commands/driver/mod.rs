//! `ipoibctl` against the kernel's `ib_ipoib` on fakehca, with iproute2 as the witness.
//!
//! Both ports start in the partitions 0x7fff, 1 and 3 as full members, and in 2 as limited ones.

mod check;
mod configure;
mod multicast;
mod resolve;
mod rig;
mod watch;
