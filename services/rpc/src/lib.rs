//! Internal to Tidegate: the tower stack and transport that every role shares. It offers no stable Rust API.
//!
//! A role answers calls through a [`Server`] and makes them through a [`Channel`]. Each is one list of layers:
//! [`Server::into_service`], and `stack` in `client/channel.rs`. The gateway's own list shares [`version`], [`deadline`]
//! and [`retry`] with them.

mod address;
pub mod auth;
mod body;
pub mod call_filter;
pub mod catalog;
mod class;
mod client;
pub mod credentials;
mod data_dir;
pub mod deadline;
pub mod file;
pub mod handshake;
mod http2;
mod listener;
pub mod metrics;
mod node;
mod one_task;
mod page;
pub mod retry;
mod server;
pub mod stage;
pub mod status;
pub mod text;
pub mod tls;
pub mod trace;
pub mod version;
pub mod watched;

pub use address::{Address, AddressError};
pub use class::Class;
pub use client::{Channel, Idempotent, Identity, Peers};
pub use data_dir::{DataDir, DataDirError, LARGEST_DISK_RESERVE, default_disk_reserve};
pub use listener::{ListenError, Listener, Stream};
pub use node::{Node, Running, random_id};
pub use page::{error_page, is_grpc};
pub use retry::Backoff;
pub use server::{Leadership, Server};
pub use status::{Reason, Refusal};
pub use tonic::body::Body;

/// The largest message that a role accepts.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The most that the records of one append may hold, in all.
pub const MAX_APPEND_BYTES: usize = 8 << 20;
/// The most records in one append.
pub const MAX_APPEND_RECORDS: usize = 65_536;
/// The largest request or reply of a durable call, uncompressed.
pub const MAX_CALL_BODY_BYTES: usize = 4 << 20;

/// A call as the layers see it.
pub type Request = http::Request<Body>;
/// An answer as the layers see it.
pub type Response = http::Response<Body>;
/// Why a role stopped.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
