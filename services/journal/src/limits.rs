//! The limits that the manual states.

pub(crate) use tidegate_rpc::{MAX_APPEND_BYTES, MAX_APPEND_RECORDS};

pub(crate) const MAX_NAME_BYTES: usize = 255;
pub(crate) const MAX_REQUEST_ID_BYTES: usize = 256;

pub(crate) const MAX_JOURNALS: usize = 10_000;
/// Over all journals. Each is a file, and a line of every checkpoint.
pub(crate) const MAX_SEGMENTS: usize = 100_000;
pub(crate) const MIN_SEGMENT_BYTES: u64 = 1 << 10;
pub(crate) const DEFAULT_SEGMENT_BYTES: u64 = 64 << 20;
pub(crate) const MAX_SEGMENT_BYTES: u64 = 1 << 30;
/// The range of protobuf's `Duration`. A longer age has no JSON form, and would break every list that held it.
pub(crate) const MAX_AGE_SECONDS: i64 = 315_576_000_000;

/// The request ids that one journal remembers.
pub(crate) const REQUESTS_PER_JOURNAL: usize = 100_000;
/// The request ids that all journals remember together.
pub(crate) const REQUESTS_IN_ALL: usize = 400_000;

pub(crate) const MAX_NODES: usize = 16;
