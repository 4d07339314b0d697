//! The fast path, against an owner that takes things back.

use std::sync::atomic::Ordering::*;

use ibvrs_abi::verbs::*;
use ibvrs_loom::{model, shared::*};
use loom::thread::{self, JoinHandle};

use crate::{check_with_and_without_stops, endpoint::*, leak};

/// Returns whether the request of one inline byte, 42, has succeeded, and how far it has come if not.
fn request(end: Endpoint, opcode: ibv_wr_opcode) -> JoinHandle<(bool, Progress)> {
    end.create_qp();
    end.register();
    end.qp().settings.mtu.store(4096, Relaxed);
    let (flags, kind, address) = (IBV_SEND_INLINE, IBV_QPT_RC, end.page as u64);
    let packet = Packet {
        opcode,
        flags,
        kind,
        to: QP,
        qp: QP,
        next_psn: 1,
        mtu: 4096,
        length: 1,
        rkey: KEY,
        address,
        ..Packet::default()
    };
    let side = Side { segment: end.segment, pages: leak(end) };
    let mut path = FastPath::new(&side, 0, true, &side, &packet).unwrap();
    thread::spawn(move || {
        let sge = ibv_sge { addr: &42u8 as *const u8 as u64, length: 1, lkey: 0 };
        let mut progress = Progress::default();
        // SAFETY: the byte is a constant, and the page is never freed.
        let outcome = unsafe { path.run((&POSTERS[0], &mut 0), &packet, &sge, &mut progress) };
        (outcome.is_some(), progress)
    })
}

#[test]
fn a_write_ends_with_its_region() {
    let end = Endpoint::new();
    check_with_and_without_stops(move || {
        let requester = request(end, IBV_WR_RDMA_WRITE);
        end.key().revoke();
        end.segment.lanes.wait_out(|_| true);
        model::writes(end.page);
        requester.join().unwrap();
    });
}

#[test]
fn a_send_is_completed_before_the_flush_or_never() {
    let end = Endpoint::new();
    check_with_and_without_stops(move || {
        end.post_receive(0);
        let requester = request(end, IBV_WR_SEND);
        end.qp().settings.fail();
        end.segment.lanes.wait_out(|holding| holding.is_for(QP));
        let is_completed = end.ring().entry(0).is_some();
        model::writes(end.page);
        assert_eq!(requester.join().unwrap().0, is_completed);
    });
}

#[test]
fn a_send_is_in_place_when_its_completion_is_seen() {
    let end = Endpoint::new();
    model::check_ordering(move || {
        let requester = request(end, IBV_WR_SEND);
        end.post_receive(0);
        assert!(end.ring().entry(0).is_none_or(|found| found == entry(0, 1) && end.byte(0) == 42));
        requester.join().unwrap();
    });
}

#[test]
fn an_evicted_send_leaves_its_receive_and_its_psn_as_its_progress_says() {
    let end = Endpoint::new();
    model::check(move || {
        model::stop_anywhere();
        end.post_receive(0);
        let requester = request(end, IBV_WR_SEND);
        end.segment.lanes.wait_out(|_| true);
        let ((is_sent, progress), sequence) =
            (requester.join().unwrap(), end.qp().requests.sequence());
        let cursor = Cursor { next: sequence.receive, qp: QP };
        let cursor =
            if sequence.is_receiving { cursor.recover(end.segment, end.qp()) } else { cursor };
        assert_eq!(cursor.next, is_sent.into());
        assert_eq!(sequence.psn, u32::from(is_sent) | progress.is_accepted);
    });
}
