//! Joins a scheduler to a journal, an archive and executors. Jobs move to the archive only in [`Rig::page`].

use std::collections::BTreeMap;

use prost::Message;
use tidegate_proto::internal::calls::v1::SubmitCallRequest;
use tidegate_proto::internal::scheduler::v1::Entry;
use tidegate_proto::internal::schedules::v1::DueTick;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{self as api, ListJobsRequest, ListJobsResponse, SubmitJobRequest, Task, TaskState};
use tidegate_rpc::Refusal;

use super::archive::Archive;
use super::executor::{Executor, offering};
use super::specs::destinations_of;
use crate::archive::stored::{Stored, by_id, by_submission};
use crate::scheduler::paging::Departures;
use crate::scheduler::{Located, Scheduler, SessionId, Settings};
use crate::state::State;
use crate::state::job::Job;
use crate::submission::Submission;
use crate::time::{DAY, Now, SECOND};
use crate::views::{View, scan_for};
use tidegate_proto::internal::archive::v1::Query;

pub(super) const SETTINGS: Settings = Settings {
    executor_timeout: 8 * SECOND,
    retention: DAY,
    failed_retention: 7 * DAY,
    job_memory: 1 << 30,
    snapshot_after: 16 << 20,
};
const TICK: u64 = 100;

pub(super) struct Rig {
    pub(super) scheduler: Scheduler,
    pub(super) executors: BTreeMap<String, Executor>,
    pub(super) journal: Vec<Vec<u8>>,
    pub(super) archive: Archive,
    /// Where the journal would start after its purges.
    pub(super) purged: usize,
    snapshot_start: usize,
    next_id: SessionId,
}

impl Rig {
    pub(super) fn new(settings: Settings) -> Self {
        let scheduler = Scheduler::new(State::default(), 0, settings, 1, Now { at: 1, wall: 0 }, 1);
        let (executors, journal, archive) = (BTreeMap::new(), Vec::new(), Archive::new());
        let mut rig = Self { scheduler, executors, journal, archive, purged: 0, snapshot_start: 0, next_id: 0 };
        rig.report_usage();
        rig
    }

    /// Its window has about eight small calls.
    pub(super) fn small() -> Self {
        Self::new(Settings { job_memory: 1 << 20, snapshot_after: 4000, ..SETTINGS })
    }

    /// With an executor "a".
    pub(super) fn with_slots(slots: u32) -> Self {
        let mut rig = Self::new(SETTINGS);
        rig.add("a", slots);
        rig
    }

    pub(super) fn add(&mut self, id: &str, slots: u32) {
        self.executors.insert(id.into(), Executor::new(id, offering(slots)));
        self.connect(id);
        self.settle();
    }

