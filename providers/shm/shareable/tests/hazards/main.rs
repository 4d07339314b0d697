//! Each way in which a program could tell a pin from an adapter's. Every test runs in a forked child,
//! which has one thread, an environment of its own, and nothing pinned yet.

#![allow(unsafe_code)]

mod buffers;
mod device;
mod fork;
mod guest;
mod hosts;
mod memory;
mod sharing;
mod signals;
mod stopped;
mod transparency;
mod unmapping;
mod writers;
