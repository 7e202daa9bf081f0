//! Agrees on the version of a service that a call uses.

mod layer;

use std::fmt;
use std::str::FromStr;

use http::{HeaderMap, HeaderName};
use tidegate_proto::internal::calls::v1::{delivery_service_server, intake_service_server};
use tidegate_proto::tasks::v1::task_service_server::SERVICE_NAME as TASKS;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{SubmitJobRequest, TaskSpec};
use tonic::Status;

pub use self::layer::VersionLayer;
use crate::{Reason, Refusal};

/// Carries the versions that a caller speaks and, in the reply, the one chosen.
pub const VERSION: HeaderName = HeaderName::from_static("tidegate-version");

/// The version of a service that has never changed.
pub const FIRST: VersionRange = VersionRange { min: 1, max: 1 };

/// The versions of one of Tidegate's own services that this release answers.
pub fn served(service: &str) -> VersionRange {
    match service {
        intake_service_server::SERVICE_NAME | delivery_service_server::SERVICE_NAME | TASKS => {
            VersionRange { min: 1, max: 2 }
        }
        _ => FIRST,
    }
}

/// The one version that a call to `service` asks for by default, since an older peer would ignore the fields that it does
/// not know. Few jobs need the newest, and [`of_job`] tells which.
pub(crate) fn offered(service: &str) -> u32 {
    if service == TASKS { FIRST.max } else { served(service).max }
}

/// The oldest version of the service of tasks that knows all that `job` asks for.
pub fn of_job(job: &SubmitJobRequest) -> u32 {
    let is_new = |task: &TaskSpec| {
        task.undo.is_some()
            || task.when != 0
            || task.array.as_ref().is_some_and(|array| array.concurrency != 0 || !array.replace.is_empty())
            || matches!(&task.work, Some(Work::Call(call)) if !call.json_body.is_empty())
    };
    if job.halt != 0 || !job.after.is_empty() || job.tasks.iter().any(is_new) { 2 } else { 1 }
}

/// Names the version that was chosen, if one was, in a request's or an answer's `headers`.
pub fn announce(headers: &mut HeaderMap, version: Option<u32>) {
    if let Some(version) = version {
        headers.insert(VERSION, version.into());
    }
}

/// Consecutive versions, written `2` or `1-3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VersionRange {
    min: u32,
    max: u32,
}

/// Text that is not a [`VersionRange`].
#[derive(Debug, thiserror::Error)]
#[error("write a version from 1 up, such as 2, or a rising range, such as 1-3")]
pub struct VersionError;

impl VersionRange {
    /// The versions from `min` to `max`, both included.
    pub fn new(min: u32, max: u32) -> Result<Self, VersionError> {
        if min == 0 || min > max { Err(VersionError) } else { Ok(Self { min, max }) }
    }

    /// The oldest version.
    pub fn min(self) -> u32 {
        self.min
    }

    /// The newest version.
    pub fn max(self) -> u32 {
        self.max
    }

    /// What a call's headers offer, if anything.
    pub fn from_headers(headers: &HeaderMap) -> Result<Option<Self>, Status> {
        let mut values = headers.get_all(VERSION).iter();
        let Some(value) = values.next() else { return Ok(None) };
        let range = value.to_str().ok().and_then(|text| text.parse().ok()).filter(|_| values.next().is_none());
        range.map(Some).ok_or_else(|| {
            let message = format!("{VERSION} {value:?} is malformed or repeated: {VersionError}");
            Reason::VersionMalformed.error(message)
        })
    }

    /// The version of these that serves a caller: the highest in common, or the oldest if it `offered` none.
    pub fn choose(self, offered: Option<Self>) -> Option<u32> {
        let Some(offered) = offered else { return Some(self.min) };
        Some(self.max.min(offered.max)).filter(|highest| *highest >= self.min.max(offered.min))
    }

    /// Like [`Self::choose`], with the error that a caller of `service` gets when no version is shared.
    pub fn negotiate(self, offered: Option<Self>, service: &str) -> Result<u32, Refusal> {
        self.choose(offered).ok_or_else(|| mismatch(service, offered.unwrap_or(self), self))
    }
}

/// The error for a caller that shares no version with `service`.
pub fn mismatch(service: &str, offered: VersionRange, served: impl fmt::Display) -> Refusal {
    let message = format!("the caller speaks version {offered}, but {service} speaks {served}; upgrade the older side");
    Reason::VersionMismatch.refusal(message)
}

impl FromStr for VersionRange {
    type Err = VersionError;

    fn from_str(text: &str) -> Result<Self, VersionError> {
        let number = |text: &str| match text.trim() {
            digits if digits.starts_with('+') => Err(VersionError),
            digits => digits.parse().map_err(|_| VersionError),
        };
        let (min, max) = text.split_once('-').unwrap_or((text, text));
        Self::new(number(min)?, number(max)?)
    }
}

impl fmt::Display for VersionRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.min == self.max { write!(f, "{}", self.min) } else { write!(f, "{}-{}", self.min, self.max) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn malformed_ranges_are_refused() {
        for text in ["", "0", "v1", "3-1", "1-", "-1", "1-2-3", "+1", "1.0", "4294967296"] {
            assert!(text.parse::<VersionRange>().is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_choice_is_the_highest_shared_version(a in 1..6_u32, b in 0..4_u32, c in 1..6_u32, d in 0..4_u32) {
            let served: VersionRange = format!("{a}-{}", a + b).parse().unwrap();
            let offered = VersionRange::new(c, c + d).unwrap().to_string().parse().unwrap();
            let expected = (a..=a + b).filter(|version| (c..=c + d).contains(version)).max();
            prop_assert_eq!(served.choose(Some(offered)), expected);
            prop_assert_eq!(served.choose(None), Some(a));
        }
    }
}
