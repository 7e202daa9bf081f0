//! Asks a back end for a type that an `Any` holds and none of its services imports.

use std::collections::{BTreeSet, HashSet};
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gateway_transcode::schema::{Schema, TYPE_WAIT, TypeSource};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::backend::Backend;

const MAX_WANTED: usize = 4096;
const MAX_UNKNOWN: usize = 4096;
const QUESTION_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct LateTypes {
    /// Every fetch asks for these too.
    wanted: Mutex<BTreeSet<String>>,
    /// And for these, which stored or recoded requests hold, even while the back end does not know them.
    sought: Mutex<BTreeSet<String>>,
    /// What the back end has not known since the last fetch.
    unknown: Mutex<HashSet<String>>,
    more_are_wanted: Notify,
    /// Callers choose the names, so they are asked one at a time.
    turn: tokio::sync::Mutex<()>,
}

impl LateTypes {
    pub(super) fn wanted(&self) -> BTreeSet<String> {
        let wanted = self.wanted.lock().clone();
        wanted.union(&self.sought.lock()).cloned().collect()
    }

    /// A fetch that asked for `wanted` has given `schema`.
    pub(super) fn fetched(&self, wanted: &BTreeSet<String>, schema: &Schema) {
        // A name may be known as something other than a message, or have been dropped by a new release.
        let absent: HashSet<_> = wanted.iter().filter(|name| !schema.has_message(name)).cloned().collect();
        *self.unknown.lock() = absent.clone();
        self.wanted.lock().retain(|name| !absent.contains(name));
    }
}

struct Reflection(Weak<Backend>);

impl TypeSource for Reflection {
    fn ask_for<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Option<bool>> {
        async move { self.0.upgrade()?.ask_for(name).await }.boxed()
    }
}

impl Backend {
    /// `None` if its schema is the operator's word.
    pub(crate) fn type_source(self: &Arc<Self>) -> Option<Arc<dyn TypeSource>> {
        self.config().schema.is_by_reflection().then(|| Arc::new(Reflection(Arc::downgrade(self))) as _)
    }

    /// Whether it is settled that no replica describes the message `name`. If nobody has asked yet, this has it asked.
    pub(super) fn has_no_type(self: &Arc<Self>, name: &str) -> bool {
        if !self.config().schema.is_by_reflection() || self.late_types.unknown.lock().contains(name) {
            return true;
        }
        let mut sought = self.late_types.sought.lock();
        if sought.len() < MAX_WANTED && sought.insert(name.to_owned()) {
            self.late_types.more_are_wanted.notify_one();
        }
        false
    }

    /// Has its schema take in those of the messages `names` that it knows. False if it has not said in time.
    pub async fn learn_types(&self, names: &BTreeSet<String>) -> bool {
        let is_known = |name: &str| self.schema().is_some_and(|schema| schema.has_message(name));
        let learning = async {
            for name in names.iter().filter(|name| self.config().schema.is_by_reflection() && !is_known(name)) {
                if self.ask_for(name).await? {
                    self.until(|| is_known(name)).await;
                }
            }
            Some(())
        };
        timeout(TYPE_WAIT, learning).await.is_ok_and(|learnt| learnt.is_some())
    }

    /// Adds types to its schema as they are wanted. It returns once that takes a whole fetch.
    pub(super) async fn add_late_types(self: &Arc<Self>) -> Option<Infallible> {
        loop {
            self.late_types.more_are_wanted.notified().await;
            let ((replica, link), wanted) = (self.control_links().into_iter().next()?, self.late_types.wanted());
            let schema = self.extend_over(&replica, &link, &wanted).await?;
            self.late_types.fetched(&wanted, &schema);
            if self.schema().is_none_or(|published| !Arc::ptr_eq(&published, &schema)) {
                self.learn(|discovered| discovered.take_in(Ok(schema)));
            }
        }
    }

    async fn ask_for(&self, name: &str) -> Option<bool> {
        let LateTypes { wanted, unknown, turn, .. } = &self.late_types;
        let settled =
            || if wanted.lock().contains(name) { Some(true) } else { unknown.lock().contains(name).then_some(false) };
        if let Some(answer) = settled() {
            return Some(answer);
        }
        let _turn = turn.lock().await;
        if let Some(answer) = settled() {
            return Some(answer);
        }
        let (replica, link) = self.control_links().into_iter().next()?;
        let question = Schema::is_known_to(replica.reflection(link), name);
        let is_coming = timeout(QUESTION_LIMIT, question).await.ok()?.ok()? && wanted.lock().len() < MAX_WANTED;
        if is_coming {
            wanted.lock().insert(name.to_owned());
            self.late_types.more_are_wanted.notify_one();
        } else if unknown.lock().len() < MAX_UNKNOWN {
            unknown.lock().insert(name.to_owned());
        }
        Some(is_coming)
    }
}
