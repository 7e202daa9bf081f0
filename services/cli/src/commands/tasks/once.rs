//! Makes the stdout of a task's attempts, which is printed live, read as that of the last attempt alone.
//!
//! What has gone into a pipe or onto a terminal cannot be taken back. But if the next attempt begins with the same
//! bytes, leaving those out has the same effect. Only a hash of each block is kept to compare them with.

use std::hash::{BuildHasher, RandomState};

use bytes::Bytes;

const BLOCK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Once {
    hasher: RandomState,
    /// A hash of each whole block that has been printed.
    hashes: Vec<u64>,
    /// What has been printed after those.
    tail: Vec<u8>,
    state: State,
}

#[derive(Default)]
enum State {
    /// All that has been printed is the start of this attempt's output.
    #[default]
    Printing,
    /// This attempt has yet to repeat all that has been printed. `held` follows the `blocks` that it has repeated.
    Comparing { blocks: usize, held: Vec<u8> },
    /// What has been printed is not one attempt's output, and never can be.
    Mixed,
}

/// What to print of an attempt's bytes.
#[derive(Default)]
pub(super) struct Passed {
    pub(super) data: Bytes,
    /// The attempt has just been found to differ from what was printed, and `data` is from this offset in its output.
    pub(super) differs_from: Option<usize>,
}

impl Once {
    pub(super) fn is_mixed(&self) -> bool {
        matches!(self.state, State::Mixed)
    }

    pub(super) fn has_printed(&self) -> bool {
        !self.hashes.is_empty() || !self.tail.is_empty()
    }

    pub(super) fn begin_attempt(&mut self) {
        if self.has_printed() && !self.is_mixed() {
            self.state = State::Comparing { blocks: 0, held: Vec::new() };
        }
    }

    pub(super) fn pass(&mut self, data: Bytes) -> Passed {
        let State::Comparing { blocks, held } = &mut self.state else { return self.print(data) };
        held.extend_from_slice(&data);
        while let Some((hash, block)) = self.hashes.get(*blocks).zip(held.get(..BLOCK_BYTES)) {
            if self.hasher.hash_one(block) != *hash {
                return self.stop_comparing();
            }
            held.drain(..BLOCK_BYTES);
            *blocks += 1;
        }
        if *blocks < self.hashes.len() || (held.len() < self.tail.len() && self.tail.starts_with(held)) {
            return Passed::default();
        }
        let Some(new) = held.strip_prefix(&self.tail[..]).map(Bytes::copy_from_slice) else {
            return self.stop_comparing();
        };
        self.state = State::Printing;
        self.print(new)
    }

    /// Gives what was held back. An attempt that ends before it has repeated everything differs too.
    pub(super) fn stop_comparing(&mut self) -> Passed {
        let State::Comparing { blocks, held } = &mut self.state else { return Passed::default() };
        let passed = Passed { data: std::mem::take(held).into(), differs_from: Some(*blocks * BLOCK_BYTES) };
        self.state = State::Mixed;
        passed
    }

    fn print(&mut self, data: Bytes) -> Passed {
        self.tail.extend_from_slice(&data);
        let (blocks, _) = self.tail.as_chunks::<BLOCK_BYTES>();
        self.hashes.extend(blocks.iter().map(|block| self.hasher.hash_one(&block[..])));
        self.tail.drain(..blocks.len() * BLOCK_BYTES);
        Passed { data, differs_from: None }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn length() -> impl Strategy<Value = usize> {
        (0..3_usize, prop::sample::select(&[0, 1, 100, BLOCK_BYTES - 1][..]))
            .prop_map(|(blocks, rest)| blocks * BLOCK_BYTES + rest)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 128, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_printed_is_the_last_attempt_or_is_known_not_to_be(
            attempts in prop::collection::vec((length(), prop::option::weighted(0.3, length()), 5000..200_000_usize), 1..4),
        ) {
            let (mut once, mut printed, mut last) = (Once::default(), Vec::new(), Vec::new());
            let mut must_differ = false;
            let count = attempts.len();
            for (number, (length, changed, piece_bytes)) in attempts.into_iter().enumerate() {
                last = b"0123456".repeat(length / 7 + 1)[..length].to_vec();
                if let Some(byte) = changed.and_then(|place| last.get_mut(place)) {
                    *byte = b'x';
                }
                must_differ |= !last.starts_with(&printed) && (number + 1 == count || !printed.starts_with(&last));
                once.begin_attempt();
                for piece in last.chunks(piece_bytes) {
                    printed.extend_from_slice(&once.pass(Bytes::copy_from_slice(piece)).data);
                }
            }
            printed.extend_from_slice(&once.stop_comparing().data);
            prop_assert_eq!(once.is_mixed(), must_differ);
            prop_assert!(must_differ || printed == last);
        }
    }
}
