//! What Tidegate's own protos say about their services and methods.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost_types::FileDescriptorSet;
use prost_types::method_options::IdempotencyLevel;

/// The shape of a method.
#[derive(Clone, Copy, Debug)]
pub struct Method {
    /// Running it twice does no harm, by its `idempotency_level`.
    pub idempotent: bool,
    /// The caller sends a stream.
    pub client_streaming: bool,
    /// The answer is a stream.
    pub server_streaming: bool,
}

static METHODS: LazyLock<HashMap<String, Method>> = LazyLock::new(|| {
    let set = FileDescriptorSet::decode(tidegate_proto::FILE_DESCRIPTOR_SET).expect("the build script encoded it");
    let mut methods = HashMap::new();
    for file in &set.file {
        for service in &file.service {
            methods.extend(service.method.iter().map(|method| {
                let level = method.options.as_ref().map(|options| options.idempotency_level());
                let shape = Method {
                    idempotent: level.is_some_and(|level| level != IdempotencyLevel::IdempotencyUnknown),
                    client_streaming: method.client_streaming(),
                    server_streaming: method.server_streaming(),
                };
                (format!("/{}.{}/{}", file.package(), service.name(), method.name()), shape)
            }));
        }
    }
    methods
});

/// The method at a path such as `/tidegate.handshake.v1.HandshakeService/Handshake`.
pub fn method(path: &str) -> Option<Method> {
    METHODS.get(path).copied()
}

/// The path of every method.
pub fn paths() -> impl Iterator<Item = &'static str> {
    METHODS.keys().map(String::as_str)
}

/// The service that a path such as `/package.Service/Method` names.
pub fn service_of(path: &str) -> &str {
    let path = path.strip_prefix('/').unwrap_or(path);
    path.split_once('/').map_or(path, |(service, _)| service)
}

/// Whether a service is for roles alone.
pub fn is_internal(service: &str) -> bool {
    service.starts_with("tidegate.internal.")
}
