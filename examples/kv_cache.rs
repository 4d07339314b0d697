//! A key-value cache on tokio, for thousands of clients.
//!
//! All the connections of a process share one SRQ and one CQ. A small value travels in a message. For a large
//! one the message only says where it is, and the other end reads it by RDMA: the server keeps each in shared
//! memory that any number of clients can be reading while it is replaced.
//!
//!     kv_cache                        a server and some clients, in one process
//!     kv_cache serve ADDRESS
//!     kv_cache use ADDRESS CLIENTS    puts, gets and checks values until a line is typed
//!
//! It runs on the first adapter, or on shm0 if there is none.

#![forbid(unsafe_code)]

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use cm_client::{AsyncLink, AsyncListener, AsyncRoute, ConnectRequest, Event, Options};
use libibverbs_rs::{
    Access, AsyncQueuePair, Context, Discovery, Dispatcher, GidFilter, GidKind, Pool,
    ProtectionDomain, QpBuilder, QueuePair, Rc, Remote, Request, SharedReceiveQueue, SharedRegion,
};
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

/// A message is a [`Kind`], a key, and at most this much more.
const SMALL: usize = 1024;
const MESSAGE: u32 = 1 + 8 + SMALL as u32;
const LARGEST: u64 = 64 << 20;
const RECEIVES: u32 = 256;
const MOST_PEERS: u32 = 4096;
/// How long a peer may take over one step, before it is cut off.
const PATIENCE: Duration = Duration::from_secs(30);
const KEYS: u64 = 64;

/// Tells each client that its next round is its last.
static ENOUGH: AtomicBool = AtomicBool::new(false);

/// A client sends `Get` or a value, and has one answer to each: a value, or else `Nothing`.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Get,
    Nothing,
    /// The value follows.
    Small,
    /// Its [`Remote`] follows, which is good until the sender's next message.
    Large,
}

#[derive(Clone)]
enum Value {
    Small(Arc<[u8]>),
    Large(SharedRegion),
}

impl Value {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Large(region) => region,
        }
    }
}

/// A QP's number, and the tag of its connection. The tag tells it from an earlier QP with that number.
type Address = (u32, u32);

/// What all the connections of a process share.
struct Node {
    pd: ProtectionDomain,
    dispatcher: Dispatcher,
    builder: QpBuilder<Rc>,
    /// For messages on their way out. Each connection has at most one.
    pool: Pool,
    mailboxes: Mutex<HashMap<Address, mpsc::Sender<Vec<u8>>>>,
}

impl Node {
    fn start(context: &Context) -> Result<Arc<Self>> {
        let pd = context.create_pd()?;
        let dispatcher = Dispatcher::spawn(context.create_cq(RECEIVES + MOST_PEERS)?)?;
        let (mut srq, buffers) = (pd.create_srq(RECEIVES)?, pd.pool(RECEIVES as usize, MESSAGE)?);
        while let Some(buffer) = buffers.take() {
            srq.receive(0, buffer)?;
        }
        let builder = dispatcher.qp_builder(&pd).srq(&srq).send_depth(1);
        let pool = pd.pool(MOST_PEERS as usize, MESSAGE)?;
        let node = Arc::new(Self { pd, dispatcher, builder, pool, mailboxes: Mutex::default() });
        let sorter = node.clone();
        tokio::spawn(async move {
            let Err(error) = sorter.sort_messages(srq).await;
            eprintln!("no more messages can arrive: {error}");
            std::process::exit(1);
        });
        Ok(node)
    }

    /// Each buffer goes back to the SRQ at once, so that no connection can hold up the others.
    async fn sort_messages(
        &self,
        mut srq: SharedReceiveQueue<Rc>,
    ) -> Result<std::convert::Infallible> {
        loop {
            let mut received = self.dispatcher.next().await?;
            let buffer = received.take_buffer().context("only receives have no future")?;
            if let Some(tag) = received.immediate() {
                let (mut mailboxes, address) =
                    (self.mailboxes.lock().unwrap(), (received.qp_number(), tag));
                // A peer that sends out of turn finds its mailbox full, and is cut off.
                if mailboxes.get(&address).is_some_and(|it| it.try_send(buffer.to_vec()).is_err()) {
                    mailboxes.remove(&address);
                }
            }
            srq.receive(0, buffer)?;
        }
    }
}

/// Where a connection's messages arrive.
struct Mailbox {
    node: Arc<Node>,
    address: Address,
    messages: mpsc::Receiver<Vec<u8>>,
}

