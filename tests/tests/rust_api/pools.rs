//! Pools, and what their buffers must not pass on.

use std::io::Write;

use libibverbs_rs::*;
use rstest::rstest;

use crate::rig::*;

const SECRET: &[u8] = b"from the first client, for the server alone";

#[track_caller]
fn assert_clean(pool: &Pool) {
    let all = Vec::from_iter(std::iter::from_fn(|| pool.take()));
    assert_eq!(all.len(), BUFFERS);
    all.iter().for_each(|buffer| assert_eq!(buffer[..], [0; CAPACITY as usize]));
}

#[test]
fn the_buffers_of_a_pool_are_apart_and_outlive_it() {
    let [context] = contexts();
    let pool = context.create_pd().unwrap().pool(5, 70).unwrap();
    let mut buffers: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
    (0..).zip(&mut buffers).for_each(|(number, buffer)| buffer.fill(number));
    buffers[4].set_len(3);
    drop(buffers.pop());
    assert_eq!(pool.take().unwrap()[..], [0; 70]);
    drop(pool);
    for (number, buffer) in (0..).zip(buffers) {
        assert_eq!((&buffer[..], buffer.as_ptr().addr() % 64), (&[number; 70][..], 0));
    }
}

#[test]
fn what_the_program_wrote_is_not_passed_on() {
    let (a, _b) = pair();
    let writes: [fn(&mut Buffer); 4] = [
        |buffer| buffer.fill(7),
        |buffer| buffer.assign(SECRET),
        |buffer| buffer.as_mut()[200] = 7,
        |buffer| {
            buffer.clear();
            (0..3).for_each(|_| buffer.write_all(SECRET).unwrap());
        },
    ];
    for write in writes {
        let mut buffer = a.take();
        write(&mut buffer);
        buffer.assign(b"ok");
        drop(buffer);
        assert_clean(&a.pool);
    }
    let collected: Pool = a.pd.register(SECRET.to_vec()).unwrap().into_buffers(64).collect();
    assert_eq!(collected.take().unwrap()[..], [0; SECRET.len()]);
}

#[rstest]
fn what_the_device_wrote_is_not_passed_on(
    #[values("receive", "two receives", "read", "scope", "never polled")] by: &str,
) {
    let (mut a, mut b) = pair();
    let table = b.pd.register(SECRET.to_vec()).unwrap().expose(Access::READ).unwrap();
    let mut buffer = a.take();
    buffer.set_len(SECRET.len());
    match by {
        "read" => a.execute(Request::read(buffer, table.remote())).check().unwrap(),
        "scope" => {
            let read = Request::read(buffer.slice_mut(..), table.remote());
            a.cq.scope(|scope| Ok(scope.post(&mut a.qp, read)?)).unwrap();
            drop(buffer);
        }
        _ => {
            a.qp.receive(0, buffer).unwrap();
            b.execute(Request::send(SECRET)).check().unwrap();
        }
    }
    if by == "two receives" {
        let buffer = a.next().into_buffer().unwrap();
        a.qp.receive(0, buffer).unwrap();
        b.execute(Request::send(b"hi")).check().unwrap();
    }
    if by.contains("receive") {
        a.next().check().unwrap();
    }
    drop(a.qp);
    while a.cq.poll().unwrap().is_some() {}
    assert_clean(&a.pool);
}

#[test]
fn a_datagram_and_its_header_are_not_passed_on() {
    let [mut a, mut b] = contexts().map(|context| End::<Ud>::new(&context));
    a.qp.receive(0, a.take()).unwrap();
    let to = b.qp.destination(&a.qp.endpoint()).unwrap();
    b.qp.post(Request::send_to(SECRET, &to)).unwrap();
    assert_eq!(&a.next().into_buffer().unwrap()[..], SECRET);
    assert_clean(&a.pool);
}
