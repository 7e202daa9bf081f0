//! Chooses which calls are delivered next, and gives up those that are out of attempts.

use std::collections::{BinaryHeap, VecDeque};

use tidegate_proto::internal::scheduler::v1::Settled;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::tasks::v1::TaskState;

use super::Scheduler;
use super::budget::Budget;
use super::disk::Floor;
use super::gates::Gate;
use super::pace::Pace;
use super::settle::final_state;
use crate::state::TaskId;
use crate::state::lane::{LaneKey, QUEUES};
use crate::state::line::{Line, QueueKey};
use crate::time::SECOND;

/// A reply goes to the manager's journal and to the archive, and each time to the log as well.
const COPIES_ON_DISK: u64 = 4;
const CROWDED_PAUSE: u64 = 10 * SECOND;

/// An executor that delivers calls: whether it is trusted to reach a gateway, its free places, and its id.
type Courier = (bool, i64, String);

impl Scheduler {
    /// Takes one call from each back end in turn, so that a backlog for one does not hold up the others.
    pub(super) fn deliver_calls(&mut self) {
        let lines =
            self.state.index.call_lines().filter(|(backend, line)| has_ready_calls(line) && !self.is_held(backend));
        let mut backends: Vec<_> = lines.map(|(backend, line)| (line.assigned, QueueKey::of_calls(backend))).collect();
        if backends.is_empty() || self.replies_fill_memory() {
            return;
        }
        backends.sort();
        let mut turns: VecDeque<_> = backends.into_iter().map(|(_, queue_key)| queue_key).collect();
        let (mut couriers, mut places) = self.couriers();
        let mut bytes = self.byte_budget();
        while let Some(queue_key) = turns.pop_front()
            && let QueueKey::Calls { backend } = &queue_key
            && let Some(mut courier) = couriers.peek_mut()
        {
            let Some(line) = self.state.index.lines.get(&queue_key) else { continue };
            if !self.paces.contains_key(backend) {
                self.paces.insert(backend.clone(), Pace::default());
            }
            let Some(pace) = self.paces.get_mut(backend) else { continue };
            let reply = pace.expected_reply();
            if !fits(line, pace, &places, &bytes, self.now.at) {
                continue;
            }
            let Some(task) = self.next_call(backend, &queue_key) else { continue };
            if self.is_out_of_attempts(task) {
                self.give_up(task);
            } else if self.is_crowded_out(task) {
                self.postpone(task);
            } else {
                places.take(1);
                bytes.take(reply + self.state.jobs[&task.0].group(task.1).call_bytes);
                self.assign(task, &courier.2);
                courier.1 -= 1;
                courier.0 &= courier.1 > 0;
            }
            turns.push_back(queue_key);
        }
    }

    /// Takes the call whose turn it is, if the back end may have one now.
    fn next_call(&mut self, backend: &str, queue_key: &QueueKey) -> Option<TaskId> {
        let (line, pace) = (self.state.index.lines.get(queue_key)?, self.paces.get_mut(backend)?);
        let (limits, at, mut offers) = (self.state.limits(backend), self.now.at, Vec::new());
        if !pace.has_room(line.assigned, &limits, at) {
            return None;
        }
        for (key, lane) in &line.lanes {
            let gate = self.rates.gate(&self.state, key);
            if gate.obstacle(at).is_none() {
                let ready = QUEUES.into_iter().filter(|queue| !lane.ready[*queue as usize].is_empty());
                let open = ready.filter(|queue| pace.is_open(*queue, at));
                offers.extend(open.filter_map(|queue| pace.rotation.offer((key, lane), queue, gate, at)));
            }
        }
        let chosen = pace.rotation.choose(line, &offers)?;
        pace.take(chosen.queue, &limits, at);
        self.rates.take(&self.state, chosen.lane.route, chosen.place.group, at);
        Some(chosen.place.task())
    }

    pub(crate) fn gate<'a>(&'a self, lane: &'a LaneKey) -> Gate<'a> {
        self.rates.gate(&self.state, lane)
    }

    /// The memory for requests and replies that are on their way.
    fn flight_bytes(&self) -> u64 {
        self.settings.job_memory / 2
    }

    /// Whether replies that the archive has not taken yet leave no memory for more.
    pub(super) fn replies_fill_memory(&self) -> bool {
        self.state.index.memory.ended_calls >= self.flight_bytes()
    }

    pub(crate) fn has_room_for_a_reply(&self, backend: &str) -> bool {
        self.room(Floor::Deliveries) >= 2 * self.expected_reply(backend)
    }

