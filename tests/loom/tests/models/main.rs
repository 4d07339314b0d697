//! The models. Each calls shm0's own code, in the order that its queues do.

#![allow(unsafe_code)]

mod completions;
mod endpoint;
mod fast_path;
mod handover;
mod index_set;
mod joins;
mod lanes;
mod lock;
mod receives;

use ibvrs_loom::model;

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// Checks a model with threads that are waited for, and with threads that are evicted at any point. It
/// must fail both ways without its ordering and its guards.
fn check_with_and_without_stops(body: impl Fn() + Clone + Send + Sync + 'static) {
    model::check_ordering(body.clone());
    model::check_ordering(move || {
        model::stop_anywhere();
        body();
    });
}
