//! The schema of the process at the other end of one connection.
//!
//! During a release the replicas differ, and one address may even lead to several processes.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, stream};
use gateway_transcode::schema::{DISCOVERY_WAIT, FetchError, Linker, ReflectionOrder, Schema, Secrets, TYPE_WAIT};
use gateway_transport::Link;
use parking_lot::Mutex;
use tidegate_rpc::Backoff;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::backend::Backend;
use super::discovered::{DiscoveredSchema, SchemaSource};
use super::discovery::{FETCH_LIMIT, REPLICAS_ASKED_AT_ONCE};
use super::inquiry::Inquiry;
use super::replica::Replica;

/// For so long a connection is not given up for its schema. Otherwise each call would open another.
const RECENT: Duration = Duration::from_secs(1);
/// Before a connection that failed to answer is asked again.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A proxy's server has no reflection. After one loss it may only have the other version.
const LOSSES_TO_DISPUTE: u32 = 2;
const SLOW_FAILURE: Duration = Duration::from_millis(250);

/// What a connection has said of its schema.
#[derive(Clone, Default)]
pub enum Description {
    Known(Arc<Schema>),
    /// It was not asked.
    #[default]
    None,
    /// It has no reflection, or refuses it, in these words.
    Withheld(Arc<str>),
    /// It has not answered, for this reason. It may be busy, and a new release.
    Pending(Arc<str>),
}

/// A question that is under way.
#[derive(Clone)]
pub(super) struct Question {
    pub(super) answered: Shared<BoxFuture<'static, ()>>,
    pub(super) since: Instant,
}

impl Question {
    /// It is answered when the sender is dropped.
    pub(super) fn open() -> (oneshot::Sender<()>, Self) {
        let (tell, told) = oneshot::channel();
        (tell, Self { answered: told.map(drop).boxed().shared(), since: Instant::now() })
    }
}

#[derive(Default)]
struct Memo {
    /// It stands until there is a better one, since a connection seldom changes its process.
    answer: Option<Answer>,
    /// Since that answer.
    failure: Option<Failure>,
    question: Option<Question>,
    order: ReflectionOrder,
    /// How often a version of reflection that it had has been unimplemented.
    losses: u32,
}

struct Answer {
    schema: Arc<Schema>,
    at: Instant,
    /// The back end's schema at the time. A proxy can change its servers and keep its connections, which shows there.
    published: Option<Weak<Schema>>,
}

struct Failure {
    description: Description,
    /// The failures in a row before this one.
    earlier: u32,
    until: Instant,
    /// If not, calls wait for the next question.
    was_slow: bool,
}

impl Answer {
    fn is_current(&self, published: Option<&Arc<Schema>>) -> bool {
        let published = published.map(Arc::as_ptr);
        published == self.published.as_ref().map(Weak::as_ptr) || published == Some(Arc::as_ptr(&self.schema))
    }
}

impl Memo {
    /// Its answer, unless that is from the time of a dispute that has ended.
    fn answer(&mut self, replica: &Replica) -> Option<&Answer> {
        self.answer.take_if(|answer| replica.dispute.lock().outdates(answer.at));
        self.answer.as_ref()
    }

    /// Notes which versions of reflection `inquiry` found, having begun with `first_order`. Tells whether those that
    /// are unimplemented show a process with no reflection.
    fn take_in_order(&mut self, first_order: ReflectionOrder, inquiry: &Inquiry, is_answered: bool) -> bool {
        // Questions that overlap all find the same version missing, which is one loss.
        let is_news = self.order.first() == first_order.first();
        if is_answered || (is_news && self.answer.is_none()) {
            self.order = inquiry.order;
        }
        if inquiry.had_answered {
            self.losses += inquiry.order.unimplemented().saturating_sub((!is_news).into());
        }
        let is_shown = self.losses >= LOSSES_TO_DISPUTE;
        self.losses %= LOSSES_TO_DISPUTE;
        is_shown
    }
}

fn memo(link: &Link) -> Arc<Mutex<Memo>> {
    link.memo()
}

/// Has a connection with the wrong schema replaced, since a balancer may give a new one to another process.
pub(super) fn redial(link: &Link) {
    let is_old =
        |memo: &Memo| memo.question.is_none() && memo.answer.as_ref().is_some_and(|it| it.at.elapsed() >= RECENT);
    if is_old(&memo(link).lock()) {
        link.retire();
    }
}

