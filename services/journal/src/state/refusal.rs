//! Why a call about a journal is refused.

use tidegate_rpc::Reason;
use tonic::Status;

use crate::limits::{MAX_JOURNALS, MAX_SEGMENTS};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("there is no journal {0:?}; create it first, or check the name with `tidegate journal list`")]
    Unknown(String),
    #[error("the journal {0:?} exists already; use it, or choose another name")]
    Exists(String),
    #[error(
        "epoch {given} of {journal:?} is fenced, for the journal is at epoch {current}; stop writing, or call NewEpoch to take over"
    )]
    Fenced { journal: String, given: u64, current: u64 },
    #[error(
        "epoch {given} of {journal:?} has not begun, for the journal is at epoch {current}; use the epoch that NewEpoch returns"
    )]
    EpochAhead { journal: String, given: u64, current: u64 },
    #[error(
        "expected_sequence is {expected}, but the next sequence of {journal:?} is {next}; read what you missed, and try again"
    )]
    Sequence { journal: String, expected: u64, next: u64 },
    #[error("the request_id {0:?} was used for other records; give each append an id of its own")]
    RequestReused(String),
    #[error("sequence {wanted} of {journal:?} was purged, and the oldest kept is {oldest}; read from there, or from 0")]
    Purged { journal: String, wanted: u64, oldest: u64 },
    #[error("the cluster has its limit of {MAX_JOURNALS} journals; delete one")]
    TooManyJournals,
    #[error("the cluster has its limit of {MAX_SEGMENTS} segments; purge some, and finalize less often")]
    TooManySegments,
    #[error("an earlier append of this stream failed; send this one again")]
    Skipped,
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let reason = match refusal {
            Refusal::Unknown(_) => Reason::JournalUnknown,
            Refusal::Exists(_) => Reason::JournalExists,
            Refusal::Fenced { .. } => Reason::EpochFenced,
            Refusal::EpochAhead { .. } => Reason::EpochUnknown,
            Refusal::Sequence { .. } => Reason::SequenceMismatch,
            Refusal::RequestReused(_) => Reason::RequestIdReused,
            Refusal::Purged { .. } => Reason::RecordsPurged,
            Refusal::TooManyJournals => Reason::TooManyJournals,
            Refusal::TooManySegments => Reason::TooManySegments,
            Refusal::Skipped => Reason::AppendSkipped,
        };
        reason.error(refusal.to_string())
    }
}
