//! Whether the error of a call to a back end proves that the call never ran.

use std::error::Error;
use std::sync::Arc;

use tidegate_rpc::Reason;
use tonic::Status;

#[derive(Debug, thiserror::Error)]
#[error("the call was never sent")]
struct NeverSent;

/// Notes that a call never ran, on an error whose reason leaves that open.
pub(super) fn mark(mut failure: Status) -> Status {
    failure.set_source(Arc::new(NeverSent));
    failure
}

/// Whether a call that [`Backend::send`](super::Backend::send) ended with `failure` provably never ran, in any attempt.
pub(crate) fn is_proven_by(failure: &Status) -> bool {
    Reason::of(failure).is_some_and(Reason::never_ran)
        || failure.source().is_some_and(|source| source.is::<NeverSent>())
}
