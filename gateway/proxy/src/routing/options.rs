//! What a caller's metadata and its route ask of a durable call.

use std::time::{Duration, SystemTime};

use gateway_spec::{Durability, RouteConfig};
use gateway_transport::metadata::{ATTEMPTS, DELAY, DURABLE, IDEMPOTENCY_KEY, ORDER_KEY};
use http::{HeaderMap, HeaderName};
use tidegate_rpc::{Reason, Refusal};

/// For idempotency keys, order keys and groups.
pub const MAX_KEY_BYTES: usize = 255;
const MAX_ATTEMPTS: u32 = 100;
const MAX_DELAY: Duration = Duration::from_secs(366 * 24 * 3600);

#[derive(Debug, PartialEq)]
pub struct DurableOptions {
    pub waits: bool,
    /// Empty means none.
    pub key: String,
    pub delay: Option<Delay>,
    /// 0 means no limit.
    pub attempts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delay {
    For(Duration),
    Until(SystemTime),
}

impl Delay {
    /// A time that has passed is no delay.
    fn parse(text: &str) -> Option<Self> {
        if let Ok(delay) = humantime::parse_duration(text) {
            return (delay <= MAX_DELAY).then_some(Self::For(delay));
        }
        tidegate_rpc::text::rfc3339(text).filter(|time| *time <= SystemTime::now() + MAX_DELAY).map(Self::Until)
    }
}

impl DurableOptions {
    /// `None` for a call that is not durable.
    pub(super) fn of(headers: &HeaderMap, route: Durability) -> Result<Option<Self>, Refusal> {
        let asked = parse(headers, DURABLE, "wait or async", |mode| match mode.to_ascii_lowercase().as_str() {
            "wait" => Some(true),
            "async" => Some(false),
            _ => None,
        })?;
        let waits = match (asked, route) {
            (Some(_), Durability::Off) => return Err(forbidden()),
            (Some(waits), _) => waits,
            (None, Durability::Wait | Durability::Async) => route == Durability::Wait,
            (None, Durability::Off | Durability::Allow) => {
                let Some(name) = [DELAY, ATTEMPTS, ORDER_KEY].into_iter().find(|name| headers.contains_key(name))
                else {
                    return Ok(None);
                };
                return Err(invalid(format!("{name} is only for durable calls; add tidegate-durable, or remove it")));
            }
        };
        let expected = "up to a year, as a length such as 10m or an RFC 3339 time such as 2031-05-04T09:00:00Z";
        let delay = parse(headers, DELAY, expected, Delay::parse)?;
        let attempts = parse(headers, ATTEMPTS, "a number from 1 to 100", |text| {
            text.parse().ok().filter(|attempts| (1..=MAX_ATTEMPTS).contains(attempts))
        })?;
        Ok(Some(Self { waits, key: key(headers, IDEMPOTENCY_KEY)?, delay, attempts: attempts.unwrap_or(0) }))
    }
}

/// The order key that a durable call's caller has given, or an empty text.
pub fn order_key(headers: &HeaderMap, route: &RouteConfig) -> Result<String, Refusal> {
    match &route.durable.order_by {
        Some(field) if headers.contains_key(ORDER_KEY) => {
            Err(invalid(format!("this method's calls are ordered by their field {field}; remove {ORDER_KEY}")))
        }
        _ => key(headers, ORDER_KEY),
    }
}

fn key(headers: &HeaderMap, name: HeaderName) -> Result<String, Refusal> {
    let read = |key: &str| (1..=MAX_KEY_BYTES).contains(&key.len()).then(|| key.to_owned());
    Ok(parse(headers, name, "1 to 255 ASCII characters", read)?.unwrap_or_default())
}

pub(super) fn forbidden() -> Refusal {
    let message = "this method's route has durable = \"off\"; make a plain call";
    Reason::DurableOff.refusal(message)
}

fn parse<T>(
    headers: &HeaderMap,
    name: HeaderName,
    expected: &str,
    read: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, Refusal> {
    let mut values = headers.get_all(&name).iter();
    let Some(value) = values.next() else { return Ok(None) };
    if values.next().is_some() {
        return Err(invalid(format!("{name} is given more than once; send it once")));
    }
    let parsed = value.to_str().ok().and_then(|text| read(text.trim()));
    parsed.map(Some).ok_or_else(|| invalid(format!("{name} cannot be {value:?}; send {expected}")))
}

fn invalid(message: String) -> Refusal {
    Reason::DurableMetadataInvalid.refusal(message)
}

#[test]
fn a_time_must_name_its_zone() {
    let noon = Some(Delay::Until(SystemTime::UNIX_EPOCH + Duration::from_secs(12 * 3600)));
    for text in
        ["1970-01-01T12:00:00Z", "1970-01-01t12:00:00.000z", "1970-01-01T14:00:00+02:00", "1970-01-01 07:00:00-05:00"]
    {
        assert_eq!(Delay::parse(text), noon, "{text}");
    }
    for text in ["1970-01-01T12:00:00", "1970-01-01", "1970-02-30T12:00:00Z", "9999-01-01T00:00:00Z", "2y", "-", "é:-"]
    {
        assert_eq!(Delay::parse(text), None, "{text}");
    }
}
