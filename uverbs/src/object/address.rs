//! Address handles and multicast groups.

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Cookie, Errno, convert};

use super::Destroy;
use crate::{Pd, Udata, Uverbs};

impl Uverbs {
    /// `CREATE_AH`. Returns the handle.
    pub fn create_ah(
        &self,
        pd: Pd,
        attr: &ibv_ah_attr,
        user_handle: Cookie,
        udata: Udata<'_>,
    ) -> Result<u32, Errno> {
        let attr = convert!(attr => ib_uverbs_ah_attr {
            dlid, sl, src_path_bits, static_rate, is_global, port_num;
            grh: convert!(attr.grh => ib_uverbs_global_route {
                flow_label, sgid_index, hop_limit, traffic_class;
                dgid: attr.grh.dgid.raw,
            }),
        });
        let request =
            ib_uverbs_create_ah { user_handle, pd_handle: pd.0, attr, ..Default::default() };
        self.command(IB_USER_VERBS_CMD_CREATE_AH, &request, udata)
            .map(|reply: ib_uverbs_create_ah_resp| reply.ah_handle)
    }

    /// `AH_DESTROY`.
    pub fn destroy_ah(&self, ah_handle: u32) -> Result<(), Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_AH,
            method: UVERBS_METHOD_AH_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_AH_HANDLE,
            reply_attribute: None,
            command: IB_USER_VERBS_CMD_DESTROY_AH,
        };
        self.destroy(ids, ah_handle, &ib_uverbs_destroy_ah { ah_handle })
    }

    /// `ATTACH_MCAST`, or `DETACH_MCAST` if not `member`.
    pub fn set_multicast(
        &self,
        qp: u32,
        gid: &ibv_gid,
        lid: u16,
        member: bool,
    ) -> Result<(), Errno> {
        let code =
            if member { IB_USER_VERBS_CMD_ATTACH_MCAST } else { IB_USER_VERBS_CMD_DETACH_MCAST };
        let request =
            ib_uverbs_attach_mcast { gid: gid.raw, qp_handle: qp, mlid: lid, reserved: 0 };
        self.command(code, &request, Udata::default())
    }
}
