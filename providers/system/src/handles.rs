//! The C objects behind a [`System`]'s, for C libraries beside it.

use std::{any::Any, ptr::NonNull};

use crate::{
    System,
    object::Raw,
    provider::{Cq, Qp, Srq},
};

/// The `T`, such as an `ibv_pd`, that `object` stands for, if that is a [`System`] or one of its objects.
pub fn c_object<T: 'static>(object: &dyn Any) -> Option<NonNull<T>> {
    if let Some(system) = object.downcast_ref::<System>() {
        return c_object(&system.context.raw());
    }
    let raw = (object.downcast_ref().map(|cq: &Cq| &cq.0 as &dyn Any))
        .or_else(|| object.downcast_ref().map(|qp: &Qp| &qp.raw as _))
        .or_else(|| object.downcast_ref().map(|srq: &Srq| &srq.raw as _));
    NonNull::new(raw.unwrap_or(object).downcast_ref::<Raw<T>>()?.as_ptr())
}
