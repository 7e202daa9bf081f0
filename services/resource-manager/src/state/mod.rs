//! What the journal says: the same changes in the same order always give the same state.
//!
//! Nothing here decides anything, so a release with other policies still reads an old journal alike. Each change
//! concerns one job, executor or setting, which lets a snapshot copy them one at a time while work goes on.

mod calls;
pub(crate) mod counts;
mod deleted;
mod flow;
pub(crate) mod graph;
mod holds;
mod index;
pub(crate) mod job;
pub(crate) mod key;
pub(crate) mod lane;
pub(crate) mod line;
pub(crate) mod order;
pub(crate) mod parked;
mod pauses;
pub(crate) mod pending;
pub(crate) mod ready;
mod retry;
pub(crate) mod schedules;
mod transition;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use tidegate_proto::internal::archive::v1::Removal;
use tidegate_proto::internal::calls::v1::{BackendLimits, RouteLimits, SavedSchema};
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{
    BackendSettings, Counters, Entry, ExecutorRecord, Hold, JobImage, Moment, OpenAttempt, ParkedCall, ParkedCalls,
    QueueSettings, Removals, RouteSettings, Settled, Started, Turn,
};
use tidegate_proto::tasks::v1::TaskState;
use tidegate_rpc::Refusal;

use self::deleted::DeletedJobs;
use self::holds::Holds;
use self::index::Index;
pub(crate) use self::index::Load;
use self::job::Job;
use self::lane::LaneKey;
use self::line::{Line, QueueKey};
use self::pauses::Pauses;
use self::schedules::Schedules;
use self::transition::Transition;
use crate::errors;

/// A job's number, and a task's place in that job.
pub(crate) type TaskId = (u64, u32);

#[derive(Debug, Default, PartialEq)]
pub(crate) struct State {
    /// Those in memory. Where the archive has one of them too, that copy does not count.
    pub(crate) jobs: BTreeMap<u64, Box<Job>>,
    /// Nor does its copy of these, which it has yet to remove. The value says whether a user deleted the job.
    pub(crate) discarded: BTreeMap<u64, bool>,
    pub(crate) deleted: DeletedJobs,
    pub(crate) counters: Counters,
    /// By back end and method.
    pub(crate) holds: BTreeMap<String, BTreeMap<String, Holds>>,
    pub(crate) pauses: Pauses,
    pub(crate) open: BTreeMap<TaskId, OpenAttempt>,
    pub(crate) executors: BTreeMap<String, ExecutorRecord>,
    pub(crate) queues: BTreeMap<String, QueueSettings>,
    pub(crate) backends: BTreeMap<String, BackendLimits>,
    pub(crate) routes: BTreeMap<u64, RouteLimits>,
    /// The one that was saved longest ago comes first.
    pub(crate) schemas: Vec<SavedSchema>,
    pub(crate) schedules: Schedules,
    pub(crate) index: Index,
}

/// The journal holds something that this release cannot follow.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("the resource manager's journal has a record of format {0}, from a newer Tidegate; upgrade this process")]
    Format(u8),
    #[error("the resource manager's journal has a kind of change from a newer Tidegate; upgrade this process")]
    UnknownChange,
    #[error("the resource manager's journal is damaged ({0}); restore the journal's data from a backup")]
    Damaged(#[from] prost::DecodeError),
}

impl State {
    pub(crate) fn replay(&mut self, entry: Entry) -> Result<(), Unreadable> {
        self.advance(entry.at);
        entry.changes.into_iter().try_for_each(|change| self.apply(change.kind.ok_or(Unreadable::UnknownChange)?))
    }

    pub(crate) fn advance(&mut self, at: u64) {
        self.index.advance(at, &self.jobs);
    }

