//! `cm-client` on the kernel's connection manager, with itself and with rdma-core as its peer.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};
use std::{fs, thread};

use cm_client::{AsyncConnection, AsyncListener, Connection, Event, Group, Listener, Options};
use ibvrs_tests::{
    Guest, Kernel, Library, Program, RXE_ADDRESS, Running, SIW_ADDRESS, free_port, shell,
};
use libibverbs_rs::{
    Access, Buffer, Context, Discovery, Failure, GidFilter, GidKind, PathOptions, Rc, Remote,
    Request, Ud,
};
use rstest::rstest;

static GUEST: Guest = Guest::new(Kernel::Linux6_12);

const PATIENCE: Duration = Duration::from_secs(20);
const PINGS: usize = 20;
/// The size of `rping`'s buffers.
const PING: usize = 64;

/// Runs `body` with the address of a device, which is added if it is siw0.
#[track_caller]
fn at(address: &str, body: impl FnOnce(IpAddr)) {
    let modules = ibvrs_tests::modules();
    GUEST.run(|| {
        if address == SIW_ADDRESS {
            ibvrs_tests::add_siw0(&modules);
        }
        body(address.parse().unwrap());
    });
}

fn open(name: &str) -> Context {
    let scan = Discovery::new().scan().unwrap();
    scan.devices().iter().find(|device| device.name() == name).unwrap().open().unwrap()
}

fn listen(host: IpAddr) -> Listener {
    let mut listener = Listener::bind((host, 0)).unwrap();
    listener.set_timeout(Some(PATIENCE));
    listener
}

fn patient(mut connection: Connection) -> Connection {
    connection.set_read_timeout(Some(PATIENCE));
    connection.set_write_timeout(Some(PATIENCE));
    // siw drops a first message that arrives before the accepting end has handed over its socket.
    if connection.pd().context().device().name() == "siw0" {
        thread::sleep(Duration::from_millis(200));
    }
    connection
}

fn next(connection: &Connection) -> Option<Vec<u8>> {
    connection.recv().unwrap().map(|message| message.to_vec())
}

fn carry_out(connection: &Connection, request: Request<Rc, Buffer>) -> Buffer {
    connection.post(request).unwrap();
    connection.next_completion().unwrap().unwrap().into_buffer().unwrap()
}

/// Starts Debian's `rping` on rdma-core.
fn rping(role: &str, server: SocketAddr) -> Running {
    let (host, port) = (server.ip(), server.port());
    let options = format!("{role} -V -v -C {PINGS} -S {PING} -a {host} -p {port}");
    Program::new("rping").options(&options).on(Library::RdmaCore).limit_seconds(30).start()
}

/// The pings that it has printed. The harness checks that it loaded no library but rdma-core's.
fn pings_of(rping: Running) -> Vec<String> {
    let outcome = rping.wait();
    assert!(outcome.loaded_librdmacm());
    let report = outcome.success();
    report.lines().filter_map(|line| Some(line.split_once("ping data: ")?.1.to_owned())).collect()
}

/// Each of `rping`'s messages names a buffer: its address, its key and its size, in network order.
fn advertise(remote: Remote) -> [u8; 16] {
    let (address, key) = (u128::from(remote.address()), u128::from(remote.key()));
    (address << 64 | key << 32 | u128::from(remote.len())).to_be_bytes()
}

fn advertised(message: &[u8]) -> Remote {
    let bits = u128::from_be_bytes(message.try_into().unwrap());
    Remote::new((bits >> 64) as u64, (bits as u32).into(), (bits >> 32) as u32)
}

/// The client compares what we write with what we read.
#[test]
fn serves_rping() {
    at(RXE_ADDRESS, |host| {
        let listener = listen(host);
        let client = rping("-c", listener.local_addr());
        let connection = patient(listener.accept().unwrap().0);
        let (mut ping, mut pings) = (connection.pd().buffer(PING as u32).unwrap(), Vec::new());
        while let Some(source) = next(&connection) {
            ping = carry_out(&connection, Request::read(ping, advertised(&source)));
            pings.push(String::from_utf8(ping[..PING - 1].to_vec()).unwrap());
            connection.send(&[0; 16]).unwrap();
            let sink = advertised(&next(&connection).unwrap());
            ping = carry_out(&connection, Request::write(ping, sink));
            connection.send(&[0; 16]).unwrap();
        }
        assert_eq!(pings.len(), PINGS);
        assert_eq!(pings_of(client), pings);
    });
}

