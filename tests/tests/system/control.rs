//! Queries, memory, and the lives of objects.

use ibvrs_abi::verbs::*;
use ibvrs_core::*;

use crate::cases::Notes;
use crate::rig::*;

pub fn queries<P: Provider>(Rig { device, .. }: &Rig<P>, notes: &mut Notes) {
    let attr = device.device().query_device().unwrap();
    notes.add("device", (attr.orig_attr, attr.phys_port_cnt_ex));
    // Release 44 is older than that field.
    notes.add(
        "port",
        ibv_port_attr { active_speed_ex: 0, ..device.device().query_port(1).unwrap() },
    );
    notes.add("speed", device.device().query_port_speed(1).map_err(|_| ()));
    notes.add("GIDs", device.device().query_gids().unwrap());
    for index in [0, 1, 100] {
        notes.add("GID", device.device().query_gid(1, index).map_err(|error| error.errno()));
    }
    notes.add("P_Key", device.device().query_pkey(1, 0).unwrap());
    notes.add("vectors", device.device().completion_vectors());
    notes.add("command_fd", device.device().command_fd().is_some());
    assert_explained(device.device().query_port(9), "there is no port 9");
    assert_explained(device.device().query_gid(1, 5000), "GID index");
    assert_explained(device.device().query_pkey(1, 5000), "P_Key");
}

pub fn regions<P: Provider>(rig: &Rig<P>, notes: &mut Notes) {
    let (device, (qp, _cq)) = (&rig.device, rig.looped());
    let iova = (1 << 40) + rig.region.start % 4096;
    // SAFETY: it is the rig's memory, or none at all.
    let register = |region| unsafe { device.reg_mr(&rig.pd, &region) };
    let (mr, moved) = register(Region { iova, ..rig.region }).unwrap();
    let target = Target::Memory { address: iova + 8, rkey: moved.rkey };
    let write = |target| rig.execute(&qp, request(IBV_WR_RDMA_WRITE, target, &[rig.sge(7..8)]));
    assert_eq!((write(target), rig.word(1)), (IBV_WC_SUCCESS, 7));

    let read_only = Region { access: IBV_ACCESS_REMOTE_READ, ..rig.region };
    // SAFETY: it is the rig's memory.
    let change = |what, pd| unsafe { device.rereg_mr(&mr, what, pd, &read_only) };
    let changed = change(IBV_REREG_MR_CHANGE_ACCESS, &rig.pd);
    if let Ok(keys) = changed {
        let status = write(Target::Memory { address: iova, rkey: keys.rkey });
        assert!(status != IBV_WC_SUCCESS && rig.word(0) == 0, "{status:?}");
    }
    notes.add("re-registration", errno(changed));
    notes.add("re-registration", errno(change(IBV_REREG_MR_CHANGE_PD, &rig.pd)));
    assert!(device.reg_dmabuf_mr(&rig.pd, -1, &rig.region).is_err());
    notes.add("advice", errno(device.advise_mr(&rig.pd, 0, 0, &[rig.sge(0..1)])));

    let remote_alone = Region { access: IBV_ACCESS_REMOTE_WRITE, ..rig.region };
    assert_explained(register(remote_alone), "needs IBV_ACCESS_LOCAL_WRITE");
    let unmapped = Region { start: 4096, iova: 4096, ..rig.region };
    assert_explained(register(unmapped), "are not all mapped");
    device.dereg_mr(&mr).unwrap();
    assert!(device.dereg_mr(&mr).is_err());
}

pub fn refusals<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    let device = &rig.device;
    assert_explained(device.create_cq(&cq_spec(1 << 30, None, 0)), "cqe is 1073741824");
    let spec = CqSpec { vector: 9999, ..cq_spec(1, None, 0) };
    assert_explained(device.create_cq(&spec), "comp_vector is 9999");
    let spec = QpSpec { cap: ibv_qp_cap { max_send_sge: 999, ..CAP }, ..rig.qp_spec(&rig.cq) };
    assert_explained(device.create_qp(&spec), "max_send_sge is 999");
    let spec = QpSpec { kind: IBV_QPT_DRIVER, ..rig.qp_spec(&rig.cq) };
    assert!(device.send_operations(spec.kind).is_empty() && device.create_qp(&spec).is_err());
    let gone = device.alloc_pd().unwrap().object;
    device.dealloc_pd(&gone).unwrap();
    assert!(device.create_qp(&QpSpec { pd: &gone, ..rig.qp_spec(&rig.cq) }).is_err());

    let qp = device.create_qp(&rig.qp_spec(&rig.cq)).unwrap().object;
    let attr = ibv_qp_attr { qp_state: IBV_QPS_INIT, ..Default::default() };
    assert_explained(device.modify_qp(&qp, &attr, IBV_QP_STATE), "IBV_QP_PKEY_INDEX");
    let (attr, signal_all) = device.query_qp(&qp, IBV_QP_STATE).unwrap();
    assert_eq!((attr.qp_state, signal_all), (IBV_QPS_RESET, true));
}

pub fn a_parent_outlives_its_children<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    let (device, (qp, cq)) = (&rig.device, rig.looped());
    assert_eq!(errno(device.destroy_cq(&cq)), Some(Errno::EBUSY));
    assert_eq!(errno(device.dealloc_pd(&rig.pd)), Some(Errno::EBUSY));

    // Both are whole.
    rig.receive(&qp, Some(0..1));
    assert_eq!(rig.execute(&qp, request(IBV_WR_SEND, Target::None, &[])), IBV_WC_SUCCESS);
    rig.completions::<1>(&cq);
    device.destroy_qp(&qp).unwrap();
    device.destroy_cq(&cq).unwrap();
    device.dereg_mr(&rig.mr).unwrap();
    device.dealloc_pd(&rig.pd).unwrap();
    assert!(device.dealloc_pd(&rig.pd).is_err());
}
