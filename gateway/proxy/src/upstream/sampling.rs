//! Asks a replica for its schema while it gets JSON, in case it is a proxy.
//!
//! A proxy changes its servers and keeps its connections, so a release behind it shows only by answering a question.
//! Until then nothing tells it from a server: some, such as HAProxy, add no header.

use std::sync::{Arc, Weak};
use std::time::Duration;

use gateway_transcode::schema::Schema;
use gateway_transport::Link;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::backend::Backend;
use super::description::Question;
use super::replica::Replica;

const SAMPLES_PER_INTERVAL: u32 = 100;
/// Reflection is left alone for so many times as long as it took.
const REST_FACTOR: u32 = 9;
/// However long it took, a replica is asked again after so many usual pauses.
const MAX_PAUSES: u32 = 10;
/// Telling chance from a broken release takes many questions, and meanwhile JSON is misread or refused.
pub(super) const URGENT_SPEEDUP: u32 = 10;
/// So many of a back end's replicas may be asked at once after a lull.
const BURST: u32 = 8;
/// After so many answers in a row, a new schema is served. While releases take turns, each change would be costly.
const ALIKE_TO_PUBLISH: u32 = 3;
const LONGEST_REST: Duration = Duration::from_secs(1);

/// How the calls to a replica prompt questions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Pace {
    pub(super) rate: Rate,
    /// The call that prompts a question waits for it, so that the question takes its place at a full server.
    pub(super) is_in_turn: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Rate {
    Slow,
    #[default]
    Usual,
    Urgent,
}

impl Pace {
    const SPARING: Self = Self { rate: Rate::Slow, is_in_turn: true };
}

/// What is kept for each replica.
pub(super) struct Sampling {
    /// `None` while it is being asked.
    resting_since: Option<Instant>,
    /// The question under way, if the last answer is too old for calls to go by.
    awaited: Option<Question>,
    /// What its schema costs it to give. A slower answer has only waited in a queue.
    fastest: Option<Duration>,
    latest: Weak<Schema>,
    /// How many samples in a row gave `latest`.
    alike: u32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { resting_since: Some(Instant::now()), awaited: None, fastest: None, latest: Weak::new(), alike: 0 }
    }
}

impl Sampling {
    pub(super) fn answered_in(&mut self, time: Duration) {
        self.fastest = Some(self.fastest.map_or(time, |fastest| fastest.min(time)));
    }

    fn rest(&self, pause: Duration) -> Duration {
        (self.fastest.unwrap_or_default() * REST_FACTOR).clamp(pause, pause * MAX_PAUSES)
    }

    /// Counts an answer, and tells whether it is the one that shows its schema to have come to stay.
    fn confirms(&mut self, schema: &Arc<Schema>) -> bool {
        let before = std::mem::replace(&mut self.latest, Arc::downgrade(schema));
        self.alike = if before.ptr_eq(&self.latest) { self.alike.saturating_add(1) } else { 1 };
        self.alike == ALIKE_TO_PUBLISH
    }
}

/// Has all of a back end's replicas together asked as often as one would be.
///
/// The questions go where the calls go, so a release misreads as few calls among a hundred replicas as behind one.
#[derive(Default)]
pub(super) struct SampleRate {
    /// When the last question was allowed, and how much time had been saved up beyond it.
    last: Option<(Instant, Duration)>,
    is_lifted: bool,
}

impl SampleRate {
    /// One replica has proved to be a proxy. The others likely are too, and may lead to the same release.
    pub(super) fn lift(&mut self) {
        self.is_lifted = true;
    }

    /// Allows a question for each `rest` that has passed, and tells how long ago this one could have been asked.
    fn take(&mut self, now: Instant, rest: Duration) -> Option<Duration> {
        if self.is_lifted {
            return Some(Duration::MAX);
        }
        let saved = self.last.map_or(Duration::MAX, |(at, saved)| saved + (now - at));
        let left = saved.min(rest * BURST).checked_sub(rest)?;
        self.last = Some((now, left));
        Some(left)
    }
}

