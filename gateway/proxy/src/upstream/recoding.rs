//! A request that the gateway has encoded is encoded anew for a replica that would misread it.

use std::sync::Arc;

use bytes::Bytes;
use gateway_transcode::Converted;
use gateway_transcode::schema::{Compatibility, Method};
use tidegate_rpc::{Reason, retry};
use tonic::Status;

use super::backend::Backend;
use super::description;
use super::lease::Lease;
use super::replica::Replica;

/// For one attempt.
pub(super) struct Recoding {
    converted: Converted,
    reader: Arc<Method>,
    replica: Arc<Replica>,
    /// The chunk that is to be sent next.
    ready: Option<Bytes>,
}

impl Recoding {
    /// `None` if the request can go by `lease` as it is. After an error nothing may be sent there.
    pub(super) fn plan(converted: &Converted, lease: &Lease, backend: &Backend) -> Result<Option<Box<Self>>, Status> {
        let reader = reader(&converted.by.path, lease, backend).map_err(retry::mark_unsent)?;
        let Some(reader) = reader.filter(|it| converted.by.conflicts_with(it)) else { return Ok(None) };
        let mut recoding = Self { converted: converted.clone(), reader, replica: lease.replica.clone(), ready: None };
        if let Some(whole) = &converted.whole {
            recoding
                .chunk(whole)
                .inspect_err(|_| description::redial(&lease.slot.link()))
                .map_err(retry::mark_unsent)?;
        }
        Ok(Some(Box::new(recoding)))
    }

    /// What to send in place of `original`, until it is `sent`.
    pub(super) fn chunk(&mut self, original: &Bytes) -> Result<&Bytes, Status> {
        let recoded = self.ready.take().map_or_else(|| self.converted.recode(original, &self.reader), Ok);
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

/// The method at `path` as the other end of `lease` has it. One that does not say is taken to be like the rest of its
/// back end, if those agree.
pub(super) fn reader(path: &str, lease: &Lease, backend: &Backend) -> Result<Option<Arc<Method>>, Status> {
    if let Some(schema) = &lease.schema {
        return Ok(schema.method(path).cloned());
    }
    let mut known = backend.schemas().into_iter().filter_map(|schema| schema.method(path).cloned());
    let Some(first) = known.next() else { return Ok(None) };
    match known.map(|other| first.read_by(&other)).find(|it| matches!(it, Compatibility::Conflict(_))) {
        Some(Compatibility::Conflict(name)) => Err(Reason::SchemaDiffers.error(format!(
            "{} has not said which schema it has, and the replicas disagree about {name}; check its reflection",
            lease.replica
        ))),
        _ => Ok(Some(first)),
    }
}