impl Backend {
    /// What `link`, which leads to `replica`, has said. It is asked if need be, and the question comes along if its
    /// answer is worth waiting for. A connection that was slow to fail holds up no more calls.
    pub(super) fn glance(self: &Arc<Self>, replica: &Arc<Replica>, link: &Link) -> (Description, Option<Question>) {
        let published = self.schema();
        if !self.context.config.load().schema.is_by_reflection() {
            return (published.map_or(Description::None, Description::Known), None);
        }
        if published.is_none()
            && let DiscoveredSchema { source: SchemaSource::None, error, .. } = self.discovered()
        {
            return (Description::Withheld(error.as_deref().unwrap_or("it has no reflection").into()), None);
        }
        let memo = memo(link);
        let mut known = memo.lock();
        let answered = known.answer(replica).map(|answer| Description::Known(answer.schema.clone()));
        if known.answer.as_ref().is_some_and(|answer| answer.is_current(published.as_ref())) {
            return (answered.unwrap_or_default(), None);
        }
        if known.question.is_none() && known.failure.as_ref().is_none_or(|failure| failure.until <= Instant::now()) {
            known.question = Some(self.ask(replica.clone(), link.clone()));
        }
        let Memo { failure, question, .. } = &*known;
        let unanswered =
            || failure.as_ref().map_or(Description::Pending("it is slow".into()), |it| it.description.clone());
        (
            answered.unwrap_or_else(unanswered),
            question.clone().filter(|_| failure.as_ref().is_none_or(|it| !it.was_slow)),
        )
    }

    /// What `link`, which leads to `replica`, says within a short time.
    pub async fn describe(self: &Arc<Self>, replica: &Arc<Replica>, link: &Link) -> Description {
        if let (_, Some(Question { answered, since })) = self.glance(replica, link) {
            let _ = timeout_at(since + DISCOVERY_WAIT, answered).await;
        }
        self.glance(replica, link).0
    }

    /// The same, but `None` unless it has answered since the back end's schema last changed.
    pub(super) async fn describe_afresh(self: &Arc<Self>, replica: &Arc<Replica>, link: &Link) -> Option<Description> {
        let asking = async {
            loop {
                let description = self.describe(replica, link).await;
                if self.is_up_to_date(link) {
                    return Some(description);
                }
                if link.is_retired() {
                    return None;
                }
                sleep(FIRST_PAUSE).await;
            }
        };
        timeout(TYPE_WAIT, asking).await.ok()?
    }

    /// Whether `link` has answered since the back end's schema last changed.
    pub(super) fn is_up_to_date(&self, link: &Link) -> bool {
        let published = self.schema();
        !self.config().schema.is_by_reflection()
            || memo(link).lock().answer.as_ref().is_some_and(|answer| answer.is_current(published.as_ref()))
    }

    /// What the connected replicas say within a short time, whether or not they have had calls.
    pub async fn describe_each_replica(self: &Arc<Self>) -> Vec<(Arc<Replica>, Description)> {
        let connected = |replica: &Arc<Replica>| Some((replica.clone(), replica.control_link()?));
        let describe = |(replica, link)| async move {
            let description = self.describe(&replica, &link).await;
            (replica, description)
        };
        let links = Vec::from_iter(self.replicas().iter().filter_map(connected));
        let (mut answers, mut all) =
            (stream::iter(links).map(describe).buffer_unordered(REPLICAS_ASKED_AT_ONCE), vec![]);
        let gathering = async {
            while let Some(answer) = answers.next().await {
                all.push(answer);
            }
        };
        let _ = timeout(DISCOVERY_WAIT + RECENT, gathering).await;
        all
    }

    /// Its own schema, and every other that a connection has at present.
    pub fn schemas(&self) -> Vec<Arc<Schema>> {
        let published = self.schema();
        let is_other = |other: &Arc<Schema>| published.as_ref().is_none_or(|it| !Arc::ptr_eq(it, other));
        let others = Vec::from_iter(self.live_schemas.lock().iter().filter_map(|it| it.upgrade()).filter(is_other));
        published.into_iter().chain(others).collect()
    }

    /// The fields that its schema marks as secret, and those that any replica's has marked.
    pub fn secrets(&self) -> Vec<Secrets> {
        self.schema().map(|schema| schema.secrets()).into_iter().chain([self.seen_secrets.lock().clone()]).collect()
    }

