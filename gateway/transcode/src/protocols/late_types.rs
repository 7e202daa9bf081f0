//! An `Any` may hold a type that no service imports. Its back end is then asked, and the conversion is tried again.

use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use prost::Message;
use prost_types::Any;
use tidegate_rpc::Reason;
use tonic::Status;

use super::json::UnknownType;
use crate::schema::{Compatibility, Method, Schemas};

/// The most types that are asked for on behalf of one message.
const MAX_TYPES: usize = 16;

/// Whatever can be asked for a type: a service's back ends, or one process of theirs.
pub trait Describer: Send + Sync {
    /// The method at `path` in a schema that has the message `name`. `None` if it knows no such message, and an error
    /// if it has not said.
    fn describe<'a>(&'a self, path: &'a str, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Method>>, Status>>;
}

impl Describer for Schemas {
    fn describe<'a>(&'a self, path: &'a str, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Method>>, Status>> {
        self.learn_for(path, name).boxed()
    }
}

/// The method by which a call's last request was encoded. It is not kept if there can be no other than the first.
#[derive(Clone, Default)]
pub(super) struct Latest(Option<Arc<Mutex<Option<Arc<Method>>>>>);

impl Latest {
    pub(super) fn of(method: &Method) -> Self {
        Self(method.holds_any().then(Arc::default))
    }

    /// For a stream, since a tap reads all its messages by the `first` method.
    pub(super) fn hold_to(&self, first: Option<&Arc<Method>>) {
        self.0.iter().for_each(|latest| *latest.lock() = first.cloned());
    }

    pub(super) fn is_kept(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn get(&self) -> Option<Arc<Method>> {
        self.0.as_ref()?.lock().clone()
    }

    /// Like [`convert`], for the next request of a call that began with the method `first`.
    pub(super) async fn encode(
        &self,
        schemas: Option<&Schemas>,
        first: &Arc<Method>,
        bytes: usize,
        work: impl FnOnce(Arc<Method>) -> Result<Bytes, Status> + Clone + Send + 'static,
    ) -> Result<Bytes, Status> {
        let Some(latest) = &self.0 else { return convert(Direction::FromJson, None, first, bytes, work).await };
        let (before, work) = (self.get(), move |method: Arc<Method>| Ok((work(method.clone())?, method)));
        let (encoded, by) =
            convert(Direction::FromJson, schemas.map(|it| it as _), before.as_ref().unwrap_or(first), bytes, work)
                .await?;
        // Earlier messages may be sent again, and are then read by these types too.
        if before.is_some_and(|before| before.read_by(&by) != Compatibility::Full) {
            return Err(Reason::SchemaPending.error(format!("the schema of {} has just changed; try again", by.path)));
        }
        *latest.lock() = Some(by);
        Ok(encoded)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    FromJson,
    ToJson,
}

/// Runs `work`, which converts about `bytes` bytes, with `method` and then with what `describer` gives.
pub(super) async fn convert<T: Send + 'static>(
    direction: Direction,
    describer: Option<&dyn Describer>,
    method: &Arc<Method>,
    bytes: usize,
    work: impl FnOnce(Arc<Method>) -> Result<T, Status> + Clone + Send + 'static,
) -> Result<T, Status> {
    // A request may be right, and is worth repeating. A reply's call has run.
    convert_or_say_why(direction, describer, method, bytes, work).await.map_err(|failure| match failure.unanswered {
        Some(unanswered) if direction == Direction::FromJson => unanswered,
        Some(_) => Reason::ReplyNotJson.error(format!(
            "the call ran, and its replica could not be asked for a type in time, so {}",
            failure.error.message()
        )),
        None => failure.error,
    })
}

/// Like [`convert`], for a `reply` that goes to its caller. If it has no JSON, its bytes become a detail of the error.
pub(super) async fn convert_reply<T: Send + 'static>(
    describer: Option<&dyn Describer>,
    method: &Arc<Method>,
    reply: Bytes,
    work: impl FnOnce(Arc<Method>, Bytes) -> Result<T, Status> + Clone + Send + 'static,
) -> Result<T, Status> {
    let copy = reply.clone();
    let converted = convert(Direction::ToJson, describer, method, reply.len(), move |it| work(it, copy)).await;
    converted.map_err(|error| match &method.types {
        Ok(types) if Reason::of(&error) == Some(Reason::ReplyNotJson) => {
            let mut whole = tonic_types::pb::Status::decode(error.details()).unwrap_or_default();
            let type_url = format!("type.googleapis.com/{}", types.output.full_name());
            whole.details.push(Any { type_url, value: reply.into() });
            let (details, metadata) = (whole.encode_to_vec().into(), error.metadata().clone());
            Status::with_details_and_metadata(error.code(), error.message(), details, metadata)
        }
        _ => error,
    })
}

