//! XRC, on a device that has it and on one that does not.

use std::os::fd::AsFd;

use ibvrs_abi::verbs::*;
use ibvrs_core::*;
use nix::libc::{O_CREAT, O_EXCL};

use crate::allocations::without_allocating;
use crate::cases::Notes;
use crate::rig::*;

const SRQ: ibv_srq_attr = ibv_srq_attr { max_wr: 4, max_sge: 1, srq_limit: 0 };
const SRQ_COOKIES: [Cookie; 2] = [0x5259_0000_0000_0001, 0x5259_0000_0000_0002];
const TARGET_COOKIES: [Cookie; 2] = [0x7a26_0000_0000_0001, 0x7a26_0000_0000_0002];

/// A new domain, or `None` once a device without XRC has refused that.
fn domain<P: Provider>(rig: &Rig<P>, notes: &mut Notes) -> Option<P::Xrcd> {
    let device = &rig.device;
    let flags = device.device().query_device().unwrap().orig_attr.device_cap_flags;
    notes.add("XRC", flags.contains(IBV_DEVICE_XRC));
    if flags.contains(IBV_DEVICE_XRC) {
        return Some(device.open_xrcd(None, O_CREAT).unwrap().object);
    }
    let refusal = device.open_xrcd(None, O_CREAT).err().unwrap();
    assert!(refusal.errno() == Errno::EOPNOTSUPP && refusal.cause().contains("XRC"), "{refusal}");
    assert!(device.send_operations(IBV_QPT_XRC_SEND).is_empty());
    assert!(device.create_qp(&QpSpec { kind: IBV_QPT_XRC_SEND, ..rig.qp_spec(&rig.cq) }).is_err());
    None
}

/// A sending QP, and the receiving one that it is connected to.
fn connection<P: Provider>(rig: &Rig<P>, xrcd: &P::Xrcd) -> (P::Qp, Created<P::Qp, u32>) {
    let spec = QpSpec { kind: IBV_QPT_XRC_SEND, ..rig.qp_spec(&rig.cq) };
    let sender = rig.device.create_qp(&spec).unwrap();
    assert_eq!(sender.granted.cap.max_recv_wr, 0);
    let target = rig.device.xrc_target(xrcd, None, TARGET_COOKIES[0]).unwrap();
    rig.connect(&sender.object, IBV_QPT_XRC_SEND, target.granted);
    rig.connect(&target.object, IBV_QPT_XRC_RECV, sender.granted.number);
    (sender.object, target)
}

/// A new SRQ that has had a message from `sender`, and is empty again.
fn greeted_srq<P: Provider>(
    rig: &Rig<P>,
    sender: &P::Qp,
    (xrcd, cq): (&P::Xrcd, &P::Cq),
    cookie: Cookie,
) -> Created<P::Srq, ibv_srq_attr> {
    let srq = rig.device.create_xrc_srq(&rig.pd, &SRQ, (xrcd, cq), cookie).unwrap();
    rig.receive_into(rig.device.begin_srq_recvs(&srq.object), Some(0..1));
    rig.succeed_allocating(sender, srq.handle, request(IBV_WR_SEND, Target::None, &[]));
    assert_eq!(rig.completions::<1>(cq)[0].status, IBV_WC_SUCCESS);
    srq
}

