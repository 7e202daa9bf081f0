//! Back ends: their replicas, and the way of a call to one of them.
//!
//! A [`Call`] passes `admission`, `retry` and `lease`, which are the last of the layers in `forward`. `balance`,
//! `budget`, `condition`, `class`, `lookups` and `outliers` decide. `resolve`, `monitor` and `discovery` keep what is
//! known about a back end fresh. `description`, `described_lease`, `dispute`, `doubt`, `inquiry`, `offers`, `process`,
//! `recoding` and `sampling` deal with replicas whose schemas differ.

mod admission;
mod attempt;
mod backend;
mod balance;
mod budget;
mod call;
mod cancellation;
mod class;
mod condition;
mod described_lease;
mod description;
mod discovered;
mod discovery;
mod dispute;
mod doubt;
mod ejection;
#[cfg(test)]
pub(crate) mod fixture;
mod inquiry;
mod late_types;
mod lease;
mod load;
mod lookups;
mod monitor;
mod offers;
mod outliers;
mod pool;
mod process;
mod recoding;
mod replica;
mod reply;
mod resolve;
pub mod retry;
mod sampling;
mod settings;
mod stats;
mod tap_sampling;
mod upload;
pub mod web;

use std::sync::Arc;

use tokio::sync::Notify;

pub(crate) use self::admission::hold_a_place;
pub use self::backend::{Backend, Supervised};
pub(crate) use self::call::begin_deadline;
pub use self::call::{Call, Progress};
pub use self::cancellation::Cancellation;
pub use self::condition::Health;
pub use self::description::Description;
pub use self::discovered::{DiscoveredSchema, SchemaSource};
pub use self::lease::{Lease, balance};
pub use self::offers::Offers;
pub use self::replica::Replica;
pub use self::resolve::{Resolver, system_resolver};
pub use self::settings::BackendSettings;
use crate::limits::Limits;

/// What all back ends share.
pub struct Environment {
    pub limits: Limits,
    pub workers: usize,
    pub resolver: Resolver,
    /// Notified when some back end's [`DiscoveredSchema`] has changed.
    pub learnt: Arc<Notify>,
}
