//! Back ends: their replicas, and the way of a call to one of them.
//!
//! A [`Call`] passes `admission`, `retry` and `lease`, which are the last of the layers in `forward`. `balance`,
//! `budget`, `condition`, `class`, `lookups` and `outliers` decide. `resolve`, `monitor` and `discovery` keep what is
//! known about a back end fresh.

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
#[cfg(test)]
pub(crate) mod fixture;
mod lease;
mod load;
mod lookups;
mod monitor;
mod outliers;
mod pool;
mod replica;
mod reply;
mod resolve;
pub(crate) mod retry;
mod settings;
mod stats;
mod upload;

use std::sync::Arc;

use tokio::sync::Notify;

pub(crate) use self::admission::hold_a_place;
pub(crate) use self::backend::{Backend, Supervised};
pub(crate) use self::call::{Call, begin_deadline};
pub(crate) use self::cancellation::Cancellation;
pub(crate) use self::condition::Health;
pub(crate) use self::discovery::{DiscoveredSchema, SchemaSource};
pub(crate) use self::lease::balance;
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
