//! The methods of `RDMA_VERBS_IOCTL` that Linux 6.1 has. Libraries do without the newer ones.

use ibvrs_abi::kernel::ioctl::*;
use ibvrs_core::Errno;
use zerocopy::IntoBytes;

use super::{
    Adapter, Ah, Call, Device, Pd, Result, call::DRIVER_IDS, device::VECTORS, xrc::XrcdHandle,
};

const MOST_ATTRIBUTES: u16 = 64;

impl<A: Adapter> Device<A> {
    /// A command by `ioctl()`.
    pub fn ioctl(&self, call: &mut Call<'_>, address: u64) -> Result<()> {
        trace!("context {} ioctl", call.context.number);
        let header: ib_uverbs_ioctl_hdr = call.memory.get(address).ok_or(Errno::EFAULT)?;
        let mut attributes =
            vec![ib_uverbs_attr::default(); header.num_attrs.min(MOST_ATTRIBUTES).into()];
        if header.num_attrs > MOST_ATTRIBUTES
            || usize::from(header.length) != size_of_val(&header) + size_of_val(&attributes[..])
            || header.reserved1 != 0
            || header.reserved2 != 0
        {
            return Err(call.malformed("has a malformed header"));
        }
        if header.driver_id != self.identity.driver_id {
            return Err(call.malformed(format_args!("is for {:?}", header.driver_id)));
        }
        let start = address + size_of_val(&header) as u64;
        call.memory.read(start, attributes.as_mut_bytes()).then_some(()).ok_or(Errno::EFAULT)?;
        call.attributes.replace(attributes);
        if call.context.driver.get().is_none() && header.object_id != UVERBS_OBJECT_DEVICE {
            return Err(call.malformed("comes before GET_CONTEXT"));
        }
        self.run_method(call, header.object_id, header.method_id)?;
        call.memory.write(start, call.attributes.borrow().as_bytes());
        Ok(())
    }

    fn run_method(&self, call: &mut Call<'_>, object: u16, method: u16) -> Result<()> {
        /// The handle is in the first attribute, and the counts of events go to the second.
        fn handle(call: &mut Call<'_>, name: &'static str) -> Result<u64> {
            call.begin(name, 2, 0)?;
            call.number(0)
        }

        let context = call.context;
        match (object, method) {
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => {
                call.begin_with_driver_data("INVOKE_WRITE", 3)?;
                self.invoke_write(call)
            }
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT) => {
                call.begin_with_driver_data("GET_CONTEXT", 2)?;
                self.start_context(call)?;
                call.reply(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &VECTORS)?;
                call.reply(
                    UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT,
                    &IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS,
                )
            }
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT) => {
                call.begin("QUERY_PORT", 2, 0)?;
                let legacy_resp = self.query_port(call.number(UVERBS_ATTR_QUERY_PORT_PORT_NUM)?)?;
                call.reply(
                    UVERBS_ATTR_QUERY_PORT_RESP,
                    &ib_uverbs_query_port_resp_ex { legacy_resp, ..Default::default() },
                )
            }
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY) => {
                call.begin("QUERY_GID_ENTRY", 4, 0).and_then(|()| self.query_gid(call))
            }
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE) => {
                call.begin("QUERY_GID_TABLE", 4, 0).and_then(|()| self.query_gids(call))
            }
            (UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC) => {
                call.begin("ASYNC_EVENT_ALLOC", 1, 0)?;
                call.create(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, || self.open_async_file(call))
            }
            (UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR) => {
                call.begin("REG_DMABUF_MR", 9, 0).and_then(|()| self.reg_dmabuf_mr(call))
            }
            (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE) => call
                .begin_with_driver_data("CQ_CREATE", 8)
                .and_then(|()| self.create_cq_by_method(call)),
            (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE) => call
                .begin_with_driver_data("SRQ_CREATE", 14)
                .and_then(|()| self.create_srq_by_method(call)),
            (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE) => call
                .begin_with_driver_data("QP_CREATE", 15)
                .and_then(|()| self.create_qp_by_method(call)),
            (UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY) => {
                context.remove::<Pd>(handle(call, "PD_DESTROY")?).map(drop)
            }
            (UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY) => {
                context.remove::<Ah>(handle(call, "AH_DESTROY")?).map(drop)
            }
            (UVERBS_OBJECT_XRCD, UVERBS_METHOD_XRCD_DESTROY) => {
                context.remove::<XrcdHandle>(handle(call, "XRCD_DESTROY")?).map(drop)
            }
            (UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY) => {
                handle(call, "MR_DESTROY").and_then(|it| Self::destroy_key(call, it, false))
            }
            (UVERBS_OBJECT_MW, UVERBS_METHOD_MW_DESTROY) => {
                handle(call, "MW_DESTROY").and_then(|it| Self::destroy_key(call, it, true))
            }
            (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY) => handle(call, "CQ_DESTROY")
                .and_then(|it| call.reply(1, &Self::destroy_cq(call, it)?)),
            (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_DESTROY) => handle(call, "SRQ_DESTROY")
                .and_then(|it| call.reply(1, &Self::destroy_srq(call, it)?)),
            (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY) => {
                handle(call, "QP_DESTROY").and_then(|it| call.reply(1, &self.destroy_qp(call, it)?))
            }
            _ => A::method(self, call, object, method).unwrap_or_else(|| {
                trace!(" object {object:#x} method {method:#x}");
                // Some kernel may have it, with a little room for those to come.
                if object & !DRIVER_IDS >= 24 || method & !DRIVER_IDS >= 12 {
                    violation!("unknown method {method:#x} of object {object:#x}");
                }
                Err(Errno::EPROTONOSUPPORT)
            }),
        }
    }
}