    /// It is asked by a task, so that a schema that takes longer than one call may wait is there for the next.
    fn ask(self: &Arc<Self>, replica: Arc<Replica>, link: Link) -> Question {
        let (backend, since) = (self.clone(), Instant::now());
        let task = tokio::spawn(async move {
            let wanted = backend.late_types.wanted();
            if backend.extend_over(&replica, &link, &wanted).await.is_none()
                && let Err(error) = backend.fetch_over(&replica, &link, &wanted).await
            {
                backend.note_failure(&link, &error, since.elapsed() >= SLOW_FAILURE);
            }
            memo(&link).lock().question = None;
        });
        Question { answered: task.map(drop).boxed().shared(), since }
    }

    /// Asks `link`, which leads to `replica`, for its schema with the `wanted` types, and notes the answer.
    pub(super) async fn fetch_over(
        self: &Arc<Self>,
        replica: &Arc<Replica>,
        link: &Link,
        wanted: &BTreeSet<String>,
    ) -> Result<Arc<Schema>, FetchError> {
        let (published, memo) = (self.schema().as_ref().map(Arc::downgrade), memo(link));
        let (had_answered, order) = {
            let mut known = memo.lock();
            (known.answer(replica).is_some(), known.order)
        };
        let mut inquiry = Inquiry { backend: self, replica, link, wanted, order, had_answered };
        let (schema, finding) = inquiry.run().await;
        let before = memo.lock().answer(replica).map(|answer| answer.schema.clone());
        if memo.lock().take_in_order(order, &inquiry, schema.is_ok()) {
            self.dispute_every_method(replica);
        }
        let schema = schema.map(|schema| self.share(schema));
        if let (Some(before), Ok(schema)) = (before, &schema) {
            self.compare(replica, before, schema.clone()).await;
        }
        // After the comparison, or JSON that waits for this answer could go before a disagreement is known.
        if let Some(finding) = finding {
            self.take_in_finding(replica, finding);
        }
        let (schema, mut known) = (schema?, memo.lock());
        known.answer = Some(Answer { schema: schema.clone(), at: Instant::now(), published });
        known.failure = None;
        Ok(schema)
    }

    /// Asks `link` for only those `wanted` types that its last answer lacks, since a large schema is slow to fetch.
    /// `None` if that fails, or if the back end's schema has changed by more than such types since that answer.
    pub(super) async fn extend_over(
        self: &Arc<Self>,
        replica: &Arc<Replica>,
        link: &Link,
        wanted: &BTreeSet<String>,
    ) -> Option<Arc<Schema>> {
        let (published, memo) = (self.schema()?, memo(link));
        let (base, order) = {
            let mut known = memo.lock();
            (known.answer(replica)?.schema.clone(), known.order)
        };
        if !published.extends(&base) {
            return None;
        }
        let (reflection, linker) = (replica.clone().reflection(link.clone()), Linker::knowing(self.schemas()));
        let schema = timeout(FETCH_LIMIT, base.extended(reflection, &order, wanted, &linker)).await.ok()?.ok()??;
        let (schema, mut known) = (self.share(schema), memo.lock());
        // Another question may have found a new release meanwhile.
        let answer = known.answer.as_mut().filter(|it| Arc::ptr_eq(&it.schema, &base) || schema.extends(&it.schema))?;
        (answer.schema, answer.published) = (schema.clone(), Some(Arc::downgrade(&published)));
        Some(schema)
    }

    /// The one copy that all connections keep which say the same.
    fn share(&self, schema: Schema) -> Arc<Schema> {
        self.seen_secrets.lock().extend(&schema.secrets());
        let same = self.schemas().into_iter().find(|known| **known == schema);
        let schema = same.unwrap_or_else(|| Arc::new(schema));
        let mut live = self.live_schemas.lock();
        live.retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(&schema));
        live.push(Arc::downgrade(&schema));
        schema
    }

    fn note_failure(&self, link: &Link, error: &FetchError, was_slow: bool) {
        let memo = memo(link);
        let mut known = memo.lock();
        let earlier = known.failure.as_ref().map_or(0, |failure| failure.earlier.saturating_add(1));
        let (description, longest_pause) = match error {
            FetchError::NoReflection(..) => {
                (Description::Withheld(error.to_string().into()), self.config().schema.interval.get())
            }
            FetchError::Busy(..) | FetchError::Down(_) | FetchError::Invalid(..) => {
                (Description::Pending(error.to_string().into()), LONGEST_PAUSE)
            }
        };
        let pause = Backoff::new(FIRST_PAUSE, longest_pause).multiplier(2.5).delay(earlier, fastrand::f64());
        known.failure = Some(Failure { description, earlier, until: Instant::now() + pause, was_slow });
    }
}
