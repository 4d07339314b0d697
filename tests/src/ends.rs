//! The programs that connect through librdmacm: its examples, perftest with `-R`, and NetPIPE.

use std::env::consts::ARCH;
use std::fs::{self, Permissions};
use std::io::{ErrorKind, Read};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::library::Library;
use crate::pair::{Until, despite_race, free_port, meet};
use crate::perftest;
use crate::port::Port;
use crate::program::Program;
use crate::user::OrdinaryUser;

/// How a server and its client are started, and the server's address. Each tool is a method,
/// which runs both sides and checks what they report.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ends {
    server: Program,
    client: Program,
    address: &'static str,
}

impl Ends {
    /// Each side is a command to which the tool's own command line is appended, as to `env`.
    pub fn new(server: Program, client: Program, address: &'static str) -> Self {
        Self { server, client, address }
    }

    /// On the kernel's device at `address`, each side on both libraries of its choice.
    pub fn between(server: Library, client: Library, address: &'static str) -> Self {
        // Line buffering lets a program's output survive its being killed.
        let side = |library| Program::new("stdbuf").arg("-oL").on(library);
        Self::new(side(server), side(client), address)
    }

    /// On `user`'s shm0 fabric, at the loopback address.
    pub fn on_shm0(user: &OrdinaryUser) -> Self {
        let side = user.ibvrs_run("stdbuf").arg("-oL");
        Self::new(side.clone(), side, "127.0.0.1")
    }

    /// Sets each side's time limit.
    pub fn limit_seconds(self, seconds: u32) -> Self {
        let [server, client] = [self.server, self.client].map(|side| side.limit_seconds(seconds));
        Self::new(server, client, self.address)
    }

    /// `rping -V`, whose client compares what it sent with what the server read and wrote back.
    ///
    /// It destroys its channel without stopping the thread that reads it, which now and then comes back to it
    /// too late, on rdma-core too. Such a run is repeated.
    #[track_caller]
    pub fn rping(&self) {
        const PINGS: usize = 50;
        let pair = || {
            let port = free_port();
            let tool = format!("rping -V -v -C {PINGS} -a {} -p {port}", self.address);
            let (server, client) = (format!("{tool} -s"), format!("{tool} -c"));
            for report in self.run(&server, Port::Cm(port), &client, Until::BothExit) {
                assert_eq!(report.matches("ping data: rdma-ping-").count(), PINGS, "{report}");
            }
        };
        let has_finished = |report: &str| report.matches("ping data: ").count() == 2 * PINGS;
        despite_race(|report| has_finished(report) && report.contains("rdma_get_cm_event: "), pair);
    }

    /// `ucmatose` with several connections, which it moves to another event channel.
    #[track_caller]
    pub fn ucmatose(&self) {
        let port = free_port();
        let tool = format!("ucmatose -c 4 -m -p {port}");
        for report in self.run_example(&tool, Port::Cm(port), Until::BothExit) {
            assert_says(&report, &["data transfers complete", "migrating", "return status 0"]);
        }
    }

    /// `udaddy`, which resolves a UD service and sends to it.
    #[track_caller]
    pub fn udaddy(&self) {
        /// No option changes it: `-p` is the port space.
        const PORT: u16 = 7174;
        for report in self.run_example("udaddy -c 4", Port::Cm(PORT), Until::BothExit) {
            assert_says(&report, &["data transfers complete", "return status 0"]);
        }
    }

    /// `mckey`, whose receiver has two members of a group, and ends once each has every message.
    #[track_caller]
    pub fn mckey(&self) {
        let tool = format!("mckey -m 239.1.2.3 -b {} -C 20", self.address);
        let (receiver, sender) = (format!("{tool} -c 2"), format!("{tool} -s"));
        let joined = Port::Announced("joined dgid");
        for report in self.run(&receiver, joined, &sender, Until::BothExit) {
            assert_says(&report, &["data transfers complete", "return status 0"]);
        }
    }

    /// `rdma_server` and `rdma_client`, which use synchronous ids.
    #[track_caller]
    pub fn rdma_server_and_client(&self) {
        let port = free_port();
        let [server, client] =
            ["server", "client"].map(|side| format!("rdma_{side} -s {} -p {port}", self.address));
        for report in self.run(&server, Port::Cm(port), &client, Until::BothExit) {
            assert_says(&report, &[": end 0"]);
        }
    }

