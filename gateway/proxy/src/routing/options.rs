//! What a caller's metadata and its route ask of a durable call.

use std::time::Duration;

use gateway_spec::Durability;
use gateway_transport::metadata::{ATTEMPTS, DELAY, DURABLE, IDEMPOTENCY_KEY};
use http::{HeaderMap, HeaderName};
use tidegate_rpc::{Reason, Refusal};

const MAX_KEY_BYTES: usize = 255;
const MAX_ATTEMPTS: u32 = 100;
const MAX_DELAY: Duration = Duration::from_secs(366 * 24 * 3600);

#[derive(Debug, PartialEq)]
pub struct DurableOptions {
    pub waits: bool,
    /// Empty means none.
    pub key: String,
    pub delay: Option<Duration>,
    /// 0 means no limit.
    pub attempts: u32,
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
                let Some(name) = [DELAY, ATTEMPTS].into_iter().find(|name| headers.contains_key(name)) else {
                    return Ok(None);
                };
                return Err(invalid(format!("{name} is only for durable calls; add tidegate-durable, or remove it")));
            }
        };
        let delay = parse(headers, DELAY, "a time of up to a year, such as 30s or 10m", |text| {
            humantime::parse_duration(text).ok().filter(|delay| *delay <= MAX_DELAY)
        })?;
        let attempts = parse(headers, ATTEMPTS, "a number from 1 to 100", |text| {
            text.parse().ok().filter(|attempts| (1..=MAX_ATTEMPTS).contains(attempts))
        })?;
        let key = parse(headers, IDEMPOTENCY_KEY, "1 to 255 ASCII characters", |key| {
            (1..=MAX_KEY_BYTES).contains(&key.len()).then(|| key.to_owned())
        })?;
        Ok(Some(Self { waits, key: key.unwrap_or_default(), delay, attempts: attempts.unwrap_or(0) }))
    }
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
