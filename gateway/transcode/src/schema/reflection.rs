//! One reflection service for everything behind the gateway. v1 and v1alpha are the same on the wire.

use std::collections::HashSet;

use gateway_transport::body::Body;
use tonic::server::Grpc;
use tonic::{Code, Streaming};
use tonic_prost::ProstCodec;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use tonic_reflection::pb::v1::{
    ErrorResponse, ExtensionNumberResponse, FileDescriptorResponse, ListServiceResponse, ServerReflectionRequest,
    ServerReflectionResponse, ServiceResponse,
};

use super::{SchemaSnapshot, Schemas};

/// The method of each version, newest first.
pub(super) const PATHS: [&str; 2] = [
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
];
/// A question is only a name.
const MAX_QUESTION_BYTES: usize = 64 << 10;

pub fn serves(path: &str) -> bool {
    PATHS.contains(&path)
}

pub async fn answer(schemas: Schemas, request: http::Request<Body>) -> http::Response<Body> {
    let handler = tower::service_fn(move |request: tonic::Request<Streaming<ServerReflectionRequest>>| {
        let (schemas, mut questions) = (schemas.clone(), request.into_inner());
        let answers = async_stream::try_stream! {
            // One snapshot for as long as it will do, so that the stream's files fit together.
            let (mut snapshot, mut sent) = (schemas.discovered().await, HashSet::new());
            while let Some(question) = questions.message().await? {
                if let Some(MessageRequest::FileContainingSymbol(symbol)) = &question.message_request
                    && let symbol = symbol.trim_start_matches('.')
                    && !snapshot.merged().symbols.contains_key(symbol)
                    && let Some(later) = schemas.learn_anywhere(symbol).await
                {
                    snapshot = later;
                }
                let answer = look_up(&snapshot, question.message_request.as_ref(), &mut sent);
                yield ServerReflectionResponse {
                    valid_host: question.host.clone(),
                    original_request: Some(question),
                    message_response: Some(answer.unwrap_or_else(MessageResponse::ErrorResponse)),
                };
            }
        };
        std::future::ready(Ok(tonic::Response::new(answers)))
    });
    let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_QUESTION_BYTES);
    grpc.streaming(handler, request).await.map(Body::new)
}

fn look_up(
    snapshot: &SchemaSnapshot,
    question: Option<&MessageRequest>,
    sent: &mut HashSet<String>,
) -> Result<MessageResponse, ErrorResponse> {
    let error = |code: Code, error_message| ErrorResponse { error_code: code as i32, error_message };
    let unknown = |what: &str| error(Code::NotFound, format!("no schema has {what}"));
    let name: &str = match question.ok_or_else(|| error(Code::InvalidArgument, "the request is empty".to_owned()))? {
        MessageRequest::ListServices(_) => {
            let service = snapshot.services().map(|name| ServiceResponse { name: name.to_owned() }).collect();
            return Ok(MessageResponse::ListServicesResponse(ListServiceResponse { service }));
        }
        MessageRequest::AllExtensionNumbersOfType(name) => {
            let merged = snapshot.merged();
            merged.symbols.get(name).ok_or_else(|| unknown(name))?;
            return Ok(MessageResponse::AllExtensionNumbersResponse(ExtensionNumberResponse {
                base_type_name: name.clone(),
                extension_number: merged.extensions.get(name).into_iter().flatten().map(|(n, _)| *n).collect(),
            }));
        }
        MessageRequest::FileByFilename(name) => name,
        MessageRequest::FileContainingSymbol(symbol) => {
            snapshot.merged().symbols.get(symbol.trim_start_matches('.')).ok_or_else(|| unknown(symbol))?
        }
        MessageRequest::FileContainingExtension(wanted) => (snapshot.merged().extensions.get(&wanted.containing_type))
            .and_then(|numbers| numbers.get(&wanted.extension_number))
            .ok_or_else(|| unknown(&format!("extension {} of {}", wanted.extension_number, wanted.containing_type)))?,
    };
    let files = snapshot.merged().with_imports(name, sent).ok_or_else(|| unknown(name))?;
    let file_descriptor_proto = files.into_iter().map(Vec::from).collect();
    Ok(MessageResponse::FileDescriptorResponse(FileDescriptorResponse { file_descriptor_proto }))
}
