//! Completion events and asynchronous ones.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::thread;
use std::time::Instant;

use ibvrs_abi::verbs::*;
use ibvrs_core::*;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::allocations::without_allocating;
use crate::cases::Notes;
use crate::rig::*;

const COOKIE: Cookie = 0xc0de_0000_0000_0002;

/// Arms `cq`, and gives it a completion through `qp`.
fn raise<P: Provider>(rig: &Rig<P>, qp: &P::Qp, cq: &P::Cq) {
    without_allocating(|| rig.device.arm_cq(cq, false).unwrap());
    rig.receive(qp, Some(0..1));
    assert_eq!(rig.execute(qp, request(IBV_WR_SEND, Target::None, &[])), IBV_WC_SUCCESS);
}

fn assert_nothing_ready<T>(fd: impl AsFd, read: impl FnOnce() -> Result<T>) {
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
    assert_eq!(errno(read()), Some(Errno::EAGAIN));
}

pub fn a_destroy_counts_the_read_and_drops_the_unread<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    let (device, channel) = (&rig.device, rig.device.create_channel().unwrap());
    let cq = rig.cq(8, Some(&channel), COOKIE);
    let qp = rig.qp(&rig.qp_spec(&cq)).object;
    for read in [true, true, false] {
        raise(rig, &qp, &cq);
        await_readable(&channel);
        assert!(!read || device.cq_event(&channel).unwrap() == COOKIE);
    }
    assert_eq!(device.destroy_qp(&qp).unwrap(), EventCounts::default());
    assert_eq!(device.destroy_cq(&cq).unwrap(), EventCounts { completion: 2, asynchronous: 0 });
    assert_nothing_ready(&channel, || device.cq_event(&channel));
}

pub fn a_channel_may_go_before_its_cq<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    let cq = rig.cq(8, Some(&rig.device.create_channel().unwrap()), COOKIE);
    raise(rig, &rig.qp(&rig.qp_spec(&cq)).object, &cq);
    // The poll may be what queues the event, which allocates.
    let (mut room, start) = ([MaybeUninit::uninit()], Instant::now());
    while rig.device.poll_cq(&cq, &mut room).unwrap() == 0 {
        assert!(start.elapsed() < PATIENCE, "the receive has not completed");
    }
}

pub fn a_reader_races_with_destroys<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    let (device, channel) = (&rig.device, rig.device.create_channel().unwrap());
    let cq_with_event = |cookie| {
        let cq = rig.cq(8, Some(&channel), cookie);
        let qp = rig.qp(&rig.qp_spec(&cq)).object;
        raise(rig, &qp, &cq);
        (qp, cq)
    };
    thread::scope(|scope| {
        let events = std::iter::repeat_with(|| device.cq_event(&channel).unwrap());
        let reader = scope.spawn(move || events.take_while(|&it| it != COOKIE).collect::<Vec<_>>());
        let was_read = |cookie: &Cookie| {
            let (qp, cq) = cq_with_event(*cookie);
            device.destroy_qp(&qp).unwrap();
            device.destroy_cq(&cq).unwrap().completion == 1
        };
        let counted: Vec<_> = (0..8).filter(was_read).collect();
        let _last = cq_with_event(COOKIE);
        assert_eq!(reader.join().unwrap(), counted);
    });
}

pub fn an_overrun_names_its_cq<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    assert_nothing_ready(rig.device.device().async_fd(), || rig.device.device().async_event());
    let cq = rig.cq(1, None, COOKIE);
    let qp = rig.qp(&QpSpec { send_cq: &cq, ..rig.qp_spec(&rig.cq) }).object;
    rig.send_to_raise_an_event(
        &qp,
        &[(); 40].map(|()| request(IBV_WR_RDMA_WRITE, rig.remote(0), &[])),
    );
    assert_eq!(rig.next_async_event(), AsyncEvent { kind: IBV_EVENT_CQ_ERR, element: COOKIE });
    rig.device.destroy_qp(&qp).unwrap();
    assert_eq!(rig.device.destroy_cq(&cq).unwrap().asynchronous, 1);
}

pub fn a_drain_names_its_qp<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    let (qp, _cq) = rig.looped();
    let attr = ibv_qp_attr { qp_state: IBV_QPS_SQD, en_sqd_async_notify: 1, ..Default::default() };
    rig.device.modify_qp(&qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY).unwrap();
    // rxe looks at the queue only when a doorbell rings.
    rig.send(&qp, &[request(IBV_WR_RDMA_WRITE, rig.remote(0), &[])]);
    let drained = AsyncEvent { kind: IBV_EVENT_SQ_DRAINED, element: QP_COOKIE };
    assert_eq!(rig.next_async_event(), drained);
    assert_eq!(rig.device.destroy_qp(&qp).unwrap().asynchronous, 1);
}

pub fn an_srq_grows_and_reaches_its_limit<P: Provider>(rig: &Rig<P>, notes: &mut Notes) {
    let (device, attr) = (&rig.device, ibv_srq_attr { max_wr: 3, max_sge: 1, srq_limit: 0 });
    let srq = match device.create_srq(&rig.pd, &attr, COOKIE) {
        Ok(srq) => srq.object,
        lacking => return notes.add("SRQ", errno(lacking)),
    };
    let wide = ibv_srq_attr { max_sge: 999, ..attr };
    assert_explained(device.create_srq(&rig.pd, &wide, 0), "max_sge is 999");
    device.modify_srq(&srq, &ibv_srq_attr { max_wr: 31, ..attr }, IBV_SRQ_MAX_WR).unwrap();
    rig.receive_into(device.begin_srq_recvs(&srq), (100..120).map(|at| at..at + 1));
    device.modify_srq(&srq, &ibv_srq_attr { srq_limit: 20, ..attr }, IBV_SRQ_LIMIT).unwrap();
    notes.add("SRQ", device.query_srq(&srq).unwrap());

    let cq = rig.cq(8, None, 0);
    let qp = rig.qp(&QpSpec { srq: Some(&srq), ..rig.qp_spec(&cq) }).object;
    assert_eq!(rig.refused_receive(&qp), WorkError::HasSrq);
    rig.succeed_allocating(&qp, 0, request(IBV_WR_SEND, Target::None, &[rig.sge(7..8)]));
    assert_eq!((rig.completions::<1>(&cq)[0].wr_id, rig.word(100)), (100, 7));
    let reached = AsyncEvent { kind: IBV_EVENT_SRQ_LIMIT_REACHED, element: COOKIE };
    assert_eq!(rig.next_async_event(), reached);
    assert_eq!(errno(device.destroy_srq(&srq)), Some(Errno::EBUSY));
    device.destroy_qp(&qp).unwrap();
    assert_eq!(device.destroy_srq(&srq).unwrap().asynchronous, 1);
    // This is left for the device's end.
    device.create_srq(&rig.pd, &attr, 0).unwrap();
}
