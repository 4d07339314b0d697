//! The least provider that follows the protocol, with its state where forked peers can see it.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst, fence},
    },
    thread,
};

use ibvrs_shareable::*;
use nix::unistd::Pid;

use crate::memory::{Memory, READ_WRITE, pages};

/// Zeroed words that a fork shares.
pub fn shared_words<const N: usize>() -> &'static [AtomicUsize; N] {
    // SAFETY: the page stays mapped.
    unsafe { &*(Memory::map(0, pages(1), READ_WRITE, libc::MAP_SHARED).start as *const _) }
}

/// Counts the announced accesses.
#[derive(Clone, Copy)]
struct Announced(&'static AtomicUsize);

impl Accessors for Announced {
    fn quiesce(&self) {
        // It is odd during an access.
        let seen = self.0.load(SeqCst);
        while seen % 2 == 1 && self.0.load(SeqCst) == seen {
            thread::yield_now();
        }
    }
}

#[derive(Clone, Copy)]
pub struct Key(&'static [AtomicUsize; 4]);

impl Observer for Key {
    fn update(&self, Extent { shared, lost }: &Extent) {
        let lost = match self.extent().lost {
            before if before.is_empty() => lost.clone(),
            before => before.start.min(lost.start)..before.end.max(lost.end),
        };
        // In this order an empty range grows without passing through a wider one.
        for (word, value) in self.0.iter().zip([shared.start, shared.end, lost.start, lost.end]) {
            word.store(value, SeqCst);
        }
    }
}

impl Key {
    pub fn new() -> Self {
        Self(shared_words())
    }

    pub fn extent(self) -> Extent {
        let [lost_end, lost_start, end, start] = [3, 2, 1, 0].map(|at| self.0[at].load(SeqCst));
        Extent { shared: start..end, lost: lost_start..lost_end }
    }
}

pub struct Device {
    pub membership: Membership,
    announced: Announced,
    owner: Pid,
}

impl Device {
    pub fn open() -> Self {
        Self::with(&shared_words::<1>()[0])
    }

    pub fn with(announced: &'static AtomicUsize) -> Self {
        let announced = Announced(announced);
        Self { membership: join(Arc::new(announced)).unwrap(), announced, owner: Pid::this() }
    }

    /// There may be one peer at work at a time.
    pub fn peer(&self) -> Peer {
        Peer::new(self.membership.locator(), self.owner, self.announced.0)
    }

    /// How many pages the file holds, beside that of the notices.
    pub fn pages_in_file(&self) -> usize {
        let Locator([thread, number, ..]) = self.membership.locator();
        assert!(self.peer().view.notices().is_quiet());
        let blocks = fs::metadata(format!("/proc/{thread}/fd/{number}")).unwrap().blocks();
        blocks as usize * 512 / pages(1) - 1
    }
}

/// As a registration does.
pub fn pin(
    start: usize,
    length: usize,
    writable: bool,
    observer: Box<dyn Observer>,
) -> ibvrs_core::Result<Pin> {
    ibvrs_shareable::populate(start, length, writable)?;
    Pin::new(start, length, observer)
}

pub struct Region {
    pub pin: Pin,
    pub key: Key,
}

impl Memory {
    pub fn register(self) -> Region {
        let key = Key::new();
        Region { pin: pin(self.start, self.length, true, Box::new(key)).unwrap(), key }
    }

    /// Registers whole pages, all of which must be shared.
    #[track_caller]
    pub fn share(self) -> Region {
        let region = self.register();
        assert_eq!(region.share(), Sharing::Finished);
        assert_eq!(region.extent().shared, self.range());
        region
    }
}

impl Region {
    pub fn extent(&self) -> Extent {
        catch_up();
        self.key.extent()
    }

    /// Shares what can be.
    pub fn share(&self) -> Sharing {
        std::iter::repeat_with(|| self.pin.share()).find(|&step| step != Sharing::Done).unwrap()
    }
}

pub struct Peer {
    pub view: View,
    owner: Pid,
    announced: &'static AtomicUsize,
}

impl Peer {
    pub fn new(locator: Locator, owner: Pid, announced: &'static AtomicUsize) -> Self {
        Self { view: View::open(locator).unwrap(), owner, announced }
    }

    /// Writes `byte` all over the memory, and says whether none of it was refused.
    pub fn fills(&self, key: Key, memory: Memory, byte: u8) -> bool {
        let bytes = vec![byte; pages(1)];
        let starts = memory.range().step_by(pages(1));
        starts
            .map(|at| self.writes(key, at, &bytes[..pages(1).min(memory.range().end - at)]))
            .fold(true, |all, one| all & one)
    }

    /// Writes within one page.
    pub fn writes(&self, key: Key, address: usize, bytes: &[u8]) -> bool {
        loop {
            self.announced.fetch_add(1, SeqCst);
            fence(SeqCst);
            let outcome = self.try_write(key, address, bytes);
            self.announced.fetch_add(1, SeqCst);
            match outcome {
                Some(written) => return written,
                None => thread::yield_now(),
            }
        }
    }

    fn try_write(&self, key: Key, address: usize, bytes: &[u8]) -> Option<bool> {
        let (notices, range) = (self.view.notices(), address..address + bytes.len());
        let notice = match notices.is_quiet() {
            true => Notice::Clear,
            false => notices.check(range, || is_stopped(self.owner)),
        };
        let Extent { shared, lost } = key.extent();
        if shared.contains(&address) {
            let (window, start) = self.view.window(address).unwrap();
            // SAFETY: a page lies within one window.
            unsafe { start.add(address - window.start).copy_from(bytes.as_ptr(), bytes.len()) };
            return Some(true);
        }
        match notice {
            Notice::Wait => None,
            Notice::Clear if !lost.contains(&address) => {
                let vector = |start| libc::iovec { iov_base: start as _, iov_len: bytes.len() };
                let (ours, theirs) = (vector(bytes.as_ptr() as usize), vector(address));
                // SAFETY: it writes only to a test's own registered memory.
                let done = unsafe {
                    libc::process_vm_writev(self.owner.as_raw(), &ours, 1, &theirs, 1, 0)
                };
                Some(done == bytes.len() as isize)
            }
            _ => Some(false),
        }
    }
}

/// Whether the main thread is. It does not allocate.
pub fn is_stopped(process: Pid) -> bool {
    use std::io::{Read, Write};

    let (mut path, mut text) = ([0; 32], [0; 64]);
    write!(&mut path[..], "/proc/{process}/stat").unwrap();
    let path = std::ffi::CStr::from_bytes_until_nul(&path).unwrap().to_str().unwrap();
    fs::File::open(path).unwrap().read_exact(&mut text).unwrap();
    text.windows(3).any(|state| state == b") T")
}
