//! One absolute deadline per call, which shrinks at each hop.

mod expiry;
mod layer;

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::time::Instant;
use tonic::{Code, Status};

pub use self::expiry::{Expiring, Expiry};
pub use self::layer::DeadlineLayer;
use crate::Reason;

/// The header that carries the time left.
pub const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

const MAX_DIGITS: usize = 8;
/// Units with their length in nanoseconds, finest first.
const UNITS: [(u8, u64); 6] = [
    (b'n', 1),
    (b'u', 1_000),
    (b'm', 1_000_000),
    (b'S', 1_000_000_000),
    (b'M', 60_000_000_000),
    (b'H', 3_600_000_000_000),
];
/// A century: as good as no limit, and safe to add to any instant.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// The next hop's timer may fire this much before ours.
const TIMER_SLACK: Duration = Duration::from_millis(2);

tokio::task_local! {
    /// The deadline of the call being served, which the calls made on its behalf inherit.
    pub(crate) static INHERITED: Deadline;
}

/// When a call must have ended.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    started: Instant,
    at: Instant,
}

impl Deadline {
    /// The deadline `timeout` from now.
    pub fn after(timeout: Duration) -> Self {
        let started = Instant::now();
        Self { started, at: started + timeout.min(LONGEST) }
    }

    /// The deadline that a call's headers set, if any.
    pub fn from_headers(headers: &HeaderMap) -> Result<Option<Self>, Status> {
        let Some(value) = headers.get(GRPC_TIMEOUT) else { return Ok(None) };
        let timeout = parse_timeout(value.as_bytes()).ok_or_else(|| {
            let message = format!("grpc-timeout {value:?} is malformed; send up to 8 digits and one of H M S m u n");
            Reason::TimeoutMalformed.error(message)
        })?;
        Ok(Some(Self::after(timeout)))
    }

    /// The moment of expiry.
    pub fn at(self) -> Instant {
        self.at
    }

    /// The time that the call was given.
    pub fn timeout(self) -> Duration {
        self.at - self.started
    }

    /// The time left, zero once it has passed.
    pub fn remaining(self) -> Duration {
        self.at.saturating_duration_since(Instant::now())
    }

    /// Whether `code` is only the next hop's way of saying that this deadline has passed.
    pub fn explains(self, code: Code) -> bool {
        code == Code::Cancelled && self.remaining() <= TIMER_SLACK
    }

    /// The `grpc-timeout` for the next hop.
    pub fn header(self) -> HeaderValue {
        encode_timeout(self.remaining())
    }

    /// The error for a call to `method` that was waiting for `peer` at this deadline.
    pub fn expired(self, method: &str, peer: impl std::fmt::Display) -> Status {
        let spent = self.started.elapsed().as_millis();
        let message = format!("{method} passed its deadline after {spent} ms, waiting for {peer}; allow it more time");
        Reason::DeadlineExceeded.error(message)
    }
}

/// Reads a `grpc-timeout` value.
pub fn parse_timeout(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last()?;
    let (_, nanos) = UNITS.iter().find(|(letter, _)| letter == unit)?;
    if digits.len() > MAX_DIGITS || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    Some(Duration::from_nanos(*nanos) * str::from_utf8(digits).ok()?.parse().ok()?)
}

/// Writes a `grpc-timeout` value in the finest unit that fits. It rounds down, but never to the zero that gRPC forbids.
pub fn encode_timeout(timeout: Duration) -> HeaderValue {
    let nanos = (timeout.min(LONGEST).as_nanos() as u64).max(1);
    let (count, unit) = UNITS
        .iter()
        .map(|(letter, length)| (nanos / length, char::from(*letter)))
        .find(|(count, _)| *count < 10_u64.pow(MAX_DIGITS as u32))
        .expect("a century fits in 8 digits of minutes");
    HeaderValue::try_from(format!("{count}{unit}")).expect("digits and a letter are a header value")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_digits_and_a_unit_parse() {
        assert_eq!(parse_timeout(b"100m"), Some(Duration::from_millis(100)));
        assert_eq!(parse_timeout(b"99999999H"), Some(Duration::from_secs(99_999_999 * 3600)));
        for text in ["", "m", "100", "+1S", "1.5S", "123456789n", "1s", " 1S"] {
            assert_eq!(parse_timeout(text.as_bytes()), None, "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_hop_never_gains_time_and_loses_little(nanos: u64, shift in 3..63_u32) {
            let timeout = Duration::from_nanos((nanos >> shift).max(1));
            let passed = parse_timeout(encode_timeout(timeout).as_bytes()).unwrap();
            prop_assert!(passed <= timeout && timeout - passed <= timeout / 100_000);
        }

        #[test]
        fn any_value_that_parses_can_be_passed_on(text in "[0-9]{0,9}[HMSmunx]?") {
            if let Some(timeout) = parse_timeout(text.as_bytes()) {
                prop_assert!(parse_timeout(Deadline::after(timeout).header().as_bytes()).is_some());
            }
        }
    }
}
