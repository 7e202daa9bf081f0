//! Gives a task to an executor.

use std::collections::BTreeMap;

use tidegate_proto::internal::assignments::v1::{Assignment, Grant, Process, assignment};
use tidegate_proto::internal::calls::v1::{DeliverRequest, Destination, Reference, ReplyValue};
use tidegate_proto::internal::scheduler::v1::OpenAttempt;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::tasks::v1::TaskState;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_rpc::MAX_CALL_BODY_BYTES;

use super::Scheduler;
use crate::state::TaskId;
use crate::state::job::Job;
use crate::state::line::QueueKey;
use crate::time::{MINUTE, duration, millis};

const DEFAULT_CALL_TIMEOUT: u64 = 5 * MINUTE;

impl Scheduler {
    pub(super) fn assign(&mut self, (number, index): TaskId, executor_id: &str) {
        let (job, assignment_id) = (&self.state.jobs[&number], self.next_assignment);
        self.next_assignment += 1;
        let queue_key = &*job.group(index).queue_key;
        let grants = self.grants(queue_key, executor_id);
        let session = self.sessions.get_mut(executor_id).expect("only a connected executor has room");
        session.sent(assignment_id);
        let is_call = matches!(queue_key, QueueKey::Calls { .. });
        if !is_call {
            session.unstarted.insert(assignment_id, self.now.at);
        }
        let orders = self.batch.orders.entry(session.id).or_default();
        let mut assignment = Assignment { assignment_id, ..describe(job, index, &grants) };
        let mut deadline_at = 0;
        if let Some(assignment::Work::Delivery(delivery)) = &mut assignment.work
            && job.group(index).order_key != 0
        {
            let timeout = millis(delivery.timeout).unwrap_or(0);
            (deadline_at, delivery.deadline) = (self.now.at + timeout, Some(self.now.after(timeout)));
        }
        orders.assignments.push(assignment);
        let attempt = OpenAttempt {
            job: number,
            index,
            assignment_id,
            executor_id: executor_id.to_owned(),
            incarnation: session.info.incarnation.clone(),
            grants,
            start_time: is_call.then(|| self.now.timestamp()),
            deadline_at,
        };
        self.record(Kind::Assigned(attempt));
    }

    /// The lowest free units of each named resource.
    fn grants(&self, queue_key: &QueueKey, executor_id: &str) -> Vec<Grant> {
        let QueueKey::Commands { needs, .. } = queue_key else { return Vec::new() };
        let grant = |(resource, count): (&String, &u32)| {
            let taken = self.state.load(executor_id).units.get(resource);
            let free = (0..).filter(|unit| taken.is_none_or(|taken| !taken.contains(unit)));
            Grant { resource: resource.clone(), indices: free.take(*count as usize).collect() }
        };
        needs.resources.iter().map(grant).collect()
    }
}

fn describe(job: &Job, index: u32, grants: &[Grant]) -> Assignment {
    let (group, header, attempt) = (job.group(index), &job.header, job.task(index).attempts + 1);
    let mut timeout = millis(group.spec.timeout).map(duration);
    let tick_time = header.tick_time.map(|time| ("TIDEGATE_SCHEDULE_TIME".to_owned(), time.to_string()));
    let work = group.spec.work.as_ref().map(|work| match work {
        Work::Command(command) => assignment::Work::Process(Process {
            argv: job.argv(index),
            env: command.env.clone().into_iter().chain(tick_time).collect(),
            memory_bytes: group.spec.requirements.as_ref().map_or(0, |requirements| requirements.memory_bytes),
            cwd: command.cwd.clone(),
            stdin: command.stdin.clone(),
            slots: group.spec.requirements.as_ref().map_or(1, |requirements| requirements.slots.max(1)),
            grants: grants.to_vec(),
        }),
        Work::Call(call) => {
            let destination = Destination { notice: None, ..group.destination.clone().unwrap_or_default() };
            let timeout_is_fixed = timeout.is_some();
            timeout.get_or_insert(duration(millis(destination.attempt_timeout).unwrap_or(DEFAULT_CALL_TIMEOUT)));
            let delivery = DeliverRequest {
                call: Some(call.clone()),
                job_id: header.job_id.clone(),
                index,
                attempt,
                caller: header.caller.clone(),
                timeout,
                timeout_is_fixed,
                values: values_for(job, &destination.references),
                restarts: group.restarts,
                ..Default::default()
            };
            assignment::Work::Delivery(match destination.context {
                Some(_) => DeliverRequest { destination: Some(destination), ..delivery },
                None => DeliverRequest {
                    backend: destination.backend,
                    hidden_metadata: destination.hidden_metadata,
                    ..delivery
                },
            })
        }
    });
    Assignment { assignment_id: 0, job_id: header.job_id.clone(), index, attempt, timeout, work }
}

/// What the replies of other calls say, as far as it could fit in a request.
fn values_for(job: &Job, references: &[Reference]) -> Vec<ReplyValue> {
    let (mut bytes, mut replies) = (0, BTreeMap::new());
    let value_for = |Reference { text, task, path }: &Reference| {
        let source = job.groups.get(*task as usize).map(|group| job.task(group.tasks.start));
        let source = source.filter(|source| source.state == TaskState::Succeeded);
        let values = source.map(|source| &*replies.entry(*task).or_insert_with(|| source.history().values));
        let value = values.and_then(|values| values.iter().find(|value| value.name == *path));
        bytes += value.map_or(0, |value| value.json.len());
        let fault = |fault: &str| ReplyValue { fault: fault.to_owned(), ..ReplyValue::default() };
        let value = match value {
            None => fault("that task did not succeed, so it has no reply"),
            Some(_) if bytes > MAX_CALL_BODY_BYTES => {
                fault("with the other references it is more than a request may have")
            }
            Some(value) => value.clone(),
        };
        ReplyValue { name: text.clone(), ..value }
    };
    references.iter().map(value_for).collect()
}