    pub(crate) fn apply(&mut self, change: Kind) -> Result<(), Unreadable> {
        match change {
            Kind::Job(image) => self.restore(image)?,
            Kind::Assigned(attempt) => self.assign(attempt),
            Kind::Started(started) => self.start(started),
            Kind::Settled(settled) => self.settle(settled),
            Kind::Cancelled(event) => self.change(event.job, event.moment, |job| job.cancel()),
            Kind::Retried(event) => self.change(event.job, event.moment, |job| job.retry()),
            Kind::TaskCancelled(event) => self.change(event.job, event.moment, |job| job.cancel_task(event.index)),
            Kind::TaskRetried(event) => self.change(event.job, event.moment, |job| job.retry_task(event.index)),
            Kind::AwaitedEnded(end) => {
                self.change(end.job, end.moment, |job| job.awaited_ended(&end.awaited, end.failure))
            }
            Kind::Schedule(record) => self.schedules.insert(record),
            Kind::ScheduleProgress(progress) => self.schedules.update(progress),
            Kind::ScheduleDeleted(name) => _ = self.schedules.remove(&name),
            Kind::Forgotten(event) => self.release(event.job),
            Kind::Released(jobs) => jobs.numbers.into_iter().for_each(|number| self.release(number)),
            Kind::Parked(parked) => self.park(parked),
            Kind::Discarded(Removals { removals }) => {
                for it in removals {
                    *self.discarded.entry(it.number).or_default() |= it.erase;
                }
            }
            Kind::Removed(jobs) => jobs.numbers.iter().for_each(|number| _ = self.discarded.remove(number)),
            Kind::Deleted(job) => self.deleted.add(job),
            Kind::Counters(counters) => self.counters = counters,
            Kind::Held(Hold { backend, method, to_at: 0, .. }) => {
                self.holds.entry(backend).or_default().remove(&method);
                self.holds.retain(|_, methods| !methods.is_empty());
            }
            Kind::Held(Hold { backend, method, from_at, to_at }) => {
                self.holds.entry(backend).or_default().entry(method).or_default().add(from_at..to_at);
            }
            Kind::Turn(turn) => self.give_turn(turn),
            Kind::Fenced(fence) => self.index.order_keys.add_fence(fence, self.index.at),
            Kind::Paused(pause) => self.pauses.add(pause),
            Kind::Resumed(pause) => self.pauses.remove(pause),
            Kind::Route(RouteSettings { route, limits: Some(limits) }) => _ = self.routes.insert(route, limits),
            Kind::Route(RouteSettings { route, limits: None }) => _ = self.routes.remove(&route),
            Kind::Executor(record) => {
                let id = record.info.as_ref().map(|info| info.executor_id.clone());
                self.executors.insert(id.unwrap_or_default(), record);
            }
            Kind::ExecutorForgotten(id) => _ = self.executors.remove(&id),
            Kind::Queue(queue) if queue.weight <= 1 && queue.concurrency == 0 => _ = self.queues.remove(&queue.name),
            Kind::Queue(queue) => _ = self.queues.insert(queue.name.clone(), queue),
            Kind::Backend(BackendSettings { name, limits: Some(limits) }) => _ = self.backends.insert(name, limits),
            Kind::Backend(BackendSettings { name, limits: None }) => _ = self.backends.remove(&name),
            Kind::Schema(schema) => {
                self.schemas.retain(|saved| saved.source != schema.source);
                self.schemas.push(schema);
            }
            Kind::SchemaForgotten(source) => self.schemas.retain(|saved| saved.source != source),
        }
        Ok(())
    }

    /// A job that is in memory.
    pub(crate) fn job(&self, job_id: &str) -> Option<&Job> {
        self.index.ids.get(job_id).map(|number| &*self.jobs[number])
    }

    /// The pending calls of a back end.
    pub(crate) fn line(&self, backend: &str) -> Option<&Line> {
        self.index.lines.get(&QueueKey::of_calls(backend))
    }