    /// Whether a back end gets no more calls at once because of the others' deliveries, or the size of its replies.
    pub(crate) fn is_out_of_budget(&self, backend: &str, line: &Line) -> bool {
        let new = Pace::default();
        !fits(line, self.paces.get(backend).unwrap_or(&new), &self.couriers().1, &self.byte_budget(), self.now.at)
    }

    /// The deliveries at once that a back end gets, if that is below its limit because it has said that it is busy.
    pub(crate) fn throttled_to(&self, backend: &str) -> Option<u32> {
        let limits = self.state.limits(backend);
        Some(self.paces.get(backend)?.concurrency(&limits)).filter(|allowed| *allowed < limits.concurrency)
    }

    fn expected_reply(&self, backend: &str) -> u64 {
        self.paces.get(backend).map_or_else(|| Pace::default().expected_reply(), Pace::expected_reply)
    }

    /// The executors that deliver calls, the best first, and all their places.
    fn couriers(&self) -> (BinaryHeap<Courier>, Budget) {
        let (mut couriers, mut capacity, mut used) = (BinaryHeap::new(), 0, 0);
        for (id, session) in self.takers().filter(|(_, session)| session.max_calls() > 0) {
            let (places, calls) = (session.max_calls(), self.state.load(id).calls);
            couriers.push((
                session.doubted_until <= self.now.at && calls < places,
                i64::from(places) - i64::from(calls),
                id.clone(),
            ));
            (capacity, used) = (capacity + u64::from(places), used + u64::from(calls));
        }
        (couriers, Budget::new(capacity, used))
    }

    fn byte_budget(&self) -> Budget {
        let lines = self.state.index.call_lines().filter(|(_, line)| line.assigned > 0);
        let used: u64 = lines.map(|(backend, line)| in_flight(line, self.expected_reply(backend))).sum();
        let capacity = self.flight_bytes().min(self.room(Floor::Deliveries) / COPIES_ON_DISK);
        Budget::new(capacity, used + self.state.index.memory.ended_calls)
    }

    /// The replies to a job's calls stay in memory until the job ends, so only holding its calls back can bound them.
    pub(super) fn is_crowded_out(&self, (job, _): TaskId) -> bool {
        !self.state.jobs[&job].is_durable_call() && self.state.index.memory.jobs / 2 > self.settings.job_memory
    }

    pub(super) fn postpone(&mut self, (job, index): TaskId) {
        let (held, later) = (&self.state.jobs[&job], self.now.at + CROWDED_PAUSE);
        let task = held.task(index);
        let held_from = task.ready_at.max(held.due_at(held.group(index))).min(self.now.at);
        self.record(Kind::Settled(Settled {
            job,
            index,
            moment: Some(self.now.moment()),
            not_sent: "the replies of unfinished jobs fill the resource manager's --job-memory".into(),
            state: TaskState::Waiting.into(),
            strikes: Some(task.strikes),
            ready_at: later.max(task.ready_at),
            held_millis: later - held_from,
            ..Settled::default()
        }));
    }

    /// A reload may have lowered the limit since the call's last delivery.
    fn is_out_of_attempts(&self, (job, index): TaskId) -> bool {
        let job = &self.state.jobs[&job];
        self.attempt_limit(job.group(index)).is_some_and(|limit| job.task(index).strikes.failures >= limit)
    }

    fn give_up(&mut self, (job, index): TaskId) {
        let last = self.state.jobs[&job].task(index).history().attempts.pop().and_then(|attempt| attempt.outcome);
        self.end_call((job, index), final_state(&last.unwrap_or_default()));
    }

    pub(super) fn end_call(&mut self, (job, index): TaskId, state: TaskState) {
        let moment = Some(self.now.moment());
        self.record(Kind::Settled(Settled { job, index, moment, state: state.into(), ..Default::default() }));
    }
}

fn has_ready_calls(line: &Line) -> bool {
    line.lanes.values().flat_map(|lane| &lane.ready).any(|queue| !queue.is_empty())
}

/// Whether a back end may have one more delivery. It can always have one, so that others that hang cannot shut it out.
fn fits(line: &Line, pace: &Pace, places: &Budget, bytes: &Budget, at: u64) -> bool {
    let (reply, is_answering) = (pace.expected_reply(), pace.is_answering(at));
    line.assigned == 0
        || (places.admits(1, line.assigned.into(), is_answering)
            && bytes.admits(reply, in_flight(line, reply), is_answering))
}

/// The bytes that a back end's deliveries count for.
fn in_flight(line: &Line, expected_reply: u64) -> u64 {
    line.assigned_bytes + u64::from(line.assigned) * expected_reply
}
