//! `[[routes]] durable`.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use tidegate_proto::internal::calls::v1::{BackendLimits, RouteLimits};
use tidegate_rpc::catalog;

use crate::durable::{DurableConfig, is_rate};
use crate::error::{Key, Problem};
use crate::values::{Codes, EditableName, Period, Size, Text};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Durability {
    /// `tidegate-durable` is refused.
    Off,
    /// The caller decides, by `tidegate-durable`.
    #[default]
    Allow,
    /// As if every caller sent `tidegate-durable: wait`.
    Wait,
    /// As if every caller sent `tidegate-durable: async`.
    Async,
}

/// How the route's durable calls are ordered, shared and limited. The limits hold across the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RouteDurable {
    /// Whether unary calls become tasks. Default: "allow".
    pub mode: Durability,
    /// A field of the request, such as "customer.id". Calls with one value go one at a time, in order. Default: none.
    pub order_by: Option<String>,
    /// A field of the request. Calls with one value are a group, and groups take turns. Default: the verified caller.
    pub group_by: Option<String>,
    /// Deliveries at once for each group. Default: no limit.
    group_concurrency: Option<u32>,
    /// Deliveries a second for each group. Default: no limit.
    group_rate: Option<f64>,
    /// Among a back end's routes, higher goes first. Default: 0.
    priority: i32,
    /// The method, such as "/shop.v1.Events/CallEnded", that is told when a call has ended. Default: none.
    pub notify: Option<String>,
    /// Deliveries at once, within the back end's limit.
    concurrency: Option<u32>,
    /// Deliveries a second, within the back end's limit.
    rate: Option<f64>,
    /// Calls that have not ended, within the back end's limit.
    max_pending: Option<u32>,
    /// The size of those calls, within the back end's limit.
    max_pending_size: Option<Size>,
    /// The disk that its calls may take, within the back end's limit.
    max_stored_size: Option<Size>,
    /// The most deliveries of one call, within the back end's limit.
    attempts: Option<u32>,
    /// The limit on one delivery. Default: the route's `timeout`, or the back end's.
    pub(crate) attempt_timeout: Option<Period>,
    /// How long to keep trying, after any delay. Default: the back end's.
    expiry: Option<Period>,
    /// How long a reply and its key are kept. Default: the back end's.
    retention: Option<Period>,
    /// How long a call that has failed is kept. Default: the back end's.
    failed_retention: Option<Period>,
    /// Answers that are delivered again until `expiry`. Default: the back end's.
    retry_on: Option<Codes>,
    /// Metadata with callers' credentials that is written to disk. Default: the back end's.
    store_credentials: Option<Vec<Text<EditableName>>>,
    /// Metadata with callers' credentials that deliveries do without. Default: the back end's.
    drop_credentials: Option<Vec<Text<EditableName>>>,
}

/// Only for the JSON Schema.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "nothing makes one")]
pub(crate) enum ModeOrTable {
    Mode(Durability),
    Table(Box<RouteDurable>),
}

/// By hand, since an untagged enum would hide which key is wrong.
pub(crate) fn mode_or_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RouteDurable, D::Error> {
    struct Either;
    impl<'de> Visitor<'de> for Either {
        type Value = RouteDurable;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a mode such as \"async\", or a table")
        }

        fn visit_str<E: Error>(self, mode: &str) -> Result<RouteDurable, E> {
            Ok(RouteDurable { mode: Durability::deserialize(StrDeserializer::new(mode))?, ..RouteDurable::default() })
        }

        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<RouteDurable, A::Error> {
            RouteDurable::deserialize(MapAccessDeserializer::new(table))
        }
    }
    deserializer.deserialize_any(Either)
}