    pub(crate) fn parked(&self, number: u64) -> Option<ParkedCall> {
        self.index.parked.get(number).map(|(_, call)| call)
    }

    /// How long Tidegate itself has held the calls of a lane since `at`, apart from a hold that goes on.
    pub(crate) fn held_since(&self, lane: &LaneKey, at: u64) -> u64 {
        self.holds.get(&lane.backend).and_then(|holds| holds.get(&lane.method)).map_or(0, |holds| holds.since(at))
    }

    /// The limits that a route shares with back ends.
    pub(crate) fn route_limits(&self, route: u64) -> BackendLimits {
        self.routes.get(&route).and_then(|route| route.limits).unwrap_or_default()
    }

    pub(crate) fn executor(&self, executor_id: &str) -> Result<&ExecutorRecord, Refusal> {
        self.executors.get(executor_id).ok_or_else(|| errors::executor_unknown(executor_id))
    }

    pub(crate) fn limits(&self, backend: &str) -> BackendLimits {
        self.backends.get(backend).copied().unwrap_or_default()
    }

    pub(crate) fn schema(&self, source: &str) -> Option<&SavedSchema> {
        self.schemas.iter().find(|saved| saved.source == source)
    }

    pub(crate) fn load(&self, executor_id: &str) -> &Load {
        static NONE: Load = Load::none();
        self.index.loads.get(executor_id).unwrap_or(&NONE)
    }

    pub(crate) fn open_attempts(&self, job: u64) -> impl Iterator<Item = &OpenAttempt> {
        self.open.range((job, 0)..=(job, u32::MAX)).map(|(_, attempt)| attempt)
    }

    /// The change that makes a job what it is now.
    pub(crate) fn image(&self, job: &Job) -> Kind {
        Kind::Job(JobImage { open: self.open_attempts(job.number()).cloned().collect(), ..job.image() })
    }

    /// The changes that make everything but the jobs and the parked calls what it is now.
    pub(crate) fn settings(&self) -> impl Iterator<Item = Kind> {
        let backend = |(name, limits): (&String, &_)| BackendSettings { name: name.clone(), limits: Some(*limits) };
        let executors = self.executors.values().cloned().map(Kind::Executor);
        let queues = self.queues.values().cloned().map(Kind::Queue);
        let schemas = self.schemas.iter().cloned().map(Kind::Schema);
        let backends = self.backends.iter().map(backend).map(Kind::Backend);
        let holds = self.holds.iter().flat_map(|(backend, methods)| {
            let holds = methods.iter().flat_map(|(method, holds)| holds.iter().map(move |hold| (method, hold)));
            holds.map(|(method, hold)| {
                let (backend, method) = (backend.clone(), method.clone());
                Kind::Held(Hold { backend, method, from_at: hold.start, to_at: hold.end })
            })
        });
        let route =
            |(route, limits): (&u64, &RouteLimits)| RouteSettings { route: *route, limits: Some(limits.clone()) };
        let of_calls = (self.routes.iter().map(route).map(Kind::Route))
            .chain(self.pauses.records().cloned().map(Kind::Paused))
            .chain(self.index.order_keys.fences().map(Kind::Fenced));
        let rest = [Kind::Counters(self.counters), Kind::Discarded(Removals { removals: self.removals().collect() })];
        let rest =
            self.deleted.records().map(Kind::Deleted).chain(self.schedules.records().map(Kind::Schedule)).chain(rest);
        executors.chain(queues).chain(schemas).chain(backends).chain(holds).chain(of_calls).chain(rest)
    }

    pub(crate) fn removals(&self) -> impl Iterator<Item = Removal> {
        self.discarded.iter().map(|(number, erase)| Removal { number: *number, erase: *erase })
    }

    fn release(&mut self, number: u64) {
        if !self.remove(number) {
            self.index.unpark(number);
        }
    }