struct Unconverted {
    /// The last that was tried.
    method: Arc<Method>,
    error: Status,
    /// Why the describer has not said whether it knows a type, if that is the cause.
    unanswered: Option<Status>,
}

async fn convert_or_say_why<T: Send + 'static>(
    direction: Direction,
    describer: Option<&dyn Describer>,
    method: &Arc<Method>,
    bytes: usize,
    work: impl FnOnce(Arc<Method>) -> Result<T, Status> + Clone + Send + 'static,
) -> Result<T, Unconverted> {
    let (mut method, mut asked) = (method.clone(), 0);
    loop {
        let (work, known) = (work.clone(), method.clone());
        let error = match super::convert(bytes, move || work(known)).await {
            Ok(converted) => return Ok(converted),
            Err(error) => error,
        };
        let unknown = error.source().and_then(|cause| cause.downcast_ref()).filter(|_| asked < MAX_TYPES);
        let answer = match unknown.zip(describer) {
            Some((UnknownType(name), describer)) => describer.describe(&method.path, name).await,
            None => Ok(None),
        };
        match answer {
            // JSON can be encoded by any schema, while bytes are as they are.
            Ok(Some(later)) if direction == Direction::FromJson || !method.conflicts_with(&later) => method = later,
            answer => return Err(Unconverted { method, error, unanswered: answer.err() }),
        }
        asked += 1;
    }
}

/// The types of the details of `error`, but for the standard ones, which every schema has alike.
pub fn own_details(error: &Status) -> Vec<String> {
    let details = tonic_types::pb::Status::decode(error.details()).unwrap_or_default().details;
    let names = details.iter().filter_map(|detail| detail.type_url.rsplit('/').next());
    names.filter(|name| !name.starts_with("google.rpc.")).take(MAX_TYPES).map(str::to_owned).collect()
}

/// `method` in a schema that has the types of the details of `error`, as far as `describer` knows them.
pub async fn knowing_details(describer: &dyn Describer, method: &Arc<Method>, error: &Status) -> Arc<Method> {
    let mut method = method.clone();
    for name in own_details(error) {
        if method.input().is_some_and(|input| input.parent_pool().get_message_by_name(&name).is_none()) {
            let later = describer.describe(&method.path, &name).await.ok().flatten();
            method = later.filter(|later| !method.conflicts_with(later)).unwrap_or(method);
        }
    }
    method
}

/// `method` in a schema that has every type that `read` meets, as far as `describer` knows them. `None` if it has not
/// said whether it knows one.
pub(super) async fn knowing_types(
    describer: &dyn Describer,
    method: &Arc<Method>,
    bytes: usize,
    read: impl FnOnce(&Method) -> Result<(), Status> + Clone + Send + 'static,
) -> Option<Arc<Method>> {
    let read = move |method: Arc<Method>| read(&method).map(|()| method);
    match convert_or_say_why(Direction::ToJson, Some(describer), method, bytes, read).await {
        Ok(method) | Err(Unconverted { method, unanswered: None, .. }) => Some(method),
        Err(_) => None,
    }
}
