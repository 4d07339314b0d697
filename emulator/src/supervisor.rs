//! The helper's loop: it answers commands, and looks for doorbells in between.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{FileTypeExt, MetadataExt},
    },
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use ibvrs_core::Errno;
use nix::{
    poll::{PollFd, PollFlags, ppoll},
    unistd::dup2_stderr,
};

use crate::{
    cm::Manager,
    process::{Memory, Thread},
    sandbox::{self, Listener, NODE, Notification, SystemCall},
    uverbs::{Adapter, Call, Context, Device},
};

/// A doorbell is a plain store, which cannot be caught but only looked for. The pause between two looks
/// is this fraction of the time since anything happened, within these bounds.
const PAUSE_DIVISOR: u32 = 16;
const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A sweep that finds nothing to do and is shorter than this is never put off.
const CHEAP_SWEEP: Duration = Duration::from_millis(1);
/// With no more contexts than this, one that has been closed is gone before the next command.
const FEW_CONTEXTS: usize = 8;

struct Supervisor<A: Adapter> {
    device: Device<A>,
    manager: Manager,
    /// By the device and inode of their files.
    contexts: HashMap<(u64, u64), Rc<Context>>,
    opened: u32,
    memories: HashMap<Thread, Weak<Memory>>,
    last_activity: Instant,
    /// With many QPs, sweeps that find nothing may take only a part of the time.
    next_sweep: Instant,
    /// So may the search for closed contexts, which costs a system call for each.
    next_search: Instant,
}

