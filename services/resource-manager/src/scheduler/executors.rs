//! Executors coming, reporting and going.

use std::collections::BTreeSet;

use tidegate_proto::internal::assignments::v1::{AssignmentResult, AttachRequest, Heartbeat, Hello, Welcome};
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{ExecutorRecord, Started};
use tidegate_proto::task_executor::v1::ExecutorInfo;
use tidegate_rpc::{Reason, Refusal};

use super::settle::Report;
use super::{Scheduler, Session, SessionId};
use crate::state::TaskId;
use crate::time::{DAY, SECOND, duration, millis};

const MAX_EXECUTORS: usize = 1000;
/// How long a lost executor stays listed, and keeps a drain or a block.
const LOST_KEPT: u64 = 7 * DAY;
const DOUBT: u64 = 2 * SECOND;

impl Scheduler {
    /// Registers an executor that has answered at its address, and squares what it holds with what it was given.
    pub(crate) fn attach(&mut self, session: SessionId, hello: Hello) -> Result<(), Refusal> {
        let info = hello.info.unwrap_or_default();
        let id = info.executor_id.clone();
        self.check_epoch(hello.epoch)?;
        self.check_latest(session, &info, hello.sequence)?;
        self.make_room_for(&id)?;
        let others = self.state.executors.iter().filter(|(other, record)| {
            **other != id && record.lost_at == 0 && record.info.as_ref().is_some_and(|it| it.address == info.address)
        });
        for other in others.map(|(other, _)| other.clone()).collect::<Vec<_>>() {
            self.lose_executor(&other, "was replaced by another at its address");
        }

        let known = self.state.executors.get(&id).cloned().unwrap_or_default();
        if known.info.as_ref().is_some_and(|known| known.incarnation != info.incarnation) {
            self.take_large_results_of(&id);
        }
        let record = ExecutorRecord { info: Some(info.clone()), lost_at: 0, hello_sequence: hello.sequence, ..known };
        self.record(Kind::Executor(record));
        self.liveness.hear(&id, self.now.at);
        let replaced = self.sessions.insert(id.clone(), Session::new(session, info.clone(), hello.queue));
        self.batch.closed.extend(replaced.map(|replaced| replaced.id));
        let orders = self.batch.orders.entry(session).or_default();
        orders.deleted_jobs = self.state.deleted.records().map(|job| job.job_id).collect();
        orders.welcome =
            Some(Welcome { epoch: self.epoch, heartbeat_interval: Some(duration(self.settings.heartbeat_interval())) });

        hello.running.iter().for_each(|assignment| self.started(&id, *assignment));
        let mut held = BTreeSet::from_iter(hello.held);
        for (assignment, task) in self.state.load(&id).assignments.clone() {
            let (attempt, job) = (&self.state.open[&task], &self.state.jobs[&task.0]);
            let (has_started, is_call) = (attempt.start_time.is_some(), job.group(task.1).call().is_some());
            if !held.remove(&assignment) {
                // A call counts as started from its assignment, so that says nothing about whether it arrived.
                let never_arrived = attempt.incarnation == info.incarnation && (is_call || !has_started);
                self.settle(task, if never_arrived { Report::Returned } else { Report::lost(&id, "restarted") });
            } else if job.task(task.1).stopping {
                self.stop(&id, [assignment]);
            } else if !has_started && let Some(session) = self.sessions.get_mut(&id) {
                session.unstarted.insert(assignment, self.now.at);
            }
        }
        self.disown(&id, held);
        Ok(())
    }

    /// Takes in a message of a session, unless that session is over.
    pub(crate) fn report(&mut self, id: &str, session: SessionId, message: AttachRequest) {
        let Some(session) = self.sessions.get_mut(id).filter(|current| current.id == session) else { return };
        session.leaving |= message.leaving;
        self.liveness.hear(id, self.now.at);
        for assignment in message.started {
            self.started(id, assignment);
        }
        for result in message.results {
            self.take_result(id, result);
        }
        for assignment in message.returned {
            if let Some(task) = self.release(id, assignment) {
                self.settle(task, Report::Returned);
            }
        }
        if let Some(heartbeat) = message.heartbeat {
            self.reconcile(id, heartbeat);
        }
    }

