//! Refuses malformed requests before they reach the log.

use tidegate_proto::internal::journal::v1::write::Change;
use tidegate_proto::journal::v1::{AppendRequest, Retention};
use tidegate_rpc::Reason;
use tonic::Result;

use crate::limits::*;

pub(super) fn name(name: &str) -> Result<()> {
    let problem = match name.len() {
        0 => "is empty".to_owned(),
        length if length > MAX_NAME_BYTES => format!("has {length} bytes"),
        _ if name.contains('/') => format!("{name:?} has a \"/\""),
        _ => return Ok(()),
    };
    invalid(
        Reason::NameInvalid,
        format!("the journal's name {problem}; give 1 to {MAX_NAME_BYTES} bytes with no \"/\""),
    )
}

pub(super) fn change(change: &Change) -> Result<()> {
    match change {
        Change::Append(request) => name(&request.journal).and(request_id(&request.request_id)).and(records(request)),
        Change::Create(request) => name(&request.journal)
            .and(request_id(&request.request_id))
            .and(retention(request.retention))
            .and(segment_bytes(request.segment_bytes)),
        Change::NewEpoch(request) => name(&request.journal).and(request_id(&request.request_id)),
        Change::SetRetention(request) => name(&request.journal).and(retention(request.retention)),
        Change::Finalize(request) => name(&request.journal),
        Change::Purge(request) => name(&request.journal),
        Change::Delete(request) => name(&request.journal),
        Change::Expire(_) => Ok(()),
    }
}

fn request_id(id: &str) -> Result<()> {
    if id.len() <= MAX_REQUEST_ID_BYTES {
        return Ok(());
    }
    invalid(
        Reason::RequestIdInvalid,
        format!("the request_id has {} bytes; give up to {MAX_REQUEST_ID_BYTES}", id.len()),
    )
}

fn records(request: &AppendRequest) -> Result<()> {
    match (request.records.len(), request.records.iter().map(|record| record.len()).sum::<usize>()) {
        (0, _) => invalid(Reason::NoRecords, "the append has no records; give at least one, which may be empty".into()),
        (count, _) if count > MAX_APPEND_RECORDS => invalid(
            Reason::AppendTooLarge,
            format!("the append has {count} records, and the limit is {MAX_APPEND_RECORDS}; split it"),
        ),
        (_, bytes) if bytes > MAX_APPEND_BYTES => invalid(
            Reason::AppendTooLarge,
            format!("the records have {bytes} bytes, and the limit is {MAX_APPEND_BYTES}; split them"),
        ),
        _ => Ok(()),
    }
}

fn retention(retention: Option<Retention>) -> Result<()> {
    let is_valid = |age: prost_types::Duration| {
        (0..=MAX_AGE_SECONDS).contains(&age.seconds) && (0..1_000_000_000).contains(&age.nanos)
    };
    if retention.and_then(|retention| retention.max_age).is_none_or(is_valid) {
        return Ok(());
    }
    invalid(Reason::RetentionInvalid, "max_age is out of range; give up to 10,000 years, or none".into())
}

fn segment_bytes(bytes: u64) -> Result<()> {
    if bytes == 0 || (MIN_SEGMENT_BYTES..=MAX_SEGMENT_BYTES).contains(&bytes) {
        return Ok(());
    }
    invalid(
        Reason::SegmentSizeInvalid,
        format!("segment_bytes is {bytes}; give {MIN_SEGMENT_BYTES} to {MAX_SEGMENT_BYTES}"),
    )
}

fn invalid(reason: Reason, message: String) -> Result<()> {
    Err(reason.error(message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use tidegate_rpc::status;

    #[test]
    fn an_age_is_refused_unless_json_can_show_it() {
        let check = |seconds, nanos| {
            retention(Some(Retention { max_bytes: 0, max_age: Some(prost_types::Duration { seconds, nanos }) }))
        };
        assert!(check(0, 0).is_ok() && check(315_576_000_000, 0).is_ok());
        for (seconds, nanos) in [(-1, 0), (0, -1), (0, 1_000_000_000), (315_576_000_001, 0), (i64::MAX, 0)] {
            assert_eq!(status::reason(&check(seconds, nanos).unwrap_err()), Some("RETENTION_INVALID"));
        }
    }

    #[test]
    fn a_segment_size_may_reach_its_limits_but_not_pass_them() {
        assert!([0, 1 << 10, 1 << 30].into_iter().all(|bytes| segment_bytes(bytes).is_ok()));
        for bytes in [(1 << 10) - 1, (1 << 30) + 1] {
            assert_eq!(status::reason(&segment_bytes(bytes).unwrap_err()), Some("SEGMENT_SIZE_INVALID"));
        }
    }
}
