//! What only an adapter has, on the emulated ones.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::{env, thread};

use ibvrs_tests::Driver::{self, C, Native};
use libibverbs_rs::*;
use nix::sys::memfd::{MFdFlags, memfd_create};
use rstest::rstest;
use tokio::task::JoinSet;

use crate::rig::*;

/// Runs these of this program's tests on the adapter.
fn run_tests(adapter: &str, driver: Driver, selection: &str) -> String {
    let (device, providers) =
        (format!("{adapter}_0"), if driver == Native { "native" } else { "hosted" });
    let program = driver.run(adapter, env::current_exe().unwrap()).options(selection);
    program.env(DEVICE_VARIABLE, device).env("IBVRS_PROVIDERS", providers).limit_seconds(300).run()
}

/// Runs the calling test again on the adapter, and `body` there.
fn on_adapter(adapter: &str, driver: Driver, body: impl FnOnce()) {
    if env::var(DEVICE_VARIABLE).is_ok() {
        return body();
    }
    let report =
        run_tests(adapter, driver, &format!("--exact {}", thread::current().name().unwrap()));
    assert!(report.contains("1 passed"), "{report}");
}

#[rstest]
fn the_other_tests_pass_on_mlx5(#[values(Native, C(65))] driver: Driver) {
    let report =
        run_tests("mlx5", driver, "sharing:: futures:: manner:: random:: owned:: --skip shm::");
    assert!(
        report.contains("completions_have_times_where_the_device_has_a_clock ... ok"),
        "{report}"
    );
}

/// The emulator takes a memfd for a dma-buf.
fn dmabuf(contents: &[u8]) -> File {
    let file = File::from(memfd_create("gpu", MFdFlags::empty()).unwrap());
    file.set_len(3 * 4096).and_then(|()| file.write_all_at(contents, 4096)).unwrap();
    file
}

fn bytes_at<const N: usize>(file: &File, offset: u64) -> [u8; N] {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, 4096 + offset).map(|()| bytes).unwrap()
}

#[rstest]
fn a_dmabuf_is_sent_read_into_and_written_to(#[values(Native, C(65))] driver: Driver) {
    on_adapter("mlx5", driver, || {
        let ((mut a, mut b), file) = (pair(), dmabuf(b"keysvalues"));
        let cache = a.pd.register_dmabuf(&file, 4096, 8192, Access::WRITE).unwrap();
        b.qp.receive(0, b.take()).unwrap();
        a.execute(Request::send(vec![cache.part(4..10), cache.part(..4)])).check().unwrap();
        assert_eq!(&b.next().into_buffer().unwrap()[..], b"valueskeys");

        b.execute(Request::write(b"written", cache.part(100..).remote())).check().unwrap();
        assert_eq!(&bytes_at(&file, 100), b"written");
        assert_says(a.qp.receive(0, &cache), "have the peer write");

        // The request alone keeps the registration.
        let theirs = b.pd.register_shared(b"fetched".to_vec(), Access::READ).unwrap();
        a.qp.post(Request::read(cache.part(5000..5007), theirs.remote().unwrap())).unwrap();
        let remote = cache.remote();
        drop(cache);
        a.next().check().unwrap();
        assert_eq!(&bytes_at(&file, 5000), b"fetched");
        assert_eq!(
            b.execute(Request::write(b"late", remote)).failure(),
            Some(Failure::RemoteAccess)
        );
        assert_says(a.pd.register_dmabuf(&file, 0, 0, Access::NONE), "0 bytes");
    });
}

fn srd_pair() -> [(End<Srd>, Destination); 2] {
    let [a, b] = contexts().map(|context| End::<Srd>::new(&context));
    let [to_b, to_a] =
        [(&a, &b), (&b, &a)].map(|(from, to)| from.qp.destination(&to.qp.endpoint()).unwrap());
    [(a, to_b), (b, to_a)]
}

