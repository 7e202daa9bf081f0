//! The schema of the process at the other end of one connection.
//!
//! During a release the replicas differ, and one address may even lead to several processes.

use std::sync::Arc;
use std::time::Duration;

use gateway_transcode::schema::Schema;
use gateway_transport::Link;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::backend::Backend;
use super::discovery::fetch_within_limit;
use super::replica::Replica;

/// For so long a failure stands, and a connection is not given up for its schema. Otherwise each call would ask again.
const RECENT: Duration = Duration::from_secs(1);

/// The error says why there is none.
pub(super) type Described = Result<Arc<Schema>, String>;
type Memo = Mutex<Option<Description>>;

struct Description {
    outcome: Described,
    at: Instant,
    /// The back end's schema at the time. A proxy can change its servers and keep its connections, which shows there.
    published: Option<Arc<Schema>>,
}

impl Description {
    /// `None` if it is out of date.
    fn beside(&self, published: &Option<Arc<Schema>>) -> Option<Described> {
        let is_current = self.published.as_ref().map(Arc::as_ptr) == published.as_ref().map(Arc::as_ptr);
        (is_current && (self.outcome.is_ok() || self.at.elapsed() < RECENT)).then(|| self.outcome.clone())
    }
}

pub(super) fn is_recent(link: &Link) -> bool {
    link.memo::<Memo>().try_lock().ok().is_none_or(|known| known.as_ref().is_none_or(|it| it.at.elapsed() < RECENT))
}

impl Backend {
    /// What `link` has said already.
    pub(super) fn described(&self, link: &Link) -> Option<Described> {
        link.memo::<Memo>().try_lock().ok()?.as_ref()?.beside(&self.discovered().schema)
    }

    /// Asks `link`, which leads to `replica`, unless it has said.
    pub(super) async fn describe(self: &Arc<Self>, replica: &Arc<Replica>, link: &Link) -> Described {
        let (mut known, published) = (link.memo::<Memo>().lock_owned().await, self.discovered().schema);
        if let Some(outcome) = known.as_ref().and_then(|known| known.beside(&published)) {
            return outcome;
        }
        let (replica, link) = (replica.clone(), link.clone());
        let reflection = tower::service_fn(move |request| {
            let (replica, slot) = (replica.clone(), link.slot());
            async move { replica.ask_over(slot, request).await }
        });
        // A task, so that a schema that takes longer than one call may wait is there for the next.
        let backend = self.clone();
        let asking = tokio::spawn(async move {
            let fetched = fetch_within_limit(reflection, &backend.late_types.wanted()).await;
            let outcome = fetched.map(|schema| backend.share(schema, &published)).map_err(|error| error.to_string());
            known.insert(Description { outcome, at: Instant::now(), published }).outcome.clone()
        });
        asking.await.map_err(|error| error.to_string())?
    }

    /// The schema to read a call by, if it went to `replica`. There is none if that does not say.
    pub async fn schema_at(self: &Arc<Self>, replica: Option<&Arc<Replica>>) -> Option<Arc<Schema>> {
        let may_differ = self.config().schema.is_by_reflection() && self.replicas().len() > 1;
        let Some(replica) = replica.filter(|_| may_differ) else { return self.discovered().schema };
        let link = replica.control.load().as_ref()?.connection.link();
        self.describe(replica, &link).await.ok()
    }

    /// Connections that say the same keep one copy.
    fn share(&self, schema: Schema, published: &Option<Arc<Schema>>) -> Arc<Schema> {
        let mut others = self.other_schemas.lock();
        others.retain(|other| other.strong_count() > 0);
        let same =
            published.iter().cloned().chain(others.iter().filter_map(|it| it.upgrade())).find(|it| **it == schema);
        same.unwrap_or_else(|| {
            let schema = Arc::new(schema);
            others.push(Arc::downgrade(&schema));
            schema
        })
    }
}