    /// `cmtime`, which opens all its connections at once.
    #[track_caller]
    pub fn cmtime(&self, connections: u32) {
        let port = free_port();
        let tool = format!("cmtime -c {connections} -p {port}");
        let [_, report] = self.run_example(&tool, Port::Cm(port), Until::ClientExits);
        // A connection that fails is only mentioned, and leaves the exit status at 0.
        assert!(!report.contains("error"), "{report}");
        assert_says(&report, &["\nconnect ", "\ndisconnect ", "\ndestroy "]);
    }

    /// `rstream` in the mode that `options` choose, verifying more data than its buffers hold.
    #[track_caller]
    pub fn rstream(&self, options: &str) {
        self.stream(&format!("rstream -B 65536 {options}"), 20_001, 5, 4);
    }

    /// `rstream` with one small message each way in each of `rounds`, fewer than 1,000.
    #[track_caller]
    pub fn rstream_round_trips(&self, options: &str, rounds: u32) {
        self.stream(&format!("rstream {options}"), 64, 1, rounds);
    }

    /// `riostream`, which writes straight into the peer's mapped buffer, and verifies it.
    #[track_caller]
    pub fn riostream(&self, options: &str) {
        // It reads the buffer once the last byte has come, and the kernel may copy a packet backwards. At
        // this size that byte is a packet of its own on rxe, and a write of its own from rdma-core.
        self.stream(&format!("riostream {options}"), 14_337, 1, 20);
    }

    #[track_caller]
    fn stream(&self, tool: &str, size: u32, burst: u32, rounds: u32) {
        let port = free_port();
        let tool = format!("{tool} -T verify -S {size} -C {burst} -I {rounds} -p {port}");
        for report in self.run_example(&tool, Port::Cm(port), Until::BothExit) {
            // After the size come the two counts. A side that met wrong data prints no row.
            assert_eq!(
                result_row(&report)[1..3],
                [burst, rounds].map(|n| n.to_string()),
                "{report}"
            );
        }
    }

    /// `udpong` over datagram rsockets, with every message echoed.
    #[track_caller]
    pub fn udpong(&self, options: &str) {
        let port = free_port();
        let tool = format!("udpong {options} -T echo -S 500 -C 20 -p {port}");
        let [server, client] = self.run_example(&tool, Port::Udp(port), Until::ClientExits);
        assert_says(&server, &[&format!("client login from {}", self.address)]);
        assert_eq!(result_row(&client)[..2], ["500", "40"], "{client}");
    }

    /// `rcopy`, whose copy must equal the original.
    #[track_caller]
    pub fn rcopy(&self) {
        let (port, file) = (free_port(), Transfer::new());
        let (original, copy) = (file.original(), file.copy());
        let server = format!("rcopy -p {port}");
        let client =
            format!("rcopy {} {}:{} -p {port}", original.display(), self.address, copy.display());
        let [_, report] = self.run(&server, Port::Cm(port), &client, Until::ClientExits);
        assert_says(&report, &[&format!("done\n{} bytes in ", Transfer::SIZE)]);
        file.assert_arrived();
    }

    /// NetPIPE's `NPtcp`, which knows nothing of RDMA, checks its data under Debian's
    /// `librspreload.so`.
    ///
    /// That library falls back on the kernel's TCP in silence. So this process holds the TCP port
    /// meanwhile: the server cannot have it, and a client that called it would be noticed. iWARP
    /// needs that port itself, so this does not work on siw.
    #[track_caller]
    pub fn netpipe_under_rspreload(&self) {
        let port = free_port();
        let tcp = TcpListener::bind((self.address, port)).expect("the TCP port is free");
        tcp.set_nonblocking(true).expect("a socket can be made non-blocking");

        // Through a shell, so as to keep what the launcher has preloaded.
        let preload = format!("/usr/lib/{ARCH}-linux-gnu/rsocket/librspreload.so:$LD_PRELOAD");
        let script = format!("LD_PRELOAD={preload} exec \"$@\"");
        let [server, client] = [&self.server, &self.client]
            .map(|side| side.clone().options("sh -c").arg(&script).arg("sh"));
        let tool = format!("NPtcp -i -l 1 -u 262144 -n 2 -p 0 -o /dev/null -P {port}");
        let [_, report] = Self::new(server, client, self.address).run(
            &tool,
            Port::Cm(port),
            &format!("{tool} -h {}", self.address),
            Until::BothExit,
        );

        assert_eq!(report.matches("Integrity check passed").count(), 36, "{report}");
        assert_eq!(tcp.accept().err().map(|error| error.kind()), Some(ErrorKind::WouldBlock));
    }

