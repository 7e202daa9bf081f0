//! Learns a back end's schema by reflection.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use gateway_transport::body::Body;
use gateway_transport::envelope;
use gateway_transport::replies::{self, Next, Replies};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use prost::Message;
use tidegate_rpc::{BoxError, catalog, status};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use tonic_reflection::pb::v1::{ServerReflectionRequest, ServerReflectionResponse};
use tower::{Service, ServiceExt};

use super::Schema;
use super::received::{Linker, MAX_SCHEMA_BYTES, Received};
use super::reflection::PATHS;
use crate::compression::Encoding;

/// How often missing types are asked for, and how many of them each time.
const MAX_ROUNDS: usize = 8;
const MAX_MISSING: usize = 1000;
/// How long a server gets to end the stream cleanly, which keeps a cancellation out of its log.
const GOODBYE: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    /// The back end answered, but offers no reflection, or not to the gateway.
    #[error("no reflection ({1})")]
    NoReflection(Code, String),
    /// It, or a proxy before it, answered with a code that asks to be tried later.
    #[error("{1}")]
    Busy(Code, String),
    /// It was not reached, or did not answer.
    #[error("{0}")]
    Down(String),
    /// It answered, with something that cannot be used.
    #[error("reflection is unusable: {1}")]
    Invalid(Code, String),
}

impl FetchError {
    pub(super) fn invalid(cause: impl Into<String>) -> Self {
        Self::Invalid(Code::DataLoss, cause.into())
    }

    /// The code of an answer that trying later would not change.
    pub fn lasting_code(&self) -> Option<Code> {
        match self {
            Self::NoReflection(code, _) | Self::Invalid(code, _) => Some(*code),
            Self::Busy(..) | Self::Down(_) => None,
        }
    }
}

/// Whether `code` comes from a server that is overloaded or limits its callers, or from a proxy that has no server.
pub fn is_busy(code: Code) -> bool {
    matches!(code, Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::ResourceExhausted)
}

/// Whether `code` says that there is no reflection, or none for the gateway.
pub fn is_denial(code: Code) -> bool {
    matches!(code, Code::Unimplemented | Code::Unauthenticated | Code::PermissionDenied)
}

impl From<Status> for FetchError {
    fn from(ending: Status) -> Self {
        let text = format!("{}: {}", status::code_name(ending.code()), ending.message());
        match ending.code() {
            Code::Ok => Self::invalid("the stream ended before it answered"),
            code if is_denial(code) => Self::NoReflection(code, text),
            code if is_busy(code) => Self::Busy(code, text),
            code => Self::Invalid(code, text),
        }
    }
}

/// The versions of reflection, in the order in which to try them: at first v1, and later the one that last answered.
///
/// So a fetch is one call, and the next one reaches the next server of a proxy that takes them in turns.
#[derive(Clone, Copy)]
pub struct ReflectionOrder {
    paths: [&'static str; 2],
    unimplemented: u32,
    first_error: Option<Code>,
}

impl Default for ReflectionOrder {
    fn default() -> Self {
        Self { paths: PATHS, unimplemented: 0, first_error: None }
    }
}

impl ReflectionOrder {
    /// The version that is tried first.
    pub fn first(&self) -> &'static str {
        self.paths[0]
    }

    /// How the version that the last fetch tried first has failed, if it has, and is not just unimplemented.
    pub fn first_error(&self) -> Option<Code> {
        self.first_error
    }

    /// How many versions the last fetch found to be unimplemented, before one gave any other answer.
    pub fn unimplemented(&self) -> u32 {
        self.unimplemented
    }
}

impl Schema {
    /// Asks `service` for its services and for the types that are `wanted` beside them. The caller sets the time limit.
    pub async fn fetch<S>(
        mut service: S,
        order: &mut ReflectionOrder,
        wanted: &BTreeSet<String>,
        linker: &Linker,
    ) -> Result<Self, FetchError>
    where
        S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>>,
    {
        let is_unimplemented = |outcome: &_| matches!(outcome, Err(FetchError::NoReflection(Code::Unimplemented, _)));
        (order.unimplemented, order.first_error) = (0, None);
        let first = download(&mut service, order.paths[0], wanted, linker).await;
        let Some(code) = first.as_ref().err().and_then(FetchError::lasting_code) else { return first };
        order.first_error = (code != Code::Unimplemented).then_some(code);
        let second = download(&mut service, order.paths[1], wanted, linker).await;
        order.unimplemented = [&first, &second].into_iter().take_while(|it| is_unimplemented(it)).map(|_| 1).sum();
        // A rate limit may have room for just one call, which the missing version must not take each time.
        if second.is_ok() || (is_unimplemented(&first) && matches!(second, Err(FetchError::Busy(..)))) {
            order.paths.reverse();
        }
        // That the other version is missing would hide why this one was refused.
        if second.is_err() && !is_unimplemented(&first) { first } else { second }
    }

    /// The same schema with the `wanted` types, for which alone `service` is asked. `None` if its answers show another
    /// release. The caller sets the time limit.
    pub async fn extended<S>(
        &self,
        mut service: S,
        order: &ReflectionOrder,
        wanted: &BTreeSet<String>,
        linker: &Linker,
    ) -> Result<Option<Self>, FetchError>
    where
        S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>>,
    {
        let mut received = Received::beginning_with(&self.files);
        let mut client = Client { service: &mut service, path: order.first(), call: None };
        client.complete(&mut received, wanted.iter().filter(|name| !self.has_message(name)).cloned().collect()).await?;
        if received.has_two_of_a_name {
            client.close().await;
            return Ok(None);
        }
        let services = self.services().map(str::to_owned).collect();
        client.finish(received, &services, linker).await.map(Some)
    }

