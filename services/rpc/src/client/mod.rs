//! The calling side of the stack.

mod call;
mod channel;
mod connection;
mod peers;
mod replicas;
mod retry;

use http::HeaderName;

pub use self::call::Idempotent;
pub use self::channel::Channel;
pub(crate) use self::connection::Attempt;
pub use self::peers::{Identity, Peers};
pub(crate) use self::retry::Replay;

/// Says that the caller would rather be told where the leader is than have its call forwarded.
pub(crate) const FOLLOWS_LEADER: HeaderName = HeaderName::from_static("tidegate-follows-leader");
