//! A job and its tasks, and their image in the journal.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use prost::{DecodeError, Message};
use tidegate_proto::internal::calls::v1::Destination;
use tidegate_proto::internal::scheduler::v1::{
    CallQueue, History, JobHeader, JobImage, ParkedCall, Setback, Setbacks, Strikes, TaskRecord, TaskRecords,
};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, JobKind, JobState, TaskSpec, TaskState};
use tidegate_rpc::{call_filter, catalog};

use super::key::Key;
use super::lane::{LaneKey, Place};
use super::line::{Needs, QueueKey};
use crate::time::millis;

/// What a job, a spec, a task and an array's item take beyond their encoding, with their entries in the indexes.
const JOB_OVERHEAD: u64 = 800;
const SPEC_OVERHEAD: u64 = 1000;
const TASK_OVERHEAD: u64 = 100;
const INPUT_OVERHEAD: u64 = 32;
/// The same for a durable call.
pub(crate) const CALL_OVERHEAD: u64 = JOB_OVERHEAD + SPEC_OVERHEAD + TASK_OVERHEAD;

#[derive(Debug, PartialEq)]
pub(crate) struct Job {
    pub(crate) header: JobHeader,
    pub(crate) groups: Vec<Group>,
    pub(crate) tasks: Vec<Task>,
    pub(crate) counts: Counts,
    /// Every task before this one has ended.
    pub(crate) first_unfinished: u32,
    /// The memory that it is reckoned to take.
    pub(crate) bytes: u64,
}

/// The tasks of one spec.
#[derive(Debug, PartialEq)]
pub(crate) struct Group {
    pub(crate) spec: TaskSpec,
    pub(crate) destination: Option<Destination>,
    /// A call is one task, so these are kept here, where they do not enlarge each task of an array.
    pub(crate) setbacks: Setbacks,
    /// When the last task that a call depends on succeeded, or its turn came, plus any time for which the call was held back since.
    pub(crate) released_at: u64,
    pub(crate) queue_key: Arc<QueueKey>,
    /// Set for a call, as the three below may be.
    pub(crate) lane: Option<Arc<LaneKey>>,
    /// A hash of its order key and of whose that is, or 0.
    pub(crate) order_key: u64,
    /// It is the head of that key.
    pub(crate) has_turn: bool,
    /// A hash of the group that it shares its turns at the back end with, or 0.
    pub(crate) fair_group: u64,
    pub(crate) tasks: Range<u32>,
    /// What it counts for in its back end's quota.
    pub(crate) call_bytes: u64,
    pub(crate) succeeded: u32,
    /// How many of the groups that it depends on have not wholly succeeded.
    pub(crate) unmet: u32,
    pub(crate) dependents: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Task {
    pub(crate) state: TaskState,
    /// An executor has an attempt at it.
    pub(crate) assigned: bool,
    pub(crate) attempts: u32,
    pub(crate) strikes: Strikes,
    pub(crate) ready_at: u64,
    pub(super) history: Bytes,
}

/// How many tasks are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counts([u32; TaskState::Expired as usize + 1]);

impl Counts {
    pub(crate) fn of(&self, state: TaskState) -> u32 {
        self.0[state as usize]
    }

    pub(crate) fn total(&self) -> u32 {
        self.0.iter().copied().fold(0, u32::saturating_add)
    }

    /// By the number of each state, without the zeros at the end.
    pub(crate) fn to_vec(self) -> Vec<u32> {
        self.0[..self.0.iter().rposition(|count| *count > 0).map_or(0, |last| last + 1)].to_vec()
    }

    /// Adds counts that are by the number of each state.
    pub(crate) fn plus(mut self, counts: impl IntoIterator<Item = u64>) -> Self {
        for (own, more) in self.0.iter_mut().zip(counts) {
            *own = u32::try_from(more).map_or(u32::MAX, |more| own.saturating_add(more));
        }
        self
    }

    pub(super) fn add(&mut self, state: TaskState) {
        self.0[state as usize] += 1;
    }

    pub(super) fn remove(&mut self, state: TaskState) {
        self.0[state as usize] -= 1;
    }
}

impl Task {
    const NEW: Self = Self {
        state: TaskState::Waiting,
        assigned: false,
        attempts: 0,
        strikes: Strikes { failures: 0, lost_attempts: 0 },
        ready_at: 0,
        history: Bytes::new(),
    };

