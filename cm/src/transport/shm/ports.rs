//! Who has which port: a folder for each port that is in use in a namespace, with an entry for each [`Binding`].
//!
//! So a binding costs no descriptor, and no step looks at any other port. Nothing is locked, so a
//! stopped process holds nobody up.
//!
//! - The first binding renames a folder into place with its entry inside. That fails if the port's
//!   folder has any entry.
//! - A later one adds its entry, and then lists the others. Of two that conflict, at least one sees the
//!   other, takes its entry back, and starts again.
//! - An entry counts while its process lives. Whoever finds that it does not, removes it.

use std::{
    cell::Cell,
    fs,
    io::{self, ErrorKind},
    ops::RangeInclusive,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ibvrs_abi::rdmacm::*;
use ibvrs_core::{Doing, Errno, Error, Keeper, Result};

use super::{
    binding::{Binding, Mode, Scope},
    folder::{Folder, make_folder, sample},
};
use crate::{Address, transport::Handle};

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
/// How many ephemeral ports are tried at random, before all are searched for one that the dead have left.
const GUESSES: usize = 64;
/// The longest pause of two ids that got in each other's way, in microseconds.
const BACKOFF: u64 = 200;
pub const SPACES: [rdma_port_space; 4] = [RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IPOIB, RDMA_PS_IB];

/// A port that an id has, until this is given to [`Ports::release`].
pub struct BoundPort {
    folder: PathBuf,
    binding: Binding,
    /// A listener has a second entry, so that there is no moment at which it has none.
    listener: Option<Binding>,
}

/// Who takes the requests to an address.
pub enum ListenerLookup {
    Listener(Binding),
    /// Some id listens on the port, at other addresses.
    Elsewhere,
    Nobody,
}

/// This process's way to the fabric's ports.
pub struct Ports {
    folder: Folder,
    /// Those of the process's host.
    host: u64,
    namespace: u64,
    keeper: Arc<Keeper>,
    random: fastrand::Rng,
}

impl Ports {
    pub fn new(folder: Folder, (host, namespace): (u64, u64), keeper: Arc<Keeper>) -> Self {
        let ports = Self {
            random: fastrand::Rng::with_seed(folder.own.0),
            folder,
            host,
            namespace,
            keeper,
        };
        ports.keeper.run(|| {
            for name in sample(&ports.folder.ports) {
                let _ = ports.live_binding(&ports.folder.ports.join(name), |_| true);
            }
        });
        ports
    }

    fn folder_of(&self, space: rdma_port_space, port: u16) -> PathBuf {
        self.folder_in(self.namespace, space, port)
    }

    fn folder_in(&self, namespace: u64, space: rdma_port_space, port: u16) -> PathBuf {
        self.folder.ports.join(format!("{namespace}-{:x}-{port}", space.0))
    }

    /// Takes `address` for an id. For port 0 it finds a port that nobody has on any address.
    pub fn bind(
        &mut self,
        (id, pinned): (Handle, u16),
        space: rdma_port_space,
        address: Address,
        family_only: bool,
        share: bool,
    ) -> Result<(Address, BoundPort)> {
        let mode = if share { Mode::Shared } else { Mode::Exclusive };
        let scope = Scope::of(&address, family_only);
        let binding =
            Binding { process: self.folder.own, id, host: self.host, pinned, mode, scope };
        let draft = Draft::new(&self.folder, &binding)?;
        let port = match address.port() {
            0 => self.take_ephemeral(space, draft)?,
            port => {
                let folder = self.folder_of(space, port);
                while !draft.publish(&folder)? && !self.join(&folder, &binding, &address)? {}
                port
            }
        };
        let folder = self.folder_of(space, port);
        Ok((address.with_port(port), BoundPort { folder, binding, listener: None }))
    }

    fn take_ephemeral(&mut self, space: rdma_port_space, draft: Draft) -> Result<u16> {
        for _ in 0..GUESSES {
            let port = self.random.u16(EPHEMERAL);
            if draft.publish(&self.folder_of(space, port))? {
                return Ok(port);
            }
        }
        let start = self.random.usize(..EPHEMERAL.len());
        for port in EPHEMERAL.cycle().skip(start).take(EPHEMERAL.len()) {
            let folder = self.folder_of(space, port);
            if self.live_binding(&folder, |_| true)?.is_none() && draft.publish(&folder)? {
                return Ok(port);
            }
        }
        Err(Error::new(Errno::EADDRNOTAVAIL, format!("all of the ports {EPHEMERAL:?} are in use")))
    }

    /// Adds an entry beside others. Returns `false` if the caller is to try again.
    fn join(&mut self, folder: &Path, binding: &Binding, address: &Address) -> Result<bool> {
        let conflicts = |other: &Binding| binding.conflicts_with(other);
        if let Some(other) = self.live_binding(folder, conflicts)? {
            // The kernel tells a conflict that involves a wildcard or loopback from one over an address.
            let wide = binding.scope.is_wildcard() || other.scope.is_wildcard();
            let errno = match wide || address.host().is_loopback() {
                true => Errno::EADDRNOTAVAIL,
                false => Errno::EADDRINUSE,
            };
            return Err(Error::new(errno, format!("another id has the port of {address}")));
        }
        match add_entry(folder, binding) {
            // The last of the others has gone, and the folder with it.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            added => added.doing("record a port")?,
        }
        let rival = self.live_binding(folder, conflicts);
        if matches!(rival, Ok(None)) {
            return Ok(true);
        }
        remove_entry(folder, binding);
        std::thread::sleep(Duration::from_micros(self.random.u64(..BACKOFF)));
        rival.map(|_| false)
    }

    /// Has requests find the id. A port that could be shared is now the id's alone.
    ///
    /// `family_only` may have changed since it was bound.
    pub fn listen(
        &mut self,
        port: &mut BoundPort,
        address: &Address,
        family_only: bool,
    ) -> Result<()> {
        let scope = Scope::of(address, family_only);
        let listener = Binding { mode: Mode::Listening, scope, ..port.binding };
        if port.binding.mode == Mode::Shared || scope != port.binding.scope {
            while !self.join(&port.folder, &listener, address)? {
                fs::metadata(&port.folder).doing("find the id's port")?;
            }
        } else {
            add_entry(&port.folder, &listener).doing("record a listener")?;
        }
        port.listener = Some(listener);
        Ok(())
    }

    /// Looks among some of the hosts of a namespace.
    pub fn look_up(
        &self,
        (namespace, is_wanted): (u64, impl Fn(u64) -> bool + Send + Sync),
        space: rdma_port_space,
        address: &Address,
    ) -> Result<ListenerLookup> {
        let (folder, wanted) =
            (self.folder_in(namespace, space, address.port()), Scope::exactly(address));
        let listens =
            |binding: &Binding| binding.mode == Mode::Listening && is_wanted(binding.host);
        Ok(match self.live_binding(&folder, |it| listens(it) && it.scope.covers(wanted))? {
            Some(listener) => ListenerLookup::Listener(listener),
            None => {
                match self.live_binding(&folder, |it| listens(it) && !it.scope.covers(wanted))? {
                    Some(_) => ListenerLookup::Elsewhere,
                    None => ListenerLookup::Nobody,
                }
            }
        })
    }

    pub fn release(&self, port: BoundPort) {
        port.listener.iter().chain([&port.binding]).for_each(|it| remove_entry(&port.folder, it));
    }

    /// A `wanted` binding of this port whose process lives. The dead ones that it meets are removed.
    fn live_binding(
        &self,
        folder: &Path,
        wanted: impl Fn(&Binding) -> bool + Send + Sync,
    ) -> Result<Option<Binding>> {
        self.keeper.run(|| {
            for binding in list(folder).doing("list a port's ids")?.into_iter().filter(&wanted) {
                if self.folder.is_alive(binding.process)? {
                    return Ok(Some(binding));
                }
                remove_entry(folder, &binding);
            }
            Ok(None)
        })
    }
}

/// A port's folder with one entry, before it has a port's name. It is removed if it never gets one.
struct Draft {
    folder: PathBuf,
    binding: Binding,
    is_published: Cell<bool>,
}

impl Draft {
    fn new(folder: &Folder, binding: &Binding) -> Result<Self> {
        let folder = folder.port_draft(folder.own);
        let draft = Self { folder, binding: *binding, is_published: false.into() };
        let made = make_folder(&draft.folder).and_then(|()| add_entry(&draft.folder, binding));
        made.doing("record a port").map(|()| draft)
    }

    /// Returns `false` if the port has any entry.
    fn publish(&self, port: &Path) -> Result<bool> {
        use ErrorKind::{AlreadyExists, DirectoryNotEmpty};

        match fs::rename(&self.folder, port) {
            Err(error) if matches!(error.kind(), DirectoryNotEmpty | AlreadyExists) => {}
            renamed => self.is_published.set(renamed.doing("record a port").map(|()| true)?),
        }
        Ok(self.is_published.get())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_published.get() {
            remove_entry(&self.folder, &self.binding);
        }
    }
}

fn list(folder: &Path) -> io::Result<Vec<Binding>> {
    let names = fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()
    });
    match names {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        names => Ok(names?.iter().filter_map(|name| Binding::parse(name.to_str()?)).collect()),
    }
}

