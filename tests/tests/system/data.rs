//! Posting and polling.

use std::mem::MaybeUninit;

use ibvrs_abi::verbs::*;
use ibvrs_core::*;

use crate::allocations::without_allocating;
use crate::cases::Notes;
use crate::rig::*;

pub fn every_operation_in_one_batch<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    let (qp, cq) = rig.looped();
    let atomic = |word, compare_add, swap| {
        let (address, rkey) = (rig.sge(word..word).addr, rig.keys.rkey);
        Target::Atomic { address, rkey, compare_add, swap }
    };
    let sges = [10..11, 20..22, 30..31, 40..41, 50..51, 60..61].map(|words| rig.sge(words));
    let requests = [
        request(IBV_WR_SEND, Target::None, &sges[..2]),
        SendRequest { immediate: 77, ..request(IBV_WR_SEND_WITH_IMM, Target::None, &[]) },
        request(IBV_WR_RDMA_WRITE, rig.remote(130), &sges[2..3]),
        request(IBV_WR_RDMA_READ, rig.remote(140), &sges[3..4]),
        request(IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(150, 5, 0), &sges[4..5]),
        request(IBV_WR_ATOMIC_CMP_AND_SWP, atomic(160, 160, 9), &sges[5..]),
    ];
    rig.receive(&qp, [100..110, 110..120]);
    rig.send(&qp, &requests);

    let operations = rig.device.send_operations(IBV_QPT_RC);
    for (wc, request) in rig.completions::<6>(&rig.cq).iter().zip(&requests) {
        assert_eq!((wc.wr_id, wc.status), (request.id, IBV_WC_SUCCESS));
        assert!(operations.contains(operation_bit(request.opcode)));
    }
    let [data, immediate] = rig.completions(&cq);
    assert_eq!((data.wr_id, data.byte_len, immediate.imm_data), (100, 24, 77));
    let words = [100, 101, 102, 103, 130, 40, 50, 150, 60, 160].map(|index| rig.word(index));
    assert_eq!(words, [10, 20, 21, 103, 30, 140, 150, 155, 160, 9]);
}

pub fn inline_data_is_copied_by_the_push<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    let (qp, _cq) = rig.looped();
    without_allocating(|| {
        let mut batch = rig.device.begin_sends(&qp);
        for at in 0..63 {
            let mut data = [1000 + at as u64, 0, 2000 + at as u64];
            let sges =
                [0, 2].map(|at| ibv_sge { addr: &raw const data[at] as u64, length: 8, lkey: 0 });
            let write = request(IBV_WR_RDMA_WRITE, rig.remote(2 * at), &sges);
            // SAFETY: the data is readable now.
            unsafe { batch.push(&SendRequest { flags: IBV_SEND_INLINE, ..write }) }.unwrap();
            std::hint::black_box(&mut data).fill(0);
            std::hint::black_box(&data);
        }
        batch.commit().unwrap();
    });
    rig.completions::<63>(&rig.cq);
    for at in 0..63 {
        assert_eq!([rig.word(2 * at), rig.word(2 * at + 1)], [1000 + at as u64, 2000 + at as u64]);
    }
}

pub fn what_is_dropped_or_refused_is_not_posted<P: Provider>(rig: &Rig<P>, _: &mut Notes) {
    let (device, (qp, cq)) = (&rig.device, rig.looped());
    let (one, many, long) = ([rig.sge(9..10)], [rig.sge(0..1); 200], [rig.sge(0..256)]);
    let write = |word, sges| request(IBV_WR_RDMA_WRITE, rig.remote(word), sges);
    // SAFETY: it is all the rig's memory.
    without_allocating(|| unsafe {
        device.begin_sends(&qp).push(&write(1, &one)).unwrap();
        device.begin_recvs(&qp).unwrap().push(1, &one).unwrap();
        device.begin_sends(&qp).commit().unwrap();
        let refused = device.begin_recvs(&qp).unwrap().push(1, &many);
        assert!(matches!(refused, Err(WorkError::TooManySges(_))));

        let mut batch = device.begin_sends(&qp);
        assert!(matches!(batch.push(&write(2, &many)), Err(WorkError::TooManySges(_))));
        let inline = SendRequest { flags: IBV_SEND_INLINE, ..write(2, &long) };
        assert!(matches!(batch.push(&inline), Err(WorkError::InlineTooLong(_))));
        let segmented = request(IBV_WR_TSO, Target::None, &one);
        assert_eq!(batch.push(&segmented), Err(WorkError::Opcode(IBV_WR_TSO)));
        batch.push(&request(IBV_WR_SEND, Target::None, &one)).unwrap();
        rig.receive(&qp, Some(3..4));
        batch.commit().unwrap();
    });
    assert_eq!(rig.completions::<1>(&rig.cq)[0].opcode, IBV_WC_SEND);
    assert_eq!(rig.completions::<1>(&cq)[0].wr_id, 3);
    assert_eq!([1, 2, 3].map(|index| rig.word(index)), [1, 2, 9]);
    assert_eq!(device.poll_cq(&rig.cq, &mut [MaybeUninit::uninit()]), Ok(0));
}

