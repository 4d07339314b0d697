//! The codes of `min_rnr_timer`.

use std::time::Duration;

/// The wait that a `min_rnr_timer` stands for: 10 µs times 1, 2, 3, 4, 6, 8, 12 and so on, with
/// the code 0 for the longest.
pub fn rnr_wait(code: u32) -> Duration {
    let units = match code % 32 {
        0 => 1 << 16,
        1 => 1,
        code => (2 + code % 2) << (code / 2 - 1),
    };
    Duration::from_micros(10) * units
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_waits_are_those_of_the_manual_page() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| rnr_wait(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
    }
}
