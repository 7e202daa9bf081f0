//! Finds the messages in one side of a call, and keeps those that are wanted.

use bytes::Buf;

const PREFIX_BYTES: usize = 5;

/// A message that is passing, or has passed.
pub(super) struct Piece<T> {
    pub(super) flags: u8,
    pub(super) size: usize,
    /// Its bytes, with the permit to keep them.
    pub(super) kept: Option<(Vec<u8>, T)>,
}

pub(super) struct Splitter<T> {
    prefix: Vec<u8>,
    /// With the number of bytes that are yet to come.
    current: Option<(Piece<T>, usize)>,
}

impl<T> Default for Splitter<T> {
    fn default() -> Self {
        Self { prefix: Vec::new(), current: None }
    }
}

impl<T> Splitter<T> {
    /// Takes from `chunk` up to the end of a message. One is kept if `permit` allows its size.
    pub(super) fn next(&mut self, chunk: &mut &[u8], permit: impl FnOnce(usize) -> Option<T>) -> Option<Piece<T>> {
        if self.current.is_none() {
            self.prefix.extend(chunk.split_off(..chunk.len().min(PREFIX_BYTES - self.prefix.len()))?);
            let mut prefix = self.prefix.get(..PREFIX_BYTES)?;
            let (flags, size) = (prefix.get_u8(), prefix.get_u32() as usize);
            self.prefix.clear();
            self.current =
                Some((Piece { flags, size, kept: permit(size).map(|it| (Vec::with_capacity(size), it)) }, size));
        }
        let (piece, left) = self.current.as_mut()?;
        let part = chunk.split_off(..chunk.len().min(*left))?;
        piece.kept.iter_mut().for_each(|(bytes, _)| bytes.extend(part));
        *left -= part.len();
        self.current.take_if(|(_, left)| *left == 0).map(|(piece, _)| piece)
    }
}

#[cfg(test)]
mod tests {
    use gateway_transport::envelope::encode;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_message_is_found_however_it_is_cut(sent in vec((0..2_u8, vec(any::<u8>(), 0..20)), 0..8), cut in 1..40_usize) {
            let wire: Vec<u8> = sent.iter().flat_map(|(flags, payload)| encode(*flags, payload)).collect();
            let (mut splitter, mut found) = (Splitter::default(), Vec::new());
            for mut chunk in wire.chunks(cut) {
                while let Some(piece) = splitter.next(&mut chunk, |size| (size < 10).then_some(())) {
                    found.push((piece.flags, piece.size, piece.kept.map(|(bytes, ())| bytes)));
                }
            }
            let expected = sent.into_iter().map(|(flags, it)| (flags, it.len(), (it.len() < 10).then_some(it)));
            prop_assert_eq!(found, expected.collect::<Vec<_>>());
        }
    }
}
