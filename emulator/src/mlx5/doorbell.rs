//! The pages of doorbell registers.
//!
//! The model follows the doorbell records, which lose nothing. An adapter stirs only when a register is
//! written, so afterwards the last WQE must show in one. A later store may hide an earlier, so only what is
//! certain is reported.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use ibvrs_core::Errno;

use super::{Device, Mlx5, Qp, layout::*, qp::Own};
use crate::{
    report::Hex,
    uverbs::{Call, Number, Region, Result},
};

/// The size of one half of a BlueFlame register, which takes one WQE.
pub const REGISTER: usize = 0x100;
const FIRST_REGISTER: usize = 0x800;
const CQ_DOORBELL: usize = 0x20;
/// How long a thread may take from the record to the register.
const PATIENCE: Duration = Duration::from_secs(5);

type Words = [u64; REGISTER / 8];
type Registers = [Words; 8];

pub struct Uar {
    number: Number<Self>,
    context: u32,
    page: Region,
    /// The numbers of the QPs that have been given it.
    users: RefCell<Vec<u32>>,
    history: RefCell<History>,
    traced: Cell<Registers>,
}

/// What tells the new words of a BlueFlame copy from old ones.
#[derive(Default)]
struct History {
    /// The registers when the page was last at rest, and how many WQEs have come since.
    at_rest: Registers,
    since: u32,
    last: Words,
    last_words: usize,
    previous: Words,
}

/// What is known of a QP's doorbells.
#[derive(Default)]
pub struct Rung {
    /// The last WQE that was carried out and when, until it has been seen in a register.
    awaited: Cell<Option<(u16, Instant)>>,
    /// The sweeps in which it last had a new WQE, and in which it last had anything to do.
    posted: Cell<u64>,
    active: Cell<u64>,
}

impl Uar {
    pub fn add_user(self: &Rc<Self>, qp: u32) -> Weak<Self> {
        self.users.borrow_mut().push(qp);
        Rc::downgrade(self)
    }

    fn users(&self, device: &Device) -> Vec<Rc<Qp>> {
        let uses = |qp: &Rc<Qp>| {
            qp.queues.own.as_ref().is_some_and(|it| std::ptr::eq(it.uar.as_ptr(), self))
        };
        let users = Vec::from_iter(
            self.users.take().into_iter().filter_map(|it| device.qps.get(it)).filter(uses),
        );
        self.users.replace(users.iter().map(|qp| qp.number.get()).collect());
        users
    }

    fn registers(&self) -> Registers {
        let word =
            |register, word| self.page.double_word(FIRST_REGISTER + register * REGISTER + 8 * word);
        std::array::from_fn(|register| std::array::from_fn(|at| word(register, at)))
    }

    pub fn arming(&self) -> u64 {
        u64::from_be(self.page.double_word(CQ_DOORBELL))
    }

    /// Shows each register that has changed since the last time, as far as the WQE in it reaches.
    pub fn trace(&self) {
        let now = self.registers();
        for (index, (new, old)) in std::iter::zip(now, self.traced.replace(now)).enumerate() {
            let bytes = zerocopy::IntoBytes::as_bytes(&new);
            let end = if new[1..] == old[1..] {
                8
            } else {
                REGISTER.min(usize::from(bytes[7]) * SEGMENT)
            };
            if new != old {
                trace!(" register{index}={}", Hex(&bytes[..end], None));
            }
        }
    }
}

pub fn alloc_uar(device: &Device, call: &mut Call<'_>) -> Result<()> {
    const HANDLE: u16 = 0x1000;
    const KIND: u16 = 0x1001;
    const OFFSET: u16 = 0x1002;
    const LENGTH: u16 = 0x1003;
    const PAGE_ID: u16 = 0x1004;

    call.begin("UAR_ALLOC", 0, 5)?;
    // It is write-combining or uncached.
    if call.number(KIND)? > 1 {
        return Err(Errno::EOPNOTSUPP);
    }
    call.create(HANDLE, || {
        let (page, (users, history, traced)) = (call.context.region(1)?, Default::default());
        let context = call.context.number;
        let uar = device
            .adapter
            .uars
            .add(|number| Ok(Uar { number, context, page, users, history, traced }))?;
        call.reply(OFFSET, &uar.page.offset)?;
        call.reply(LENGTH, &(uar.page.length() as u32))?;
        call.reply(PAGE_ID, &uar.number.get())?;
        Ok(call.context.add(uar))
    })
}

pub fn destroy_uar(call: &mut Call<'_>) -> Result<()> {
    call.begin("UAR_DESTROY", 0, 1)?;
    call.context.remove::<Uar>(call.number(0x1000)?).map(drop)
}

pub fn find_uar(adapter: &Mlx5, call: &Call<'_>, number: Option<u32>) -> Result<Rc<Uar>> {
    let uar =
        number.and_then(|it| adapter.uars.get(it)).filter(|it| it.context == call.context.number);
    uar.ok_or_else(|| call.malformed("names no UAR page of its context"))
}

