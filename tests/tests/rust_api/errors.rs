//! `?` works on every error, whatever the function returns.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Context as _;
use libibverbs_rs::*;

use crate::rig::*;

macro_rules! refusals {
    ($($name:ident: $error:ty;)*) => {$(
        #[test]
        fn $name() {
            let ((mut a, b), bytes) = (pair(), vec![0; 4096]);
            let (mut foreign, shared) = (b.pd.allocate(8).unwrap(), b.pd.allocate(8).unwrap().freeze());
            let mut attempt = |way| -> Result<(), $error> {
                match way {
                    0 => a.qp.post(Request::send(&bytes[..]))?,
                    1 => a.qp.post(Request::send(&shared))?,
                    2 => a.qp.receive(0, b.take())?,
                    3 => a.cq.try_scope(|it| Ok::<_, $error>(it.post(&mut a.qp, Request::send(foreign.slice(..)))?))?,
                    _ => a.cq.try_scope(|it| Ok::<_, $error>(it.receive(&mut a.qp, 0, foreign.slice_mut(..))?))?,
                }
                Ok(())
            };
            assert_says(attempt(0), "inline");
            (1..5).for_each(|way| drop(assert_says(attempt(way), "another protection domain")));
            assert_eq!(b.pool.available(), BUFFERS);
        }
    )*};
}

refusals! {
    into_ours: Error;
    into_that_of_io: std::io::Error;
    into_a_box: Box<dyn std::error::Error>;
    into_a_box_for_threads: Box<dyn std::error::Error + Send + Sync>;
    into_anyhows: anyhow::Error;
}

#[test]
fn a_refusal_of_a_borrow_takes_a_context() {
    let ((mut a, _b), bytes) = (pair(), vec![0; 4096]);
    let error = a.qp.post(Request::send(&bytes[..])).context("greeting").unwrap_err();
    assert!(format!("{error:#}").starts_with("greeting: post: "), "{error:#}");
}

#[test]
fn a_scope_that_runs_out_of_time_fails_and_ends() {
    let (mut a, _b) = pair();
    let mut inbox = a.pd.allocate(8).unwrap();
    let outcome = a.cq.scope(|scope| {
        scope.receive(&mut a.qp, 0, inbox.slice_mut(..))?;
        assert!(scope.poll()?.is_none() && scope.outstanding() == 1);
        while scope.wait_timeout(Duration::from_millis(5))?.is_some() {}
        Ok(())
    });
    assert_eq!(assert_says(outcome, "1 requests are outstanding").kind(), ErrorKind::TimedOut);
}
