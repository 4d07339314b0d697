//! Counters of flows, and of completions.

use ibvrs_abi::{kernel::ioctl::*, verbs::*};
use ibvrs_core::Errno;

use crate::{Udata, Uverbs, transport::Method};

impl Uverbs {
    /// `COUNTERS_CREATE`. Returns the handle.
    pub fn create_counters(&self, mut udata: Udata<'_>) -> Result<u32, Errno> {
        let mut method = Method::<3>::new(UVERBS_OBJECT_COUNTERS, UVERBS_METHOD_COUNTERS_CREATE);
        self.method(method.creates(UVERBS_ATTR_CREATE_COUNTERS_HANDLE).udata(&mut udata))?;
        Ok(method.created())
    }

    /// `COUNTERS_READ`.
    pub fn read_counters(
        &self,
        counters: u32,
        values: &mut [u64],
        flags: u32,
        mut udata: Udata<'_>,
    ) -> Result<(), Errno> {
        self.method(
            Method::<5>::new(UVERBS_OBJECT_COUNTERS, UVERBS_METHOD_COUNTERS_READ)
                .handle(UVERBS_ATTR_READ_COUNTERS_HANDLE, counters)
                .output(UVERBS_ATTR_READ_COUNTERS_BUFF, values)
                .value(UVERBS_ATTR_READ_COUNTERS_FLAGS, flags)
                .udata(&mut udata),
        )
    }

    /// `COUNTERS_DESTROY`.
    pub fn destroy_counters(&self, counters: u32) -> Result<(), Errno> {
        let (object, method) = (UVERBS_OBJECT_COUNTERS, UVERBS_METHOD_COUNTERS_DESTROY);
        self.release(object, method, UVERBS_ATTR_DESTROY_COUNTERS_HANDLE, counters)
    }

    /// `QUERY_COMP_CNTR_CAPS`.
    pub fn query_comp_cntr_caps(&self) -> Result<ibv_comp_cntr_caps, Errno> {
        let mut caps = ibv_comp_cntr_caps::default();
        let operations = &mut caps.supported_qp_attach_ops;
        self.method(
            Method::<3>::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_COMP_CNTR_CAPS)
                .output(UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_COUNTERS, &mut caps.max_counters)
                .output(UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_VALUE, &mut caps.max_value)
                .output(UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_SUPPORTED_QP_ATTACH_OPS, operations),
        )?;
        *operations &= ibv_qp_attach_comp_cntr_op::all();
        Ok(caps)
    }

    /// `COMP_CNTR_CREATE`. Returns the handle.
    pub fn create_comp_cntr(&self, mut udata: Udata<'_>) -> Result<u32, Errno> {
        let mut method = Method::<3>::new(UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_CREATE);
        self.method(method.creates(UVERBS_ATTR_CREATE_COMP_CNTR_HANDLE).udata(&mut udata))?;
        Ok(method.created())
    }

    /// `COMP_CNTR_MODIFY`, of an `IB_UVERBS_COMP_CNTR_ENTRY_*`, by an `IB_UVERBS_COMP_CNTR_MODIFY_OP_*`.
    pub fn modify_comp_cntr(
        &self,
        counter: u32,
        entry: u64,
        op: u64,
        value: u64,
    ) -> Result<(), Errno> {
        self.method(
            Method::<4>::new(UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_MODIFY)
                .handle(UVERBS_ATTR_MODIFY_COMP_CNTR_HANDLE, counter)
                .value(UVERBS_ATTR_MODIFY_COMP_CNTR_ENTRY, entry)
                .value(UVERBS_ATTR_MODIFY_COMP_CNTR_OP, op)
                .value(UVERBS_ATTR_MODIFY_COMP_CNTR_VALUE, value),
        )
    }

    /// `COMP_CNTR_READ`.
    pub fn read_comp_cntr(&self, counter: u32, entry: u64) -> Result<u64, Errno> {
        let mut value = 0u64;
        self.method(
            Method::<3>::new(UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_READ)
                .handle(UVERBS_ATTR_READ_COMP_CNTR_HANDLE, counter)
                .value(UVERBS_ATTR_READ_COMP_CNTR_ENTRY, entry)
                .output(UVERBS_ATTR_READ_COMP_CNTR_RESP_VALUE, &mut value),
        )?;
        Ok(value)
    }

    /// `QP_ATTACH_COMP_CNTR`.
    pub fn attach_comp_cntr(
        &self,
        qp: u32,
        counter: u32,
        operations: ibv_qp_attach_comp_cntr_op,
    ) -> Result<(), Errno> {
        let known = operations & ibv_qp_attach_comp_cntr_op::all();
        self.method(
            Method::<3>::new(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_ATTACH_COMP_CNTR)
                .handle(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_HANDLE, qp)
                .handle(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_CNTR_HANDLE, counter)
                .value(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_OP_MASK, known),
        )
    }

    /// `COMP_CNTR_DESTROY`.
    pub fn destroy_comp_cntr(&self, counter: u32) -> Result<(), Errno> {
        let (object, method) = (UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_DESTROY);
        self.release(object, method, UVERBS_ATTR_DESTROY_COMP_CNTR_HANDLE, counter)
    }
}
