//! Memory that the device has cannot be touched.

use libibverbs_rs::*;

pub fn a_buffer_in_flight_is_gone(qp: &mut QueuePair<Rc>, sent: Buffer, offered: Buffer) {
    let _ = qp.post(Request::send(sent));
    let _ = qp.receive(0, offered);
    let _ = sent[0];
    let _ = offered[0];
}

pub fn a_loan_lasts_to_the_end_of_its_scope(
    cq: &mut CompletionQueue,
    qp: &mut QueuePair<Rc>,
    (mut sent, mut offered): (Region, Region),
) {
    let _ = cq.scope(|scope| {
        scope.post(qp, Request::send(sent.slice(..)))?;
        scope.receive(qp, 0, offered.slice_mut(..))?;
        scope.wait()?;
        sent[0] = 1;
        println!("{}", offered[0]);
        Ok(())
    });
}

pub fn what_dies_in_a_scope_cannot_be_lent(cq: &mut CompletionQueue, pd: &ProtectionDomain) {
    let _ = cq.scope(|scope| {
        let mut short_lived = [0; 8];
        scope.register_mut(pd, &mut short_lived).map(drop)
    });
}

pub fn a_scope_cannot_be_kept(cq: &mut CompletionQueue) {
    let _ = cq.scope(|scope| {
        std::mem::forget(*scope);
        Ok(())
    });
}

pub fn exposing_ends_the_references(region: Region) {
    let bytes: &[u8] = &region;
    let _ = region.expose(Access::WRITE);
    println!("{}", bytes[0]);
}

fn main() {}
