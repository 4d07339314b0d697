//! The C objects behind ours, for C libraries beside this crate.

use std::ptr::NonNull;

use ibvrs_abi::verbs::*;
use ibvrs_system::c_object;

use crate::{
    CompletionQueue, Context, DmaBufRegion, ExposedRegion, ProtectionDomain, QueuePair, Region,
    SharedReceiveQueue, SharedRegion, raw::RawRegion, service::Service,
};

macro_rules! handles {
    ($($owner:ident$(<$service:ident>)? => $c:ident, |$it:ident| $object:expr;)*) => {$(
        impl$(<$service: Service>)? $owner$(<$service>)? {
            #[doc = concat!("Its `", stringify!($c), "`, if [a C library drives the device](crate::raw#handles-for-c).")]
            pub fn as_raw(&self) -> Option<NonNull<$c>> {
                let $it = self;
                c_object($object)
            }
        }
    )*};
}

handles! {
    Context => ibv_context, |it| it.backend().provider();
    ProtectionDomain => ibv_pd, |it| it.object().inner();
    CompletionQueue => ibv_cq, |it| it.shared().object.inner();
    QueuePair<T> => ibv_qp, |it| it.shared().object.inner();
    SharedReceiveQueue<T> => ibv_srq, |it| it.object().inner();
    Region => ibv_mr, |it| it.registration().object()?.inner();
    SharedRegion => ibv_mr, |it| it.registration().object()?.inner();
    ExposedRegion => ibv_mr, |it| it.registration().object()?.inner();
    DmaBufRegion => ibv_mr, |it| it.registration().object()?.inner();
    RawRegion => ibv_mr, |it| it.registration.object()?.inner();
}