impl Rung {
    /// The adapter is looking at a WQE, which it has not seen before if it is `new`.
    pub fn note(&self, adapter: &Mlx5, uar: &Weak<Uar>, wqe: &[u8], is_new: bool) {
        self.active.set(adapter.sweep.get());
        self.awaited.set(None);
        let Some(uar) = uar.upgrade().filter(|_| is_new) else { return };
        self.posted.set(adapter.sweep.get());
        let (history, words) = (&mut *uar.history.borrow_mut(), wqe.as_chunks().0);
        history.previous = history.last;
        history.last =
            std::array::from_fn(|at| words.get(at).copied().map_or(0, u64::from_ne_bytes));
        history.last_words = words.len().min(REGISTER / 8);
        history.since += 1;
    }

    /// This WQE has been carried out.
    pub fn expect(&self, index: u16) {
        self.awaited.set(Some((index, Instant::now())));
    }
}

/// Looks for the doorbell of the QP's last WQE.
pub fn check(device: &Device, qp: &Qp, is_last_chance: bool) {
    let Some(own) = &qp.queues.own else { return };
    let Some(((index, since), uar)) =
        own.rung.awaited.get().and_then(|it| Some((it, own.uar.upgrade()?)))
    else {
        return;
    };
    let is_last_chance = is_last_chance || since.elapsed() > PATIENCE;
    // Some programs ring with the index after the last WQE.
    let is_ours = |words: &Words| {
        let word = u64::from_be(words[0]);
        (word >> 8) as u32 & 0xff_ffff == qp.number.get()
            && u32::from(((word >> 40) as u16).wrapping_sub(index)) <= own.send.entries
    };
    if let Some(register) = uar.registers().iter().position(is_ours) {
        if is_copy_settled(device, qp, &uar, register, is_last_chance) {
            own.rung.awaited.set(None);
        }
        own.rung.active.set(device.adapter.sweep.get());
    } else if is_last_chance && !qp.memory.is_gone() {
        own.rung.awaited.set(None);
        let may_have_hidden_it = |other: &Rc<Qp>| {
            other.number.get() != qp.number.get()
                && own_of(other).rung.active.get() + 1 >= own.rung.posted.get()
        };
        if !uar.users(device).iter().any(may_have_hidden_it) {
            violation!(
                "QP {}: send WQE {index} is in the doorbell record, but no doorbell was rung for it",
                qp.number
            );
        }
    } else if uar.history.borrow().since > 1
        && since.elapsed() > Duration::from_millis(10)
        && uar.users.borrow().len() > 8
    {
        // Among so many QPs it has been overwritten, and looking on would slow every sweep.
        own.rung.awaited.set(None);
    }
}

fn own_of(qp: &Qp) -> &Own {
    qp.queues.own.as_ref().expect("a user of a page has queues")
}

/// An adapter may carry out the copy of a WQE that follows its first word in a register, so the copy must
/// be right. That can be judged if the page has had one WQE since it was last at rest, and is at rest again.
fn is_copy_settled(
    device: &Device,
    qp: &Qp,
    uar: &Uar,
    register: usize,
    is_last_chance: bool,
) -> bool {
    let now = uar.registers();
    let is_busy = |qp: &Rc<Qp>| {
        own_of(qp).record.read(BLOCKS_POSTED).is_some_and(|it| own_of(qp).send.waiting(it) != 0)
    };
    if uar.users.borrow().len() > 8 || uar.users(device).iter().any(is_busy) {
        return true;
    }
    let history = &mut *uar.history.borrow_mut();
    let (copy, words) =
        (&now[register], 1..if history.since == 1 { history.last_words } else { 0 });
    let is_new =
        |at: usize| copy[at] != history.at_rest[register][at] && copy[at] != history.previous[at];
    let differs = |at: usize| copy[at] != history.last[at];
    if words.clone().any(is_new) && words.clone().any(differs) {
        // The copying may be under way.
        if !is_last_chance && !words.clone().any(|at| is_new(at) && differs(at)) {
            return false;
        }
        violation!(
            "QP {}: the BlueFlame copy of its last send WQE differs from the one in the queue",
            qp.number
        );
    }
    (history.at_rest, history.since) = (now, 0);
    true
}

/// The QP is reset or destroyed. Its register may hold the doorbells of WQEs that never ran, in place of
/// those of other QPs.
pub fn leave(device: &Device, qp: &Qp) {
    check(device, qp, true);
    let Some((own, uar)) = qp.queues.own.as_ref().and_then(|own| Some((own, own.uar.upgrade()?)))
    else {
        return;
    };
    if own.rung.posted.get() != 0 {
        uar.history.borrow_mut().since += 2;
        for other in uar.users(device) {
            if own.rung.active.get() + 1 >= own_of(&other).rung.posted.get() {
                own_of(&other).rung.awaited.set(None);
            }
        }
    }
}