/// Posts one batch, with each request aimed at the SRQ of that number.
fn send<P: Provider>(rig: &Rig<P>, qp: &P::Qp, requests: &[(u32, SendRequest<'_, P::Ah>)]) {
    without_allocating(|| {
        let mut batch = rig.device.begin_sends(qp);
        for (srq, request) in requests {
            batch.aim_at_srq(*srq);
            // SAFETY: requests name only the rig's memory.
            unsafe { batch.push(request) }.unwrap();
        }
        batch.commit().unwrap();
    });
}

pub fn one_batch_reaches_two_srqs<P: Provider>(rig: &Rig<P>, notes: &mut Notes) {
    let Some(xrcd) = domain(rig, notes) else { return };
    let (device, (sender, target)) = (&rig.device, connection(rig, &xrcd));
    let [(first, first_cq), (second, second_cq)] = SRQ_COOKIES.map(|cookie| {
        let cq = rig.cq(8, None, 0);
        (greeted_srq(rig, &sender, (&xrcd, &cq), cookie), cq)
    });
    notes.add("XRC", first.granted);
    assert_eq!(device.send_operations(IBV_QPT_XRC_SEND), device.send_operations(IBV_QPT_RC));
    rig.receive_into(device.begin_srq_recvs(&first.object), Some(100..101));
    rig.receive_into(device.begin_srq_recvs(&second.object), Some(110..111));
    let limit = ibv_srq_attr { srq_limit: 1, ..SRQ };
    device.modify_srq(&second.object, &limit, IBV_SRQ_LIMIT).unwrap();

    let sges = [10..11, 20..21, 30..31].map(|words| [rig.sge(words)]);
    let requests = [
        (second.handle, request(IBV_WR_SEND, Target::None, &sges[0])),
        (first.handle, request(IBV_WR_SEND, Target::None, &sges[1])),
        (first.handle, request(IBV_WR_RDMA_READ, rig.remote(130), &sges[2])),
    ];
    send(rig, &sender, &requests);
    assert_eq!(rig.completions(&rig.cq).map(|wc| wc.status), [IBV_WC_SUCCESS; 3]);
    assert_eq!([&first_cq, &second_cq].map(|cq| rig.completions::<1>(cq)[0].wr_id), [100, 110]);
    assert_eq!([100, 110, 30].map(|index| rig.word(index)), [20, 10, 130]);
    let reached = AsyncEvent { kind: IBV_EVENT_SRQ_LIMIT_REACHED, element: SRQ_COOKIES[1] };
    assert_eq!(rig.next_async_event(), reached);

    assert_eq!(errno(device.destroy_cq(&second_cq)), Some(Errno::EBUSY));
    assert_eq!(device.destroy_srq(&second.object).unwrap().asynchronous, 1);
    device.destroy_qp(&target.object).unwrap();
    assert_eq!(errno(device.close_xrcd(&xrcd)), Some(Errno::EBUSY));
    device.destroy_srq(&first.object).unwrap();
    device.close_xrcd(&xrcd).unwrap();
    assert!(device.close_xrcd(&xrcd).is_err() && device.xrc_target(&xrcd, None, 0).is_err());
}

pub fn each_handle_of_a_target_hears_of_its_fault<P: Provider>(rig: &Rig<P>, notes: &mut Notes) {
    let Some(xrcd) = domain(rig, notes) else { return };
    let (device, (sender, target)) = (&rig.device, connection(rig, &xrcd));
    let srq = greeted_srq(rig, &sender, (&xrcd, &rig.cq(8, None, 0)), 0);
    let opened = device.xrc_target(&xrcd, Some(target.granted), TARGET_COOKIES[1]).unwrap();
    assert_eq!(opened.granted, target.granted);

    let forbidden = Target::Memory { address: rig.region.start, rkey: !rig.keys.rkey };
    send(rig, &sender, &[(srq.handle, request(IBV_WR_RDMA_WRITE, forbidden, &[rig.sge(1..2)]))]);
    assert_eq!(rig.completions::<1>(&rig.cq)[0].status, IBV_WC_REM_ACCESS_ERR);
    let events = [(); 2].map(|()| rig.next_async_event());
    for element in TARGET_COOKIES {
        let fault = AsyncEvent { kind: IBV_EVENT_QP_ACCESS_ERR, element };
        assert!(events.contains(&fault), "{events:?}");
    }
    assert!(device.destroy_qp(&target.object).unwrap().asynchronous > 0);
    assert_eq!(device.query_qp(&opened.object, IBV_QP_STATE).unwrap().0.qp_state, IBV_QPS_ERR);
    // The domain, an SRQ and a handle are left for the device's end.
}

pub fn refusals<P: Provider>(rig: &Rig<P>, notes: &mut Notes) {
    let Some(xrcd) = domain(rig, notes) else { return };
    let (device, (sender, target)) = (&rig.device, connection(rig, &xrcd));
    let file = tempfile::tempfile().unwrap();
    let of_the_file = |oflags| device.open_xrcd(Some(file.as_fd()), oflags);
    assert_explained(of_the_file(0), "O_CREAT is not set");
    let other = of_the_file(O_CREAT).unwrap().object;
    assert_explained(of_the_file(O_CREAT | O_EXCL), "O_EXCL is set");
    assert_explained(device.xrc_target(&other, Some(target.granted), 0), "the domain has no QP");
    let wide = ibv_srq_attr { max_sge: 999, ..SRQ };
    assert_explained(device.create_xrc_srq(&rig.pd, &wide, (&other, &rig.cq), 0), "max_sge is 999");
    device.close_xrcd(&other).unwrap();

    let init = ibv_qp_attr { qp_state: IBV_QPS_INIT, ..Default::default() };
    let fresh = device.xrc_target(&xrcd, None, 0).unwrap().object;
    assert_explained(device.modify_qp(&fresh, &init, IBV_QP_STATE), "IBV_QPT_XRC_RECV");

    let send = request(IBV_WR_SEND, Target::None, &[]);
    // SAFETY: the request names no memory.
    notes.add("XRC", unsafe { device.begin_sends(&target.object).push(&send) }.unwrap_err());
    for qp in [&sender, &target.object] {
        assert_eq!(rig.refused_receive(qp), WorkError::Invalid(&"an XRC QP has no receive queue"));
    }
}