impl Backend {
    /// Asks `replica` once. If it keeps to a new schema, the back end's next fetch is brought forward.
    pub(super) async fn sample(self: &Arc<Self>, replica: &Arc<Replica>) -> Option<Arc<Schema>> {
        let schema = self.fetch_over(replica, &replica.control_link()?, &self.late_types.wanted()).await.ok()?;
        let is_confirmed = replica.sampling.lock().confirms(&schema);
        if is_confirmed && self.schema().is_none_or(|published| !Arc::ptr_eq(&published, &schema)) {
            self.context.refetch.notify_one();
        }
        Some(schema)
    }

    pub(super) fn sampling_pause(&self) -> Duration {
        self.context.config.load().schema.interval.get() / SAMPLES_PER_INTERVAL
    }

    /// A request that the gateway encodes is about to go over `link` to `replica`, which is asked if that is due. This
    /// gives the question that the request should wait for, if it can be answered within `wait`.
    pub(super) fn sample_if_due(
        self: &Arc<Self>,
        replica: &Arc<Replica>,
        link: &Link,
        wait: Duration,
    ) -> Option<Question> {
        // That library is hardly ever in a proxy, and its servers often have few threads.
        let pace = if link.leads_to_grpc_core() { Pace::SPARING } else { replica.dispute.lock().doubt.pace() };
        self.sample_at(pace, replica, wait)
    }

    fn sample_at(self: &Arc<Self>, pace: Pace, replica: &Arc<Replica>, wait: Duration) -> Option<Question> {
        if !self.context.config.load().schema.is_by_reflection() {
            return None;
        }
        let (mut sampling, now, pause) = (replica.sampling.lock(), Instant::now(), self.sampling_pause());
        let usual = sampling.rest(pause);
        let rest = match pace.rate {
            Rate::Slow => pause * MAX_PAUSES,
            Rate::Usual => usual,
            Rate::Urgent => usual / URGENT_SPEEDUP,
        };
        let is_quick = sampling.fastest.is_none_or(|fastest| fastest < wait);
        if let Some(overdue) = sampling.resting_since.and_then(|at| (now - at).checked_sub(rest))
            && let Some(unused) = self.sample_rate.lock().take(now, rest.min(usual))
        {
            let is_after_lull = overdue.min(unused) >= pause;
            let (tell, question) = (is_quick && (is_after_lull || pace.is_in_turn)).then(Question::open).unzip();
            tokio::spawn(self.clone().sample_and_rest(replica.clone(), tell, pace));
            (sampling.awaited, sampling.resting_since) = (question.clone().filter(|_| is_after_lull), None);
            return question;
        }
        sampling.awaited.clone().filter(|_| is_quick)
    }

