//! Learns a back end's schema by reflection.

use std::collections::{BTreeSet, HashMap, HashSet};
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
use super::file::File;
use super::reflection::PATHS;

const MAX_SCHEMA_BYTES: usize = 64 << 20;
const MAX_FILES: usize = 20_000;
/// How long a server gets to end the stream cleanly, which keeps a cancellation out of its log.
const GOODBYE: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    /// The back end answered, but offers no reflection, or not to the gateway.
    #[error("no reflection ({0})")]
    NoReflection(String),
    /// It did not answer.
    #[error("{0}")]
    Down(String),
    /// It answered, with something that cannot be used.
    #[error("reflection is unusable: {0}")]
    Invalid(String),
}

impl From<Status> for FetchError {
    fn from(ending: Status) -> Self {
        let text = format!("{}: {}", status::code_name(ending.code()), ending.message());
        match ending.code() {
            Code::Unimplemented | Code::Unauthenticated | Code::PermissionDenied => Self::NoReflection(text),
            Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled => Self::Down(text),
            Code::Ok => Self::Invalid("the stream ended before it answered".to_owned()),
            _ => Self::Invalid(text),
        }
    }
}

impl Schema {
    /// Asks `service` by reflection v1, then v1alpha. The caller sets the time limit.
    pub async fn fetch<S>(mut service: S) -> Result<Self, FetchError>
    where
        S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>>,
    {
        let [v1, v1alpha] = PATHS;
        let (files, services) = match download(&mut service, v1).await {
            Err(FetchError::NoReflection(_)) => download(&mut service, v1alpha).await,
            Err(invalid @ FetchError::Invalid(_)) => download(&mut service, v1alpha).await.map_err(|_| invalid),
            other => other,
        }?;
        // A large schema takes long enough to decode that it would stall calls.
        let decoding = tokio::task::spawn_blocking(|| Self::of_backend(files, services));
        decoding.await.map_err(|error| FetchError::Invalid(error.to_string()))
    }
}

async fn download<S>(service: &mut S, path: &'static str) -> Result<(Vec<File>, BTreeSet<String>), FetchError>
where
    S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>>,
{
    let mut client = Client { service, path, call: None };
    let services: BTreeSet<_> = match client.ask(MessageRequest::ListServices(String::new())).await? {
        Some(MessageResponse::ListServicesResponse(list)) => list.service.into_iter().map(|one| one.name).collect(),
        Some(MessageResponse::ErrorResponse(e)) => return Err(Status::new(e.error_code.into(), e.error_message).into()),
        _ => return Err(FetchError::Invalid("it did not list its services when asked".to_owned())),
    };
    let mut received = Received::default();
    for service in services.iter().filter(|service| !catalog::is_reserved(service)) {
        if !received.services.contains(service) {
            received.add(client.ask(MessageRequest::FileContainingSymbol(service.clone())).await?)?;
        }
    }
    let mut asked = HashSet::new();
    while let Some(import) = received.imports.pop() {
        if !received.files.contains_key(&import) && asked.insert(import.clone()) {
            received.add(client.ask(MessageRequest::FileByFilename(import)).await?)?;
        }
    }
    if let Some((questions, mut answers)) = client.call {
        drop(questions);
        let _ = tokio::time::timeout(GOODBYE, answers.next()).await;
    }
    Ok((received.files.into_values().collect(), services))
}

struct Client<'a, S> {
    service: &'a mut S,
    path: &'static str,
    call: Option<(mpsc::Sender<Bytes>, Replies)>,
}

impl<S> Client<'_, S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>>,
{
    /// Gives `None` when the server ends the call for a name that it does not know, as tonic's does.
    async fn ask(&mut self, question: MessageRequest) -> Result<Option<MessageResponse>, FetchError> {
        let question = ServerReflectionRequest { host: String::new(), message_request: Some(question) };
        let question = envelope::encode(0, &question.encode_to_vec());
        let (questions, mut answers) = match self.call.take() {
            Some(call) => {
                // If the server has stopped listening, its status says why.
                let _ = call.0.try_send(question);
                call
            }
            None => self.open(question).await?,
        };
        match answers.next().await {
            Next::Item(envelope) => {
                self.call = Some((questions, answers));
                let answer = ServerReflectionResponse::decode(envelope.payload).ok().and_then(|a| a.message_response);
                answer.map(Some).ok_or_else(|| FetchError::Invalid("an answer cannot be decoded".to_owned()))
            }
            Next::End(ending) if ending.code() == Code::NotFound => Ok(None),
            Next::End(ending) => Err(ending.into()),
        }
    }

    /// The first question goes with the call, since a server may hold its headers until it has an answer.
    async fn open(&mut self, first: Bytes) -> Result<(mpsc::Sender<Bytes>, Replies), FetchError> {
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
        let (_, chunks) = replies::split(service.call(request).await.map_err(down)?);
        Ok((questions, Replies::new(chunks, MAX_SCHEMA_BYTES)))
    }
}

#[derive(Default)]
struct Received {
    files: HashMap<String, File>,
    bytes: usize,
    services: HashSet<String>,
    /// Imports that may not have been sent yet.
    imports: Vec<String>,
}

impl Received {
    /// An answer without files is passed over: the schema reports what it lacks.
    fn add(&mut self, answer: Option<MessageResponse>) -> Result<(), FetchError> {
        let Some(MessageResponse::FileDescriptorResponse(answer)) = answer else { return Ok(()) };
        for bytes in answer.file_descriptor_proto {
            let file = File::decode(bytes.into()).map_err(|error| FetchError::Invalid(error.to_string()))?;
            if self.files.contains_key(file.name()) {
                continue;
            }
            self.bytes += file.bytes.len();
            if self.bytes > MAX_SCHEMA_BYTES || self.files.len() == MAX_FILES {
                return Err(FetchError::Invalid(format!(
                    "the schema is over {MAX_SCHEMA_BYTES} bytes or {MAX_FILES} files"
                )));
            }
            self.services.extend(file.service_names());
            self.imports.extend_from_slice(file.imports());
            self.files.insert(file.name().to_owned(), file);
        }
        Ok(())
    }
}