#[rstest]
fn srd_sends_reads_and_writes(#[values(Native, C(65))] driver: Driver) {
    on_adapter("efa", driver, || {
        let ([(mut a, to_b), (mut b, _to_a)], file) = (srd_pair(), dmabuf(b""));
        assert_eq!(Endpoint::from_bytes(a.qp.endpoint().to_bytes()).unwrap(), a.qp.endpoint());
        // It waits for its receive.
        a.qp.post(Request::send_to(b"inline", &to_b).immediate(7).unsignalled()).unwrap();
        b.qp.receive(0, b.pd.register_dmabuf(&file, 4096, 64, Access::NONE).unwrap()).unwrap();
        let received = b.next();
        assert_eq!((received.length(), received.immediate()), (6, Some(7)));
        assert_eq!(&bytes_at(&file, 0), b"inline");
        a.next().check().unwrap();

        let target = b.expose(64, Access::READ | Access::WRITE);
        b.qp.receive(1, b.take()).unwrap();
        assert_says(a.qp.post(Request::write_to(b"inline", &to_b, target.remote())), "inline");
        a.qp.post(Request::write_to(a.holding(b"written"), &to_b, target.remote()).immediate(8))
            .unwrap();
        let told = b.next();
        assert_eq!((told.operation(), told.immediate()), (Operation::WriteReceived, Some(8)));
        a.next().check().unwrap();

        let read = |at: usize| {
            Request::read_from(a.holding(b".."), &to_b, target.remote().get(at..).unwrap())
                .id(at as u64)
        };
        a.qp.post_all(&mut Vec::from([0, 2, 4].map(read))).unwrap();
        for done in [(); 3].map(|()| a.next()) {
            let at = done.id() as usize;
            assert_eq!(done.into_buffer().unwrap()[..], b"written"[at..at + 2]);
        }
    });
}

#[rstest]
fn a_send_that_waits_holds_up_nothing_on_srd(#[values(Native, C(65))] driver: Driver) {
    on_adapter("efa", driver, || {
        let [(mut a, to_b), (mut b, _to_a)] = srd_pair();
        let source = b.pd.register_shared(b"read".to_vec(), Access::READ).unwrap();
        a.qp.post(Request::send_to(b"finds no receive", &to_b).id(1)).unwrap();
        for batch in [1, 7, 7, DEPTH - 1, 3, DEPTH - 1] {
            let read = |_| Request::read_from(a.holding(b"...."), &to_b, source.remote().unwrap());
            a.qp.post_all(&mut Vec::from_iter((0..batch).map(read))).unwrap();
            (0..batch).for_each(|_| assert_eq!(&a.next().into_buffer().unwrap()[..], b"read"));
        }
        b.qp.receive(0, b.take()).unwrap();
        assert_eq!(a.next().id(), 1);
    });
}

