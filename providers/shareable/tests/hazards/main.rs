//! Each hazard of moving a program's memory. Every test runs in a forked child, which has one
//! thread, an environment of its own, and nothing shared yet.

#![allow(unsafe_code)]

mod buffers;
mod fork;
mod mappings;
mod support;
mod writers;
