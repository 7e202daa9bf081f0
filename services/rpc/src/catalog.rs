//! What Tidegate's own protos say about their services and methods.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost_types::method_options::IdempotencyLevel;

/// Whether a gateway answers `service` itself, and never sends it to a back end.
pub fn is_reserved(service: &str) -> bool {
    ["tidegate.", "grpc.health.", "grpc.reflection."].iter().any(|prefix| service.starts_with(prefix))
}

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
    let set = outline::Set::decode(tidegate_proto::FILE_DESCRIPTOR_SET).expect("the build script encoded it");
    let mut methods = HashMap::new();
    for file in &set.file {
        for service in &file.service {
            methods.extend(service.method.iter().map(|method| {
                let level = method.options.as_ref().map(|options| options.idempotency_level);
                let shape = Method {
                    idempotent: level.is_some_and(|level| level != IdempotencyLevel::IdempotencyUnknown as i32),
                    client_streaming: method.client_streaming,
                    server_streaming: method.server_streaming,
                };
                (format!("/{}.{}/{}", file.package, service.name, method.name), shape)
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

/// The few fields of `descriptor.proto` that are needed. Decoding the rest, comments and all, would be the largest cost
/// of a short command.
mod outline {
    #[derive(prost::Message)]
    pub(super) struct Set {
        #[prost(message, repeated, tag = "1")]
        pub(super) file: Vec<File>,
    }

    #[derive(prost::Message)]
    pub(super) struct File {
        #[prost(string, tag = "2")]
        pub(super) package: String,
        #[prost(message, repeated, tag = "6")]
        pub(super) service: Vec<Service>,
    }

    #[derive(prost::Message)]
    pub(super) struct Service {
        #[prost(string, tag = "1")]
        pub(super) name: String,
        #[prost(message, repeated, tag = "2")]
        pub(super) method: Vec<Method>,
    }

    #[derive(prost::Message)]
    pub(super) struct Method {
        #[prost(string, tag = "1")]
        pub(super) name: String,
        #[prost(message, optional, tag = "4")]
        pub(super) options: Option<Options>,
        #[prost(bool, tag = "5")]
        pub(super) client_streaming: bool,
        #[prost(bool, tag = "6")]
        pub(super) server_streaming: bool,
    }

    #[derive(prost::Message)]
    pub(super) struct Options {
        #[prost(int32, tag = "34")]
        pub(super) idempotency_level: i32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_has_the_shape_that_its_proto_gives() {
        let shape = |name| {
            let method = method(&format!("/tidegate.tasks.v1.TaskService/{name}")).unwrap();
            (method.idempotent, method.client_streaming, method.server_streaming)
        };
        assert_eq!(shape("SubmitJob"), (false, false, false));
        assert_eq!(shape("CancelJob"), (true, false, false));
        assert_eq!(shape("UploadJob"), (false, true, false));
        assert_eq!(shape("WatchJob"), (true, false, true));
    }
}
