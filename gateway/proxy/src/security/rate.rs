//! Rate limits. A bucket is one number: the time at which it will be full again.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use gateway_spec::RateLimit;
use parking_lot::Mutex;
use tidegate_rpc::{Reason, Refusal};
use tokio::time::Instant;

/// The callers that one route tracks, in about 3 MiB. More share a bucket until some of these have been idle.
const MAX_CALLERS: usize = 100_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Whose bucket a call is counted in.
#[derive(Clone, Copy, Hash)]
pub(super) enum Who<'a> {
    Named(&'a str),
    Network(Option<IpAddr>),
}

impl Who<'_> {
    /// One IPv6 host commonly has a whole /64 to choose addresses from.
    pub(super) fn at(ip: Option<IpAddr>) -> Self {
        Self::Network(ip.map(|ip| match ip.to_canonical() {
            IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() >> 64 << 64).into()),
            ip => ip,
        }))
    }
}

/// The limits of one route.
#[derive(Debug)]
pub(super) struct RateLimits {
    route: Option<RateLimit>,
    caller: Option<RateLimit>,
    buckets: ArcSwap<Mutex<Buckets>>,
}

#[derive(Debug)]
struct Buckets {
    start: Instant,
    route: Bucket,
    /// By a keyed hash, so that a caller costs the same whatever its name.
    callers: HashMap<u64, Bucket>,
    hasher: RandomState,
    overflow: Bucket,
    next_sweep: Duration,
}

/// Nanoseconds from the start.
#[derive(Clone, Copy, Debug, Default)]
struct Bucket(u64);

impl Bucket {
    /// The bucket after one more call, or the wait until there is room for it.
    fn spend(self, limit: RateLimit, now: Duration) -> Result<Self, Duration> {
        let (now, cost) = (now.as_nanos() as u64, limit.interval().as_nanos() as u64);
        let owed = self.0.saturating_sub(now);
        match owed.saturating_sub(cost.saturating_mul(u64::from(limit.burst()) - 1)) {
            0 => Ok(Self(now.saturating_add(owed).saturating_add(cost))),
            wait => Err(Duration::from_nanos(wait)),
        }
    }
}

impl RateLimits {
    pub(super) fn new(route: Option<RateLimit>, caller: Option<RateLimit>) -> Self {
        let buckets = Buckets {
            start: Instant::now(),
            route: Bucket::default(),
            callers: HashMap::new(),
            hasher: RandomState::new(),
            overflow: Bucket::default(),
            next_sweep: Duration::ZERO,
        };
        Self { route, caller, buckets: ArcSwap::new(Arc::new(Mutex::new(buckets))) }
    }

    pub(super) fn inherit(&self, old: &Self) {
        if (self.route, self.caller) == (old.route, old.caller) {
            self.buckets.store(old.buckets.load_full());
        }
    }

    /// A call that either limit refuses is counted by neither.
    pub(super) fn count(&self, who: Who<'_>, now: Instant) -> Result<(), Refusal> {
        if self.route.is_none() && self.caller.is_none() {
            return Ok(());
        }
        let counted = self.buckets.load().lock().count(self, who, now);
        counted.map_err(|(whose, wait)| exhausted(whose, wait))
    }
}

impl Buckets {
    fn count(&mut self, limits: &RateLimits, who: Who<'_>, now: Instant) -> Result<(), (&'static str, Duration)> {
        let now = now.saturating_duration_since(self.start);
        let route = limits.route.map_or(Ok(self.route), |limit| self.route.spend(limit, now));
        if let Some(limit) = limits.caller {
            let bucket = self.of(who, now);
            let spent = bucket.spend(limit, now);
            let spent = spent.map_err(|wait| ("this caller's", wait.max(route.err().unwrap_or_default())))?;
            if route.is_ok() {
                *bucket = spent;
            }
        }
        self.route = route.map_err(|wait| ("this route's", wait))?;
        Ok(())
    }