pub fn run<A: Adapter>(adapter: A, listener: &Listener, mut program: Option<OwnedFd>) {
    sandbox::ask_for_prompt_wakeups();
    let mut supervisor = Supervisor {
        manager: Manager::new(&adapter.identity()),
        device: Device::new(adapter),
        contexts: HashMap::new(),
        opened: 0,
        memories: HashMap::new(),
        last_activity: Instant::now(),
        next_sweep: Instant::now(),
        next_search: Instant::now(),
    };
    loop {
        let files = [listener.as_fd()].into_iter().chain(program.as_ref().map(AsFd::as_fd));
        let mut waits = Vec::from_iter(files.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let own = waits.len();
        waits.extend(supervisor.manager.files().map(|fd| PollFd::new(fd, PollFlags::empty())));
        let _ = ppoll(&mut waits, supervisor.pause().map(Into::into), None);
        let happened = |wait: &PollFd<'_>| wait.revents().filter(|it| !it.is_empty());
        let [calls, ending] = [0, 1].map(|at| waits[..own].get(at).and_then(happened));
        if waits[own..].iter().any(|wait| happened(wait).is_some()) {
            supervisor.manager.sweep();
        }
        match calls {
            Some(events) if events.contains(PollFlags::POLLIN) => supervisor.serve(listener),
            Some(_) => return,
            None => {}
        }
        supervisor.sweep();
        // A daemon that the program has left behind must not keep its caller reading our standard error.
        if ending.is_some() {
            program = None;
            let _ = File::create("/dev/null").map(dup2_stderr);
        }
    }
}

impl<A: Adapter> Supervisor<A> {
    /// There is no need to look while no QP could have work.
    fn pause(&self) -> Option<Duration> {
        let pause = self.last_activity.elapsed() / PAUSE_DIVISOR;
        self.device.may_have_work().then(|| pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }

    fn sweep(&mut self) {
        let start = Instant::now();
        if start < self.next_sweep {
            return;
        }
        if self.contexts.len() <= FEW_CONTEXTS || start >= self.next_search {
            self.contexts.retain(|_, context| context.is_open());
            self.next_search = Instant::now() + 16 * start.elapsed();
        }
        if A::work(&self.device) {
            // A request may have failed a QP that had had its turn, and that one has work to flush.
            A::work(&self.device);
            self.last_activity = Instant::now();
        } else if self.device.qps.len() > 256 && start.elapsed() > CHEAP_SWEEP {
            self.next_sweep = Instant::now() + 2 * start.elapsed();
        }
    }

    fn serve(&mut self, listener: &Listener) {
        let Some(notification) = listener.receive() else { return };
        let result = self.outcome(&notification);
        notification.answer(result);
    }

    /// There is none for a call that the kernel is to make.
    fn outcome(&mut self, notification: &Notification<'_>) -> Option<Result<u64, Errno>> {
        let file = notification.thread.descriptor(notification.fd)?;
        let known = self.contexts.get(&(file.dev(), file.ino())).cloned();
        if let SystemCall::Mmap { offset, length } = notification.call {
            return known?.check_mmap(offset, length).err().map(Err);
        }
        let is_node = file.file_type().is_char_device()
            && fs::metadata(NODE).is_ok_and(|node| node.rdev() == file.rdev());
        let channel = self.manager.find(&file);
        // The preloaded library marks the connection manager's node in this way.
        if channel.is_some() || is_node && notification.thread.appends(notification.fd) {
            return self.manage(notification, channel).transpose();
        }
        let is_command = !matches!(notification.call, SystemCall::Status { .. });
        (is_command && (known.is_some() || is_node)).then(|| self.command(notification, known))
    }

    /// A library checks that what it has opened is a character device, and the program may then poll it at
    /// once. So that check is when the node gives way to a channel.
    fn manage(
        &mut self,
        notification: &Notification<'_>,
        known: Option<u64>,
    ) -> Result<Option<u64>, Errno> {
        let memory = self.memory_of(notification)?;
        let channel = known.map_or_else(|| self.manager.open(notification), Ok)?;
        match notification.call {
            SystemCall::Write { address, length } => {
                // What was posted before a disconnection arrives before it.
                self.sweep();
                self.manager
                    .write(notification, (channel, &memory), (address, length))
                    .map(|()| Some(length))
            }
            SystemCall::Status { address, is_extended } => {
                let node = File::open(NODE).map_err(|_| Errno::EIO)?;
                let bytes = sandbox::status(node.as_fd(), is_extended)?;
                memory.write(address, &bytes).then_some(Some(0)).ok_or(Errno::EFAULT)
            }
            _ => Ok(None),
        }
    }

    fn command(
        &mut self,
        notification: &Notification<'_>,
        known: Option<Rc<Context>>,
    ) -> Result<u64, Errno> {
        let memory = self.memory_of(notification)?;
        let context = known.map_or_else(|| self.open(notification, &memory), Ok)?;
        // An adapter would long since have obeyed the earlier doorbells, and the program may look for
        // this command's completions as soon as it returns.
        self.sweep();
        let mut call = Call::new(notification, &context, memory);
        let result = match notification.call {
            SystemCall::Ioctl { address } => self.device.ioctl(&mut call, address).map(|()| 0),
            SystemCall::Write { address, length } => {
                self.device.write(&mut call, address, length).map(|()| length)
            }
            _ => unreachable!("it is no command"),
        };
        match result {
            Ok(_) => trace!(" = 0\n"),
            Err(errno) => trace!(" = {errno:?}\n"),
        }
        self.sweep();
        self.last_activity = Instant::now();
        result
    }

    fn memory_of(&mut self, notification: &Notification<'_>) -> Result<Rc<Memory>, Errno> {
        let thread = notification.thread;
        let known = self.memories.get(&thread).and_then(Weak::upgrade);
        if let Some(memory) = known.filter(|memory| !memory.is_gone()) {
            return Ok(memory);
        }
        let memory = Rc::new(thread.memory().map_err(|error| {
            violation!("the memory of process {} cannot be reached: {error}", thread.0);
            Errno::EACCES
        })?);
        notification.is_waiting().then_some(()).ok_or(Errno::ESRCH)?;
        self.memories.retain(|_, memory| memory.strong_count() != 0);
        self.memories.insert(thread, Rc::downgrade(&memory));
        Ok(memory)
    }

    fn open(
        &mut self,
        notification: &Notification<'_>,
        memory: &Rc<Memory>,
    ) -> Result<Rc<Context>, Errno> {
        self.opened += 1;
        let (identity, context) = Context::open(self.opened, notification, memory.clone())
            .map_err(|error| {
                violation!("{}", error.cause());
                error.errno()
            })?;
        Ok(self.contexts.entry(identity).insert_entry(Rc::new(context)).get().clone())
    }
}
