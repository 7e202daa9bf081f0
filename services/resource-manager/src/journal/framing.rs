//! Carries entries of any size in records of a bounded size.
//!
//! A record is a format number, a byte of flags, and a part of an encoded `Entry`. An entry counts only once its last
//! part is there, so one that a crash cut short never happened.

use bytes::Bytes;
use prost::Message;
use tidegate_proto::internal::scheduler::v1::Entry;

use crate::state::Unreadable;

/// Format 2 only adds fields and kinds of change, so the same code reads format 1.
const FORMAT: u8 = 2;
const FIRST: u8 = 1;
const LAST: u8 = 2;

pub(super) fn split(entry: &[u8], part_bytes: usize) -> impl Iterator<Item = Bytes> {
    let parts = entry.len().div_ceil(part_bytes);
    entry.chunks(part_bytes).enumerate().map(move |(position, part)| {
        let flags = if position == 0 { FIRST } else { 0 } | if position + 1 == parts { LAST } else { 0 };
        [&[FORMAT, flags], part].concat().into()
    })
}

#[derive(Default)]
pub(crate) struct Joiner {
    /// Unset between entries, and when reading began in the middle of one.
    parts: Option<Vec<u8>>,
}

impl Joiner {
    pub(crate) fn push(&mut self, record: &[u8]) -> Result<Option<Entry>, Unreadable> {
        // `journal repair` leaves an empty record in the place of a damaged one.
        if record.is_empty() {
            self.parts = None;
            return Ok(None);
        }
        let [1..=FORMAT, flags, part @ ..] = record else {
            return Err(Unreadable::Format(record.first().copied().unwrap_or(0)));
        };
        if flags & FIRST != 0 {
            self.parts = Some(Vec::new());
        }
        if let Some(parts) = &mut self.parts {
            parts.extend_from_slice(part);
        }
        // Decoding a slice copies, so a job that is kept does not pin its whole entry.
        let whole = self.parts.take_if(|_| flags & LAST != 0);
        Ok(whole.map(|whole| Entry::decode(whole.as_slice())).transpose()?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tidegate_proto::internal::scheduler::v1::Manager;

    use super::*;

    #[test]
    fn a_newer_format_is_refused() {
        assert!(matches!(Joiner::default().push(&[3, FIRST | LAST]), Err(Unreadable::Format(3))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn exactly_the_whole_entries_are_read(
            written in prop::collection::vec((".{0,20}", prop::option::of(0..8_usize)), 1..8),
            part_bytes in 1..20_usize,
            purged in 0..10_usize,
        ) {
            let (mut records, mut whole) = (Vec::new(), Vec::new());
            for (address, cut) in written {
                let entry = Entry { at: 1, manager: Some(Manager { address, ..Default::default() }), ..Default::default() };
                let parts: Vec<_> = split(&entry.encode_to_vec(), part_bytes).collect();
                let kept = cut.unwrap_or(usize::MAX);
                whole.extend((kept >= parts.len() && records.len() >= purged).then_some(entry));
                records.extend(parts.into_iter().take(kept));
            }
            let mut joiner = Joiner::default();
            let read: Vec<_> = records.iter().skip(purged).filter_map(|record| joiner.push(record).unwrap()).collect();
            prop_assert_eq!(read, whole);
        }
    }
}