#[rstest]
#[case::rxe(RXE_ADDRESS)]
#[case::siw(SIW_ADDRESS)]
fn pings_rping(#[case] address: &str) {
    at(address, |host| {
        let (address, start) = (SocketAddr::new(host, free_port()), Instant::now());
        let server = rping("-s", address);
        let connection = loop {
            match Connection::connect(address) {
                Err(_) if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(50)),
                outcome => break patient(outcome.unwrap()),
            }
        };
        let [source, sink] = [Access::READ, Access::WRITE]
            .map(|access| connection.pd().allocate(PING).unwrap().expose(access).unwrap());
        let pings = Vec::from_iter((0..PINGS).map(|n| format!("from Rust {n:x<0$}", PING - 11)));
        for ping in &pings {
            source.write(0, ping.as_bytes());
            for memory in [&source, &sink] {
                connection.send(&advertise(memory.remote())).unwrap();
                assert_eq!(next(&connection).unwrap().len(), 16);
            }
            let mut echo = [0; PING - 1];
            sink.read(0, &mut echo);
            assert_eq!(echo, ping.as_bytes());
        }
        connection.shutdown().unwrap();
        assert_eq!(pings_of(server), pings);
    });
}

#[rstest]
#[case::rxe(RXE_ADDRESS, "rxe0")]
#[case::siw(SIW_ADDRESS, "siw0")]
fn a_listener_rejects_accepts_and_hears_the_end(#[case] address: &str, #[case] device: &str) {
    at(address, |host| {
        let listener = listen([0; 4].into());
        let address = SocketAddr::new(host, listener.local_addr().port());
        let connect = move |data: &[u8]| Connection::connect_with(address, data, &Options::new());
        let client = thread::spawn(move || {
            assert!(connect(b"v1").unwrap_err().rejection().unwrap().starts_with(b"too old"));
            let client = patient(connect(b"v2").unwrap());
            assert!(client.private_data().starts_with(b"welcome"));
            client.send(b"ping").unwrap();
            assert_eq!(next(&client).unwrap(), b"ping");
            (0..10).for_each(|n| client.send(&[n; 3000]).unwrap());
            client.shutdown().unwrap();
            client.local_addr()
        });
        listener.next_request().unwrap().reject(b"too old").unwrap();
        let request = listener.next_request().unwrap();
        assert!(request.private_data().starts_with(b"v2"));
        assert_eq!(request.context().device().name(), device);
        let server = patient(request.accept(b"welcome").unwrap());
        server.send(&server.recv().unwrap().unwrap()).unwrap();

        assert_eq!(client.join().unwrap(), server.peer_addr());
        (0..10).for_each(|n| assert_eq!(next(&server).unwrap(), [n; 3000]));
        assert_eq!(next(&server), None);
        assert_eq!(server.send(b"late").unwrap_err().kind(), ErrorKind::BrokenPipe);
        drop(listener);
        let refusal = connect(&[]).unwrap_err();
        assert_eq!((refusal.kind(), refusal.rejection()), (ErrorKind::ConnectionRefused, None));
    });
}

