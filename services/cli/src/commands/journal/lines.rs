//! Cuts a stream of bytes into records, wherever its reads happen to end.

use anyhow::ensure;
use bytes::{Bytes, BytesMut};
use tidegate_client::journal::MAX_APPEND_BYTES;

const BOM: &[u8] = b"\xef\xbb\xbf";

/// What ends a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// LF or CRLF. A byte-order mark before the first line is dropped.
    Line,
    Null,
    /// Only the end of the input.
    Input,
}

pub(super) struct Splitter {
    ending: Ending,
    rest: BytesMut,
    /// The bytes of `rest` that are known to hold no ending.
    searched: usize,
    count: u64,
}

impl Splitter {
    pub(super) fn new(ending: Ending) -> Self {
        Self { ending, rest: BytesMut::new(), searched: 0, count: 0 }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.rest.extend_from_slice(bytes);
    }

    /// The next whole record. `at_end` says that no more bytes will come.
    pub(super) fn next(&mut self, at_end: bool) -> anyhow::Result<Option<Bytes>> {
        let unsearched = &self.rest[self.searched..];
        let found = match self.ending {
            Ending::Line => unsearched.iter().position(|&byte| byte == b'\n'),
            Ending::Null => unsearched.iter().position(|&byte| byte == 0),
            Ending::Input => None,
        };
        let length = found.map_or(self.rest.len(), |place| self.searched + place);
        let trimmed = self.trim(&self.rest[..length]);
        ensure!(
            trimmed.len() <= MAX_APPEND_BYTES,
            "record {} of the input has more than the limit of {MAX_APPEND_BYTES} bytes; split it",
            self.count + 1
        );
        let is_utf16 =
            self.ending == Ending::Line && self.count == 0 && matches!(trimmed, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        ensure!(!is_utf16, "the input is UTF-16; save it as UTF-8, or give --whole to keep its bytes");
        let is_last = at_end && (!trimmed.is_empty() || (self.ending == Ending::Input && self.count == 0));
        if found.is_none() && !is_last {
            self.searched = length;
            return Ok(None);
        }
        let record = self.rest.split_to(length + usize::from(found.is_some())).freeze();
        let record = record.slice_ref(self.trim(&record[..length]));
        (self.searched, self.count) = (0, self.count + 1);
        Ok(Some(record))
    }

    fn trim<'a>(&self, record: &'a [u8]) -> &'a [u8] {
        if self.ending != Ending::Line {
            return record;
        }
        let record = record.strip_prefix(BOM).filter(|_| self.count == 0).unwrap_or(record);
        record.strip_suffix(b"\r").unwrap_or(record)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn split(input: &[u8], ending: Ending, read_bytes: usize) -> anyhow::Result<Vec<Bytes>> {
        let (mut splitter, mut records) = (Splitter::new(ending), Vec::new());
        for part in input.chunks(read_bytes).chain([&[][..]]) {
            splitter.push(part);
            while let Some(record) = splitter.next(part.is_empty())? {
                records.push(record);
            }
        }
        Ok(records)
    }

    #[test]
    fn an_empty_input_is_a_record_only_as_a_whole() {
        assert!(split(b"", Ending::Line, 1).unwrap().is_empty());
        assert!(split(BOM, Ending::Line, 1).unwrap().is_empty());
        assert_eq!(split(b"", Ending::Input, 1).unwrap(), [""]);
    }

    #[test]
    fn what_cannot_be_a_record_is_refused() {
        let mut input = [b"a\n", &vec![b'x'; MAX_APPEND_BYTES][..]].concat();
        assert_eq!(split(&input, Ending::Line, 1 << 20).unwrap().len(), 2);
        input.push(b'x');
        assert!(split(&input, Ending::Line, 1 << 20).unwrap_err().to_string().starts_with("record 2 of the input"));
        assert!(split(b"\xff\xfea\0\n\0", Ending::Line, 1).unwrap_err().to_string().contains("UTF-16"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_way_to_save_lines_gives_the_same_records(
            lines in vec("[ a-z\0é]{0,4}", 0..8),
            last in prop::option::of("[a-z]+"),
            (bom, crlf, read_bytes) in (any::<bool>(), any::<bool>(), 1..9_usize),
        ) {
            let mut text = String::from(if bom { "\u{feff}" } else { "" });
            text.extend(lines.iter().flat_map(|line| [line.as_str(), if crlf { "\r\n" } else { "\n" }]).chain(last.as_deref()));
            let expected: Vec<_> = lines.into_iter().chain(last).collect();
            prop_assert_eq!(split(text.as_bytes(), Ending::Line, read_bytes).unwrap(), expected);
        }

        #[test]
        fn the_other_endings_keep_every_byte(records in vec(vec(1..=255_u8, 0..6), 0..8), read_bytes in 1..9_usize) {
            let input: Vec<u8> = records.iter().flat_map(|record| record.iter().copied().chain([0])).collect();
            prop_assert_eq!(split(&input, Ending::Null, read_bytes).unwrap(), records);
            prop_assert_eq!(split(&input, Ending::Input, read_bytes).unwrap(), [input]);
        }
    }
}
