//! XRC domains, which processes share by naming one file, and the QPs that they then share too.

use std::{os::unix::fs::MetadataExt, rc::Rc};

use ibvrs_abi::{kernel::write::*, verbs::*};
use ibvrs_core::Errno;

use super::{Adapter, Call, Device, Number, Result, qp::QpHandle};

pub struct Xrcd {
    _number: Number<Self>,
    /// The device and the inode of its file.
    file: Option<(u64, u64)>,
}

/// One open of a domain. It is busy while the queues that were made through it last.
pub struct XrcdHandle(pub Rc<Xrcd>);

impl<A: Adapter> Device<A> {
    pub(super) fn open_xrcd(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_open_xrcd,
    ) -> Result<ib_uverbs_open_xrcd_resp> {
        if !ibv_device_cap_flags(self.identity.device.device_cap_flags).contains(IBV_DEVICE_XRC) {
            return Err(Errno::EOPNOTSUPP);
        }
        let file = (request.fd != -1)
            .then(|| call.caller.thread.descriptor(request.fd).ok_or(Errno::EBADF));
        let file = file.transpose()?.map(|file| (file.dev(), file.ino()));
        let known = file.and_then(|_| self.xrcds.all().into_iter().find(|it| it.file == file));
        let domain = match known {
            Some(_) if request.oflags & libc::O_EXCL != 0 => return Err(Errno::EINVAL),
            Some(domain) => domain,
            None if file.is_some() && request.oflags & libc::O_CREAT == 0 => {
                return Err(Errno::EAGAIN);
            }
            None => self.xrcds.add(|number| Ok(Xrcd { _number: number, file }))?,
        };
        Ok(ib_uverbs_open_xrcd_resp { xrcd_handle: call.context.add(Rc::new(XrcdHandle(domain))) })
    }

    pub(super) fn open_qp(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_open_qp,
    ) -> Result<ib_uverbs_create_qp_resp> {
        let domain = call.context.find::<XrcdHandle>(request.pd_handle)?;
        let qp = self.qps.get(request.qpn).filter(|qp| {
            u32::from(request.qp_type) == IBV_QPT_XRC_RECV.0
                && qp.xrcd.as_ref().is_some_and(|it| Rc::ptr_eq(it, &domain.0))
        });
        let events = self.event_files.source(call, None, request.user_handle)?;
        let qp_handle =
            call.context.add(QpHandle::new(qp.ok_or(Errno::EINVAL)?, events, Some(domain)));
        Ok(ib_uverbs_create_qp_resp { qp_handle, qpn: request.qpn, ..Default::default() })
    }
}
