//! Internal to Tidegate. It offers no stable Rust API.
//!
//! How the gateway moves bytes: connections with their guards against abuse, bodies, and the quotas that bound buffers.
//! It knows nothing of the configuration.

#![allow(missing_docs, reason = "only the gateway's other crates use this one, and most names say enough")]

pub mod body;
pub mod buffers;
mod connection;
pub mod envelope;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod metadata;
pub mod quota;
pub mod replies;
pub mod stall;
pub mod workers;

pub use self::connection::{
    ClientSettings, Complaints, Connection, Fault, Incoming, Link, METADATA_CEILING, NoResponse, Outgoing, Pings,
    Reset, ServerSettings, StreamPermit, Tunnel, WantsWebSocket, WebBody, WebConnection, abandoned_connections,
    header_list_size, mend_socket_authority, serve, shutting_down,
};
