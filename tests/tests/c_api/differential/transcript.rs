//! What the program printed, and how two runs differ.

use std::collections::BTreeMap;

use pretty_assertions::StrComparison;

/// The text of each trial of each case.
pub struct Transcript(BTreeMap<String, Vec<String>>);

impl Transcript {
    pub fn parse(text: &str) -> Self {
        let mut cases = BTreeMap::<_, Vec<_>>::new();
        for trial in format!("\n{text}").split("\n== ").skip(1) {
            let (case, _) = trial.split_once(' ').expect("a case and a trial's number");
            cases.entry(case.to_owned()).or_default().push(trial.to_owned());
        }
        Self(cases)
    }

    /// Whether this command reached the kernel, and had both a success and an error to report.
    pub fn exercises(&self, command: &str) -> bool {
        let asked = |trial: &&String| trial.contains("\nioctl ") || trial.contains("\nwrite ");
        let trials: Vec<_> = self.0.get(command).into_iter().flatten().filter(asked).collect();
        ["\nreturns ", "\nfails with "].iter().all(|end| trials.iter().any(|t| t.contains(end)))
    }

    /// For each case that differs or did not finish, the shortest trial that shows it.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        assert!(self.0.keys().eq(other.0.keys()), "the runs had different cases");
        let describe = |(left, right): (&Vec<String>, &Vec<String>)| {
            let wrong = |(a, b): &(&String, &String)| a != b || a.contains("the case ended early");
            let trials: Vec<_> = left.iter().zip(right).filter(wrong).collect();
            let (a, b) = trials.iter().min_by_key(|(a, _)| a.len())?;
            Some(format!("{} trials such as {}", trials.len(), StrComparison::new(a, b)))
        };
        self.0.values().zip(other.0.values()).filter_map(describe).collect()
    }
}
