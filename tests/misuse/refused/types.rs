//! What a type rules out.

use libibverbs_rs::*;

pub fn exposed_memory_gives_no_reference(exposed: &ExposedRegion) {
    let _: &[u8] = exposed;
    let _ = exposed[0];
    let _ = AsRef::<[u8]>::as_ref(exposed);
    let _: &[u8] = &exposed.slice(..);
}

pub fn a_local_region_has_no_key_for_peers(region: &Region) {
    let _ = region.remote();
}

pub fn a_service_has_only_its_own_verbs(
    (ud, uc, xrc): (&mut QueuePair<Ud>, &mut QueuePair<Uc>, &mut QueuePair<Xrc>),
    buffer: impl Fn() -> Buffer,
    (remote, to): (Remote, &Destination),
) {
    let _ = ud.post(Request::read(buffer(), remote));
    let _ = ud.post(Request::write(buffer(), remote));
    let _ = ud.post(Request::send(buffer()));
    let _ = uc.post(Request::fetch_add(buffer(), remote, 1));
    let _ = uc.post(Request::send_to(buffer(), to));
    let _ = xrc.receive(0, buffer());
}

pub fn a_loan_needs_a_scope(qp: &mut QueuePair<Rc>, region: &Region, remote: Remote) {
    let _ = qp.post(Request::send(region.slice(..)));
    let _ = Request::<Rc, _>::read(region.slice(..), remote);
    let _ = Request::<Rc, _>::read(b"constant", remote);
}

pub fn shared_memory_is_never_written(qp: &mut QueuePair<Rc>, mut shared: SharedRegion, remote: Remote) {
    let _ = Request::<Rc, _>::read(shared.clone(), remote);
    let _ = qp.receive(0, &shared);
    shared[0] = 1;
}

pub fn a_raw_post_is_unsafe(qp: &mut QueuePair<Rc>, pieces: &[raw::Sge]) {
    let _ = qp.post_raw(&Request::send(pieces));
}

pub fn raw_data_is_not_owned(qp: &mut QueuePair<Rc>, pieces: &[raw::Sge]) {
    let _ = qp.post(Request::send(pieces));
}

fn main() {}