    pub(super) fn executor(&mut self, id: &str) -> &mut Executor {
        self.executors.get_mut(id).unwrap()
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    pub(super) fn connect(&mut self, id: &str) {
        let (session, hello) = (self.next_id(), self.executor(id).hello());
        self.scheduler.attach(session, hello).unwrap();
        self.executor(id).session = Some(session);
    }

    pub(super) fn report(&mut self, id: &str) {
        if let Some(session) = self.executor(id).session {
            let report = self.executor(id).report();
            self.scheduler.report(id, session, report);
        }
    }

    pub(super) fn try_submit(&mut self, job: SubmitJobRequest) -> Result<String, Refusal> {
        let submission = self.submission(job)?;
        self.admit(submission)
    }

    pub(super) fn submission(&mut self, job: SubmitJobRequest) -> Result<Submission, Refusal> {
        let destinations = destinations_of(&job);
        Submission::of_job(self.next_id().to_string(), job, String::new(), destinations)
    }

    /// As a gateway does.
    pub(super) fn submit_tick(&mut self, due: &DueTick) -> Result<String, Refusal> {
        let submission = self.submission(due.job.clone().unwrap())?;
        self.admit(Submission { tick: due.tick.clone(), ..submission })
    }

    pub(super) fn look_up_awaited(&mut self) {
        for job_id in self.scheduler.awaited_ends() {
            let stored = self.stored(&by_id(&job_id));
            self.scheduler.look_at_awaited(&job_id, &stored);
        }
    }

    pub(super) fn try_call(&mut self, call: SubmitCallRequest) -> Result<String, Refusal> {
        let submission = Submission::of_call(SubmitCallRequest { job_id: self.next_id().to_string(), ..call })?;
        self.admit(submission)
    }

    pub(super) fn submit(&mut self, job: SubmitJobRequest) -> String {
        let job_id = self.try_submit(job).unwrap();
        self.settle();
        job_id
    }

    pub(super) fn call(&mut self, call: SubmitCallRequest) -> String {
        let job_id = self.try_call(call).unwrap();
        self.settle();
        job_id
    }

    /// Journals a batch and sends its orders. Says whether it had any changes.
    pub(super) fn commit(&mut self) -> bool {
        self.scheduler.decide();
        let mut batch = self.scheduler.seal(None);
        if batch.begins_snapshot {
            self.snapshot_start = self.journal.len();
        }
        if batch.ends_snapshot {
            self.purged = self.snapshot_start;
        }
        self.scheduler.journaled(batch.entry.len());
        self.journal.push(batch.entry);
        for executor in self.executors.values_mut() {
            executor.inbox.extend(executor.session.and_then(|session| batch.orders.remove(&session)));
            executor.session.take_if(|session| batch.closed.contains(session));
        }
        batch.has_changes
    }

    /// Passes messages both ways until there are no more.
    pub(super) fn settle(&mut self) {
        let mut busy = true;
        while busy {
            busy = false;
            for id in self.executors.keys().cloned().collect::<Vec<_>>() {
                while self.executor(&id).read_order() {}
                self.report(&id);
            }
            busy |= self.commit();
            busy |= self.executors.values().any(|executor| !executor.inbox.is_empty());
        }
    }

    pub(super) fn advance(&mut self, millis: u64) {
        let Now { at, wall } = self.scheduler.now;
        self.scheduler.advance(Now { at: at + millis, wall: wall + millis as i64 });
    }

    pub(super) fn set_wall_clock(&mut self, wall: i64) {
        self.scheduler.advance(Now { wall, ..self.scheduler.now });
    }

    /// Lets time pass as the driver would.
    pub(super) fn wait(&mut self, millis: u64) {
        for _ in 0..millis.div_ceil(TICK) {
            self.advance(TICK);
            self.settle();
        }
    }

    /// Ends the oldest attempt on executor "a", after a long run, and gives its job.
    pub(super) fn finish(&mut self, end: End) -> String {
        let job_id = self.executor("a").running[0].job_id.clone();
        self.executor("a").finish(0, Some(end), SECOND);
        self.settle();
        job_id
    }

    /// Ends the attempt that executor "a" has at the task with this index.
    pub(super) fn end(&mut self, index: u32, end: End) {
        let position = self.at_work().iter().position(|it| *it == index).expect("the task should be running");
        self.executor("a").finish(position, Some(end), SECOND);
        self.settle();
    }

    /// The indices of the tasks that executor "a" runs.
    pub(super) fn at_work(&mut self) -> Vec<u32> {
        self.executor("a").running.iter().map(|running| running.index).collect()
    }

    /// Answers every delivery of executor "a" for a time, and gives their job ids.
    pub(super) fn deliver(&mut self, millis: u64, end: Option<End>) -> Vec<String> {
        let mut delivered = Vec::new();
        for _ in 0..millis / TICK {
            while let Some(running) = self.executor("a").running.first() {
                delivered.push(running.job_id.clone());
                self.executor("a").finish(0, end.clone(), 1);
            }
            self.wait(TICK);
            self.page();
        }
        delivered
    }

    /// Accepts a call, and parks what does not fit in memory.
    pub(super) fn queue(&mut self, call: SubmitCallRequest) -> String {
        let id = self.call(call);
        self.page();
        id
    }

    pub(super) fn running(&mut self) -> Vec<String> {
        self.executor("a").running.iter().map(|running| running.job_id.clone()).collect()
    }

    pub(super) fn replay(&self, from: usize) -> State {
        let mut state = State::default();
        self.journal[from..].iter().for_each(|entry| state.replay(Entry::decode(&entry[..]).unwrap()).unwrap());
        state
    }

    /// Loses every session, and every decision that was not committed.
    pub(super) fn crash(&mut self) {
        let Scheduler { settings, epoch, now, .. } = self.scheduler;
        let bytes = self.journal[self.purged..].iter().map(|entry| entry.len() as u64).sum();
        self.scheduler = Scheduler::new(self.replay(self.purged), bytes, settings, epoch + 1, now, epoch + 1);
        self.executors.values_mut().for_each(|executor| executor.session = None);
        self.report_usage();
    }

    pub(super) fn fail_over(&mut self) {
        self.crash();
        self.executors.keys().cloned().collect::<Vec<_>>().iter().for_each(|id| self.connect(id));
        self.settle();
    }

    pub(super) fn view(&self) -> View<'_> {
        View(&self.scheduler)
    }