    pub(crate) fn has_ended(&self) -> bool {
        !matches!(self.state, TaskState::Waiting | TaskState::Running)
    }

    pub(crate) fn history(&self) -> History {
        History::decode(self.history.clone()).unwrap_or_default()
    }
}

impl Group {
    pub(crate) fn call(&self) -> Option<&Call> {
        call_of(&self.spec)
    }

    /// Where a call goes. Empty for a command.
    pub(crate) fn backend(&self) -> &str {
        self.destination.as_ref().map_or("", |destination| &destination.backend)
    }

    pub(crate) fn awaits_turn(&self) -> bool {
        self.order_key != 0 && !self.has_turn
    }

    /// Where a call waits once it is ready.
    pub(crate) fn queue(&self) -> CallQueue {
        match self.setbacks.last() {
            Setback::Unspecified => CallQueue::Unspecified,
            Setback::Busy => CallQueue::Refused,
            _ => CallQueue::Retried,
        }
    }

    /// Sends a call to the back end and the route in `new`.
    pub(super) fn reroute(&mut self, new: Destination) {
        self.queue_key = Arc::new(QueueKey::of_calls(&new.backend));
        self.lane = self.call().map(|call| lane_of(call, &new));
        if let Some(own) = &mut self.destination {
            (own.backend, own.route, own.attempt_timeout) = (new.backend, new.route, new.attempt_timeout);
        }
    }

    /// The array's item for the task at `index` of the job.
    pub(crate) fn input(&self, index: u32) -> Option<Bytes> {
        let offset = index - self.tasks.start;
        let inputs = &self.spec.array.as_ref()?.inputs;
        Some(inputs.get(offset as usize).cloned().unwrap_or_else(|| offset.to_string().into()))
    }
}

impl Job {
    /// Leaves the image's open attempts to the caller.
    pub(crate) fn from_image(image: JobImage) -> Result<Self, DecodeError> {
        let header = image.header.unwrap_or_default();
        let mut bytes = footprint(&image.specs, &image.destinations);
        let mut groups = groups_of(image.specs, image.destinations, &header);
        let mut tasks = vec![Task::NEW; groups.last().map_or(0, |group| group.tasks.end as usize)];
        for record in TaskRecords::decode(image.tasks.as_ref())?.tasks {
            let state = record.state();
            let TaskRecord { index, attempts, strikes, ready_at, history, setbacks, released_at, has_turn, .. } =
                record;
            let position = position_of(&groups, index);
            if let Some(group) = groups.get_mut(position) {
                (group.setbacks, group.released_at) = (setbacks.unwrap_or_default(), released_at);
                group.has_turn = has_turn;
            }
            bytes += history.len() as u64;
            if let Some(task) = tasks.get_mut(index as usize) {
                *task =
                    Task { state, assigned: false, attempts, strikes: strikes.unwrap_or_default(), ready_at, history };
            }
        }
        let mut counts = Counts::default();
        for group in &mut groups {
            for index in group.tasks.clone() {
                let state = tasks[index as usize].state;
                counts.add(state);
                group.succeeded += u32::from(state == TaskState::Succeeded);
            }
        }
        link_dependencies(&mut groups);
        let mut job = Self { header, groups, tasks, counts, first_unfinished: 0, bytes };
        job.skip_ended();
        Ok(job)
    }

    /// Leaves the open attempts to the caller.
    pub(crate) fn image(&self) -> JobImage {
        // Concatenated messages merge, so the records need not all exist at once.
        let (mut tasks, mut one) = (Vec::new(), TaskRecords::default());
        for (index, task) in (0..).zip(&self.tasks) {
            let Group { setbacks, released_at, has_turn, .. } = *self.group(index);
            if *task == Task::NEW && released_at == 0 && setbacks == Setbacks::default() {
                continue;
            }
            let Task { state, attempts, strikes, ready_at, history, .. } = task.clone();
            one.tasks.clear();
            one.tasks.push(TaskRecord {
                index,
                state: state.into(),
                attempts,
                strikes: Some(strikes),
                ready_at,
                history,
                setbacks: Some(setbacks).filter(|setbacks| *setbacks != Setbacks::default()),
                released_at,
                has_turn,
            });
            tasks.extend(one.encode_to_vec());
        }
        JobImage {
            header: Some(self.header.clone()),
            specs: self.groups.iter().map(|group| group.spec.clone()).collect(),
            destinations: self.groups.iter().filter_map(|group| group.destination.clone()).collect(),
            tasks: tasks.into(),
            open: Vec::new(),
        }
    }

