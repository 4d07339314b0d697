//! `ibvrs` as its users meet it: each test runs the binary, in a home folder of its own.

mod demo;
mod devices;
mod diagnosis;
mod doctor;
mod events;
mod fault;
mod follower;
mod hosts;
mod info;
#[cfg(feature = "lab")]
mod kernel_devices;
mod libdir;
mod ps;
mod run;
mod sandbox;
mod subject;
mod traffic;
mod usage;
mod view;