/// The name says it all. A link is the one kind of file that has no mode for the umask to spoil.
fn add_entry(folder: &Path, binding: &Binding) -> io::Result<()> {
    symlink(".", folder.join(binding.to_string()))
}

fn remove_entry(folder: &Path, binding: &Binding) {
    // Another process may have removed a dead one's first, and the folder stays if it has others.
    let _ = fs::remove_file(folder.join(binding.to_string()));
    let _ = fs::remove_dir(folder);
}

#[cfg(test)]
mod tests {
    use std::{sync::Barrier, thread};

    use ibvrs_core::{Kept, PrivateFd};
    use ibvrs_shm::Fabric;

    use super::*;

    /// What stands for a process, which lives while it has its FIFO.
    fn process(fabric: &Path) -> (Ports, Kept<PrivateFd>) {
        let fabric = Fabric::at(fabric.into()).unwrap();
        fs::create_dir_all(fabric.file("cm").parent().unwrap()).unwrap();
        let (folder, keeper) = (Folder::prepare(&fabric).unwrap(), Keeper::get().unwrap());
        let fifo = keeper.keep(|| folder.create_fifo()).unwrap();
        keeper.run(|| folder.sweep());
        (Ports::new(folder, (1, 1), keeper), fifo)
    }

    fn ip(text: &str) -> Address {
        Address::Ip(text.parse().unwrap())
    }