impl Mailbox {
    fn new(node: &Arc<Node>, qp: &QueuePair<Rc>, tag: u32) -> Self {
        let (address, (sender, messages)) = ((qp.number(), tag), mpsc::channel(1));
        node.mailboxes.lock().unwrap().insert(address, sender);
        Self { node: node.clone(), address, messages }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.node.mailboxes.lock().unwrap().remove(&self.address);
    }
}

/// Either end of a connection.
struct Peer {
    qp: AsyncQueuePair<Rc>,
    mailbox: Mailbox,
    /// What the peer may be reading.
    lent: Option<Value>,
}

impl Peer {
    fn new(qp: QueuePair<Rc>, mailbox: Mailbox) -> Result<Self> {
        Ok(Self { qp: mailbox.node.dispatcher.adopt(qp)?, mailbox, lent: None })
    }

    /// Sends a value, or else a message of the kind `otherwise`.
    async fn send(&mut self, key: u64, value: Option<Value>, otherwise: Kind) -> Result<()> {
        let remote;
        let (kind, rest): (_, &[u8]) = match &value {
            None => (otherwise, &[]),
            Some(Value::Small(bytes)) => (Kind::Small, bytes),
            Some(Value::Large(region)) => {
                remote = region.remote().context("peers can read a large value")?.to_bytes();
                (Kind::Large, &remote)
            }
        };
        let mut message = self.mailbox.node.pool.take().context("a buffer for each peer")?;
        message.assign(&[&[kind as u8][..], &key.to_le_bytes(), rest].concat());
        self.lent = value;
        let request = Request::send(message).immediate(self.mailbox.address.1);
        timeout(PATIENCE, self.qp.post(request)).await?.map(drop).context("sending")
    }

    /// The next message's kind and key, and any value that it has or points to.
    async fn receive(&mut self) -> Result<(Kind, u64, Option<Value>)> {
        let message = self.mailbox.messages.recv().await.context("a message came out of turn")?;
        self.lent = None;
        let ([kind, key @ ..], rest) =
            message.split_first_chunk::<9>().context("a short message")?;
        let kinds = [Kind::Get, Kind::Nothing, Kind::Small, Kind::Large];
        let kind = *kinds.get(usize::from(*kind)).context("an unknown kind of message")?;
        let value = match kind {
            Kind::Get | Kind::Nothing => None,
            Kind::Small => Some(Value::Small(rest.into())),
            Kind::Large => Some(self.read(Remote::from_bytes(rest.try_into()?)).await?),
        };
        Ok((kind, u64::from_le_bytes(*key), value))
    }

    async fn read(&self, theirs: Remote) -> Result<Value> {
        ensure!(theirs.len() <= LARGEST, "a value has {} bytes", theirs.len());
        let pd = &self.mailbox.node.pd;
        let request = Request::read(pd.buffer(theirs.len() as u32)?, theirs);
        let ours = timeout(PATIENCE, self.qp.post(request)).await??.into_buffer()?;
        Ok(Value::Large(pd.register_shared(ours, Access::READ)?))
    }
}

type Store = Mutex<HashMap<u64, Value>>;

async fn serve(node: Arc<Node>, listener: AsyncListener) -> Result<()> {
    let store = Arc::<Store>::default();
    loop {
        let (request, node, store) = (listener.next_request().await?, node.clone(), store.clone());
        tokio::spawn(async move {
            let client = request.peer_addr();
            if let Err(error) = attend(&node, &store, request).await {
                eprintln!("{client} is cut off: {error:#}");
            }
        });
    }
}

/// Serves one client until it leaves. Whatever it has under way is then simply dropped.
async fn attend(node: &Arc<Node>, store: &Store, request: ConnectRequest) -> Result<()> {
    let tag = u32::from_le_bytes(*request.private_data().first_chunk().context("no tag")?);
    let qp = node.builder.build()?;
    let mailbox = Mailbox::new(node, &qp, tag);
    let mut link = AsyncLink::new(request.accept_qp(&qp, &[])?)?;
    let mut client = Peer::new(qp, mailbox)?;
    if timeout(PATIENCE, link.next_event()).await?? != Event::Established {
        return Ok(());
    }
    let answering = async {
        loop {
            let (kind, key, value) = client.receive().await?;
            let answer = match value {
                Some(value) => store.lock().unwrap().insert(key, value).and(None),
                None if kind == Kind::Get => store.lock().unwrap().get(&key).cloned(),
                None => bail!("an answer in place of a request"),
            };
            client.send(key, answer, Kind::Nothing).await?;
        }
    };
    tokio::select! {
        biased;
        ended = link.ended() => Ok(ended?),
        failed = answering => failed,
    }
}