    fn give_turn(&mut self, Turn { job, index, at }: Turn) {
        match self.index.unpark(job) {
            Some((lane, call)) => self.index.park(lane, ParkedCall { due_at: at, awaits_turn: false, ..call }),
            None => self.change(job, None, |job| job.give_turn(index, at)),
        }
    }

    /// Says whether the job was in memory.
    fn remove(&mut self, number: u64) -> bool {
        let Some(job) = self.jobs.remove(&number) else { return false };
        // It has none, unless `journal repair` has dropped their ends.
        for (_, attempt) in self.open.extract_if((number, 0)..=(number, u32::MAX), |_, _| true) {
            self.index.remove_attempt(&job, &attempt);
        }
        self.index.remove_job(&job);
        true
    }

    fn park(&mut self, ParkedCalls { backend, route, method, calls }: ParkedCalls) {
        let lane = Arc::new(LaneKey { backend, route, method });
        for call in calls {
            self.release(call.number);
            self.index.park(lane.clone(), call);
        }
    }

    fn change(&mut self, job: u64, moment: Option<Moment>, change: impl FnOnce(&mut Transition)) {
        if let Some(job) = self.jobs.get_mut(&job) {
            change(&mut Transition::new(job, Some(&mut self.index), moment));
        }
    }

    fn restore(&mut self, mut image: JobImage) -> Result<(), Unreadable> {
        // Whoever has followed a job so far learns nothing from its snapshot.
        if image.header.as_ref().is_some_and(|header| self.jobs.contains_key(&header.number)) {
            return Ok(());
        }
        let open = std::mem::take(&mut image.open);
        let job = Box::new(Job::from_image(image)?);
        self.counters.last_job = self.counters.last_job.max(job.number());
        self.index.unpark(job.number());
        self.index.add_job(&job);
        self.jobs.insert(job.number(), job);
        for attempt in open {
            self.assign(attempt);
        }
        Ok(())
    }

    fn assign(&mut self, attempt: OpenAttempt) {
        // After `journal repair`, the end of the attempt before this one may be missing, and so may a retry.
        self.close((attempt.job, attempt.index));
        let Some(job) = self.jobs.get_mut(&attempt.job).filter(|job| !job.task(attempt.index).has_ended()) else {
            return;
        };
        let state = if attempt.start_time.is_some() { TaskState::Running } else { TaskState::Waiting };
        self.index.add_attempt(job, &attempt);
        Transition::new(job, Some(&mut self.index), None)
            .update(attempt.index, |task| (task.state, task.assigned) = (state, true));
        self.open.insert((attempt.job, attempt.index), attempt);
    }

    fn start(&mut self, Started { job, index, time }: Started) {
        if let Some(attempt) = self.open.get_mut(&(job, index)) {
            attempt.start_time = time;
            self.change(job, None, |job| job.update(index, |task| task.state = TaskState::Running));
        }
    }

    fn settle(&mut self, settled: Settled) {
        self.close((settled.job, settled.index));
        self.change(settled.job, settled.moment, |job| {
            if !job.job.task(settled.index).has_ended() {
                job.settle(settled);
            }
        });
    }

    fn close(&mut self, task: TaskId) {
        if let Some(attempt) = self.open.remove(&task) {
            self.index.remove_attempt(&self.jobs[&task.0], &attempt);
        }
    }
}

fn set<T: Ord>(set: &mut BTreeSet<T>, item: T, is_there: bool) {
    if is_there {
        set.insert(item)
    } else {
        set.remove(&item)
    };
}

fn count<T: AddAssign + SubAssign>(total: &mut T, amount: T, is_there: bool) {
    if is_there { *total += amount } else { *total -= amount }
}

/// Counts one in or out under `key`, and keeps no count of 0.
fn tally(counts: &mut BTreeMap<u64, u32>, key: u64, is_there: bool) {
    let total = counts.entry(key).or_default();
    count(total, 1, is_there);
    if *total == 0 {
        counts.remove(&key);
    }
}
