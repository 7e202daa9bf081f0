//! Decides whether a call is sent again, by gRPC's retry design (A6). docs/retries.md states the same rules.

use std::sync::LazyLock;
use std::time::Duration;

use gateway_spec::{HedgeConfig, RetryConfig, RouteConfig};
use gateway_transport::metadata::PUSHBACK;
use http::HeaderMap;
use tidegate_rpc::Backoff;
use tonic::Code;

const MAX_ATTEMPTS: u32 = 5;
/// A back end that asks for a longer pause has its answer passed on, so that the caller decides.
const MAX_PUSHBACK: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(super) enum Policy<'a> {
    /// Only a call that provably never ran is sent again.
    Once,
    Retry(&'a RetryConfig),
    Hedge(&'a HedgeConfig),
}

impl<'a> Policy<'a> {
    pub(super) fn of(route: &'a RouteConfig, idempotent_by_schema: bool) -> Self {
        static DEFAULT: LazyLock<RetryConfig> = LazyLock::new(RetryConfig::default);
        match (&route.retry, &route.hedge) {
            (Some(retry), _) => Self::Retry(retry),
            (_, Some(hedge)) => Self::Hedge(hedge),
            _ if route.idempotent.unwrap_or(idempotent_by_schema) => Self::Retry(&DEFAULT),
            _ => Self::Once,
        }
    }
}

/// How an attempt ended, before the caller had seen any of it.
#[derive(Clone, Copy, Debug)]
pub(in crate::upstream) struct Failure {
    pub(in crate::upstream) code: Code,
    pub(in crate::upstream) never_ran: bool,
    pub(in crate::upstream) pushback: Option<Pushback>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::upstream) enum Pushback {
    Wait(Duration),
    Stop,
}

impl Pushback {
    pub(in crate::upstream) fn from_trailers(trailers: &HeaderMap) -> Option<Self> {
        let millis = trailers.get(PUSHBACK)?.to_str().ok().and_then(|text| text.parse::<i32>().ok());
        let wait = millis.and_then(|millis| u64::try_from(millis).ok()).map(Duration::from_millis);
        Some(wait.filter(|wait| *wait <= MAX_PUSHBACK).map_or(Self::Stop, Self::Wait))
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// This is the call's answer.
    Final,
    /// No more attempts, but one that is still running may yet answer.
    Exhausted,
    /// At once, at no cost to the attempts or the budget.
    Resend,
    /// After this long, if the budget allows.
    Retry(Duration),
}

pub(super) struct Attempts<'a> {
    policy: Policy<'a>,
    /// The repeats that have been granted.
    repeats: u32,
    resends: usize,
    backoffs: u32,
    stopped: bool,
}

impl<'a> Attempts<'a> {
    pub(super) fn new(policy: Policy<'a>) -> Self {
        Self { policy, repeats: 0, resends: 0, backoffs: 0, stopped: false }
    }

    pub(super) fn repeats(&self) -> u32 {
        self.repeats
    }

    pub(super) fn grant(&mut self) {
        self.repeats += 1;
    }

    /// Whether the back end has asked for no further attempt.
    pub(super) fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// The wait before the next hedge, if there is to be one.
    pub(super) fn hedge_delay(&self) -> Option<Duration> {
        match self.policy {
            Policy::Hedge(hedge) if self.has_more(hedge.max_attempts) => Some(hedge.delay.get()),
            _ => None,
        }
    }

    pub(super) fn judge(&mut self, failure: Failure, replicas: usize) -> Verdict {
        if failure.never_ran && !self.stopped && self.resends < replicas.clamp(1, MAX_ATTEMPTS as usize) {
            self.resends += 1;
            return Verdict::Resend;
        }
        let (codes, max_attempts) = match self.policy {
            Policy::Once => return Verdict::Final,
            Policy::Retry(retry) => (&retry.codes, retry.max_attempts),
            Policy::Hedge(hedge) => (&hedge.codes, hedge.max_attempts),
        };
        if !codes.contains(failure.code) {
            return Verdict::Final;
        }
        self.stopped |= failure.pushback == Some(Pushback::Stop);
        match (failure.pushback, self.policy) {
            _ if !self.has_more(max_attempts) => Verdict::Exhausted,
            (Some(Pushback::Wait(wait)), _) => {
                self.backoffs = 0;
                Verdict::Retry(wait)
            }
            (_, Policy::Retry(retry)) => {
                let backoff = Backoff::new(retry.initial_backoff.get(), retry.max_backoff.get());
                let wait =
                    backoff.multiplier(retry.backoff_multiplier).jitter(0.8, 1.2).delay(self.backoffs, fastrand::f64());
                self.backoffs += 1;
                Verdict::Retry(wait)
            }
            _ => Verdict::Retry(Duration::ZERO),
        }
    }

    fn has_more(&self, max_attempts: u32) -> bool {
        !self.stopped && self.repeats + 1 < max_attempts.min(MAX_ATTEMPTS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNAVAILABLE: Failure = Failure { code: Code::Unavailable, never_ran: false, pushback: None };
    const REFUSED: Failure = Failure { never_ran: true, ..UNAVAILABLE };

    /// The waits, in milliseconds, until the attempts run out.
    fn waits(attempts: &mut Attempts, failures: impl IntoIterator<Item = Failure>) -> Vec<u128> {
        let judged = failures.into_iter().map_while(|failure| {
            let Verdict::Retry(wait) = attempts.judge(failure, 1) else { return None };
            attempts.grant();
            Some(wait.as_millis())
        });
        judged.collect()
    }

    #[test]
    fn with_no_policy_only_a_refusal_is_sent_again_and_once_for_each_replica() {
        let mut attempts = Attempts::new(Policy::Once);
        assert_eq!(attempts.judge(UNAVAILABLE, 2), Verdict::Final);
        assert_eq!([(); 3].map(|()| attempts.judge(REFUSED, 2)), [Verdict::Resend, Verdict::Resend, Verdict::Final]);
        assert_eq!(attempts.repeats(), 0);
    }

    #[test]
    fn waits_grow_to_their_cap_and_attempts_stop_at_five() {
        let config = RetryConfig { max_attempts: 99, backoff_multiplier: 10.0, ..RetryConfig::default() };
        let waits = waits(&mut Attempts::new(Policy::Retry(&config)), [UNAVAILABLE; 9]);
        assert!(matches!(waits[..], [20..=30, 200..=300, 800..=1200, 800..=1200]), "{waits:?}");
    }

    #[test]
    fn pushback_sets_the_wait_and_restarts_the_backoff() {
        let config = RetryConfig { max_attempts: 5, ..RetryConfig::default() };
        let [wait, stop] = [Pushback::Wait(Duration::from_millis(700)), Pushback::Stop]
            .map(|pushback| Failure { pushback: Some(pushback), ..UNAVAILABLE });
        let waits = waits(&mut Attempts::new(Policy::Retry(&config)), [UNAVAILABLE, wait, UNAVAILABLE, stop]);
        assert!(matches!(waits[..], [20..=30, 700, 20..=30]), "{waits:?}");
    }

    #[test]
    fn pushback_that_is_negative_or_malformed_stops() {
        for text in ["-1", "", "1.5", "x", "2147483648", "60000"] {
            let trailers = HeaderMap::from_iter([(PUSHBACK.parse().unwrap(), text.parse().unwrap())]);
            assert_eq!(Pushback::from_trailers(&trailers), Some(Pushback::Stop), "{text}");
        }
    }

    #[test]
    fn a_hedge_goes_at_once_after_a_listed_code_and_any_other_is_final() {
        let config = HedgeConfig::default();
        let mut attempts = Attempts::new(Policy::Hedge(&config));
        assert_eq!(attempts.hedge_delay(), Some(Duration::from_millis(100)));
        assert_eq!(attempts.judge(Failure { code: Code::NotFound, ..UNAVAILABLE }, 1), Verdict::Final);
        assert_eq!(waits(&mut attempts, [UNAVAILABLE]), [0]);
        assert_eq!((attempts.hedge_delay(), attempts.judge(UNAVAILABLE, 1)), (None, Verdict::Exhausted));
    }
}
