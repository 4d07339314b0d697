//! An RDMA write and read between two processes on shm0.
//!
//! The child reaches into its parent. Yama would let a parent into its child, which says nothing
//! of the unrelated processes that real peers are. And if seccomp kills for the attempt, it is the
//! child that dies.

use std::env;
use std::io::{self, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use libibverbs_rs::shm::Fabric;
use libibverbs_rs::{Access, CompletionQueue, Context, Endpoint, QueuePair, Rc, Remote, Request};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::getppid;
use wait_timeout::ChildExt;

/// Less than a page, so that it is never shared, and is reached as private memory is.
const MESSAGE: &[u8] = b"written by one process into the memory of another";
/// Many times what the child needs, even on a busy machine.
const TIME_LIMIT: Duration = Duration::from_secs(20);

/// Starts a child that [initiates](initiate), and is its target. If the data arrives although
/// `process_vm_readv` is refused, this returns the refusal.
pub fn serve(context: &Context) -> Result<Option<String>> {
    let (mut socket, theirs) = UnixStream::pair()?;
    socket.set_read_timeout(Some(TIME_LIMIT))?;
    let (qp, _cq) = create_queues(context)?;
    let memory = qp.pd().register(vec![0; MESSAGE.len()]).map_err(io::Error::from)?;
    let memory = memory.expose(Access::READ | Access::WRITE).map_err(io::Error::from)?;

    // The first needs /proc, whose absence is among the things to be found out.
    let program = env::current_exe().ok().or_else(|| Some(env::args_os().next()?.into()));
    let mut child = Command::new(program.context("this program has no name")?)
        .arg("doctor-child")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start a process")?;
    let introduced =
        connect(&qp, &mut socket).and_then(|()| Ok(socket.write_all(&memory.remote().to_bytes())?));
    drop(socket);
    if child.wait_timeout(TIME_LIMIT)?.is_none() {
        child.kill()?;
    }

    // A child that has failed knows best why.
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.trim_start_matches("ibvrs: ").trim();
    ensure!(output.status.success(), "{complaint} ({})", output.status);
    introduced?;
    let mut arrived = [0; MESSAGE.len()];
    memory.read(0, &mut arrived);
    ensure!(arrived == MESSAGE, "the write completed, but its data did not arrive");
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The child of [`serve`], whose socket is its standard input. It prints what that returns.
pub fn initiate(out: &mut impl Write) -> Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut qp, mut cq) = create_queues(&Fabric::attach()?.open()?)?;
    connect(&qp, &mut socket)?;
    let remote = Remote::from_bytes(receive(&mut socket)?);

    let mut buffer = qp.pd().buffer(MESSAGE.len() as u32)?;
    buffer.assign(MESSAGE);
    qp.post(Request::write(buffer, remote)).map_err(io::Error::from)?;
    let mut buffer = cq.wait()?.into_buffer()?;
    buffer.fill(0);
    qp.post(Request::read(buffer, remote)).map_err(io::Error::from)?;
    ensure!(cq.wait()?.into_buffer()?[..] == *MESSAGE, "the read brought the wrong data");

    // The library tries this first, and does not say when it has had to fall back.
    let theirs = RemoteIoVec { base: remote.address().try_into()?, len: 1 };
    let refusal = process_vm_readv(getppid(), &mut [IoSliceMut::new(&mut [0])], &[theirs]).err();
    Ok(serde_json::to_writer(out, &refusal.map(|errno| format!("{errno:?}")))?)
}

fn create_queues(context: &Context) -> Result<(QueuePair<Rc>, CompletionQueue)> {
    let cq = context.create_cq(64)?;
    Ok((context.create_pd()?.create_qp(&cq)?, cq))
}

fn connect(qp: &QueuePair<Rc>, socket: &mut UnixStream) -> Result<()> {
    socket.write_all(&qp.endpoint().to_bytes())?;
    Ok(qp.connect(&Endpoint::from_bytes(receive(socket)?)?)?)
}

fn receive<const N: usize>(socket: &mut UnixStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).context("the other process does not answer")?;
    Ok(bytes)
}