    fn bind(ports: &mut Ports, address: &str) -> Result<BoundPort> {
        ports.bind((1, 0), RDMA_PS_TCP, ip(address), false, false).map(|(_, port)| port)
    }

    #[test]
    fn the_port_of_a_dead_process_is_free() {
        let fabric = tempfile::tempdir().unwrap();
        let [(mut first, fifo), (mut second, _fifo)] = [(); 2].map(|()| process(fabric.path()));
        let mut port = bind(&mut first, "0.0.0.0:7").unwrap();
        first.listen(&mut port, &ip("0.0.0.0:7"), false).unwrap();
        assert!(bind(&mut second, "0.0.0.0:7").is_err());
        assert!(matches!(
            second.look_up((1, |_| true), RDMA_PS_TCP, &ip("[::1]:7")),
            Ok(ListenerLookup::Elsewhere)
        ));

        drop(fifo);
        assert!(matches!(
            second.look_up((1, |_| true), RDMA_PS_TCP, &ip("127.0.0.1:7")),
            Ok(ListenerLookup::Nobody)
        ));
        bind(&mut second, "0.0.0.0:7").unwrap();
    }

    #[test]
    fn what_the_dead_leave_does_not_pile_up() {
        let fabric = tempfile::tempdir().unwrap();
        let (mut ports, _fifo) = process(fabric.path());
        let live = bind(&mut ports, "0.0.0.0:0").unwrap();
        (0..20).for_each(|_| _ = bind(&mut process(fabric.path()).0, "0.0.0.0:0").unwrap());
        let _last = process(fabric.path());
        assert_eq!(sample(&ports.folder.ports).len(), 1);
        assert_eq!(sample(&ports.folder.ports.with_file_name("processes")).len(), 2);
        assert!(live.folder.exists());
    }

    #[test]
    fn of_those_that_race_for_an_address_exactly_one_gets_it() {
        let fabric = tempfile::tempdir().unwrap();
        let mut rivals = [(); 3].map(|()| process(fabric.path()));
        for round in 0..100 {
            // In every other round the port's folder is there already.
            let (address, start) =
                (format!("192.0.2.{}:{}", round % 2, 1 + round / 2), Barrier::new(3));
            let race = |ports| {
                start.wait();
                bind(ports, &address).is_ok()
            };
            let winners = thread::scope(|scope| {
                let threads = rivals.each_mut().map(|(ports, _)| scope.spawn(move || race(ports)));
                threads.map(|thread| thread.join().unwrap())
            });
            assert_eq!(winners.into_iter().filter(|&won| won).count(), 1);
        }
    }

    #[test]
    fn bindings_conflict_just_when_they_could_take_the_same_request() {
        let fabric = tempfile::tempdir().unwrap();
        let (mut ports, _fifo) = process(fabric.path());
        let (in_use, covered) = (Some(Errno::EADDRINUSE), Some(Errno::EADDRNOTAVAIL));
        for (first, second, family_only, share, errno) in [
            ("192.0.2.1:7", "192.0.2.1:7", false, false, in_use),
            ("192.0.2.1:7", "192.0.2.1:7", false, true, None),
            ("192.0.2.1:7", "192.0.2.2:7", false, false, None),
            ("192.0.2.1:7", "192.0.2.1:8", false, false, None),
            ("192.0.2.1:7", "[::ffff:192.0.2.1]:7", false, false, in_use),
            ("0.0.0.0:7", "192.0.2.1:7", false, false, covered),
            ("0.0.0.0:7", "[::1]:7", false, false, None),
            ("0.0.0.0:7", "[::]:7", false, false, covered),
            ("0.0.0.0:7", "[::]:7", true, false, None),
            ("[2001:db8::1]:7", "[::]:7", true, false, covered),
        ] {
            let bound = [(1, first), (2, second)]
                .map(|(id, text)| ports.bind((id, 0), RDMA_PS_TCP, ip(text), family_only, share));
            let errnos = bound.each_ref().map(|bound| bound.as_ref().err().map(Error::errno));
            assert_eq!(errnos, [None, errno], "{first}, {second}");
            bound.into_iter().flatten().for_each(|(_, port)| ports.release(port));
            assert_eq!(sample(&ports.folder.ports), [""; 0]);
        }
    }
}
