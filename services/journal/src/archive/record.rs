//! The bytes of a record in a partition: a format number, a head and its checksum, then a payload and its checksum.
//!
//! Blocks have checksums too. These two let one record be read alone, and keep damage to the record that it is in.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use tidegate_proto::internal::archive::v1::Head;
use tidegate_proto::internal::archive::v1::head::Kind;

const FORMAT: u8 = 1;
const CHECKSUM_BYTES: usize = 4;
/// Begins what `journal repair` puts in the place of records that it drops.
const FILLER: u8 = 0;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("a record fails its checksum")]
    Damaged,
    #[error("the archive has a record from a newer Tidegate; upgrade this process")]
    Newer,
}

pub(super) fn encode(head: Kind, payload: &[u8]) -> Bytes {
    let head = Head { kind: Some(head) };
    let mut bytes = Vec::with_capacity(head.encoded_len() + payload.len() + 4 * CHECKSUM_BYTES);
    bytes.push(FORMAT);
    head.encode_length_delimited(&mut bytes).expect("a vector grows");
    bytes.put_u32(crc32fast::hash(&bytes));
    if !payload.is_empty() {
        bytes.extend_from_slice(payload);
        bytes.put_u32(crc32fast::hash(payload));
    }
    bytes.into()
}

pub(super) fn is_filler(record: &[u8]) -> bool {
    record.iter().all(|byte| *byte == FILLER)
}

/// The head that `record` begins with, and the rest of the record. That rest may be cut short.
pub(super) fn head(record: &Bytes) -> Result<(Kind, Bytes), Unreadable> {
    let mut rest = record.get(1..).ok_or(Unreadable::Damaged)?;
    let length = prost::decode_length_delimiter(&mut rest).map_err(|_| Unreadable::Damaged)?;
    let (encoded, mut rest) = rest.split_at_checked(length).ok_or(Unreadable::Damaged)?;
    if Ok(crc32fast::hash(&record[..record.len() - rest.len()])) != rest.try_get_u32() {
        return Err(Unreadable::Damaged);
    }
    let kind = Head::decode(encoded).ok().and_then(|head| head.kind).filter(|_| record[0] == FORMAT);
    Ok((kind.ok_or(Unreadable::Newer)?, record.slice(record.len() - rest.len()..)))
}

/// The payload in what follows a head.
pub(super) fn payload(mut rest: Bytes) -> Result<Bytes, Unreadable> {
    if rest.is_empty() {
        return Ok(rest);
    }
    let payload = rest.split_to(rest.len().checked_sub(CHECKSUM_BYTES).ok_or(Unreadable::Damaged)?);
    if crc32fast::hash(&payload) == rest.get_u32() { Ok(payload) } else { Err(Unreadable::Damaged) }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tidegate_proto::internal::archive::v1::Envelope;

    use super::*;

    fn decode(record: Vec<u8>) -> Result<(Kind, Bytes), Unreadable> {
        let (kind, rest) = head(&record.into())?;
        Ok((kind, payload(rest)?))
    }

    #[test]
    fn a_newer_format_is_not_taken_for_damage() {
        let mut record = vec![FORMAT + 1, 0];
        record.put_u32(crc32fast::hash(&record));
        assert_eq!(decode(record), Err(Unreadable::Newer));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn a_record_is_read_only_unchanged(number: u64, data in vec(any::<u8>(), 0..40)) {
            let kind = Kind::Envelope(Envelope { number, ..Envelope::default() });
            let record = encode(kind.clone(), &data).to_vec();
            prop_assert_eq!(decode(record.clone()), Ok((kind, data.into())));
            for bit in 0..8 * record.len() {
                let mut flipped = record.clone();
                flipped[bit / 8] ^= 1 << (bit % 8);
                prop_assert_eq!(decode(flipped), Err(Unreadable::Damaged));
            }
        }

        #[test]
        fn noise_is_damage(noise in vec(any::<u8>(), 0..40)) {
            prop_assert_eq!(decode(noise), Err(Unreadable::Damaged));
        }
    }
}
