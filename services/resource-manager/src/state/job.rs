//! A job and its tasks, and their image in the journal.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use prost::{DecodeError, Message};
use tidegate_proto::internal::calls::v1::Destination;
use tidegate_proto::internal::scheduler::v1::{
    CallQueue, History, JobHeader, JobImage, ParkedCall, Setback, Setbacks, Strikes, TaskRecord, TaskRecords,
};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, JobKind, JobState, TaskSpec, TaskState, UndoState};
use tidegate_rpc::{Reason, Refusal, call_filter, catalog};

use super::counts::Counts;
use super::graph::{Node, Saga};
use super::key::Key;
use super::lane::{LaneKey, Place};
use super::line::{Needs, QueueKey};
use super::transition::Transition;
use crate::command::{self, Item, Markers};
use crate::time::{LONGEST, millis};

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
    /// Set if it has an undo.
    pub(crate) saga: Option<Saga>,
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
    /// How often a call has been started anew.
    pub(crate) restarts: u32,
    pub(crate) node: Node,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Task {
    pub(crate) state: TaskState,
    /// An executor has an attempt at it.
    pub(crate) assigned: bool,
    /// That attempt is to be stopped, and is its last.
    pub(crate) stopping: bool,
    /// It is a step of a saga that may have taken effect, and has no final answer.
    pub(crate) in_doubt: bool,
    pub(crate) attempts: u32,
    pub(crate) strikes: Strikes,
    pub(crate) ready_at: u64,
    pub(super) history: Bytes,
}

impl Task {
    const NEW: Self = Self {
        state: TaskState::Waiting,
        assigned: false,
        stopping: false,
        in_doubt: false,
        attempts: 0,
        strikes: Strikes { failures: 0, lost_attempts: 0 },
        ready_at: 0,
        history: Bytes::new(),
    };

    pub(crate) fn has_ended(&self) -> bool {
        !matches!(self.state, TaskState::Waiting | TaskState::Running)
    }

    /// It has ended, and neither succeeded nor was skipped.
    pub(crate) fn has_failed(&self) -> bool {
        self.has_ended() && !matches!(self.state, TaskState::Succeeded | TaskState::Skipped)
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

    /// Gives a call the order key and the group in `new`.
    pub(super) fn place(&mut self, new: Destination, caller: &str) {
        let Some((call, own)) = call_of(&self.spec).zip(self.destination.as_mut()) else { return };
        (own.order_key, own.order_is_by_field, own.group) = (new.order_key, new.order_is_by_field, new.group);
        (self.order_key, self.fair_group) = (order_key_of(call, own, caller), fair_group_of(own, caller));
        (self.call_bytes, self.has_turn) = (call_bytes(call, own), false);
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
            let position = position_of(&groups, record.index);
            if let Some(group) = groups.get_mut(position) {
                (group.setbacks, group.released_at) = (record.setbacks.unwrap_or_default(), record.released_at);
                (group.has_turn, group.restarts) = (record.has_turn, record.restarts);
            }
            bytes += record.history.len() as u64;
            if let Some(task) = tasks.get_mut(record.index as usize) {
                let (state, strikes) = (record.state(), record.strikes.unwrap_or_default());
                let TaskRecord { stopping, in_doubt, attempts, ready_at, history, .. } = record;
                *task = Task { state, assigned: false, stopping, in_doubt, attempts, strikes, ready_at, history };
            }
        }
        let mut job = Self { header, groups, tasks, counts: Counts::default(), first_unfinished: 0, bytes, saga: None };
        job.link();
        Transition::rebuild(&mut job);
        // Format 1 has only the job's mark.
        if job.header.cancelled && !job.header.all_markers {
            job.tasks.iter_mut().for_each(|task| task.stopping = !task.has_ended());
        }
        Ok(job)
    }