    pub(super) fn report_usage(&mut self) {
        let written = self.scheduler.journaled_bytes();
        self.scheduler.note_usage(self.archive.usage(), written);
    }

    /// Moves jobs to the archive and back until there are no more to move.
    pub(super) fn page(&mut self) {
        loop {
            let Departures { jobs, removals, .. } = self.scheduler.departures();
            let is_idle = jobs.is_empty() && removals.is_empty();
            self.commit();
            self.archive.store(jobs, &removals);
            self.report_usage();
            self.scheduler.departed(&removals);
            let wanted = self.scheduler.arrivals();
            let stored = self.archive.load(wanted.iter().copied());
            let arrived = self.scheduler.unpark(wanted, stored);
            self.settle();
            if is_idle && arrived.is_empty() {
                return;
            }
        }
    }

    pub(super) fn stored(&self, queries: &[Query]) -> Vec<Stored> {
        self.archive.find(queries, self.scheduler.now.at)
    }

    pub(super) fn locate(&self, job_id: &str) -> Result<Located, Refusal> {
        self.scheduler.locate(job_id, &self.stored(&by_id(job_id)))
    }

    pub(super) fn look<T>(&self, job_id: &str, look: impl FnOnce(View, &Job) -> T) -> Result<T, Refusal> {
        Ok(look(self.view(), self.scheduler.job(&self.locate(job_id)?)))
    }

    pub(super) fn cancel(&mut self, job_id: &str) -> Result<Located, Refusal> {
        self.scheduler.cancel(self.locate(job_id)?)
    }

    pub(super) fn retry(&mut self, job_id: &str) -> Result<Located, Refusal> {
        self.scheduler.retry(self.locate(job_id)?)
    }

    pub(super) fn delete(&mut self, job_id: &str) -> Result<(), Refusal> {
        self.scheduler.delete(job_id, &self.stored(&by_id(job_id)))
    }

    pub(super) fn job(&self, job_id: &str) -> Result<api::Job, Refusal> {
        self.look(job_id, |view, job| view.job(job))
    }

    pub(super) fn list(&self, request: &ListJobsRequest) -> ListJobsResponse {
        self.view().list_jobs(request, &self.archive.scan(&scan_for(request).unwrap(), self.scheduler.now.at)).unwrap()
    }

    pub(super) fn task(&self, job_id: &str, index: u32) -> Task {
        self.look(job_id, |view, job| view.task(job, index)).unwrap()
    }

    pub(super) fn states(&self, job_id: &str) -> Vec<TaskState> {
        self.look(job_id, |_, job| job.tasks.iter().map(|task| task.state).collect()).unwrap()
    }

    pub(super) fn reason(&self, job_id: &str) -> String {
        self.job(job_id).unwrap().waiting_reason
    }

    pub(super) fn admit(&mut self, submission: Submission) -> Result<String, Refusal> {
        let stored = self.stored(&by_submission(&submission));
        let located = self.scheduler.submit(submission, &stored)?;
        Ok(self.scheduler.job(&located).header.job_id.clone())
    }
}

/// As a caller would read it.
pub(super) fn reason(refusal: &Refusal) -> Option<&str> {
    Some(refusal.reason().name())
}