    pub(crate) fn number(&self) -> u64 {
        self.header.number
    }

    pub(crate) fn indices(&self) -> Range<u32> {
        0..self.tasks.len() as u32
    }

    pub(crate) fn task(&self, index: u32) -> &Task {
        &self.tasks[index as usize]
    }

    pub(super) fn group_position(&self, index: u32) -> usize {
        position_of(&self.groups, index)
    }

    pub(crate) fn group(&self, index: u32) -> &Group {
        &self.groups[self.group_position(index)]
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.first_unfinished as usize == self.tasks.len()
    }

    pub(crate) fn state(&self) -> JobState {
        match self.has_ended() {
            false if self.counts.of(TaskState::Running) > 0 => JobState::Running,
            false => JobState::Waiting,
            true if self.counts.of(TaskState::Succeeded) == self.counts.total() => JobState::Succeeded,
            true if self.header.cancelled => JobState::Cancelled,
            true => JobState::Failed,
        }
    }

    /// When a group's delay is over.
    pub(crate) fn starts_at(&self, group: &Group) -> u64 {
        self.header.submitted.unwrap_or_default().at + millis(group.spec.delay).unwrap_or(0)
    }

    /// When a call stopped waiting for its delay, for other tasks and for its turn, or was retried. Its expiry counts from then.
    pub(crate) fn due_at(&self, group: &Group) -> u64 {
        self.starts_at(group).max(group.released_at).max(self.header.retried_at)
    }

    pub(crate) fn is_durable_call(&self) -> bool {
        self.header.kind() == JobKind::DurableCall
    }

    /// The end of its retention, once it has ended.
    pub(crate) fn expires_at(&self) -> Option<u64> {
        let JobHeader { ended, retention_millis, failed_retention_millis, .. } = self.header;
        let has_failed = self.state() == JobState::Failed && failed_retention_millis > 0;
        Some(ended?.at + if has_failed { failed_retention_millis } else { retention_millis })
    }

    /// A call's place in its queue.
    pub(crate) fn place(&self, index: u32) -> Place {
        let call = self.group(index);
        // One that could not be sent keeps its place, or every probe of a back end that is away would park a call.
        let keeps_place = call.setbacks.last() == Setback::Unspecified && !call.setbacks.held;
        let since = self.due_at(call).max(if keeps_place { 0 } else { self.task(index).ready_at });
        Place { group: call.fair_group, priority: Reverse(self.header.priority), since, job: self.number(), index }
    }

    /// What stands for a waiting durable call while it is parked.
    pub(crate) fn as_parked(&self) -> Option<(&Arc<LaneKey>, ParkedCall)> {
        let (call, due_at) = (&self.groups[0], self.due_at(&self.groups[0]));
        let (queue, since) = match call.setbacks {
            Setbacks { stalled: true, last_at, .. } => (CallQueue::Stalled, last_at),
            _ => (call.queue(), self.place(0).since),
        };
        let parked = ParkedCall {
            number: self.number(),
            due_at,
            later_by: since.saturating_sub(due_at),
            bytes: call.call_bytes as u32,
            queue: queue.into(),
            anonymous: self.header.caller.is_empty(),
            group: call.fair_group,
            order_key: call.order_key,
            awaits_turn: call.awaits_turn(),
        };
        Some((call.lane.as_ref()?, parked))
    }

    pub(crate) fn key(&self) -> Option<Key> {
        Key::of(&self.header, &self.groups.first()?.spec)
    }