    /// Leaves the open attempts to the caller.
    pub(crate) fn image(&self) -> JobImage {
        // Concatenated messages merge, so the records need not all exist at once.
        let (mut tasks, mut one) = (Vec::new(), TaskRecords::default());
        for (index, task) in (0..).zip(&self.tasks) {
            let Group { setbacks, released_at, has_turn, restarts, .. } = *self.group(index);
            if *task == Task::NEW && (released_at, restarts) == (0, 0) && setbacks == Setbacks::default() {
                continue;
            }
            let Task { state, stopping, in_doubt, attempts, strikes, ready_at, history, .. } = task.clone();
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
                stopping,
                in_doubt,
                restarts,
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

    pub(crate) fn check_index(&self, index: u32) -> Result<(), Refusal> {
        if self.indices().contains(&index) {
            return Ok(());
        }
        let message = format!("job {} has no task {index}; its last is {}", self.header.job_id, self.tasks.len() - 1);
        Err(Reason::TaskUnknown.refusal(message))
    }

    pub(crate) fn task(&self, index: u32) -> &Task {
        &self.tasks[index as usize]
    }

    pub(crate) fn group_position(&self, index: u32) -> usize {
        position_of(&self.groups, index)
    }

    pub(crate) fn group(&self, index: u32) -> &Group {
        &self.groups[self.group_position(index)]
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.first_unfinished as usize == self.tasks.len()
    }

    pub(crate) fn state(&self) -> JobState {
        use TaskState::*;
        let count = |states: &[TaskState]| states.iter().map(|state| self.counts.of(*state)).sum::<u32>();
        if !self.has_ended() {
            return if count(&[Running]) > 0 { JobState::Running } else { JobState::Waiting };
        }
        match self.undo_state() {
            UndoState::NeedsAttention => JobState::Failed,
            UndoState::Unspecified if count(&[Succeeded, Skipped]) == self.counts.total() => JobState::Succeeded,
            _ if self.header.cancelled => JobState::Cancelled,
            _ if count(&[Cancelled]) > 0 && count(&[Failed, TimedOut, Lost, Expired]) == 0 => JobState::Cancelled,
            _ => JobState::Failed,
        }
    }

    /// A command's program and arguments, with its item in place.
    pub(crate) fn argv(&self, index: u32) -> Vec<Bytes> {
        let group = self.group(index);
        let Some(Work::Command(command)) = &group.spec.work else { return Vec::new() };
        match group.spec.array.as_ref().zip(group.input(index)) {
            Some((array, text)) => Markers::of(array, self.header.all_markers)
                .expand(command, Item { text: &text, number: index - group.tasks.start + 1 }),
            None => command::arguments(command).map(Bytes::copy_from_slice).collect(),
        }
    }

    /// A call with its request as that was last made. Only one whose references have no values yet has a `json_body`.
    pub(crate) fn request(&self, index: u32) -> Option<Call> {
        let group = self.group(index);
        let (call, has_references) = (group.call()?.clone(), !group.destination.as_ref()?.references.is_empty());
        let made = if has_references { self.task(index).history().request } else { Some(call.body.clone()) };
        Some(match made {
            Some(body) => Call { body, json_body: String::new(), ..call },
            None => call,
        })
    }

    /// The revision of its method by which [`Self::request`] is to be read.
    pub(crate) fn request_revision(&self, index: u32) -> u64 {
        let Some(destination) = &self.group(index).destination else { return 0 };
        let history = (!destination.references.is_empty()).then(|| self.task(index).history());
        let made = history.filter(|history| history.request.is_some()).map(|history| history.request_revision);
        made.or(destination.context.as_ref().map(|context| context.revision)).unwrap_or(0)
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
        // It is the only record of work that is half done.
        if self.undo_state() == UndoState::NeedsAttention {
            return Some(ended?.at + LONGEST);
        }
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
    let Destination { context, notice, order_key, group, references, wanted, .. } = destination;
    let of_steps: usize = references.iter().map(Message::encoded_len).chain(wanted.iter().map(String::len)).sum();
    let messages = context.as_ref().map_or(0, Message::encoded_len) + notice.as_ref().map_or(0, Message::encoded_len);
    (messages + of_steps + order_key.len() + group.len()) as u64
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
    header: &'a JobHeader,
) -> impl Iterator<Item = QueueKey> + 'a {
    let mut destinations = destinations.iter();
    let halts = header.halt != 0 || specs.iter().any(|spec| spec.undo.is_some());
    specs.iter().enumerate().map(move |(position, spec)| match call_of(spec).and_then(|_| destinations.next()) {
        Some(destination) => QueueKey::Calls { backend: destination.backend.clone() },
        None => QueueKey::Commands {
            queue: header.queue.clone(),
            needs: Needs::of(spec, halts, (&header.job_id, position)),
        },
    })
}

fn groups_of(specs: Vec<TaskSpec>, destinations: Vec<Destination>, header: &JobHeader) -> Vec<Group> {
    let lines: Vec<_> = queue_keys_of(&specs, &destinations, header).map(Arc::new).collect();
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
            restarts: 0,
            node: Node::default(),
        }
    };
    specs.into_iter().zip(lines).map(group).collect()
}