    /// One of perftest's tools, with its options, connected by `-R`.
    ///
    /// Its client may ask for a second connection before the server listens again, and crashes
    /// when that is rejected, on rdma-core too. Such a run is repeated.
    #[track_caller]
    pub fn perftest(&self, tool: &str, iterations: u32) {
        /// What it says of that on InfiniBand and RoCE, and on iWARP.
        const NO_LISTENER: [&str; 2] = [
            "Event: RDMA_CM_EVENT_REJECTED; error: 8.",
            "Failed to connect through RDMA CM.\nERRNO: Connection refused.",
        ];
        let pair = || {
            let port = free_port();
            let server = format!("{tool} -R {}", perftest::options(iterations, port));
            let client = format!("{server} {}", self.address);
            let [_, report] = self.run(&server, Port::Cm(port), &client, Until::BothExit);
            perftest::sizes_in(&report, iterations);
        };
        despite_race(|report| NO_LISTENER.iter().any(|sign| report.contains(sign)), pair);
    }

    /// Most of the examples serve at the address after `-b`, and call the one after `-s`.
    #[track_caller]
    fn run_example(&self, tool: &str, port: Port, until: Until) -> [String; 2] {
        let [server, client] = ["-b", "-s"].map(|flag| format!("{tool} {flag} {}", self.address));
        self.run(&server, port, &client, until)
    }

    /// Returns what the server and the client printed: standard output, then standard error.
    #[track_caller]
    fn run(&self, server: &str, port: Port, client: &str, until: Until) -> [String; 2] {
        let (server, client) =
            (self.server.clone().options(server), self.client.clone().options(client));
        <[_; 2]>::from(meet(&server, port, &client, until)).map(|side| {
            assert!(side.loaded_librdmacm(), "no librdmacm was loaded by {side}");
            side.stdout + &side.stderr
        })
    }
}

#[track_caller]
fn assert_says(report: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(report.contains(phrase), "{phrase:?} is missing from:\n{report}");
    }
}

/// The columns, from the size on, of the one row that an rsocket example prints.
#[track_caller]
fn result_row(report: &str) -> Vec<&str> {
    let row = report.lines().find_map(|line| line.strip_prefix("custom "));
    row.unwrap_or_else(|| panic!("no result in:\n{report}")).split_whitespace().collect()
}

/// A file of random bytes, and the place for its copy, both open to any user.
struct Transfer(TempDir);

impl Transfer {
    /// Several times an rsocket's buffers, and no multiple of anything.
    const SIZE: usize = 1_000_003;

    fn new() -> Self {
        let transfer = Self(TempDir::new().expect("a temporary folder"));
        let mut bytes = vec![0; Self::SIZE];
        let random = fs::File::open("/dev/urandom");
        random.and_then(|mut random| random.read_exact(&mut bytes)).expect("random bytes");
        for (path, contents, mode) in
            [(transfer.original(), &bytes[..], 0o644), (transfer.copy(), &[], 0o666)]
        {
            fs::write(&path, contents).expect("writing a temporary file");
            fs::set_permissions(path, Permissions::from_mode(mode)).expect("our own file");
        }
        fs::set_permissions(&transfer.0, Permissions::from_mode(0o711)).expect("our own folder");
        transfer
    }

    fn original(&self) -> PathBuf {
        self.0.path().join("original")
    }

    fn copy(&self) -> PathBuf {
        self.0.path().join("copy")
    }

    #[track_caller]
    fn assert_arrived(&self) {
        let [original, copy] = [self.original(), self.copy()].map(|path| fs::read(path).unwrap());
        assert!(original == copy, "the copy differs, and has {} bytes", copy.len());
    }
}
