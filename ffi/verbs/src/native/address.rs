//! Address handles.

use std::ffi::c_int;

use ibvrs_abi::{private::verbs_context_ops, verbs::*};
use ibvrs_core::{Created, Extended};

use super::object::{Ah, Pd};
use crate::{
    args::{In, Live},
    call::Call,
    context::InContext,
};

pub fn set_ops<P: Extended>(table: &mut verbs_context_ops) {
    set_ops!(table: create_ah destroy_ah);
}

extern "C" fn create_ah<P: Extended>(pd: &Pd<P>, attr: In<'_, ibv_ah_attr>) -> *mut ibv_ah {
    Call("ibv_create_ah").or_null(|| {
        let Created { object, handle, .. } = pd.provider().create_ah(&pd.inner, attr.get()?)?;
        let c =
            ibv_ah { context: pd.public().context().as_ptr(), pd: pd.public().as_ptr(), handle };
        Ok(Ah::<P>::wrap(pd.provider(), c, object))
    })
}

unsafe extern "C" fn destroy_ah<P: Extended>(ah: Live<ibv_ah>) -> c_int {
    // SAFETY: the contract of an operation makes it `P`'s, and the application gives it up.
    Call("ibv_destroy_ah").or_errno(|| unsafe { Ah::<P>::destroy(ah, P::destroy_ah) })
}
