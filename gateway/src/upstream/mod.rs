//! Back ends: their replicas, and the way of a call to one of them.
//!
//! [`Backend::send`] is the entry. `balance`, `budget`, `condition`, `class`, `lookups`, `outliers` and `retry` decide;
//! `call` drives a call's attempts; `resolve`, `monitor` and `discovery` keep what is known about a back end fresh.

mod admission;
mod attempt;
mod backend;
mod balance;
mod budget;
mod call;
mod cancellation;
mod class;
mod condition;
mod discovery;
mod ejection;
mod lease;
mod load;
mod lookups;
mod monitor;
mod outliers;
mod pool;
mod replica;
mod reply;
mod resolve;
mod retry;
mod settings;
mod stats;
pub(crate) mod unsent;
mod upload;

use std::sync::Arc;

use tokio::sync::Notify;

pub(crate) use self::backend::{Backend, Supervised};
pub(crate) use self::call::Options;
pub(crate) use self::cancellation::Cancellation;
pub(crate) use self::condition::Health;
pub(crate) use self::discovery::{DiscoveredSchema, SchemaSource};
pub(crate) use self::replica::Replica;
pub(crate) use self::resolve::{Resolver, system_resolver};
pub(crate) use self::settings::BackendSettings;
use crate::limits::Limits;

/// What all back ends share.
pub(crate) struct Environment {
    pub(crate) limits: Limits,
    pub(crate) workers: usize,
    pub(crate) resolver: Resolver,
    /// Notified when some back end's [`DiscoveredSchema`] has changed.
    pub(crate) learnt: Arc<Notify>,
}