    /// Whether the reflection of `service` has a file for `symbol`. The caller sets the time limit.
    pub async fn is_known_to<S>(mut service: S, symbol: &str) -> Result<bool, FetchError>
    where
        S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>>,
    {
        for path in PATHS {
            let mut client = Client { service: &mut service, path, call: None };
            let answer = client.ask(MessageRequest::FileContainingSymbol(symbol.to_owned())).await;
            client.close().await;
            if !matches!(answer, Err(FetchError::NoReflection(..))) {
                return Ok(matches!(answer?, Some(MessageResponse::FileDescriptorResponse(_))));
            }
        }
        Ok(false)
    }
}

async fn download<S>(
    service: &mut S,
    path: &'static str,
    wanted: &BTreeSet<String>,
    linker: &Linker,
) -> Result<Schema, FetchError>
where
    S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>>,
{
    let mut client = Client { service, path, call: None };
    let services: BTreeSet<_> = match client.ask(MessageRequest::ListServices(String::new())).await? {
        Some(MessageResponse::ListServicesResponse(list)) => list.service.into_iter().map(|one| one.name).collect(),
        Some(MessageResponse::ErrorResponse(e)) => return Err(Status::new(e.error_code.into(), e.error_message).into()),
        _ => return Err(FetchError::invalid("it did not list its services when asked")),
    };
    let mut received = Received::default();
    for service in services.iter().filter(|service| !catalog::is_reserved(service)) {
        if !received.services.contains(service) {
            received.add(client.ask(MessageRequest::FileContainingSymbol(service.clone())).await?)?;
        }
    }
    client.complete(&mut received, wanted.iter().cloned().collect()).await?;
    client.finish(received, &services, linker).await
}

struct Client<'a, S> {
    service: &'a mut S,
    path: &'static str,
    call: Option<Call>,
}

struct Call {
    questions: mpsc::Sender<Bytes>,
    answers: Replies,
    encoding: Encoding,
}

impl<S> Client<'_, S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>>,
{
    /// Asks for `symbols`, and then for every import that has not come.
    async fn complete(&mut self, received: &mut Received, symbols: Vec<String>) -> Result<(), FetchError> {
        for symbol in symbols {
            match self.ask(MessageRequest::FileContainingSymbol(symbol)).await {
                // Some servers fail the call over a name that they cannot place.
                Err(FetchError::Invalid(..)) => {}
                answer => received.add(answer?)?,
            }
        }
        while let Some(import) = received.imports.pop() {
            if !received.files.contains_key(&import) && received.asked.insert(import.clone()) {
                received.add(self.ask(MessageRequest::FileByFilename(import)).await?)?;
            }
        }
        Ok(())
    }

    async fn finish(
        mut self,
        mut received: Received,
        services: &BTreeSet<String>,
        linker: &Linker,
    ) -> Result<Schema, FetchError> {
        let (mut schema, mut asked) = (linker.link(&received, services).await?, HashSet::new());
        // What a file lacks shows only once it is linked, and what is sent for that may lack more.
        for _ in 0..MAX_ROUNDS {
            let unasked = schema.missing.iter().filter(|name| asked.insert((*name).clone()));
            let files = received.files.len();
            self.complete(&mut received, unasked.take(MAX_MISSING).cloned().collect()).await?;
            if received.files.len() == files {
                break;
            }
            schema = linker.link(&received, services).await?;
        }
        self.close().await;
        Ok(schema)
    }

    async fn close(self) {
        if let Some(Call { questions, mut answers, .. }) = self.call {
            drop(questions);
            let _ = tokio::time::timeout(GOODBYE, answers.next()).await;
        }
    }

    /// Gives `None` when the server ends the call for a name that it does not know, as tonic's does.
    async fn ask(&mut self, question: MessageRequest) -> Result<Option<MessageResponse>, FetchError> {
        let question = ServerReflectionRequest { host: String::new(), message_request: Some(question) };
        let question = envelope::encode(0, &question.encode_to_vec());
        let mut call = match self.call.take() {
            Some(call) => {
                // If the server has stopped listening, its status says why.
                let _ = call.questions.try_send(question);
                call
            }
            None => self.open(question).await?,
        };
        match call.answers.next().await {
            Next::Item(envelope) => {
                let answer = call.encoding.open(envelope, MAX_SCHEMA_BYTES).await;
                let answer = answer.map_err(|fault| FetchError::invalid(format!("an answer {fault}")))?;
                self.call = Some(call);
                let answer = ServerReflectionResponse::decode(answer).ok().and_then(|a| a.message_response);
                answer.map(Some).ok_or_else(|| FetchError::invalid("an answer cannot be decoded"))
            }
            Next::End(ending) if ending.code() == Code::NotFound => Ok(None),
            Next::End(ending) => Err(ending.into()),
        }
    }

    /// The first question goes with the call, since a server may hold its headers until it has an answer.
    async fn open(&mut self, first: Bytes) -> Result<Call, FetchError> {
        let (questions, later) = mpsc::channel(1);
        let frames = stream::iter([first]).chain(ReceiverStream::new(later)).map(|bytes| Ok(Frame::data(bytes)));
        let request = Request::post(self.path)
            .version(http::Version::HTTP_2)
            .header(http::header::CONTENT_TYPE, "application/grpc")
            .header(http::header::TE, "trailers")
            .body(Body::new(StreamBody::new(frames)))
            .expect("the request is made of constants");
        let down = |error: S::Error| FetchError::Down(status::root_cause(&*error.into()).to_string());
        let service = self.service.ready().await.map_err(down)?;
        let (headers, chunks) = replies::split(service.call(request).await.map_err(down)?);
        Ok(Call { questions, answers: Replies::new(chunks, MAX_SCHEMA_BYTES), encoding: Encoding::of(&headers) })
    }
}
