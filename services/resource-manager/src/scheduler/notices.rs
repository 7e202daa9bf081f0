//! Makes the call that tells of another's end, in the same batch as that end.

use prost::Message;
use sha2::{Digest, Sha256};
use tidegate_proto::internal::calls::v1::Notice;
use tidegate_proto::internal::scheduler::v1::JobHeader;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, JobKind, TaskSpec, TaskState};
use tidegate_rpc::MAX_CALL_BODY_BYTES;
use tidegate_rpc::auth::NOTIFIER;

use super::Scheduler;
use crate::outcome::{durable_call, group_name};
use crate::state::TaskId;
use crate::state::job::{Group, Job};
use crate::submission::DEFAULT_QUEUE;

impl Scheduler {
    /// The calls that `change` may end, and whose routes ask to hear of that.
    pub(super) fn watched_by_notices(&self, change: &Kind) -> Vec<TaskId> {
        let (number, only) = match change {
            Kind::Settled(settled) if settled.state() == TaskState::Waiting => return Vec::new(),
            Kind::Settled(settled) => (settled.job, Some(settled.index)),
            Kind::Cancelled(event) => (event.job, None),
            Kind::TaskCancelled(event) => (event.job, None),
            Kind::AwaitedEnded(end) => (end.job, None),
            _ => return Vec::new(),
        };
        let Some(job) = self.state.jobs.get(&number) else { return Vec::new() };
        // A failure also ends the tasks that depend on it.
        let only = only.map(|index| job.group(index)).filter(|group| group.node.dependents.is_empty() && !job.halts());
        let watched = only.map_or(&job.groups[..], std::slice::from_ref).iter().filter(|it| notice_of(it).is_some());
        let indices = watched.map(|call| call.tasks.start).filter(|index| !job.task(*index).has_ended());
        indices.map(|index| (number, index)).collect()
    }

    /// A notice passes every quota: there is at most one for each call that was let in.
    pub(super) fn notify_if_ended(&mut self, (number, index): TaskId) {
        let job = &self.state.jobs[&number];
        let has_news = job.task(index).has_ended() && job.task(index).state != TaskState::Skipped;
        let Some(notice) = notice_of(job.group(index)).filter(|_| has_news) else { return };
        let mut ended = durable_call(job, index);
        ended.end_time = Some(self.now.timestamp());
        if ended.encoded_len() > MAX_CALL_BODY_BYTES {
            ended.reply.iter_mut().for_each(|reply| reply.body.clear());
        }
        let header = JobHeader {
            job_id: notice_id(job, index, self.state.counters.last_job),
            queue: DEFAULT_QUEUE.to_owned(),
            caller: NOTIFIER.to_owned(),
            kind: JobKind::DurableCall.into(),
            retention_millis: job.header.retention_millis,
            failed_retention_millis: job.header.failed_retention_millis,
            ..JobHeader::default()
        };
        let call = Call { method: notice.method.clone(), body: ended.encode_to_vec().into(), ..Call::default() };
        let spec = TaskSpec { work: Some(Work::Call(call)), ..TaskSpec::default() };
        let mut destination = notice.destination.as_deref().cloned().unwrap_or_default();
        // As one group they would get one turn for all the turns that made them.
        destination.group = format!("{NOTIFIER}/{}", group_name(job, index));
        self.add_job(header, vec![spec], vec![destination]);
    }
}

fn notice_of(call: &Group) -> Option<&Notice> {
    call.destination.as_ref()?.notice.as_deref()
}

/// A call that is retried ends again, and has another notice.
fn notice_id(job: &Job, index: u32, last_job: u64) -> String {
    hex::encode(&Sha256::digest(format!("{} {index} {last_job}", job.header.job_id))[..16])
}
