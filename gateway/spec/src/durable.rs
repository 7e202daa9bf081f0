//! `[backends.NAME.durable]`.

use std::time::Duration;

use http::HeaderName;
use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_proto::internal::calls::v1::BackendLimits;

use crate::error::{Key, Problem};
use crate::values::{Codes, EditableName, Period, Size, Text};

/// The resource manager takes no longer times.
pub(crate) const LONGEST: Duration = Duration::from_secs(3649 * 24 * 3600);

/// How the back end's durable calls are kept and delivered. The limits hold across the whole cluster.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DurableConfig {
    /// Deliveries at once. Default: 64.
    pub(crate) concurrency: u32,
    /// Deliveries a second. Default: no limit.
    pub rate: Option<f64>,
    /// Calls that have not ended. Default: 2000000.
    pub(crate) max_pending: u32,
    /// The size of those calls. Default: "4GiB".
    pub(crate) max_pending_size: Size,
    /// The disk that its calls may take, ended or not. Default: a share of 70% of the journal's disk.
    pub(crate) max_stored_size: Option<Size>,
    /// The limit on one delivery, unless its route has a `timeout`. Default: "5m".
    pub attempt_timeout: Period,
    /// How long to keep trying, after any delay. Default: "24h".
    pub expiry: Period,
    /// How long a reply and its key are kept. Default: the resource manager's `--retention`.
    pub retention: Option<Period>,
    /// How long a call that has failed is kept. Default: `retention`, or the resource manager's `--failed-retention`.
    pub failed_retention: Option<Period>,
    /// The most deliveries of one call, whatever they were answered. Default: no limit.
    pub attempts: Option<u32>,
    /// Answers that are delivered again until `expiry`, beside those that always are. Default: none.
    pub retry_on: Codes,
    /// Metadata with callers' credentials that is written to disk, so that deliveries carry it. Default: none.
    pub store_credentials: Vec<Text<EditableName>>,
    /// Metadata with callers' credentials that deliveries do without. Default: none.
    pub drop_credentials: Vec<Text<EditableName>>,
}

impl Default for DurableConfig {
    fn default() -> Self {
        Self {
            concurrency: 64,
            rate: None,
            max_pending: 2_000_000,
            max_pending_size: Size::bytes(4 << 30),
            max_stored_size: None,
            attempt_timeout: Period::seconds(300),
            expiry: Period::seconds(24 * 3600),
            retention: None,
            failed_retention: None,
            attempts: None,
            retry_on: Codes::of(&[]),
            store_credentials: Vec::new(),
            drop_credentials: Vec::new(),
        }
    }
}

impl DurableConfig {
    pub fn stores(&self, credential: &HeaderName) -> bool {
        self.store_credentials.iter().any(|name| name.header() == credential)
    }

    pub fn drops(&self, credential: &HeaderName) -> bool {
        self.drop_credentials.iter().any(|name| name.header() == credential)
    }

    /// The part that the resource manager enforces.
    pub fn limits(&self) -> BackendLimits {
        BackendLimits {
            concurrency: self.concurrency,
            rate: self.rate.unwrap_or_default(),
            max_pending: self.max_pending,
            max_pending_bytes: self.max_pending_size.get() as u64,
            max_stored_bytes: self.max_stored_size.map_or(0, |size| size.get() as u64),
            attempts: self.attempts.unwrap_or_default(),
            expiry: self.expiry.get().min(LONGEST).try_into().ok(),
        }
    }

    pub fn check(&self, key: &Key) -> Result<(), Problem> {
        const NONE_PASS: &str = "no call could pass; write 1 or more";
        key.require(self.concurrency > 0, "concurrency", NONE_PASS)?;
        key.require(self.max_pending > 0, "max_pending", NONE_PASS)?;
        key.require(self.max_pending_size.get() > 0, "max_pending_size", NONE_PASS)?;
        key.require(self.max_stored_size.is_none_or(|size| size.get() > 0), "max_stored_size", NONE_PASS)?;
        key.require(self.attempts != Some(0), "attempts", "this counts the first delivery; write 1 or more")?;
        let rate = self.rate.is_none_or(is_rate);
        key.require(rate, "rate", "write the deliveries a second, 0.001 or more")
    }
}

pub(crate) fn is_rate(rate: f64) -> bool {
    (0.001..=1e9).contains(&rate)
}
