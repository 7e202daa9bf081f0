//! A request that the gateway has encoded is encoded anew for a replica that would misread it.

use std::cell::Cell;
use std::sync::Arc;

use bytes::Bytes;
use gateway_transcode::Converted;
use gateway_transcode::schema::Method;
use tidegate_rpc::{Reason, retry};
use tonic::Status;

use super::attempt::NotSent;
use super::backend::Backend;
use super::description::{self, Description};
use super::lease::Lease;
use super::replica::Replica;

/// For one attempt.
pub(super) struct Recoding {
    converted: Converted,
    reader: Arc<Method>,
    backend: Arc<Backend>,
    replica: Arc<Replica>,
    /// The chunk that is to be sent next.
    ready: Option<Bytes>,
    /// The back end is being asked for a type that the last chunk holds.
    awaits_type: bool,
}

impl Recoding {
    /// `None` if the request can go by `lease` as it is. After an error nothing may be sent there.
    pub(super) fn plan(
        converted: &Converted,
        lease: &Lease,
        backend: &Arc<Backend>,
    ) -> Result<Option<Box<Self>>, NotSent> {
        let unfit = |refusal| NotSent::Unfit {
            replica: lease.replica.clone(),
            size: None,
            refusal: retry::mark_unsent(refusal),
        };
        let reader = reader(&converted.by.path, &lease.description, &lease.replica, backend).map_err(unfit)?;
        let Some(reader) = reader.filter(|reader| converted.by.may_be_misread_by(reader)) else { return Ok(None) };
        let (converted, backend, replica) = (converted.clone(), backend.clone(), lease.replica.clone());
        let mut recoding = Self { converted, reader, backend, replica, ready: None, awaits_type: false };
        if let Some(Err(refusal)) = recoding.converted.whole.clone().map(|whole| recoding.chunk(&whole).map(drop)) {
            if recoding.awaits_type {
                return Err(NotSent::Early(retry::mark_unsent(refusal)));
            }
            description::redial(&lease.slot.link());
            return Err(unfit(refusal));
        }
        Ok(Some(Box::new(recoding)))
    }

    /// What to send in place of `original`, until it is `sent`.
    pub(super) fn chunk(&mut self, original: &Bytes) -> Result<&Bytes, Status> {
        let awaits_type = Cell::new(false);
        let is_opaque = |name: &str| {
            let is_opaque = self.backend.has_no_type(name);
            awaits_type.set(!is_opaque && self.backend.schema().is_none_or(|schema| !schema.has_message(name)));
            is_opaque
        };
        let recoded = self.ready.take().map_or_else(|| self.converted.recode(original, &self.reader, &is_opaque), Ok);
        self.awaits_type = awaits_type.get();
        let (replica, path) = (&self.replica, &self.reader.path);
        Ok(self.ready.insert(recoded.map_err(|fault| {
            Reason::SchemaDiffers.error(format!(
                "{replica} has another schema, and would misread this request to {path}: {fault}; finish or undo its \
                 release, or give a renamed field its old json_name"
            ))
        })?))
    }

    pub(super) fn sent(&mut self) {
        self.ready = None;
    }
}

/// The method at `path` as a connection to `replica` has it. One with no reflection is taken to be like the rest of its
/// back end, if those agree.
pub(super) fn reader(
    path: &str,
    description: &Description,
    replica: &Replica,
    backend: &Backend,
) -> Result<Option<Arc<Method>>, Status> {
    match description {
        Description::Known(schema) => Ok(schema.method(path).cloned()),
        Description::Pending(cause) => {
            Err(Reason::SchemaPending.error(format!("{replica} has not said which schema it has: {cause}; try again")))
        }
        Description::None => {
            let mut known = backend.schemas().into_iter().filter_map(|schema| schema.method(path).cloned());
            let first = known.next();
            if first.as_ref().is_some_and(|first| known.any(|other| first.conflicts_with(&other))) {
                let message = format!("{replica} has no reflection, and the others disagree about {path}; turn it on");
                return Err(Reason::SchemaDiffers.error(message));
            }
            Ok(first)
        }
    }
}
