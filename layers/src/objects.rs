//! The lifetimes of a process's objects: where each was made, and where it was destroyed. Only `--check` keeps these.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Mutex, MutexGuard},
};

use ibvrs_core::{PerProcess, lock};
use rustc_hash::FxHashMap;

use crate::{
    board::REMEMBERED,
    finding::{self, Finding, Id, Site},
    mode,
};

/// The name of an object's struct, such as `ibv_qp`.
pub type Kind = &'static str;

/// What keeps the memory of a destroyed object from being used for another, until it is dropped.
pub type Remains = Box<dyn Send>;

struct Object {
    kind: Kind,
    /// Its context's number, or 0.
    context: u32,
    made: Site,
    /// Where, and as which one of the destroyed.
    destroyed: Option<(Site, u64)>,
}

#[derive(Default)]
struct Objects {
    by_address: FxHashMap<u64, Object>,
    /// The addresses of the destroyed, oldest first.
    graves: VecDeque<(u64, u64, Remains)>,
    deaths: u64,
    /// How many exist in each context, itself included.
    in_context: FxHashMap<u32, usize>,
}

static OBJECTS: PerProcess<Mutex<Objects>> = PerProcess::new();

fn objects() -> Option<MutexGuard<'static, Objects>> {
    mode().checks.then(|| OBJECTS.get_or_make(|| Ok(Mutex::default())).ok().map(lock))?
}

impl Objects {
    fn forget(&mut self, address: u64) -> Option<Object> {
        let object = self.by_address.remove(&address)?;
        if object.destroyed.is_none() {
            self.in_context.entry(object.context).and_modify(|count| *count -= 1);
        }
        Some(object)
    }
}

/// Records an object that this thread has just made.
pub fn made(kind: Kind, address: u64, context: u32) {
    if !mode().checks {
        return;
    }
    finding::prepare();
    let object = Object { kind, context, made: Site::here(), destroyed: None };
    if let Some(mut objects) = objects() {
        objects.forget(address);
        objects.by_address.insert(address, object);
        *objects.in_context.entry(context).or_default() += 1;
    }
}

/// Takes an object out of the record before its destruction, since its address may then be another's at once.
pub fn destroying(address: u64) -> Destruction {
    Destruction { address, object: objects().and_then(|mut objects| objects.forget(address)) }
}

/// A destruction in progress.
#[must_use]
pub struct Destruction {
    address: u64,
    object: Option<Object>,
}

impl Destruction {
    /// The object still exists.
    pub fn failed(self) {
        if let Some((object, mut objects)) = self.object.zip(objects()) {
            *objects.in_context.entry(object.context).or_default() += 1;
            objects.by_address.insert(self.address, object);
        }
    }

    /// It is gone. It is remembered only if its address cannot become that of an object which is not recorded.
    pub fn succeeded(self, remains: Option<Remains>) {
        let Some((mut object, remains)) = self.object.zip(remains) else { return };
        let site = Site::here();
        let Some(mut objects) = objects() else { return };
        objects.deaths += 1;
        let ordinal = objects.deaths;
        object.destroyed = Some((site, ordinal));
        objects.by_address.entry(self.address).or_insert(object);
        objects.graves.push_back((self.address, ordinal, remains));
        let oldest =
            (objects.graves.len() > REMEMBERED).then(|| objects.graves.pop_front()).flatten();
        if let Some((address, ordinal, _)) = oldest
            && objects
                .by_address
                .get(&address)
                .is_some_and(|it| it.destroyed.as_ref().is_some_and(|it| it.1 == ordinal))
        {
            objects.forget(address);
        }
        // The remains may be a context, whose end takes other locks.
        drop(objects);
    }
}

/// Whether `call` may be given the object at this address. If not, that is reported.
pub fn is_usable(call: &str, address: u64) -> bool {
    let gone = objects().and_then(|all| {
        all.by_address.get(&address).filter(|it| it.destroyed.is_some()).map(|it| it.kind)
    });
    let Some(kind) = gone else { return true };
    let message =
        format_args!("{call} is given the {kind} at {address:#x}, which has been destroyed");
    Finding::new(Id::UseAfterDestroy, message).about("it", address).report();
    false
}

/// Where the object was made and destroyed, each after words that call it `name`.
pub(crate) fn history(name: &str, address: u64) -> Vec<(String, Site)> {
    let objects = OBJECTS.get().map(lock);
    let Some(object) = objects.as_ref().and_then(|it| it.by_address.get(&address)) else {
        return Vec::new();
    };
    let destroyed =
        object.destroyed.as_ref().map(|(site, _)| ("and destroyed at".to_owned(), site.clone()));
    [(format!("{name} was made at"), object.made.clone())].into_iter().chain(destroyed).collect()
}

/// Reports what is left in a context that is being closed, whose own record is taken out already, or else in all.
pub(crate) fn report_leaks(context: Option<u32>) {
    let Some(mut objects) = OBJECTS.get().map(lock) else { return };
    if context.is_some_and(|it| objects.in_context.remove(&it).unwrap_or(0) == 0) {
        return;
    }
    let is_left = |_: &u64, it: &mut Object| {
        it.destroyed.is_none() && context.is_none_or(|own| own == it.context)
    };
    let left = Vec::from_iter(objects.by_address.extract_if(is_left).map(|(_, object)| object));
    drop(objects);

    // librdmacm keeps each device open, with a PD, for as long as it likes.
    let is_the_managers = |it: &Object| {
        matches!(it.kind, "ibv_context" | "ibv_pd")
            && it.made.caller().is_some_and(|it| it.is_in("librdmacm.so"))
    };
    let (mut kinds, mut sites) = (BTreeMap::<Kind, usize>::new(), FxHashMap::<_, usize>::default());
    for object in left.iter().filter(|it| !is_the_managers(it)) {
        *kinds.entry(object.kind).or_default() += 1;
        *sites.entry((object.kind, &object.made)).or_default() += 1;
    }
    let Some(((kind, site), most)) =
        sites.into_iter().max_by_key(|&((kind, _), count)| (count, kind))
    else {
        return;
    };
    let kinds =
        Vec::from_iter(kinds.iter().map(|(kind, count)| format!("{count} {kind}"))).join(", ");
    let when = if context.is_some() { "ibv_close_device" } else { "exit" };
    let message = format_args!("not destroyed at {when}: {kinds}. One place made {most} {kind}");
    Finding::new(Id::Leak, message).found_later().with_site("made at", Some(site)).report();
}
