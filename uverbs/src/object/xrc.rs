//! XRC domains, and the QPs that they share.

use std::os::fd::RawFd;

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Cookie, Errno};

use super::{Destroy, byte};
use crate::{Udata, Uverbs};

impl Uverbs {
    /// `OPEN_XRCD`, of the domain of a file, or of a new one for -1. Returns the handle.
    pub fn open_xrcd(&self, fd: RawFd, oflags: i32, udata: Udata<'_>) -> Result<u32, Errno> {
        let request = ib_uverbs_open_xrcd { response: 0, fd, oflags };
        self.command(IB_USER_VERBS_CMD_OPEN_XRCD, &request, udata)
            .map(|reply: ib_uverbs_open_xrcd_resp| reply.xrcd_handle)
    }

    /// `OPEN_QP`. Returns the handle.
    pub fn open_qp(
        &self,
        xrcd: u32,
        qpn: u32,
        kind: ibv_qp_type,
        user_handle: Cookie,
        udata: Udata<'_>,
    ) -> Result<u32, Errno> {
        let (pd_handle, qp_type) = (xrcd, byte(kind.0)?);
        let request =
            ib_uverbs_open_qp { user_handle, pd_handle, qpn, qp_type, ..Default::default() };
        self.command(IB_USER_VERBS_CMD_OPEN_QP, &request, udata)
            .map(|reply: ib_uverbs_create_qp_resp| reply.qp_handle)
    }

    /// `XRCD_DESTROY`.
    pub fn close_xrcd(&self, xrcd_handle: u32) -> Result<(), Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_XRCD,
            method: UVERBS_METHOD_XRCD_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_XRCD_HANDLE,
            reply_attribute: None,
            command: IB_USER_VERBS_CMD_CLOSE_XRCD,
        };
        self.destroy(ids, xrcd_handle, &ib_uverbs_close_xrcd { xrcd_handle })
    }
}