/// With the manager's own pause for a missing receive, this would take half a minute.
#[test]
fn async_code_streams_to_a_slow_receiver() {
    let stream = async |host: IpAddr| {
        let options = Options::new().context(&open("rxe0")).receive_depth(2);
        let listener = AsyncListener::bind_with((host, 0), &options).await?;
        let connecting = AsyncConnection::connect_with(listener.local_addr(), &[], &options);
        let (client, (server, _)) = tokio::try_join!(connecting, listener.accept())?;
        let send = async {
            for n in 0..100 {
                client.send(&[n; 2000]).await?;
            }
            client.shutdown().await
        };
        let receive = async {
            let mut received = Vec::new();
            while let Some(message) = server.recv().await? {
                tokio::time::sleep(Duration::from_millis(1)).await;
                received.push(message.to_vec());
            }
            Ok(received)
        };
        tokio::try_join!(send, receive).map(|((), received)| received)
    };
    at(RXE_ADDRESS, |host| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let received =
            runtime.block_on(async { tokio::time::timeout(PATIENCE, stream(host)).await });
        assert!(received.unwrap().unwrap().into_iter().eq((0..100).map(|n| [n; 2000])));
    });
}

#[rstest]
#[case::rxe(RXE_ADDRESS)]
#[case::siw(SIW_ADDRESS)]
fn a_qp_has_its_path_options_and_ends_before_its_link(#[case] address: &str) {
    at(address, |host| {
        let (listener, is_roce) = (listen(host), address == RXE_ADDRESS);
        let route = cm_client::Route::resolve(listener.local_addr()).unwrap();
        let mut path = PathOptions::new().port(1).traffic_class(104).rnr_retries(1);
        if is_roce {
            path = path.partition(0xffff).gid(GidFilter::new().gid(host).kind(GidKind::RoceV2));
        }
        let new_qp = |context: &Context| {
            let (pd, cq) = (context.create_pd().unwrap(), context.create_cq(32).unwrap());
            (pd.qp_builder::<Rc>(&cq).path(path.clone()).build().unwrap(), cq)
        };
        let (mut qp, mut cq) = new_qp(route.context());
        let (link, (mut peer_link, _peer)) = thread::scope(|threads| {
            let link = threads.spawn(|| route.connect(&qp, &[]).unwrap());
            let request = listener.next_request().unwrap();
            let peer = new_qp(request.context());
            let peer_link = request.accept_qp(&peer.0, &[]).unwrap();
            (link.join().unwrap(), (peer_link, peer))
        });
        assert_eq!(peer_link.next_event().unwrap(), Event::Established);
        if is_roce {
            qp.post(Request::send(b"finds no receive")).unwrap();
            let failure = cq.wait_timeout(PATIENCE).unwrap().unwrap().failure();
            assert_eq!(failure, Some(Failure::RnrRetryExceeded));
        }
        let pool = qp.pd().pool(1, 8).unwrap();
        qp.receive(0, pool.take().unwrap()).unwrap();
        drop((qp, cq));
        assert_eq!(pool.available(), 1);
        drop(link);
        assert_eq!(peer_link.next_event().unwrap(), Event::Disconnected);
    });
}

#[test]
fn a_removed_device_is_reported_and_let_go() {
    at("198.51.100.1", |host| {
        shell(&format!(
            "ip link add spare type dummy; ip addr add {host}/24 dev spare; ip link set spare up
             rdma link add rxe1 type rxe netdev spare"
        ));
        let (listener, everywhere) = (listen(host), listen([0; 4].into()));
        let elsewhere = Options::new().context(&open("rxe0"));
        let refusal = Connection::connect_with(listener.local_addr(), &[], &elsewhere).unwrap_err();
        assert!(refusal.to_string().contains("not on rxe0"), "{refusal}");

        let address = SocketAddr::new(host, everywhere.local_addr().port());
        let client = thread::spawn(move || patient(Connection::connect(address).unwrap()));
        let request = everywhere.next_request().unwrap();
        let cq = request.context().create_cq(32).unwrap();
        let qp = request.context().create_pd().unwrap().create_qp::<Rc>(&cq).unwrap();
        let mut link = request.accept_qp(&qp, &[]).unwrap();
        assert_eq!(link.next_event().unwrap(), Event::Established);
        let client = client.join().unwrap();

        let removal = thread::spawn(|| shell("rdma link delete rxe1"));
        let error = listener.accept().unwrap_err();
        assert!(error.to_string().contains("the device has been removed"), "{error}");
        // The kernel removes one end first, and the other may hear that as a disconnection.
        assert!(matches!(link.next_event().unwrap(), Event::DeviceRemoved | Event::Disconnected));
        assert!(
            client.recv().map_or_else(|it| it.kind() != ErrorKind::TimedOut, |it| it.is_none())
        );
        drop((listener, link, qp, cq, client));
        // It returns only once every context is closed, though a listener is still there.
        removal.join().unwrap();
    });
}

