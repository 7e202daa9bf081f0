//! `[backends.NAME.durable]`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::error::{Key, Problem};
use super::values::{Period, Size};

/// Limits on the back end's durable calls. They hold across the whole cluster.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DurableConfig {
    /// Deliveries at once. Default: 64.
    pub(crate) concurrency: u32,
    /// Deliveries a second. Default: no limit.
    pub(crate) rate: Option<f64>,
    /// Calls that have not ended. Default: 100000.
    pub(crate) max_pending: u32,
    /// The size of those calls. Default: "128MiB".
    pub(crate) max_pending_size: Size,
    /// The limit on one delivery, unless its route has a `timeout`. Default: "5m".
    pub(crate) attempt_timeout: Period,
    /// How long to keep trying, after any delay. Default: "24h".
    pub(crate) expiry: Period,
    /// How long a reply and its key are kept. Default: the resource manager's `--retention`.
    pub(crate) retention: Option<Period>,
}

impl Default for DurableConfig {
    fn default() -> Self {
        Self {
            concurrency: 64,
            rate: None,
            max_pending: 100_000,
            max_pending_size: Size::bytes(128 << 20),
            attempt_timeout: Period::seconds(300),
            expiry: Period::seconds(24 * 3600),
            retention: None,
        }
    }
}

impl DurableConfig {
    pub(super) fn check(&self, key: &Key) -> Result<(), Problem> {
        const NONE_PASS: &str = "no call could pass; write 1 or more";
        key.require(self.concurrency > 0, "concurrency", NONE_PASS)?;
        key.require(self.max_pending > 0, "max_pending", NONE_PASS)?;
        key.require(self.max_pending_size.get() > 0, "max_pending_size", NONE_PASS)?;
        let rate = self.rate.is_none_or(|rate| (0.001..=1e9).contains(&rate));
        key.require(rate, "rate", "write the deliveries a second, 0.001 or more")
    }
}