/// EFA has no connections and no SRQ, so this is what is left of the example `kv_cache`: tasks that share a
/// QP ask by send, and read large values from shared sources. SRD completes them in any order.
#[rstest]
fn a_caches_data_path_works_on_efa(#[values(Native, C(65))] driver: Driver) {
    const KEYS: u8 = 48;
    let value_of = |key: u8| {
        Vec::from_iter((0..4000 + 900 * usize::from(key)).map(|at| (at % 251) as u8 ^ key))
    };
    let work = async {
        let [(client, to_server), (server, to_client)] = srd_pair().map(|(end, peer)| {
            let dispatcher = Dispatcher::spawn(end.cq).unwrap();
            ((dispatcher.adopt(end.qp).unwrap(), dispatcher, end.pool, end.pd), peer)
        });
        let values = Vec::from_iter(
            (0..KEYS).map(|key| server.3.register_shared(value_of(key), Access::READ).unwrap()),
        );
        for (qp, _, pool, _) in [&client, &server] {
            (0..DEPTH).for_each(|_| qp.lock().receive(0, pool.take().unwrap()).unwrap());
        }
        tokio::spawn(async move {
            while let Ok(question) = server.1.next().await {
                let key = question.immediate().unwrap();
                server.0.lock().receive(0, question.into_buffer().unwrap()).unwrap();
                let place = values[key as usize].remote().unwrap().to_bytes();
                drop(
                    server
                        .0
                        .post(Request::send_to(&place, &to_client).immediate(key))
                        .await
                        .unwrap(),
                );
            }
        });
        let mut tasks = JoinSet::new();
        for key in 0..KEYS {
            let (qp, to) = (client.0.clone(), to_server.clone());
            tasks.spawn(async move {
                drop(qp.post(Request::send_to(b"get", &to).immediate(key.into())).await.unwrap())
            });
        }
        for _ in 0..KEYS {
            let answer = client.1.next().await.unwrap();
            let (key, answer) = (answer.immediate().unwrap() as u8, answer.into_buffer().unwrap());
            let place = Remote::from_bytes(answer[..].try_into().unwrap());
            client.0.lock().receive(0, answer).unwrap();
            let (qp, read) = (
                client.0.clone(),
                Request::read_from(client.3.buffer(place.len() as u32).unwrap(), &to_server, place),
            );
            tasks.spawn(async move {
                assert!(qp.post(read).await.unwrap().into_buffer().unwrap()[..] == value_of(key))
            });
        }
        assert_eq!(tasks.join_all().await.len(), 2 * usize::from(KEYS));
    };
    on_adapter("efa", driver, || tokio::runtime::Runtime::new().unwrap().block_on(work));
}

#[test]
fn shm0_has_no_srd_no_dmabufs_and_no_c_objects() {
    let end = pair().0;
    assert_says(end.pd.create_qp::<Srd>(&end.cq), "only EFA");
    assert_says(end.pd.register_dmabuf(dmabuf(b""), 0, 8, Access::NONE), "dma-buf regions");
    assert!(
        end.pd.context().as_raw().is_none()
            && end.pd.as_raw().is_none()
            && end.qp.as_raw().is_none()
    );
}

#[test]
fn a_c_library_can_use_the_objects() {
    on_adapter("mlx5", C(65), || {
        let (a, mut b) = pair();
        let (srq, exposed) = (a.pd.create_srq::<Rc>(4).unwrap(), a.expose(8, Access::READ));
        let (context, pd) =
            (a.pd.context().as_raw().unwrap().as_ptr(), a.pd.as_raw().unwrap().as_ptr());
        let mut theirs = *b"from C..";
        // SAFETY: the owners outlive the pointers, the functions have those prototypes, and the region goes
        // before its memory and its domain.
        unsafe {
            let (qp, mr) = (a.qp.as_raw().unwrap().as_ref(), exposed.as_raw().unwrap().as_ref());
            assert_eq!((qp.context, qp.pd, qp.qp_num), (context, pd, a.qp.number()));
            assert_eq!(qp.send_cq, a.cq.as_raw().unwrap().as_ptr());
            assert_eq!(
                (mr.pd, mr.rkey, srq.as_raw().unwrap().as_ref().pd),
                (pd, exposed.remote().key(), pd)
            );

            let library = libloading::Library::new("libibverbs.so.1").unwrap();
            type Register =
                unsafe extern "C" fn(*mut sys::ibv_pd, *mut u8, usize, u32) -> *mut sys::ibv_mr;
            let register = library.get::<Register>("ibv_reg_mr").unwrap();
            let deregister = library
                .get::<unsafe extern "C" fn(*mut sys::ibv_mr) -> i32>("ibv_dereg_mr")
                .unwrap();
            let mr = register(pd, theirs.as_mut_ptr(), 8, sys::IBV_ACCESS_REMOTE_READ.0);
            let remote = Remote::new((*mr).addr as u64, 8, (*mr).rkey);
            let read = b.execute(Request::read(b.holding(&[0; 6]), remote));
            assert_eq!((&read.into_buffer().unwrap()[..], deregister(mr)), (&b"from C"[..], 0));
        }
    });
}