/// The interface's memberships show the joining and the leaving.
#[test]
fn a_group_is_joined_sent_to_and_left() {
    let is_member = || fs::read_to_string("/proc/net/igmp").unwrap().contains("030201EF");
    at(RXE_ADDRESS, |host| {
        let context = open("rxe0");
        let (pd, mut cq) = (context.create_pd().unwrap(), context.create_cq(32).unwrap());
        let mut heard = context.create_cq(32).unwrap();
        let mut qp = pd.qp_builder::<Ud>(&cq).receive_cq(&heard).build().unwrap();
        (0..2).for_each(|id| qp.receive(id, pd.buffer(128).unwrap()).unwrap());
        let group = Group::new([239, 1, 2, 3]).source(host).timeout(PATIENCE);

        for send_only in [false, true] {
            let member = group.send_only(send_only).join(&qp).unwrap();
            assert_eq!(is_member(), !send_only);
            assert_eq!(IpAddr::from(member.gid()), IpAddr::from([239, 1, 2, 3]));
            assert_eq!((member.qkey(), member.mtu()), (0x0123_4567, qp.mtu()));
            qp.post(Request::send_to(b"hello", &member.destination(&pd).unwrap())).unwrap();
            cq.wait_timeout(PATIENCE).unwrap().unwrap().check().unwrap();
            let time = if send_only { Duration::from_millis(100) } else { PATIENCE };
            let news = heard.wait_timeout(time).unwrap().map(|done| done.into_buffer().unwrap());
            assert_eq!(news.as_deref(), (!send_only).then_some(&b"hello"[..]));
            member.check().unwrap();
            drop(member);
            assert!(!is_member());
        }
        let member = group.join_without_qp(None).unwrap();
        assert_eq!((member.context().device().name(), is_member()), ("rxe0", true));
    });
}

/// The kernel's manager takes the path that it is given, and tells the other end.
#[test]
fn the_end_that_connects_narrows_the_mtu() {
    at(RXE_ADDRESS, |host| {
        let options = Options::new().path(PathOptions::new().mtu(256).traffic_class(104));
        // Its QP would refuse any larger MTU.
        let listener = Listener::bind_with((host, 0), &options).unwrap();
        let address = listener.local_addr();
        let client = thread::spawn(move || Connection::connect_with(address, &[], &options));
        let (server, client) =
            (patient(listener.accept().unwrap().0), patient(client.join().unwrap().unwrap()));
        client.send(&[7; 3000]).unwrap();
        assert_eq!(next(&server), Some(vec![7; 3000]));
    });
}

fn descriptors_of_twenty_ends(host: IpAddr, options: &Options) -> usize {
    let count = || fs::read_dir("/proc/self/fd").unwrap().count();
    tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let listener = AsyncListener::bind_with((host, 0), options).await.unwrap();
        let (mut pairs, mut before) = (Vec::new(), 0);
        // The first connection opens what all share.
        for round in 0..=10 {
            let connecting = AsyncConnection::connect_with(listener.local_addr(), &[], options);
            pairs.push(tokio::try_join!(connecting, listener.accept()).unwrap());
            before = if round == 0 { count() } else { before };
        }
        count() - before
    })
}

#[test]
fn a_connection_has_two_descriptors_on_rxe() {
    at(RXE_ADDRESS, |host| assert_eq!(descriptors_of_twenty_ends(host, &Options::new()), 40));
}

#[test]
fn a_connection_has_two_descriptors_on_shm0() {
    let context = libibverbs_rs::shm::Fabric::private().unwrap().open().unwrap();
    assert_eq!(
        descriptors_of_twenty_ends([127, 0, 0, 1].into(), &Options::new().context(&context)),
        40
    );
}
