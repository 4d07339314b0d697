//! Emptying slots.
//!
//! # Safety
//!
//! Each function takes a completion that its caller has polled from a CQ, and whose wr_id's table is
//! alive. A slot that shows that wr_id is full, and is the caller's alone. So are the earlier requests of
//! its run, which are in the same table and complete on the same CQ.

use std::sync::atomic::Ordering::*;

use ibvrs_abi::verbs::*;

use super::*;

/// What a completion's wr_id stands for.
pub enum Retired {
    /// The request itself.
    Own(Entry),
    /// An unsignalled request before it, which has succeeded. The wr_id is to be presented again.
    Earlier(Entry),
    /// Nothing: the request is quiet and has succeeded, or the device has reported it twice.
    Void,
}

/// Takes the request, if it is plain and has succeeded. If it is a receive, its buffer becomes the message.
///
/// # Safety
///
/// As [the module](self) says.
#[inline(always)]
pub unsafe fn retire_plain(wc: &ibv_wc) -> Option<Entry> {
    // SAFETY: the slot is used only if it shows the wr_id, and without notes it holds nothing.
    unsafe {
        let (slot, contents) = (Slot::of(wc.wr_id), Slot::of(wc.wr_id).contents());
        if !slot.has(wc.wr_id) || (*contents).notes | wc.status.0 != 0 {
            return None;
        }
        let mut entry = slot.peek();
        // The volatile read stays behind the first test, which the caller then need not repeat.
        if let Some(buffer) = &mut entry.buffer
            && (&raw const (*contents).opcode).read_volatile() == IBV_WC_RECV
        {
            if wc.opcode != IBV_WC_RECV {
                return None;
            }
            buffer.fill_from(wc, 0);
        }
        Some(slot.release(entry))
    }
}

/// Takes one request that this completion retires, the oldest first.
///
/// # Safety
///
/// As [the module](self) says.
#[inline(always)]
pub unsafe fn retire(wc: &ibv_wc) -> Retired {
    let (wr_id, has_succeeded) = (wc.wr_id, wc.status == IBV_WC_SUCCESS);
    // SAFETY: the slot is used only if it shows the wr_id.
    unsafe {
        let slot = Slot::of(wr_id);
        if !slot.has(wr_id) {
            return Retired::Void;
        } else if let Some(entry) = take_earlier(wr_id) {
            return Retired::Earlier(entry);
        }
        slot.let_go(has_succeeded);
        let entry = slot.take();
        if has_succeeded && wr_id & QUIET != 0 { Retired::Void } else { Retired::Own(entry) }
    }
}

/// Takes all the unsignalled requests that this completion retires, and appends their buffers.
///
/// # Safety
///
/// As [the module](self) says.
#[inline(always)]
pub unsafe fn reclaim(wc: &ibv_wc, buffers: &mut Vec<Buffer>) {
    // SAFETY: the run is looked at only if the slot shows the wr_id, and a slot of the run only if it
    // shows its own. The vector has room for the whole run.
    unsafe {
        let (last, end) = (Slot::of(wc.wr_id), wc.wr_id & !MARKS);
        if !last.has(wc.wr_id) {
            return;
        }
        // Most runs are all of owned buffers. This takes as much of one as is so.
        let notes = &raw mut (*last.contents()).notes;
        let start = end - u64::from(*notes & EARLIER);
        buffers.reserve((end - start) as usize);
        let (mut at, mut to) = (start, buffers.as_mut_ptr().add(buffers.len()));
        while at != end {
            let slot = Slot::of(at);
            let contents = slot.contents();
            if !slot.has(at) || (*contents).notes & HOLDS != 0 || (*contents).buffer.is_none() {
                break;
            }
            to.write(slot.take().buffer.unwrap_unchecked());
            (at, to) = (at + 1, to.add(1));
        }
        buffers.set_len(buffers.len() + (at - start) as usize);
        *notes -= (at - start) as u32;
        while let Some(entry) = take_earlier(wc.wr_id) {
            buffers.extend(entry.buffer);
        }
    }
}

/// Takes the oldest request of the run before `wr_id` that is to come back.
///
/// # Safety
///
/// The wr_id's slot shows it, and is the caller's alone.
#[inline(always)]
unsafe fn take_earlier(wr_id: u64) -> Option<Entry> {
    // SAFETY: the slots of the run are the caller's too, and one is taken only if it shows its wr_id.
    unsafe {
        let (notes, end) = (&raw mut (*Slot::of(wr_id).contents()).notes, wr_id & !MARKS);
        let mut oldest = end - u64::from(*notes & EARLIER);
        if oldest != end && !Slot::of(oldest).has(oldest) {
            oldest = skip_earlier(oldest, end);
            *notes = *notes & !EARLIER | (end - oldest) as u32;
        }
        (oldest != end).then(|| {
            let slot = Slot::of(oldest);
            slot.let_go(true);
            *notes -= 1;
            slot.take()
        })
    }
}

/// Passes over the run from `start` to `end`, up to the first request that is to come back, and returns
/// that or else `end`. It empties the slots of quiet ones. One that failed has had a completion of its
/// own, which retired it and those before it.
///
/// # Safety
///
/// The run is of a live table, and what is left of it is the caller's alone.
unsafe fn skip_earlier(start: u64, end: u64) -> u64 {
    // SAFETY: the run's slots are in that table.
    let word = |wr_id| &unsafe { Slot::of(wr_id) }.wr_id;
    if word(end - 1).load(Acquire) & !MARKS != end - 1 {
        return end;
    }
    for wr_id in start..end {
        match word(wr_id).load(Acquire) {
            found if found == wr_id | RAW | QUIET => word(wr_id).store(0, Release),
            found if found == wr_id => return wr_id,
            _ => {}
        }
    }
    end
}