/// The value that a seed makes for a key. Every fourth key has a large one.
fn value_of(key: u64, seed: u64) -> Vec<u8> {
    let mut value =
        vec![0; if key.is_multiple_of(4) { 20_000 + 1001 * key } else { 8 + 16 * key } as usize];
    fastrand::Rng::with_seed(seed ^ key.rotate_left(32)).fill(&mut value);
    value[..8].copy_from_slice(&seed.to_le_bytes());
    value
}

/// Puts a value and gets one in each round, and returns how many those were. All clients have the same keys.
async fn exercise(node: &Node, server: &mut Peer) -> Result<u64> {
    let (mut rounds, mut is_last) = (0, false);
    while !is_last {
        (rounds, is_last) = (rounds + 1, ENOUGH.load(Relaxed));
        let key = fastrand::u64(..KEYS);
        let value = match value_of(key, fastrand::u64(..)) {
            bytes if bytes.len() <= SMALL => Value::Small(bytes.into()),
            bytes => Value::Large(node.pd.register_shared(bytes, Access::READ)?),
        };
        server.send(key, Some(value), Kind::Get).await?;
        ensure!(
            matches!(timeout(PATIENCE, server.receive()).await??, (Kind::Nothing, it, _) if it == key)
        );

        server.send(key, None, Kind::Get).await?;
        let value = timeout(PATIENCE, server.receive()).await??.2.context("a value is lost")?;
        let seed = u64::from_le_bytes(*value.bytes().first_chunk().context("a short value")?);
        ensure!(value.bytes() == value_of(key, seed), "the value of {key} is damaged");
    }
    Ok(rounds)
}

async fn connect(node: Arc<Node>, server: SocketAddr) -> Result<(Peer, AsyncLink)> {
    let route = AsyncRoute::resolve_with(server, &Options::new().pd(&node.pd)).await?;
    let (qp, tag) = (node.builder.build()?, fastrand::u32(..));
    let mailbox = Mailbox::new(&node, &qp, tag);
    let link = route.connect(&qp, &tag.to_le_bytes()).await?;
    Ok((Peer::new(qp, mailbox)?, link))
}

/// The clients go on until `wait` has returned.
async fn run_clients(
    context: &Context,
    server: SocketAddr,
    clients: u32,
    wait: fn(),
) -> Result<()> {
    let (node, mut tasks) = (Node::start(context)?, JoinSet::new());
    let connecting = JoinSet::from_iter((0..clients).map(|_| connect(node.clone(), server)));
    let connections = connecting.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    println!("{clients} clients have connected");
    for (mut server, mut link) in connections {
        let node = node.clone();
        tasks.spawn(async move {
            tokio::select! {
                done = exercise(&node, &mut server) => done,
                _ = link.ended() => bail!("the server has gone"),
            }
        });
    }
    std::thread::spawn(move || {
        wait();
        ENOUGH.store(true, Relaxed);
    });
    let values = tasks.join_all().await.into_iter().sum::<Result<u64>>()?;
    println!("{values} values came back whole over {}", context.device().name());
    Ok(())
}

async fn listen(context: &Context, address: SocketAddr) -> Result<AsyncListener> {
    let listener = AsyncListener::bind_with(address, &Options::new().context(context)).await?;
    println!("listening on {}", listener.local_addr());
    Ok(listener)
}

/// On RoCE, that is in a GID.
fn own_address(context: &Context) -> Result<IpAddr> {
    let port = context.active_port()?.context("no port is active")?;
    let entry = port.routable_gid(&GidFilter::new().kind(GidKind::RoceV2));
    Ok(entry.map_or(Ipv4Addr::LOCALHOST.into(), |entry| entry.gid().into()))
}

#[tokio::main]
async fn main() -> Result<()> {
    let context = Discovery::new().shm(true).open()?;
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["serve", address] => {
            serve(Node::start(&context)?, listen(&context, address.parse()?).await?).await
        }
        ["use", address, clients] => {
            let wait = || drop(std::io::stdin().lines().next());
            run_clients(&context, address.parse()?, clients.parse()?, wait).await
        }
        [] => {
            let listener = listen(&context, (own_address(&context)?, 0).into()).await?;
            let wait = || std::thread::sleep(Duration::from_millis(300));
            let clients = run_clients(&context, listener.local_addr(), 8, wait);
            tokio::select! {
                failed = serve(Node::start(&context)?, listener) => failed,
                done = clients => done,
            }
        }
        _ => bail!("usage: kv_cache [serve ADDRESS | use ADDRESS CLIENTS]"),
    }
}