    fn of(&mut self, who: Who<'_>, now: Duration) -> &mut Bucket {
        let key = self.hasher.hash_one(who);
        if self.callers.len() >= MAX_CALLERS && now >= self.next_sweep {
            // A full bucket is the same as none.
            self.callers.retain(|_, bucket| Duration::from_nanos(bucket.0) > now);
            self.next_sweep = now + SWEEP_INTERVAL;
        }
        if self.callers.len() >= MAX_CALLERS && !self.callers.contains_key(&key) {
            return &mut self.overflow;
        }
        self.callers.entry(key).or_default()
    }
}

fn exhausted(whose: &str, wait: Duration) -> Refusal {
    let millis = wait.as_nanos().div_ceil(1_000_000) as u64;
    let message = format!("{whose} rate limit is used up; try again in {millis} ms");
    Reason::RateLimited.refusal(message).retry_after(Duration::from_millis(millis))
}

#[cfg(test)]
mod tests {
    use tidegate_rpc::status::PUSHBACK;
    use tonic::Status;

    use super::*;

    fn limit(text: &str) -> Option<RateLimit> {
        Some(toml::from_str(text).unwrap())
    }

    /// The pushback in milliseconds, or 0 if the call passes.
    fn wait(limits: &RateLimits, who: &str, at_millis: u64) -> u64 {
        let now = limits.buckets.load().lock().start + Duration::from_millis(at_millis);
        let pushback =
            |refusal| Status::from(refusal).metadata().get(PUSHBACK).unwrap().to_str().unwrap().parse().unwrap();
        limits.count(Who::Named(who), now).map_or_else(pushback, |()| 0)
    }

    #[test]
    fn a_burst_passes_and_then_the_rate() {
        let limits = RateLimits::new(limit("calls = 10\nburst = 3"), None);
        let waits = [0, 0, 0, 0, 40, 100, 100, 9000, 9000, 9000, 9000].map(|at| wait(&limits, "a", at));
        assert_eq!(waits, [0, 0, 0, 100, 60, 0, 100, 0, 0, 0, 100]);
    }

    #[test]
    fn a_refused_call_costs_nobody_anything() {
        let limits = RateLimits::new(limit("calls = 2"), limit("calls = 1\nper = '1h'"));
        let waits = [("a", 0), ("a", 0), ("b", 0), ("c", 0), ("c", 500)].map(|(who, at)| wait(&limits, who, at));
        assert_eq!(waits, [0, 3_600_000, 0, 500, 0]);
    }

    #[test]
    fn a_crowd_neither_grows_the_table_nor_frees_those_in_it() {
        let limits = RateLimits::new(None, limit("calls = 1\nper = '1m'"));
        let passed = (0..MAX_CALLERS + 50).filter(|n| wait(&limits, &n.to_string(), 0) == 0).count();
        assert_eq!((passed, limits.buckets.load().lock().callers.len()), (MAX_CALLERS + 1, MAX_CALLERS));
        assert_eq!(wait(&limits, "0", 30_000), 30_000);
        assert_eq!([wait(&limits, "late", 60_000), wait(&limits, "later", 60_000)], [0, 0]);
    }

    #[test]
    fn addresses_of_one_host_share_a_bucket() {
        let hasher = RandomState::new();
        let key = |ip: &str| hasher.hash_one(Who::at(ip.parse().ok()));
        assert_eq!(key("2001:db8::1"), key("2001:db8::2"));
        assert_eq!(key("::ffff:192.0.2.1"), key("192.0.2.1"));
        assert_ne!(key("::ffff:192.0.2.1"), key("::ffff:192.0.2.2"));
    }

    #[test]
    fn the_widest_limit_does_not_overflow() {
        let limits = RateLimits::new(limit("calls = 1\nper = '365d'\nburst = 4000000000"), None);
        assert!((0..1000).all(|at| wait(&limits, "a", at) == 0));
    }
}
