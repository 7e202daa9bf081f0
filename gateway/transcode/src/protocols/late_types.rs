//! An `Any` may hold a type that no service imports. Its back end is then asked, and the conversion is tried again.

use std::error::Error;
use std::sync::Arc;

use prost::Message;
use tonic::{Code, Status};

use super::json::UnknownType;
use crate::schema::{Method, Schemas};

/// The most types that are asked for on behalf of one message.
const MAX_TYPES: usize = 16;

/// Runs `work`, which converts about `bytes` bytes, with `method` and then with later `schemas`, if given.
pub(super) async fn convert<T: Send + 'static>(
    schemas: Option<&Schemas>,
    method: &Arc<Method>,
    bytes: usize,
    work: impl FnOnce(Arc<Method>) -> Result<T, Status> + Clone + Send + 'static,
) -> Result<T, Status> {
    let (mut method, mut asked) = (method.clone(), 0);
    loop {
        let (work, known) = (work.clone(), method.clone());
        let error = match super::convert(bytes, move || work(known)).await {
            Ok(converted) => return Ok(converted),
            Err(error) => error,
        };
        let unknown = error.source().and_then(|cause| cause.downcast_ref()).filter(|_| asked < MAX_TYPES);
        let Some((UnknownType(name), schemas)) = unknown.zip(schemas) else { return Err(error) };
        let later = match Box::pin(schemas.learn_for(&method.path, name)).await {
            Ok(Some(later)) if !method.conflicts_with(&later) => later,
            // A request may be right, and is worth repeating. A reply's call has run.
            Err(unanswered) if error.code() == Code::InvalidArgument => return Err(unanswered),
            _ => return Err(error),
        };
        (method, asked) = (later, asked + 1);
    }
}

/// `method` in a schema that has the types of the details of `error`, as far as its back end knows them.
pub(super) async fn knowing_details(schemas: &Schemas, method: &Arc<Method>, error: &Status) -> Arc<Method> {
    let (mut method, status) = (method.clone(), tonic_types::pb::Status::decode(error.details()).unwrap_or_default());
    for name in status.details.iter().take(MAX_TYPES).filter_map(|detail| detail.type_url.rsplit('/').next()) {
        if method.input().is_some_and(|input| input.parent_pool().get_message_by_name(name).is_none()) {
            let later = schemas.learn_for(&method.path, name).await.ok().flatten();
            method = later.filter(|later| !method.conflicts_with(later)).unwrap_or(method);
        }
    }
    method
}