    pub(super) fn skip_ended(&mut self) {
        while self.tasks.get(self.first_unfinished as usize).is_some_and(Task::has_ended) {
            self.first_unfinished += 1;
        }
    }
}

pub(crate) fn call_of(spec: &TaskSpec) -> Option<&Call> {
    match &spec.work {
        Some(Work::Call(call)) => Some(call),
        _ => None,
    }
}

/// What a call counts for in its back end's quota.
pub(crate) fn call_bytes(call: &Call, destination: &Destination) -> u64 {
    call.encoded_len() as u64 + context_bytes(destination)
}

fn context_bytes(destination: &Destination) -> u64 {
    let Destination { context, notice, order_key, group, .. } = destination;
    let messages = context.as_ref().map_or(0, Message::encoded_len) + notice.as_ref().map_or(0, Message::encoded_len);
    (messages + order_key.len() + group.len()) as u64
}

fn lane_of(call: &Call, to: &Destination) -> Arc<LaneKey> {
    Arc::new(LaneKey { backend: to.backend.clone(), route: to.route, method: call.method.clone() })
}

fn order_key_of(call: &Call, to: &Destination, caller: &str) -> u64 {
    match (to.order_key.as_str(), to.order_is_by_field) {
        ("", _) => 0,
        (key, true) => call_filter::hash(&["service", catalog::service_of(&call.method), key]),
        (key, false) => call_filter::hash(&["caller", caller, key]),
    }
}

/// A field's value is never the same group as a caller, so that nobody can use up another's turns by naming them.
fn fair_group_of(to: &Destination, caller: &str) -> u64 {
    if to.group.is_empty() { call_filter::hash_if_any(caller) } else { call_filter::hash(&["field", &to.group]) }
}

/// The place of the group that has the task at `index`.
fn position_of(groups: &[Group], index: u32) -> usize {
    groups.partition_point(|group| group.tasks.end <= index)
}

pub(crate) fn task_count(spec: &TaskSpec) -> u64 {
    spec.array.as_ref().map_or(1, |array| (array.inputs.len() as u64).max(array.count.into()))
}

/// The memory that a job of these specs is reckoned to take before it has any results.
pub(crate) fn footprint(specs: &[TaskSpec], destinations: &[Destination]) -> u64 {
    let of_spec = |spec: &TaskSpec| {
        let inputs = spec.array.as_ref().map_or(0, |array| array.inputs.len() as u64);
        SPEC_OVERHEAD + spec.encoded_len() as u64 + task_count(spec) * TASK_OVERHEAD + inputs * INPUT_OVERHEAD
    };
    JOB_OVERHEAD + specs.iter().map(of_spec).chain(destinations.iter().map(context_bytes)).sum::<u64>()
}

/// The line of each spec, given the destinations of those that are calls.
pub(crate) fn queue_keys_of<'a>(
    specs: &'a [TaskSpec],
    destinations: &'a [Destination],
    queue: &'a str,
) -> impl Iterator<Item = QueueKey> + 'a {
    let mut destinations = destinations.iter();
    specs.iter().map(move |spec| match call_of(spec).and_then(|_| destinations.next()) {
        Some(destination) => QueueKey::Calls { backend: destination.backend.clone() },
        None => QueueKey::Commands { queue: queue.to_owned(), needs: Needs::of(spec) },
    })
}

fn groups_of(specs: Vec<TaskSpec>, destinations: Vec<Destination>, header: &JobHeader) -> Vec<Group> {
    let lines: Vec<_> = queue_keys_of(&specs, &destinations, &header.queue).map(Arc::new).collect();
    let (mut destinations, mut end) = (destinations.into_iter(), 0);
    let group = |(spec, queue_key): (TaskSpec, _)| {
        let start = end;
        end += task_count(&spec) as u32;
        let destination = call_of(&spec).and_then(|_| destinations.next());
        let call = call_of(&spec).zip(destination.as_ref());
        Group {
            call_bytes: call.map_or(0, |(call, to)| call_bytes(call, to)),
            lane: call.map(|(call, to)| lane_of(call, to)),
            order_key: call.map_or(0, |(call, to)| order_key_of(call, to, &header.caller)),
            has_turn: false,
            fair_group: call.map_or(0, |(_, to)| fair_group_of(to, &header.caller)),
            destination,
            setbacks: Setbacks::default(),
            released_at: 0,
            spec,
            queue_key,
            tasks: start..end,
            succeeded: 0,
            unmet: 0,
            dependents: Vec::new(),
        }
    };
    specs.into_iter().zip(lines).map(group).collect()
}

fn link_dependencies(groups: &mut [Group]) {
    if groups.iter().all(|group| group.spec.depends_on.is_empty()) {
        return;
    }
    let positions: HashMap<_, _> = groups.iter().map(|group| group.spec.name.clone()).zip(0..).collect();
    for dependent in 0..groups.len() {
        let names = groups[dependent].spec.depends_on.iter();
        for needed in names.filter_map(|name| positions.get(name).copied()).collect::<BTreeSet<usize>>() {
            groups[needed].dependents.push(dependent);
            groups[dependent].unmet += u32::from((groups[needed].succeeded as usize) < groups[needed].tasks.len());
        }
    }
}