impl RouteDurable {
    /// The back end's settings with those that this route replaces. Its limits are left alone, since both hold.
    pub fn over<'a>(&self, backend: &'a DurableConfig) -> Cow<'a, DurableConfig> {
        if self.has_only_a_mode() {
            return Cow::Borrowed(backend);
        }
        let dropped = self.drop_credentials.as_deref().unwrap_or_default();
        let inherited = || backend.store_credentials.iter().filter(|name| !dropped.contains(name)).cloned().collect();
        let store_credentials: Vec<_> = self.store_credentials.clone().unwrap_or_else(inherited);
        // What the back end calls a credential stays one, or it would be stored and shown as plain metadata.
        let named = backend.store_credentials.iter().chain(&backend.drop_credentials).chain(dropped);
        Cow::Owned(DurableConfig {
            retention: self.retention.or(backend.retention),
            failed_retention: self.failed_retention.or(backend.failed_retention),
            retry_on: self.retry_on.as_ref().unwrap_or(&backend.retry_on).clone(),
            drop_credentials: named.filter(|name| !store_credentials.contains(name)).cloned().collect(),
            store_credentials,
            ..backend.clone()
        })
    }

    /// The part that the resource manager enforces, if it has any.
    pub(crate) fn limits(&self, name: &str) -> Option<RouteLimits> {
        let bytes = |size: Option<Size>| size.map_or(0, |size| size.get() as u64);
        let limits = BackendLimits {
            concurrency: self.concurrency.unwrap_or_default(),
            rate: self.rate.unwrap_or_default(),
            max_pending: self.max_pending.unwrap_or_default(),
            max_pending_bytes: bytes(self.max_pending_size),
            max_stored_bytes: bytes(self.max_stored_size),
            attempts: self.attempts.unwrap_or_default(),
            expiry: self.expiry.and_then(|expiry| expiry.get().try_into().ok()),
        };
        let limits = RouteLimits {
            name: String::new(),
            limits: Some(limits).filter(|limits| *limits != BackendLimits::default()),
            priority: self.priority,
            group_concurrency: self.group_concurrency.unwrap_or_default(),
            group_rate: self.group_rate.unwrap_or_default(),
        };
        (limits != RouteLimits::default()).then(|| RouteLimits { name: name.to_owned(), ..limits })
    }

    /// The keys that name a field of the request, each with its path.
    pub fn fields(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let fields = [("order_by", &self.order_by), ("group_by", &self.group_by)];
        fields.into_iter().filter_map(|(key, path)| Some((key, path.as_deref()?)))
    }

    pub(crate) fn check(&self, key: &Key) -> Result<(), Problem> {
        let has_effect = self.mode != Durability::Off || self.has_only_a_mode();
        key.require(has_effect, "mode", "with \"off\" the table's other keys have no effect; remove them, or this")?;
        let counts = [
            ("group_concurrency", self.group_concurrency),
            ("concurrency", self.concurrency),
            ("max_pending", self.max_pending),
            ("attempts", self.attempts),
        ];
        let sizes = [("max_pending_size", self.max_pending_size), ("max_stored_size", self.max_stored_size)];
        let zeros = counts.map(|(name, count)| (name, count == Some(0)));
        for (name, is_zero) in zeros.into_iter().chain(sizes.map(|(name, size)| (name, size == Some(Size::bytes(0))))) {
            key.require(!is_zero, name, "no call could pass; write 1 or more")?;
        }
        for (name, rate) in [("rate", self.rate), ("group_rate", self.group_rate)] {
            key.require(rate.is_none_or(is_rate), name, "write the deliveries a second, 0.001 or more")?;
        }
        for (name, path) in self.fields() {
            key.require(is_dotted_name(path), name, "write a field of the request, such as \"customer.id\"")?;
        }
        let Some(notify) = &self.notify else { return Ok(()) };
        let parts = notify.strip_prefix('/').and_then(|path| path.split_once('/'));
        let is_path = parts.is_some_and(|(service, method)| is_dotted_name(service) && is_dotted_name(method));
        key.require(is_path, "notify", "write a method's whole path, such as \"/shop.v1.Events/CallEnded\"")?;
        key.require(!catalog::is_reserved(catalog::service_of(notify)), "notify", "name a method of a back end")
    }

    fn has_only_a_mode(&self) -> bool {
        *self == Self { mode: self.mode, ..Self::default() }
    }
}

fn is_dotted_name(text: &str) -> bool {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
    text.split('.').all(is_name)
}
