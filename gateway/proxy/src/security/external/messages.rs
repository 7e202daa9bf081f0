//! The fields of `envoy.service.auth.v3` that are used, declared by their numbers.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Message)]
pub(super) struct CheckRequest {
    #[prost(message, tag = 1)]
    pub(super) attributes: Option<AttributeContext>,
}

#[derive(Message)]
pub(super) struct AttributeContext {
    #[prost(message, tag = 1)]
    pub(super) source: Option<Peer>,
    #[prost(message, tag = 4)]
    pub(super) request: Option<TimedRequest>,
    #[prost(btree_map = "string, string", tag = 10)]
    pub(super) context_extensions: BTreeMap<String, String>,
}

#[derive(Message)]
pub(super) struct Peer {
    #[prost(message, tag = 1)]
    pub(super) address: Option<Address>,
    #[prost(string, tag = 4)]
    pub(super) principal: String,
}

#[derive(Message)]
pub(super) struct Address {
    #[prost(message, tag = 1)]
    pub(super) socket_address: Option<SocketAddress>,
}

#[derive(Message)]
pub(super) struct SocketAddress {
    #[prost(string, tag = 2)]
    pub(super) address: String,
    #[prost(uint32, optional, tag = 3)]
    pub(super) port_value: Option<u32>,
}

#[derive(Message)]
pub(super) struct TimedRequest {
    #[prost(message, tag = 1)]
    pub(super) time: Option<prost_types::Timestamp>,
    #[prost(message, tag = 2)]
    pub(super) http: Option<HttpRequest>,
}

#[derive(Message)]
pub(super) struct HttpRequest {
    #[prost(string, tag = 1)]
    pub(super) id: String,
    #[prost(string, tag = 2)]
    pub(super) method: String,
    #[prost(btree_map = "string, string", tag = 3)]
    pub(super) headers: BTreeMap<String, String>,
    /// With the query.
    #[prost(string, tag = 4)]
    pub(super) path: String,
    #[prost(string, tag = 5)]
    pub(super) host: String,
    #[prost(string, tag = 6)]
    pub(super) scheme: String,
    /// -1 if it is not known.
    #[prost(int64, tag = 9)]
    pub(super) size: i64,
}

#[derive(Message)]
pub(super) struct CheckResponse {
    #[prost(message, tag = 1)]
    pub(super) status: Option<Outcome>,
    #[prost(message, tag = 2)]
    pub(super) denied_response: Option<DeniedHttpResponse>,
    #[prost(message, tag = 3)]
    pub(super) ok_response: Option<OkHttpResponse>,
    #[prost(message, tag = 5)]
    pub(super) error_response: Option<DeniedHttpResponse>,
}

/// `google.rpc.Status`.
#[derive(Message)]
pub(super) struct Outcome {
    #[prost(int32, tag = 1)]
    pub(super) code: i32,
}

#[derive(Message)]
pub(super) struct DeniedHttpResponse {
    #[prost(message, tag = 1)]
    pub(super) status: Option<HttpStatus>,
    #[prost(message, repeated, tag = 2)]
    pub(super) headers: Vec<HeaderValueOption>,
    #[prost(string, tag = 3)]
    pub(super) body: String,
}

#[derive(Message)]
pub(super) struct HttpStatus {
    #[prost(uint32, tag = 1)]
    pub(super) code: u32,
}

#[derive(Message)]
pub(super) struct OkHttpResponse {
    #[prost(message, repeated, tag = 2)]
    pub(super) headers: Vec<HeaderValueOption>,
    #[prost(string, repeated, tag = 5)]
    pub(super) headers_to_remove: Vec<String>,
    #[prost(message, repeated, tag = 6)]
    pub(super) response_headers_to_add: Vec<HeaderValueOption>,
    #[prost(message, repeated, tag = 7)]
    pub(super) query_parameters_to_set: Vec<Pair>,
    #[prost(string, repeated, tag = 8)]
    pub(super) query_parameters_to_remove: Vec<String>,
}

#[derive(Message)]
pub(super) struct HeaderValueOption {
    #[prost(message, tag = 1)]
    pub(super) header: Option<Pair>,
    #[prost(message, tag = 2)]
    pub(super) append: Option<bool>,
    #[prost(int32, tag = 3)]
    pub(super) append_action: i32,
}

/// Both `HeaderValue` and `QueryParameter`.
#[derive(Message)]
pub(super) struct Pair {
    #[prost(string, tag = 1)]
    pub(super) key: String,
    #[prost(string, tag = 2)]
    pub(super) value: String,
    #[prost(bytes, tag = 3)]
    pub(super) raw_value: Vec<u8>,
}
