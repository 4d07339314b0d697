//! Address handles and multicast groups.

use std::{net::Ipv6Addr, rc::Rc};

use ibvrs_abi::{kernel::write::*, verbs::*};
use ibvrs_core::{Errno, address_from_kernel};

use super::{Adapter, Call, Device, Number, Pd, Result, qp::QpHandle};

pub struct Ah {
    _number: Number<Self>,
    pub pd: Rc<Pd>,
    pub gid: [u8; 16],
    /// What requests call it.
    pub index: u16,
}

impl<A: Adapter> Device<A> {
    pub(super) fn check_route(&self, route: &ibv_ah_attr) -> Result<()> {
        let index = u32::from(route.grh.sgid_index);
        match (route.port_num, route.is_global != 0) {
            (1, false) if !self.identity.is_ethernet() => Ok(()),
            (1, true) if index < self.identity.gids() => Ok(()),
            (1, true) if index < self.identity.port.gid_tbl_len.cast_unsigned() => {
                Err(Errno::ENODATA)
            }
            _ => Err(Errno::EINVAL),
        }
    }

    pub(super) fn create_ah(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_create_ah,
    ) -> Result<ib_uverbs_create_ah_resp> {
        let pd = call.context.find(request.pd_handle)?;
        self.check_route(&address_from_kernel(&request.attr))?;
        let gid = if request.attr.is_global != 0 { request.attr.grh.dgid } else { [0; 16] };
        let index = A::create_ah(self, call, &pd, gid)?;
        let ah = self.ahs.add(|number| Ok(Ah { _number: number, pd, gid, index }))?;
        Ok(ib_uverbs_create_ah_resp { ah_handle: call.context.add(ah) })
    }

    pub(super) fn set_multicast(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_attach_mcast,
        joins: bool,
    ) -> Result<()> {
        if self.identity.device.max_mcast_grp == 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let qp = &call.context.find::<QpHandle<A>>(request.qp_handle)?.qp;
        let has_lid = self.identity.is_ethernet() || (0xc000..0xffff).contains(&request.mlid);
        let is_group = Ipv6Addr::from_octets(request.gid).to_canonical().is_multicast();
        if qp.kind != IBV_QPT_UD || !is_group || !has_lid {
            return Err(Errno::EINVAL);
        }
        let (mut groups, group) = (qp.groups.borrow_mut(), (request.gid, request.mlid));
        match joins {
            true => _ = groups.insert(group),
            false => groups.take(&group).map(drop).ok_or(Errno::EINVAL)?,
        }
        Ok(())
    }
}
