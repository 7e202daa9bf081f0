//! The answering side of `HandshakeService`.

use tidegate_proto::handshake::v1::{HandshakeRequest, HandshakeResponse, Role};
use tonic::{Code, Status};

use crate::Reason;
use crate::version::VersionRange;

/// Who answers a handshake.
#[derive(Clone, Debug)]
pub struct Responder {
    /// The part that the process plays.
    pub role: Role,
    /// Its `--cluster` name.
    pub cluster: String,
    /// Tells it from others of its role.
    pub node_id: String,
}

impl Responder {
    /// The answer once `version` has been chosen from those `served`.
    pub fn agree(&self, version: u32, served: VersionRange) -> HandshakeResponse {
        HandshakeResponse {
            version,
            role: self.role.into(),
            cluster_name: self.cluster.clone(),
            node_id: self.node_id.clone(),
            min_version: served.min(),
            max_version: served.max(),
            release: env!("CARGO_PKG_VERSION").to_owned(),
        }
    }

    /// The error for a `service` that this process does not serve.
    pub fn not_served(&self, code: Code, service: &str) -> Status {
        let (role, cluster) = (role_name(self.role), &self.cluster);
        let message =
            format!("this is a {role} of cluster {cluster:?}, which does not serve {service}; check the address");
        Reason::ServiceUnknown.error_with_code(code, message)
    }
}

/// The versions that a handshake offers. `None` asks for the oldest served.
pub fn offer(request: &HandshakeRequest) -> Result<Option<VersionRange>, Status> {
    let (min, max) = match (request.min_version, request.max_version) {
        (0, 0) => return Ok(None),
        (only, 0) => (only, only),
        (min, max) => (min.max(1), max),
    };
    VersionRange::new(min, max).map(Some).map_err(|_| {
        let message = format!("min_version {min} is above max_version {max}; swap them");
        Reason::VersionMalformed.error(message)
    })
}

/// A role in words, for messages.
pub fn role_name(role: Role) -> &'static str {
    match role {
        Role::Unspecified => "process of an unknown role",
        Role::Gateway => "gateway",
        Role::Journal => "journal node",
        Role::ResourceManager => "resource manager",
        Role::TaskExecutor => "task executor",
    }
}

/// A role as `tidegate serve`, metrics and traces name it.
pub fn role_label(role: Role) -> &'static str {
    match role {
        Role::Unspecified => "unknown",
        Role::Gateway => "gateway",
        Role::Journal => "journal",
        Role::ResourceManager => "resource-manager",
        Role::TaskExecutor => "task-executor",
    }
}
