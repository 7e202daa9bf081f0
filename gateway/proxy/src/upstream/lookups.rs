//! What the look-ups of one host name have found, and how long its addresses outlive a failure.

use std::io;
use std::time::Duration;

use tidegate_rpc::Address;
use tokio::time::Instant;

/// A name may vanish for a moment while its servers restart. Soon after, its addresses may be someone else's.
const INTERVALS_WITHOUT_NAME: u32 = 3;
/// A resolver that is away says nothing against the addresses, and dropping them would turn its outage into ours.
const WITHOUT_RESOLVER: Duration = Duration::from_secs(24 * 3600);
/// How glibc, musl and macOS word EAI_NONAME and EAI_NODATA. The standard library passes on only the text.
const NO_SUCH_NAME: [&str; 5] = [
    "Name or service not known",
    "No address associated with",
    "Name does not resolve",
    "Name has no usable address",
    "nodename nor servname provided",
];

#[derive(Default)]
pub(super) struct Lookups {
    addresses: Vec<Address>,
    /// Set if the last look-up failed.
    failure: Option<Failure>,
}

struct Failure {
    cause: String,
    since: Instant,
    /// When the resolver first said that there is no such name.
    missing_since: Option<Instant>,
    dropped_addresses: bool,
}

impl Lookups {
    pub(super) fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// Why the name cannot be resolved, and what has become of its addresses.
    pub(super) fn problem(&self) -> Option<String> {
        let Failure { cause, dropped_addresses, missing_since, .. } = self.failure.as_ref()?;
        Some(match (self.addresses.is_empty(), dropped_addresses, missing_since) {
            (true, false, _) => cause.clone(),
            (true, true, _) => format!("{cause}; its last addresses have been dropped"),
            (false, _, Some(_)) => format!("{cause}; its last addresses are about to be dropped"),
            (false, _, None) => format!("{cause}; its last addresses are kept for a day at most"),
        })
    }

    /// Takes in a look-up. They are `interval` apart while all is well.
    pub(super) fn record(&mut self, found: io::Result<Vec<Address>>, interval: Duration, now: Instant) {
        let (cause, is_missing) = match found {
            Ok(addresses) if !addresses.is_empty() => return *self = Self { addresses, failure: None },
            Ok(_) => ("it has no address".to_owned(), true),
            Err(error) => {
                let cause = error.to_string();
                let is_missing = NO_SUCH_NAME.iter().any(|text| cause.contains(text));
                (cause, is_missing)
            }
        };
        let first = || Failure { cause: String::new(), since: now, missing_since: None, dropped_addresses: false };
        let failure = self.failure.get_or_insert_with(first);
        failure.cause = cause;
        if is_missing {
            failure.missing_since.get_or_insert(now);
        }
        let grace = interval.saturating_mul(INTERVALS_WITHOUT_NAME);
        let is_gone = failure.missing_since.is_some_and(|since| now - since >= grace);
        if !self.addresses.is_empty() && (is_gone || now - failure.since >= WITHOUT_RESOLVER) {
            self.addresses.clear();
            failure.dropped_addresses = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(10);

    fn found() -> io::Result<Vec<Address>> {
        Ok(vec!["127.0.0.1:1".parse().unwrap()])
    }

    fn failed(text: &str) -> io::Result<Vec<Address>> {
        Err(io::Error::other(format!("failed to lookup address information: {text}")))
    }

    #[test]
    fn addresses_outlive_their_name_briefly_and_their_resolver_by_a_day() {
        for (text, life) in [("Name or service not known", 30), ("Temporary failure in name resolution", 86_400)] {
            let (mut lookups, start) = (Lookups::default(), Instant::now());
            let mut addresses_after = |seconds, lookup| {
                lookups.record(lookup, INTERVAL, start + Duration::from_secs(seconds));
                (lookups.addresses().len(), lookups.problem().is_some())
            };
            assert_eq!(addresses_after(0, found()), (1, false));
            assert_eq!(addresses_after(1, failed(text)), (1, true));
            assert_eq!(addresses_after(life, failed(text)), (1, true));
            assert_eq!(addresses_after(life + 1, failed(text)), (0, true));
            assert_eq!(addresses_after(life + 2, found()), (1, false));
            assert_eq!(addresses_after(life + 3, failed(text)), (1, true));
        }
    }

    #[test]
    fn an_outage_does_not_prolong_a_name_that_is_gone() {
        let (mut lookups, start) = (Lookups::default(), Instant::now());
        lookups.record(found(), INTERVAL, start);
        lookups.record(Ok(Vec::new()), INTERVAL, start);
        lookups.record(failed("Try again"), INTERVAL, start + 3 * INTERVAL);
        assert!(lookups.problem().unwrap().ends_with("Try again; its last addresses have been dropped"));
    }
}