/// A native provider refuses a push, and one in C a part of the commit.
pub fn a_full_queue_says_how_much_it_took<P: Provider>(rig: &Rig<P>, notes: &mut Notes) {
    let (qp, cq) = rig.looped();
    rig.receive(&qp, (0..20).map(|at| at..at + 1));
    let taken = without_allocating(|| {
        let mut batch = rig.device.begin_recvs(&qp).unwrap();
        // SAFETY: it is the rig's memory.
        let mut push = |id| unsafe { batch.push(id, &[rig.sge(0..1)]) };
        let (end, error) = (20..).find_map(|id| Some((id, push(id).err()?))).unwrap();
        let rejected = batch.commit().err();
        let rejected = rejected.unwrap_or(Rejected { accepted: end as usize - 20, error });
        assert!(matches!(
            [error, rejected.error],
            [WorkError::QueueFull(_), WorkError::QueueFull(_)]
        ));
        20 + rejected.accepted
    });
    notes.add("receives taken", taken);

    let attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
    rig.device.modify_qp(&qp, &attr, IBV_QP_STATE).unwrap();
    let flushed = rig.completions::<63>(&cq);
    assert!(flushed.iter().map(|wc| wc.wr_id).eq(0..63));
    assert!(flushed.iter().all(|wc| wc.status == IBV_WC_WR_FLUSH_ERR));
}

pub fn a_resized_cq_holds_more<P: Provider>(rig: &Rig<P>, notes: &mut Notes) {
    let (device, cq) = (&rig.device, rig.cq(1, None, 0));
    let qp = rig.qp(&rig.qp_spec(&cq)).object;
    let entries = device.resize_cq(&cq, 50).unwrap();
    notes.add("entries", entries);
    rig.receive(&qp, (0..50).map(|at| at..at + 1));
    rig.send(&qp, &[(); 50].map(|()| request(IBV_WR_SEND, Target::None, &[])));
    rig.completions::<50>(&rig.cq);
    rig.completions::<50>(&cq);

    let attr = ibv_modify_cq_attr { attr_mask: IBV_CQ_ATTR_MODERATE, cq_count: 1, cq_period: 1 };
    notes.add("moderation", errno(device.modify_cq(&cq, &attr)));
    let spec = CqSpec {
        options: ibvrs_core::CqOptions { ignore_overrun: true, ..Default::default() },
        ..cq_spec(1, None, 0)
    };
    notes.add("ignoring overruns", device.create_cq(&spec).is_ok());
}

pub fn datagrams<P: Provider>(rig: &Rig<P>, notes: &mut Notes) {
    let device = &rig.device;
    let ah = match device.create_ah(&rig.pd, &rig.own_address()) {
        Ok(ah) => ah.object,
        lacking => return notes.add("address handle", errno(lacking)),
    };
    let cq = rig.cq(8, None, 0);
    let Created { object: qp, granted, .. } =
        rig.qp(&QpSpec { kind: IBV_QPT_UD, ..rig.qp_spec(&cq) });
    rig.receive(&qp, [90..100, 100..110]);
    let target = Target::Datagram { ah: &ah, qpn: granted.number, qkey: QKEY };
    rig.succeed_allocating(&qp, 0, request(IBV_WR_SEND, target, &[]));
    assert_eq!(rig.execute(&qp, request(IBV_WR_SEND, target, &[rig.sge(7..8)])), IBV_WC_SUCCESS);
    let [_, wc] = rig.completions(&cq);
    assert_eq!((wc.src_qp, wc.byte_len, rig.word(105)), (granted.number, 48, 7));
    device.destroy_ah(&ah).unwrap();
    if device.device().query_port(1).unwrap().link_layer == IBV_LINK_LAYER_ETHERNET {
        let local = ibv_ah_attr { is_global: 0, ..rig.own_address() };
        assert_explained(device.create_ah(&rig.pd, &local), "needs a GRH");
    }

    let group = ibv_gid { raw: "ff0e::1".parse::<std::net::Ipv6Addr>().unwrap().octets() };
    device.set_multicast(&qp, &group, 0xc001, true).unwrap();
    assert_eq!(errno(device.destroy_qp(&qp)), Some(Errno::EBUSY));
    device.set_multicast(&qp, &group, 0xc001, false).unwrap();
    assert!(device.set_multicast(&qp, &group, 0xc001, false).is_err());
    // These are left for the device's end.
    device.set_multicast(&qp, &group, 0xc001, true).unwrap();
    device.create_ah(&rig.pd, &rig.own_address()).unwrap();
}

pub fn windows<P: Provider>(rig: &Rig<P>, notes: &mut Notes) {
    let (device, (qp, _cq)) = (&rig.device, rig.looped());
    for (kind, word) in [(IBV_MW_TYPE_1, 100), (IBV_MW_TYPE_2, 110)] {
        let (mw, window) = match device.alloc_mw(&rig.pd, kind) {
            Ok(window) => window,
            lacking => return notes.add("window", errno(lacking)),
        };
        let (address, mut rkey) = (rig.sge(word..word).addr, window.rkey);
        let succeed = |request| rig.succeed_allocating(&qp, 0, request);
        let sges = [1, 2].map(|source| [rig.sge(source..source + 1)]);
        for (source, sges) in (1..).zip(&sges) {
            let (new_rkey, access) = (rkey ^ source as u32, IBV_ACCESS_REMOTE_WRITE.0);
            let bind = |lkey, length, rkey| {
                let target = Target::Window {
                    kind: IBV_MW_TYPE_2,
                    rkey,
                    new_rkey,
                    lkey,
                    address,
                    length,
                    access,
                };
                request(IBV_WR_BIND_MW, target, &[])
            };
            succeed(bind(rig.keys.lkey, 8, rkey));
            rkey = new_rkey;
            succeed(request(IBV_WR_RDMA_WRITE, Target::Memory { address, rkey }, sges));
            assert_eq!(rig.word(word), source);
            succeed(match kind {
                IBV_MW_TYPE_1 => bind(0, 0, rkey),
                _ => {
                    SendRequest { immediate: rkey, ..request(IBV_WR_LOCAL_INV, Target::None, &[]) }
                }
            });
        }
        device.dealloc_mw(&mw).unwrap();
    }
    // This is left for the device's end.
    device.alloc_mw(&rig.pd, IBV_MW_TYPE_2).unwrap();
}
