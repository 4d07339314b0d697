//! Finding `svc` instructions.

use std::ffi::c_long;

const SVC: u32 = 0xd400_0001;
const OWN: u32 = 0xd28d_2c5f;

/// The system calls from `start` on that are not the library's own, each with its number if that is plain.
pub fn system_calls(code: &[u8], start: usize) -> impl Iterator<Item = Option<c_long>> {
    let words = code.as_chunks().0;
    let found = (start / 4..words.len()).filter(|&at| u32::from_le_bytes(words[at]) == SVC);
    found.filter_map(|at| {
        let mut before = words[..at].iter().rev().map(|&it| u32::from_le_bytes(it)).peekable();
        (before.peek() != Some(&OWN)).then(|| number(before))
    })
}

/// What is in x8 after these instructions, the last of which comes first.
fn number(mut before: impl Iterator<Item = u32>) -> Option<c_long> {
    let is_movz = |word: u32| word & 0x7fe0_0000 == 0x5280_0000;
    let is_mov = |word: u32| word & 0x7fe0_ffe0 == 0x2a00_03e0;
    let last = before.find(|&word| word & 31 == 8 || !is_movz(word) && !is_mov(word))?;
    is_movz(last).then_some(c_long::from(last >> 5 & 0xffff))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(words: &[u32]) -> Vec<Option<c_long>> {
        system_calls(&Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes())), 0).collect()
    }

    #[test]
    fn a_calls_number_is_known_only_if_nothing_can_have_changed_it() {
        let (x8_216, x0_x19, x8_x0, ret) = (0xd280_1b08, 0xaa13_03e0, 0xaa00_03e8, 0xd65f_03c0);
        assert_eq!(calls(&[x8_216, x0_x19, SVC]), [Some(216)]);
        assert_eq!(calls(&[x8_216, x8_x0, SVC]), [None]);
        assert_eq!(calls(&[x8_216, ret, SVC]), [None]);
        assert_eq!(calls(&[OWN, SVC]), []);
    }
}
