//! Runs every case on a provider.

use std::fmt::Debug;
use std::fs;

use ibvrs_core::{Extended, Provider};
use ibvrs_devices::Opener;

use crate::rig::Rig;
use crate::{control, data, events, xrc};

/// The answers that depend on the device, and so are compared between its providers.
#[derive(Debug, Default, PartialEq)]
pub struct Notes(Vec<(&'static str, String)>);

impl Notes {
    pub fn add(&mut self, topic: &'static str, answer: impl Debug) {
        self.0.push((topic, format!("{answer:?}")));
    }

    pub fn without(mut self, topics: &[&str]) -> Self {
        self.0.retain(|(topic, _)| !topics.contains(topic));
        self
    }
}

/// Runs one case on the device that it is given, and drops that with all that the case has left.
pub struct Case<'a> {
    index: usize,
    notes: &'a mut Notes,
}

impl Opener for Case<'_> {
    type Output = bool;

    fn take<P: Extended>(self, provider: P) -> bool {
        self.run(provider)
    }
}

impl Case<'_> {
    /// Returns whether there is another case.
    pub fn run<P: Provider>(self, provider: P) -> bool {
        let cases = [
            control::queries,
            control::regions,
            control::refusals,
            control::a_parent_outlives_its_children,
            data::every_operation_in_one_batch,
            data::inline_data_is_copied_by_the_push,
            data::what_is_dropped_or_refused_is_not_posted,
            data::a_full_queue_says_how_much_it_took,
            data::a_resized_cq_holds_more,
            data::datagrams,
            data::windows,
            events::a_destroy_counts_the_read_and_drops_the_unread,
            events::a_channel_may_go_before_its_cq,
            events::a_reader_races_with_destroys,
            events::an_overrun_names_its_cq,
            events::a_drain_names_its_qp,
            events::an_srq_grows_and_reaches_its_limit,
            xrc::one_batch_reaches_two_srqs,
            xrc::each_handle_of_a_target_hears_of_its_fault,
            xrc::refusals,
        ];
        cases[self.index](&Rig::new(provider), self.notes);
        self.index + 1 < cases.len()
    }
}

/// Gives `open` each case in turn, and checks that nothing outlasts the device.
pub fn run_all(open: impl Fn(Case<'_>) -> bool) -> Notes {
    let mut notes = Notes::default();
    for index in 0.. {
        let more = open(Case { index, notes: &mut notes });
        assert_eq!(files_of_devices(), [""; 0], "after case {index}");
        if !more {
            break;
        }
    }
    notes
}

/// The files of RDMA devices that this process has open or mapped. The file of shareable memory is
/// the process's own, and outlasts them.
pub fn files_of_devices() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let open = fs::read_dir("/proc/self/fd").unwrap();
    let open = open
        .filter_map(|entry| Some(fs::read_link(entry.ok()?.path()).ok()?.display().to_string()));
    let is_a_device = |name: &String| {
        ["infiniband", "/dev/shm/ibvrs", "memfd:"].iter().any(|part| name.contains(part))
            && !name.contains("memfd:ibvrs-shareable")
    };
    open.chain(maps.lines().map(str::to_owned)).filter(is_a_device).collect()
}
