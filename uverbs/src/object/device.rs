//! A device's attributes.

use ibvrs_abi::{kernel::write::*, verbs::*};
use ibvrs_core::{Errno, convert};
use zerocopy::IntoBytes;

use crate::{Udata, Uverbs};

impl Uverbs {
    /// The device's attributes.
    pub fn query_device(&self) -> Result<ibv_device_attr_ex, Errno> {
        Ok(self.query_device_with(true, Udata::default())?.0)
    }

    /// `EX_QUERY_DEVICE` if `all` is wanted and the kernel has it, or else `QUERY_DEVICE`, which has
    /// no private data. Also returns the reply, whose `response_length` says how much of it is set.
    pub fn query_device_with(
        &self,
        all: bool,
        udata: Udata<'_>,
    ) -> Result<(ibv_device_attr_ex, ib_uverbs_ex_query_device_resp), Errno> {
        let request = ib_uverbs_ex_query_device::default();
        let reply = all.then(|| self.extended(IB_USER_VERBS_EX_CMD_QUERY_DEVICE, &request, udata));
        let mut reply = match reply {
            None | Some(Err(Errno::EOPNOTSUPP | Errno::ENOSYS)) => {
                let request = ib_uverbs_query_device::default();
                let base =
                    self.command(IB_USER_VERBS_CMD_QUERY_DEVICE, &request, Udata::default())?;
                let response_length = size_of_val(&base) as u32;
                ib_uverbs_ex_query_device_resp { base, response_length, ..Default::default() }
            }
            Some(reply) => reply?,
        };
        let whole = reply;
        let set = (reply.response_length as usize).max(size_of_val(&reply.base));
        reply.as_mut_bytes().get_mut(set..).unwrap_or_default().fill(0);
        let attr = extended(&reply);
        let phys_port_cnt_ex = self.node.ports.unwrap_or(attr.phys_port_cnt_ex);
        Ok((ibv_device_attr_ex { phys_port_cnt_ex, ..attr }, whole))
    }
}

fn extended(reply: &ib_uverbs_ex_query_device_resp) -> ibv_device_attr_ex {
    let moderation = reply.cq_moderation_caps;
    convert!(reply => ibv_device_attr_ex {
        hca_core_clock, device_cap_flags_ex, max_wq_type_rq, raw_packet_caps, max_dm_size,
        xrc_odp_caps;
        orig_attr: classic(&reply.base),
        completion_timestamp_mask: reply.timestamp_mask,
        phys_port_cnt_ex: reply.base.phys_port_cnt.into(),
        odp_caps: convert!(reply.odp_caps => ibv_odp_caps {
            general_caps, rc_odp_caps, uc_odp_caps, ud_odp_caps;
        }),
        rss_caps: convert!(reply.rss_caps => ibv_rss_caps {
            supported_qpts, max_rwq_indirection_tables, max_rwq_indirection_table_size;
        }),
        tm_caps: convert!(reply.tm_caps => ibv_tm_caps {
            max_rndv_hdr_size, max_num_tags, flags, max_ops, max_sge;
        }),
        cq_mod_caps: ibv_cq_moderation_caps {
            max_cq_count: moderation.max_cq_moderation_count,
            max_cq_period: moderation.max_cq_moderation_period,
        },
    })
}

fn classic(reply: &ib_uverbs_query_device_resp) -> ibv_device_attr {
    let [major, minor, patch] = [32, 16, 0].map(|shift| (reply.fw_ver >> shift) as u16);
    convert!(reply => ibv_device_attr {
        node_guid, sys_image_guid, max_mr_size, page_size_cap, vendor_id, vendor_part_id, hw_ver,
        max_qp, max_qp_wr, max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd, max_qp_rd_atom,
        max_ee_rd_atom, max_res_rd_atom, max_qp_init_rd_atom, max_ee_init_rd_atom, max_ee, max_rdd,
        max_mw, max_raw_ipv6_qp, max_raw_ethy_qp, max_mcast_grp, max_mcast_qp_attach,
        max_total_mcast_qp_attach, max_ah, max_fmr, max_map_per_fmr, max_srq, max_srq_wr,
        max_srq_sge, max_pkeys, local_ca_ack_delay, phys_port_cnt;
        fw_ver: ibvrs_core::c_text(format!("{major}.{minor}.{patch}").as_bytes()),
        device_cap_flags: ibv_device_cap_flags(reply.device_cap_flags),
        atomic_cap: ibv_atomic_cap(reply.atomic_cap),
    })
}
