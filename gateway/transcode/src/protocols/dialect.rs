//! How REST and Connect write the outcome of a call: they differ in their errors and trailers.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use gateway_transport::body::Body;
use gateway_transport::metadata::PUSHBACK;
use http::header::{ALLOW, CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER, VARY, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, Uri};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage};
use prost_types::Any;
use serde_json::{Value, json};
use tidegate_rpc::{Reason, status};
use tonic::{Code, Status};

use super::compression::{self, GZIP, WORTH_COMPRESSING};
use super::rest::{asks_for_google_json, query_pairs};
use super::{HttpConfig, exchange, json, refusal, response};
use crate::schema::standard_types;

pub(super) const JSON: &str = "application/json";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    Rest,
    /// REST as Google's clients read it: an error is that of AIP-193, and a stream is an array.
    Google,
    Connect,
}

/// A whole response body.
pub(super) struct Content {
    pub(super) content_type: HeaderValue,
    pub(super) bytes: Bytes,
}

impl Content {
    pub(super) fn new(content_type: &'static str, bytes: impl Into<Bytes>) -> Self {
        Self { content_type: HeaderValue::from_static(content_type), bytes: bytes.into() }
    }

    pub(super) async fn into_response(self, mut headers: HeaderMap, accepts_gzip: bool) -> Response<Body> {
        let Self { content_type, mut bytes } = self;
        headers.insert(CONTENT_TYPE, content_type);
        if bytes.len() >= WORTH_COMPRESSING {
            headers.append(VARY, HeaderValue::from_static("accept-encoding"));
            if accepts_gzip {
                bytes = compression::gzip(bytes).await;
                headers.insert(CONTENT_ENCODING, GZIP);
            }
        }
        let mut response = Response::new(Body::full(bytes));
        *response.headers_mut() = headers;
        response
    }
}

impl Dialect {
    pub(super) fn of_rest(uri: &Uri) -> Self {
        let query = uri.query().filter(|query| query.contains("alt=")).unwrap_or_default();
        let is_google = query_pairs(query).any(|(name, value)| asks_for_google_json(&name, &value));
        if is_google { Self::Google } else { Self::Rest }
    }

    /// Turns a refusal, from before any call was made, into a response.
    pub(super) fn settle(self, outcome: Result<Response<Body>, Status>) -> Response<Body> {
        outcome.unwrap_or_else(|error| self.failure(&error, HeaderMap::new(), None))
    }

    /// The response for a call that failed before any reply was sent. `types` may know the error's details.
    pub(super) fn failure(
        self,
        error: &Status,
        mut headers: HeaderMap,
        types: Option<&DescriptorPool>,
    ) -> Response<Body> {
        let body = self.error_json(error, types);
        let body = if self == Self::Google { json!({ "error": body }) } else { body };
        let mut response = response(JSON, Body::full(body.to_string()));
        *response.status_mut() = match refusal::http_status(error) {
            // Connect gives an unknown encoding the plain status of its code.
            StatusCode::UNSUPPORTED_MEDIA_TYPE if self == Self::Connect && error.code() == Code::Unimplemented => {
                StatusCode::NOT_IMPLEMENTED
            }
            status => status,
        };
        let mut trailers = exchange::trailers(error);
        // Such as a redirect to a login. Connect's statuses follow from its codes, and no denial may look like success.
        if let Some(wanted) =
            trailers.remove(status::HTTP_STATUS).and_then(|it| StatusCode::from_bytes(it.as_bytes()).ok())
            && self != Self::Connect
            && Reason::of(error) == Some(Reason::AuthorizationDenied)
        {
            *response.status_mut() = if wanted.is_success() { StatusCode::FORBIDDEN } else { wanted };
        }
        if error.code() == Code::Unauthenticated && !headers.contains_key(WWW_AUTHENTICATE) {
            // HTTP requires a challenge with every 401. A back end's own comes first.
            let challenge = trailers.remove(WWW_AUTHENTICATE).unwrap_or(HeaderValue::from_static("Bearer"));
            headers.insert(WWW_AUTHENTICATE, challenge);
        }
        headers.extend(trailers.remove(ALLOW).map(|allowed| (ALLOW, allowed)));
        let pushback = trailers.get(PUSHBACK).and_then(|ms| ms.to_str().ok()?.parse::<u32>().ok());
        headers.extend(pushback.map(|ms| (RETRY_AFTER, ms.div_ceil(1000).into())));
        self.add_trailers(&mut headers, &trailers);
        response.headers_mut().extend(headers);
        // For metrics and logs, since an HTTP status stands for several codes.
        response.extensions_mut().insert(error.code());
        response
    }

    pub(super) fn add_trailers(self, headers: &mut HeaderMap, trailers: &HeaderMap) {
        for (name, value) in trailers {
            let name = match self {
                Self::Rest | Self::Google => Ok(name.clone()),
                Self::Connect => HeaderName::try_from(format!("trailer-{name}")),
            };
            if let Ok(name) = name {
                headers.append(name, value.clone());
            }
        }
    }

    pub(super) fn error_json(self, error: &Status, types: Option<&DescriptorPool>) -> Value {
        let details = tonic_types::pb::Status::decode(error.details()).unwrap_or_default().details;
        // Its detail is a whole reply, which has just failed to be read by those types.
        let types = types.filter(|_| Reason::of(error) != Some(Reason::ReplyNotJson));
        let details: Vec<_> = details.iter().map(|detail| self.detail_json(detail, types)).collect();
        let code = match (self, error.code()) {
            (Self::Rest, code) => json!(code as i32),
            (Self::Google, _) => json!(refusal::http_status(error).as_u16()),
            // Connect has no code for these, and its clients take 405 and 415 for this one.
            (Self::Connect, _)
                if matches!(Reason::of(error), Some(Reason::HttpMethodNotAllowed | Reason::ContentTypeUnsupported)) =>
            {
                json!("unknown")
            }
            (Self::Connect, Code::Cancelled) => json!("canceled"),
            (Self::Connect, code) => json!(status::code_name(code).to_ascii_lowercase()),
        };
        let mut object = json!({ "code": code, "message": error.message() });
        if self == Self::Google {
            object["status"] = status::code_name(error.code()).into();
        }
        if !details.is_empty() {
            object["details"] = details.into();
        }
        object
    }

    fn detail_json(self, detail: &Any, types: Option<&DescriptorPool>) -> Value {
        let decoded = types.into_iter().chain([standard_types()]).find_map(|types| {
            let mut any = DynamicMessage::new(types.get_message_by_name("google.protobuf.Any")?);
            any.transcode_from(detail).ok()?;
            serde_json::from_slice::<Value>(&json::write(&any, &HttpConfig::default()).ok()?).ok()
        });
        if self != Self::Connect {
            let undecoded = || json!({ "@type": detail.type_url, "value": BASE64_STANDARD.encode(&detail.value) });
            return decoded.unwrap_or_else(undecoded);
        }
        let name = detail.type_url.rsplit('/').next();
        let mut object = json!({ "type": name, "value": status::BASE64.encode(&detail.value) });
        if let Some(Value::Object(mut fields)) = decoded {
            fields.remove("@type");
            object["debug"] = fields.into();
        }
        object
    }
}
