//! Request ids and idempotency keys, and the jobs that they name.

use std::collections::BTreeMap;

use bytes::Bytes;
use sha2::{Digest, Sha256};
use tidegate_proto::internal::calls::v1::KeyScope;
use tidegate_proto::internal::scheduler::v1::JobHeader;
use tidegate_proto::tasks::v1::{JobKind, TaskSpec};

use super::job::call_of;

const TEXT_BYTES: usize = 4;
const NAME_BYTES: usize = 8;

/// A request id or an idempotency key, in the space of its caller and, for a durable call, its method and route.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    name: [u8; 32],
    /// A hash of the key alone, so that the archive can find it with no caller or method.
    text: [u8; TEXT_BYTES],
    /// `None` if it has no [`KeyScope`].
    route_values: Option<Bytes>,
}

impl Key {
    pub(crate) fn new(caller: &str, method: &str, key: &str, scope: Option<&KeyScope>) -> Self {
        let mut hash = Sha256::new();
        for part in [caller, method, key] {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        let route_values = scope.map(|scope| scope.route_values.clone());
        Self { name: hash.finalize().into(), text: Self::prefix(key), route_values }
    }

    /// How the archive's name for `key` begins, whoever's it is.
    pub(crate) fn prefix(key: &str) -> [u8; TEXT_BYTES] {
        Sha256::digest(key).first_chunk().copied().unwrap_or_default()
    }

    pub(crate) fn of(header: &JobHeader, first: &TaskSpec) -> Option<Self> {
        let call = call_of(first).filter(|_| header.kind() == JobKind::DurableCall);
        let method = call.map_or("", |call| &call.method);
        (!header.key.is_empty()).then(|| Self::new(&header.caller, method, &header.key, header.key_scope.as_ref()))
    }

    /// A key with no scope, stored or asked for, matches the same key in any scope.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        self.name == other.name
            && self.route_values.as_ref().zip(other.route_values.as_ref()).is_none_or(|(a, b)| a == b)
    }

    pub(crate) fn has_scope(&self) -> bool {
        self.route_values.is_some()
    }

    /// What the archive files it under. A job that is found by this still has to [match](Self::matches).
    pub(crate) fn in_archive(&self) -> Bytes {
        let values = self.route_values.iter().filter(|values| !values.is_empty()).map(Sha256::digest);
        self.in_any_scope().into_iter().chain(values.flat_map(|hash| hash.into_iter().take(NAME_BYTES))).collect()
    }

    /// The part of that which does not depend on its route.
    pub(crate) fn in_any_scope(&self) -> Bytes {
        [&self.text[..], &self.name[..NAME_BYTES]].concat().into()
    }
}

/// The number of each job that has a key.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Keys(BTreeMap<Key, u64>);

impl Keys {
    /// The job whose key [matches](Key::matches) `key`.
    pub(crate) fn find(&self, key: &Key) -> Option<u64> {
        let unscoped = Key { route_values: None, ..*key };
        let (first, job) = self.0.range(unscoped..).next().filter(|(first, _)| first.name == key.name)?;
        if first.matches(key) { Some(*job) } else { self.0.get(key).copied() }
    }

    pub(super) fn insert(&mut self, key: Key, job: u64) {
        self.0.insert(key, job);
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.0.remove(key);
    }
}

/// A [`KeyScope`]'s hash of credentials as the job `job_id` stores it.
pub(crate) fn salted(job_id: &str, credentials: &[u8]) -> Bytes {
    if credentials.is_empty() {
        return Bytes::new();
    }
    Bytes::copy_from_slice(&Sha256::new().chain_update(job_id).chain_update(credentials).finalize())
}
