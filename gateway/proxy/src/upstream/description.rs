//! The schema of the process at the other end of one connection.
//!
//! During a release the replicas differ, and one address may even lead to several processes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, stream};
use gateway_transcode::schema::{DISCOVERY_WAIT, Schema};
use gateway_transport::Link;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::backend::Backend;
use super::discovery::{REPLICAS_ASKED_AT_ONCE, fetch_within_limit};
use super::replica::Replica;

/// For so long a failure stands, and a connection is not given up for its schema. Otherwise each call would ask again.
const RECENT: Duration = Duration::from_secs(1);

/// The error says why there is none.
pub(super) type Described = Result<Arc<Schema>, String>;
type Answer = Shared<BoxFuture<'static, Described>>;

#[derive(Default)]
struct Memo {
    last: Option<Description>,
    /// The question that is under way, and when it was put.
    asking: Option<(Answer, Instant)>,
    failures_in_a_row: u32,
}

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

/// What a call can know of a connection's schema.
pub(super) enum Glance {
    Known(Arc<Schema>),
    /// It does not say, or has taken too long.
    Unknown,
    /// It is worth waiting for until then.
    Coming(Instant),
}

fn memo(link: &Link) -> Arc<Mutex<Memo>> {
    link.memo()
}

/// Has a connection with the wrong schema replaced, since a balancer may give a new one to another process.
pub(super) fn redial(link: &Link) {
    let is_old = |memo: &Memo| memo.asking.is_none() && memo.last.as_ref().is_some_and(|it| it.at.elapsed() >= RECENT);
    if is_old(&memo(link).lock()) {
        link.retire();
    }
}

impl Backend {
    /// What `link` has said already.
    pub(super) fn described(&self, link: &Link) -> Option<Described> {
        let published = self.schema();
        memo(link).lock().last.as_ref()?.beside(&published)
    }

    /// Asks `link`, which leads to `replica`, unless it has said.
    pub(super) async fn describe(self: &Arc<Self>, replica: &Arc<Replica>, link: &Link) -> Described {
        match self.described(link) {
            Some(outcome) => outcome,
            None => self.ask(replica, link).await,
        }
    }

    /// A connection that has once failed to say holds up no more calls, and is asked again beside them.
    pub(super) fn glance(self: &Arc<Self>, replica: &Arc<Replica>, link: &Link) -> Glance {
        let (published, config) = (self.schema(), self.context.config.load());
        if published.is_none() || !config.schema.is_by_reflection() {
            return published.map_or(Glance::Unknown, Glance::Known);
        }
        let memo = memo(link);
        let known = memo.lock();
        match &known.last {
            Some(Description { outcome: Err(_), at, .. }) => {
                // It may only have had no stream to spare.
                let pause = RECENT.saturating_mul(known.failures_in_a_row.saturating_pow(2));
                let is_due = at.elapsed() >= pause.min(config.schema.interval.get());
                drop(known);
                drop(is_due.then(|| self.ask(replica, link)));
                Glance::Unknown
            }
            Some(last) if let Some(Ok(schema)) = last.beside(&published) => Glance::Known(schema),
            _ => match known.asking.as_ref().map_or_else(Instant::now, |(_, since)| *since) + DISCOVERY_WAIT {
                until if until > Instant::now() => Glance::Coming(until),
                _ => Glance::Unknown,
            },
        }
    }

    /// The schema to read a call by, which went to `replica` over `link`. There is none if neither says.
    pub async fn schema_at(self: &Arc<Self>, replica: &Arc<Replica>, link: &Link) -> Option<Arc<Schema>> {
        match self.schema_of(replica, link).await {
            Some(schema) => Some(schema),
            // The connection may have closed since, or have no stream to spare.
            None if self.replicas().len() == 1 => self.schema().filter(|_| self.schemas().len() == 1),
            None => self.schema_of(replica, &replica.control.load_full()?.connection.link()).await,
        }
    }

    /// `None` if it does not say soon.
    async fn schema_of(self: &Arc<Self>, replica: &Arc<Replica>, link: &Link) -> Option<Arc<Schema>> {
        match self.glance(replica, link) {
            Glance::Known(schema) => Some(schema),
            Glance::Unknown => None,
            Glance::Coming(until) => timeout_at(until, self.ask(replica, link)).await.ok()?.ok(),
        }
    }

    /// Its own schema, and every other that a connection has at present.
    pub fn schemas(&self) -> Vec<Arc<Schema>> {
        let published = self.schema();
        let is_other = |other: &Arc<Schema>| published.as_ref().is_none_or(|it| !Arc::ptr_eq(it, other));
        let others = Vec::from_iter(self.other_schemas.lock().iter().filter_map(|it| it.upgrade()).filter(is_other));
        published.into_iter().chain(others).collect()
    }

    /// The same, once each of several replicas has been asked, including those that have had no call.
    pub async fn schemas_of_all_replicas(self: &Arc<Self>) -> Vec<Arc<Schema>> {
        let replicas = self.replicas().to_vec();
        if replicas.len() > 1 {
            let asking = stream::iter(replicas).for_each_concurrent(REPLICAS_ASKED_AT_ONCE, async |replica| {
                if let Some(control) = replica.control.load_full() {
                    self.schema_of(&replica, &control.connection.link()).await;
                }
            });
            let _ = timeout(DISCOVERY_WAIT, asking).await;
        }
        self.schemas()
    }

    /// It is asked by a task, so that a schema that takes longer than one call may wait is there for the next.
    pub(super) fn ask(self: &Arc<Self>, replica: &Arc<Replica>, link: &Link) -> Answer {
        let memo = memo(link);
        let mut known = memo.lock();
        let begin = || {
            let (backend, replica, link, memo) = (self.clone(), replica.clone(), link.clone(), memo.clone());
            let reflection = tower::service_fn(move |request| {
                let (replica, slot) = (replica.clone(), link.slot());
                async move { replica.ask_over(slot, request).await }
            });
            let task = tokio::spawn(async move {
                let published = backend.schema();
                let fetched = fetch_within_limit(reflection, &backend.late_types.wanted()).await;
                let outcome = fetched.map(|it| backend.share(it, &published)).map_err(|error| error.to_string());
                let last = Some(Description { outcome: outcome.clone(), at: Instant::now(), published });
                let mut memo = memo.lock();
                let failures_in_a_row = if outcome.is_ok() { 0 } else { memo.failures_in_a_row.saturating_add(1) };
                *memo = Memo { last, asking: None, failures_in_a_row };
                outcome
            });
            (task.map(|ended| ended.map_err(|error| error.to_string())?).boxed().shared(), Instant::now())
        };
        known.asking.get_or_insert_with(begin).0.clone()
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
