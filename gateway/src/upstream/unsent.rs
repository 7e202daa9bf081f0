//! The reasons of the errors which prove that a call never ran.

use std::error::Error;
use std::sync::Arc;

use tidegate_rpc::status;
use tonic::Status;

pub(crate) const NO_REPLICA: &str = "NO_REPLICA";
pub(super) const BACKEND_REFUSED: &str = "BACKEND_REFUSED";
pub(super) const BACKEND_BUSY: &str = "BACKEND_BUSY";
pub(super) const CONNECTIONS_FULL: &str = "CONNECTIONS_FULL";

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
    matches!(status::reason(failure), Some(NO_REPLICA | BACKEND_REFUSED | BACKEND_BUSY | CONNECTIONS_FULL))
        || failure.source().is_some_and(|source| source.is::<NeverSent>())
}