    /// A connection has ended. Unless the executor said that it was leaving, it has until the timeout to come back.
    pub(crate) fn detach(&mut self, id: &str, session: SessionId) {
        match self.sessions.get(id).filter(|current| current.id == session) {
            Some(session) if session.leaving => {
                tracing::info!(executor = id, "an executor has left");
                self.remove_executor(id, "was stopped");
            }
            Some(_) => self.close_session(id),
            None => {}
        }
    }

    /// Gives executors a whole timeout from now, since they have had no way to be heard.
    pub(crate) fn excuse_silence(&mut self) {
        self.liveness.restart(self.now.at);
    }

    pub(super) fn watch_executors(&mut self) {
        let at = self.now.at;
        for id in self.liveness.silent_for(self.settings.executor_timeout, at) {
            self.lose_executor(&id, "stopped answering");
        }
        let old = self.state.executors.iter().filter(|(_, it)| it.lost_at != 0 && it.lost_at + LOST_KEPT <= at);
        for id in old.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.record(Kind::ExecutorForgotten(id));
        }
        let (mut stuck, mut out_of_grace) = (Vec::new(), Vec::new());
        for (id, session) in &mut self.sessions {
            let grace_is_over = self.state.executors[id].stop_at.is_some_and(|stop_at| stop_at <= at);
            if grace_is_over && !session.stopping {
                out_of_grace.push(id.clone());
            }
            session.stopping = grace_is_over;
            if self.state.load(id).slots > session.slots() && session.queue_is_stuck(at) {
                stuck.push(id.clone());
            }
        }
        stuck.iter().for_each(|id| self.revoke_queue(id));
        out_of_grace.iter().for_each(|id| self.stop(id, self.assignments_of(id)));
    }

    /// The connected executors that may be given work.
    pub(crate) fn takers(&self) -> impl Iterator<Item = (&String, &Session)> {
        self.sessions.iter().filter(|(id, session)| {
            let record = &self.state.executors[*id];
            !session.leaving && !record.draining && !record.blocked
        })
    }

    pub(super) fn assignments_of(&self, id: &str) -> BTreeSet<u64> {
        self.state.load(id).assignments.keys().copied().collect()
    }

    pub(super) fn stop(&mut self, id: &str, assignments: impl IntoIterator<Item = u64>) {
        for assignment in assignments {
            if let Some(orders) = self.orders(id) {
                orders.stop.push(assignment);
            }
        }
    }

    pub(super) fn revoke_queue(&mut self, id: &str) {
        let queued = self.sessions.get_mut(id).map(Session::give_up_queue).unwrap_or_default();
        if let Some(orders) = self.orders(id) {
            orders.revoke.extend(queued);
        }
    }

    /// Stops what an executor holds and has no right to.
    pub(super) fn disown(&mut self, id: &str, assignments: BTreeSet<u64>) {
        if let Some(session) = self.sessions.get_mut(id) {
            session.strays.extend(&assignments);
        }
        self.stop(id, assignments);
    }

    pub(super) fn lose_attempts(&mut self, id: &str, assignments: &BTreeSet<u64>, cause: &str) {
        for assignment in assignments {
            if let Some(task) = self.release(id, *assignment) {
                self.settle(task, Report::lost(id, cause));
            }
        }
    }

    fn check_epoch(&self, epoch: u64) -> Result<(), Refusal> {
        if epoch > self.epoch {
            let message = format!(
                "the executor has seen epoch {epoch}, and this resource manager has {}; \
                 if the journal was wiped, restart the executor",
                self.epoch
            );
            return Err(Reason::EpochStale.refusal(message));
        }
        Ok(())
    }

    /// A hello that was held up lists too little, and acting on it could run a task twice.
    fn check_latest(&self, session: SessionId, info: &ExecutorInfo, sequence: u64) -> Result<(), Refusal> {
        let is_stale = self.state.executors.get(&info.executor_id).is_some_and(|record| {
            sequence < record.hello_sequence
                && record.info.as_ref().is_some_and(|it| it.incarnation == info.incarnation)
        });
        let rival = |other: &Session| other.info.executor_id == info.executor_id || other.info.address == info.address;
        if is_stale || self.sessions.values().any(|other| other.id > session && rival(other)) {
            let message = "a later registration has overtaken this one; register again";
            return Err(Reason::RegistrationOvertaken.refusal(message));
        }
        Ok(())
    }

    fn make_room_for(&mut self, id: &str) -> Result<(), Refusal> {
        let executors = &self.state.executors;
        if executors.len() < MAX_EXECUTORS || executors.contains_key(id) {
            return Ok(());
        }
        let oldest = executors.iter().filter(|(_, it)| it.lost_at != 0).min_by_key(|(_, it)| it.lost_at);
        let full = || Reason::TooManyExecutors.refusal(format!("a cluster may have {MAX_EXECUTORS} executors"));
        self.record(Kind::ExecutorForgotten(oldest.ok_or_else(full)?.0.clone()));
        Ok(())
    }

    fn started(&mut self, id: &str, assignment: u64) {
        if let Some(session) = self.sessions.get_mut(id) {
            session.unstarted.remove(&assignment);
        }
        if let Some(&(job, index)) = self.state.load(id).assignments.get(&assignment)
            && self.state.open[&(job, index)].start_time.is_none()
        {
            self.record(Kind::Started(Started { job, index, time: Some(self.now.timestamp()) }));
        }
    }

    pub(super) fn finished(&mut self, id: &str, result: AssignmentResult) {
        if let Some(orders) = self.orders(id) {
            orders.acknowledged.push(result.assignment_id);
        }
        // A repeat, or too late: the attempt already has its one result.
        let Some(task) = self.release(id, result.assignment_id) else { return };
        let (outcome, run_time) = (result.outcome.unwrap_or_default(), millis(result.run_time).unwrap_or(0));
        let (job, at) = (&self.state.jobs[&task.0], self.now.at);
        let is_call = job.group(task.1).call().is_some();
        if let Some(output) = result.output {
            self.outputs.keep(task, job.task(task.1).attempts + 1, output);
        }
        let facts = result.facts.unwrap_or_default();
        match self.sessions.get_mut(id) {
            Some(session) if !is_call => session.command_ended(run_time, at),
            Some(session) if result.not_sent && !facts.held => session.doubted_until = at + DOUBT,
            _ => {}
        }
        let report = if is_call && result.not_sent {
            Report::NotSent { cause: outcome.message, facts }
        } else {
            Report::Ended { outcome, run_time, facts }
        };
        self.settle(task, report);
    }

    /// Notes that an executor is done with an assignment, and gives its task if that is still open.
    fn release(&mut self, id: &str, assignment: u64) -> Option<TaskId> {
        if let Some(session) = self.sessions.get_mut(id) {
            session.release(assignment);
        }
        self.state.load(id).assignments.get(&assignment).copied()
    }

    fn reconcile(&mut self, id: &str, heartbeat: Heartbeat) {
        let mut missing = self.assignments_of(id);
        let Some(session) = self.sessions.get_mut(id) else { return };
        let (held, in_transit) = (BTreeSet::from_iter(heartbeat.held), session.confirm(heartbeat.received));
        session.strays.retain(|stray| held.contains(stray) || in_transit.contains(stray));
        missing.retain(|assignment| !held.contains(assignment) && !in_transit.contains(assignment));
        self.lose_attempts(id, &missing, "no longer has it");
    }

    fn lose_executor(&mut self, id: &str, cause: &str) {
        tracing::warn!(executor = id, "an executor {cause}");
        self.remove_executor(id, cause);
    }

    fn remove_executor(&mut self, id: &str, cause: &str) {
        self.take_large_results_of(id);
        self.lose_attempts(id, &self.assignments_of(id), cause);
        self.close_session(id);
        self.liveness.forget(id);
        let lost_at = self.now.at.max(1);
        _ = self.update_executor(id, |record| record.lost_at = lost_at);
    }

    fn close_session(&mut self, id: &str) {
        self.batch.closed.extend(self.sessions.remove(id).map(|session| session.id));
    }
}
