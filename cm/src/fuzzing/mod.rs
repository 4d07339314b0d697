//! Feeds a peer's bytes to the code that takes them, and panics if that breaks a rule.
//!
//! The test here gives it seeded input, and `tests/fuzz` gives it libFuzzer's. The fuzz target of
//! rsockets uses [`Input`] and [`exercise`] too.

mod shm;

use zerocopy::{FromBytes, IntoBytes};

pub use self::shm::shm;

/// Input, which goes on with zeros when it has run out.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// The next bytes, as many as are left up to `most`.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(most.min(self.0.len()));
        taken
    }

    /// The next value.
    pub fn take<T: FromBytes + IntoBytes>(&mut self) -> T {
        let (mut value, bytes) = (T::new_zeroed(), self.bytes(size_of::<T>()));
        value.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        value
    }

    /// The choice of the next step, while there is input.
    pub fn step(&mut self) -> Option<u8> {
        self.bytes(1).first().copied()
    }
}

/// Runs `target` on seeded input, and returns in how many runs it said that it got far.
pub fn exercise(target: fn(&[u8]) -> bool) -> usize {
    let got_far = |&seed: &u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        // Small bytes make more of the valid messages.
        let bytes: Vec<_> =
            (0..random.usize(..600)).map(|_| random.u8(..) >> random.u8(..8)).collect();
        std::panic::catch_unwind(|| target(&bytes)).unwrap_or_else(|_| panic!("seed {seed}"))
    };
    (0..3000).filter(got_far).count()
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_input_from_a_peer_on_shm0_breaks_a_rule() {
        assert!(super::exercise(super::shm) > 100, "hardly any run established a connection");
    }
}
