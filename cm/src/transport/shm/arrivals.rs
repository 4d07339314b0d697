//! What has come for a process's ids, on its way to the thread that can raise their events.

use std::{
    sync::{Condvar, Mutex},
    time::Instant,
};

use ibvrs_core::lock;

use super::{folder::ProcessId, packet::Packet};

pub enum Arrival {
    Packet(Box<Packet>),
    /// It comes after all that the process sent.
    Death(ProcessId),
}

#[derive(Default)]
pub struct Arrivals {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    unread: Vec<Arrival>,
    is_woken: bool,
}

impl Arrivals {
    pub fn add(&self, arrival: Arrival) {
        lock(&self.state).unread.push(arrival);
        self.changed.notify_one();
    }

    pub fn take(&self) -> Vec<Arrival> {
        std::mem::take(&mut lock(&self.state).unread)
    }

    /// Ends the wait that is going on, or the next.
    pub fn wake(&self) {
        lock(&self.state).is_woken = true;
        self.changed.notify_one();
    }

    pub fn wait(&self, deadline: Option<Instant>) {
        let is_idle =
            |state: &mut State| !std::mem::take(&mut state.is_woken) && state.unread.is_empty();
        let state = lock(&self.state);
        match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(left) => drop(self.changed.wait_timeout_while(state, left, is_idle)),
            None => drop(self.changed.wait_while(state, is_idle)),
        }
    }
}