    /// If calls are `waiting`, it asks at once and tells them.
    async fn sample_and_rest(self: Arc<Self>, replica: Arc<Replica>, waiting: Option<oneshot::Sender<()>>, pace: Pace) {
        // A server with room for one more should give it to the call that prompted the question.
        let give_way = || sleep((self.sampling_pause() / 10).mul_f64(fastrand::f64()).min(LONGEST_REST));
        if waiting.is_none() {
            give_way().await;
        }
        // Or else a proxy that takes two servers in turns could give one every question, and the other every call.
        let asks_twice = self.sample(&replica).await.is_some() && fastrand::bool();
        if asks_twice && pace.is_in_turn {
            self.sample(&replica).await;
        }
        replica.sampling.lock().awaited = None;
        drop(waiting);
        if asks_twice && !pace.is_in_turn {
            give_way().await;
            self.sample(&replica).await;
        }
        replica.sampling.lock().resting_since = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::yield_now;
    use tokio::time::advance;

    use super::*;
    use crate::upstream::fixture::backend;

    fn replica_of(backend: &Backend) -> Arc<Replica> {
        let authority = http::uri::Authority::from_static("a.test");
        Arc::new(Replica::new("a.test:1".parse().unwrap(), authority, backend.context.clone()))
    }

    const WAIT: Duration = Duration::from_millis(500);

    /// Sends a call each millisecond, to each of `replicas` in turn. Counts the questions, and those that it awaits.
    async fn call_for(seconds: usize, backend: &Arc<Backend>, replicas: &[Arc<Replica>]) -> (usize, usize) {
        let (mut asked, mut awaited) = (0, 0);
        for replica in replicas.iter().cycle().take(seconds * 1000) {
            let is_resting = || replica.sampling.lock().resting_since.is_some();
            let was_resting = is_resting();
            awaited += usize::from(backend.sample_at(Pace::default(), replica, WAIT).is_some());
            asked += usize::from(was_resting && !is_resting());
            yield_now().await;
            advance(Duration::from_millis(1)).await;
        }
        (asked, awaited)
    }

    #[test]
    fn a_replica_rests_by_its_fastest_answer_and_never_for_long() {
        let mut sampling = Sampling::default();
        for (answer, rest) in [(2000, 3000), (100, 900), (2000, 900), (5, 300), (9000, 300)] {
            sampling.answered_in(Duration::from_millis(answer));
            assert_eq!(sampling.rest(Duration::from_millis(300)), Duration::from_millis(rest), "after {answer} ms");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn calls_wait_for_an_answer_only_after_a_lull() {
        let backend = backend("a", "");
        let replica = replica_of(&backend);
        for (millis, waits) in [(60_000, true), (100, false), (250, false), (599, false), (632, true)] {
            sleep(Duration::from_millis(millis)).await;
            let calls = [(); 2].map(|()| backend.sample_at(Pace::default(), &replica, WAIT).is_some());
            assert_eq!(calls, [waits; 2], "after {millis} ms");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_question_in_turn_holds_up_only_the_call_that_prompts_it() {
        for (rate, rest) in [(Rate::Slow, 3000), (Rate::Usual, 300), (Rate::Urgent, 30)] {
            let backend = backend("a", "");
            let replica = replica_of(&backend);
            let waits = || backend.sample_at(Pace { rate, is_in_turn: true }, &replica, WAIT).is_some();
            advance(Duration::from_millis(rest - 1)).await;
            assert!(!waits(), "{rate:?}");
            advance(Duration::from_millis(1)).await;
            assert_eq!([waits(), waits()], [true, false], "{rate:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_call_waits_for_an_answer_that_never_comes_in_time() {
        let backend = backend("a", "");
        let replica = replica_of(&backend);
        replica.sampling.lock().answered_in(WAIT);
        advance(Duration::from_secs(60)).await;
        assert_eq!(call_for(1, &backend, &[replica]).await, (1, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn many_replicas_are_asked_as_often_as_one_until_one_proves_to_be_a_proxy() {
        let backend = backend("a", "");
        let replicas = Vec::from_iter((0..100).map(|_| replica_of(&backend)));
        advance(Duration::from_secs(60)).await;
        assert_eq!(call_for(3, &backend, &replicas).await, (8 + 9, 7));
        assert_eq!(call_for(3, &backend, &replicas).await, (10, 0));
        backend.sample_rate.lock().lift();
        assert!(call_for(3, &backend, &replicas).await.0 >= 7 * 100);
    }

    #[tokio::test(start_paused = true)]
    async fn a_shorter_interval_holds_at_once() {
        let (backend, hasty) = (backend("a", "schema.interval = '24h'"), backend("a", ""));
        let replicas = [replica_of(&backend)];
        advance(Duration::from_secs(3600)).await;
        assert_eq!(call_for(3, &backend, &replicas).await.0, 1);
        backend.context.config.store(hasty.config());
        assert!(call_for(3, &backend, &replicas).await.0 >= 9);
    }
}
