//! Whether a call that failed provably never ran, and so is safe to send again whatever it does.

use std::error::Error;
use std::sync::Arc;

use tonic::Status;

use crate::Reason;

#[derive(Debug, thiserror::Error)]
#[error("the call was never sent")]
struct NeverSent;

/// Whether the peer has promised that it did nothing with a stream (RFC 9113, section 8.7).
///
/// `h2` gives a peer's GOAWAY as the error only to streams above its last stream id.
pub fn is_refusal(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
}

/// Notes that a call never ran, on an error whose reason leaves that open. The note stays in this process.
pub fn mark_unsent(mut failure: Status) -> Status {
    failure.set_source(Arc::new(NeverSent));
    failure
}

/// Whether no attempt at the call that ended with `failure` ran.
pub fn never_ran(failure: &Status) -> bool {
    Reason::of(failure).is_some_and(Reason::never_ran)
        || failure.source().is_some_and(|source| source.is::<NeverSent>())
}
