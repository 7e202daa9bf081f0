//! The bytes that wait on either side of a connection's socket.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};

pub(super) const BUFFER_BYTES: usize = 256 << 10;
const SPARE_BUFFERS: usize = 8;
/// Less than this is cheaper to copy than to write from where it is.
const LEAST_SHARED: usize = 8 << 10;
/// Enough for a full [`Output`], in which shared and copied bytes take turns.
pub(super) const MAX_SLICES: usize = 2 * BUFFER_BYTES / LEAST_SHARED + 3;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
    /// The large [`Payload`] that `h2` has looked at last.
    static SHOWN: RefCell<Option<Bytes>> = const { RefCell::new(None) };
}

/// Holds memory only while it holds bytes, so an idle connection has none.
#[derive(Default)]
pub(super) struct Buffer {
    bytes: Vec<u8>,
    taken: usize,
}

impl Buffer {
    pub(super) fn waiting(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    pub(super) fn storage(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes = SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(BUFFER_BYTES));
        }
        &mut self.bytes
    }

    pub(super) fn take(&mut self, count: usize) {
        self.taken += count;
        if self.taken == self.bytes.len() && self.bytes.capacity() > 0 {
            let mut bytes = std::mem::take(self).bytes;
            bytes.clear();
            SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < SPARE_BUFFERS).then_some(bytes)));
        }
    }
}

/// The data of a frame.
///
/// `h2` writes one frame at a time, as borrowed slices, so gathering frames for one system call would mean copying them.
/// As it gives out its slice, this leaves word of who owns it, and [`Output`] shares that owner instead.
pub(super) struct Payload(pub(super) Bytes);

impl Buf for Payload {
    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.0
    }

    fn advance(&mut self, count: usize) {
        self.0.advance(count);
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        if self.0.len() >= LEAST_SHARED {
            SHOWN.set(Some(self.0.clone()));
        }
        self.0.chunks_vectored(slices)
    }
}

/// The owner of what `h2` is writing now, if that is large. To be called in every write, so that none is kept.
pub(super) fn take_owner() -> Option<Bytes> {
    SHOWN.take()
}

/// What is to be written, of at most [`BUFFER_BYTES`].
#[derive(Default)]
pub(super) struct Output {
    copied: Buffer,
    /// Each with the number of copied bytes that go between it and the one before.
    shared: VecDeque<(usize, Bytes)>,
    /// The copied bytes that go before the last of `shared`.
    placed: usize,
    /// All that has been added since it was last empty.
    added: usize,
}

impl From<Buffer> for Output {
    fn from(copied: Buffer) -> Self {
        Self { added: copied.waiting().len(), copied, ..Self::default() }
    }
}

impl Output {
    pub(super) fn is_empty(&self) -> bool {
        self.added == 0
    }

    pub(super) fn is_full(&self) -> bool {
        self.added >= BUFFER_BYTES
    }

    /// Adds as much of `parts` as there is room for, and returns how much. What lies in `owner` is not copied.
    pub(super) fn add(&mut self, parts: &[IoSlice<'_>], owner: Option<&Bytes>) -> usize {
        let before = self.added;
        for part in parts {
            let part = &part[..part.len().min(BUFFER_BYTES.saturating_sub(self.added))];
            match owner.filter(|owner| part.len() >= LEAST_SHARED && owner.as_ptr() == part.as_ptr()) {
                Some(owner) if part.len() <= owner.len() => {
                    let waiting = self.copied.waiting().len();
                    self.shared.push_back((waiting - self.placed, owner.slice(..part.len())));
                    self.placed = waiting;
                }
                _ if part.is_empty() => {}
                _ => self.copied.storage().extend_from_slice(part),
            }
            self.added += part.len();
        }
        self.added - before
    }

    /// All of it, if that is one slice.
    pub(super) fn as_slice(&self) -> Option<&[u8]> {
        self.shared.is_empty().then(|| self.copied.waiting())
    }

    pub(super) fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let (mut placed, last) = self.copied.waiting().split_at(self.placed);
        let turns =
            self.shared.iter().flat_map(move |(gap, shared)| [placed.split_off(..*gap).unwrap_or_default(), shared]);
        turns.chain([last]).filter(|slice| !slice.is_empty())
    }

    /// Drops the first `count` bytes, which have been written.
    pub(super) fn take(&mut self, mut count: usize) {
        while let Some((gap, shared)) = self.shared.front_mut() {
            let copied = count.min(*gap);
            self.copied.take(copied);
            (*gap, self.placed, count) = (*gap - copied, self.placed - copied, count - copied);
            if count < shared.len() {
                return shared.advance(count);
            }
            count -= shared.len();
            self.shared.pop_front();
        }
        self.copied.take(count);
        if self.copied.waiting().is_empty() {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Adds a frame as `h2` does, and returns the bytes that were taken.
    fn add_frame(output: &mut Output, head: &[u8], payload: &Payload) -> Vec<u8> {
        let mut parts = [IoSlice::new(head), IoSlice::new(&[])];
        payload.chunks_vectored(&mut parts[1..]);
        let added = output.add(&parts, take_owner().as_ref());
        [head, &payload.0].concat()[..added].to_vec()
    }

    #[test]
    fn only_a_large_payload_is_written_from_where_it_is() {
        for (size, is_shared) in [(LEAST_SHARED - 1, false), (LEAST_SHARED, true)] {
            let (mut output, payload) = (Output::default(), Payload(vec![1; size].into()));
            add_frame(&mut output, b"head", &payload);
            assert_eq!(output.slices().any(|slice| slice.as_ptr() == payload.0.as_ptr()), is_shared);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn bytes_leave_in_order_however_the_socket_cuts_them(
            steps in vec((0..12_usize, prop_oneof![0..20_usize, 8000..40_000_usize], prop_oneof![0..20_usize, 0..50_000_usize]), 0..60)
        ) {
            let (mut output, mut waiting, mut source) = (Output::default(), Vec::new(), (0..=250).cycle());
            for (head, size, written) in steps {
                let mut bytes = Vec::from_iter(source.by_ref().take(head + size));
                let payload = Payload(bytes.split_off(head).into());
                waiting.extend(add_frame(&mut output, &bytes, &payload));
                let slices = Vec::from_iter(output.slices());
                prop_assert!(slices.concat() == waiting && slices.len() <= MAX_SLICES && waiting.len() <= BUFFER_BYTES);
                let written = written.min(waiting.len());
                output.take(written);
                waiting.drain(..written);
                prop_assert_eq!(output.is_empty(), waiting.is_empty());
            }
        }
    }
}
