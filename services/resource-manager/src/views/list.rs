//! Lists the jobs in memory together with those in the archive.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use tidegate_proto::internal::archive::v1::{Envelope, Filter, ScanRequest, ScanResponse};
use tidegate_proto::tasks::v1::{
    self as api, JobKind, JobState, ListJobsRequest, ListJobsResponse, TaskState, UndoState,
};
use tidegate_rpc::Refusal;

use super::View;
use super::jobs::{page_size, page_token, task_counts};
use crate::archive::codec;
use crate::state::counts::Counts;
use crate::state::job::Job;
use crate::time::timestamp;

const MAX_PAGE: u32 = 1000;
/// Bounds the time that one filtered page takes.
const JOBS_SCANNED: usize = 100_000;

/// What to ask of the archive for one page.
pub(crate) fn scan_for(request: &ListJobsRequest) -> Result<ScanRequest, Refusal> {
    let queue = (!request.queue.is_empty()).then(|| codec::queue_in_summary(&request.queue));
    let needs_attention = request.needs_attention;
    let mut filter = Filter { kind: request.kind, states: request.states.clone(), queue, needs_attention, calls: None };
    // Durable calls are all in the default queue and have no undo, so the archive can pass them by.
    if filter.kind() == JobKind::Unspecified && (!filter.queue().is_empty() || needs_attention) {
        filter.set_kind(JobKind::Submitted);
    }
    let (from, limit) = (page_token(&request.page_token, u64::MAX)?, page_size(request.page_size, MAX_PAGE) as u32);
    Ok(ScanRequest { from, limit, filter: Some(filter), ..ScanRequest::default() })
}

impl View<'_> {
    /// `stored` is the answer to [`scan_for`].
    pub(crate) fn list_jobs(
        self,
        request: &ListJobsRequest,
        stored: &ScanResponse,
    ) -> Result<ListJobsResponse, Refusal> {
        let (from, size) = (page_token(&request.page_token, u64::MAX)?, page_size(request.page_size, MAX_PAGE));
        let wanted = |job: &Job| {
            (request.states.is_empty() || request.states.contains(&job.state().into()))
                && (request.queue.is_empty() || request.queue == job.header.queue)
                && (request.kind() == JobKind::Unspecified || request.kind == job.header.kind)
                && (!request.needs_attention || (job.has_ended() && job.undo_state() == UndoState::NeedsAttention))
        };
        // Every job above `next` has been looked at, in both places.
        let (mut jobs, mut next) = (BTreeMap::new(), stored.next);
        let newest_first = self.0.state.jobs.range(..=from).rev().take_while(|(number, _)| **number > stored.next);
        for (scanned, (number, job)) in newest_first.enumerate() {
            if jobs.len() == size || scanned == JOBS_SCANNED {
                next = *number;
                break;
            }
            jobs.extend(wanted(job).then(|| {
                (Reverse(*number), api::Job { attention: String::new(), after_failure: String::new(), ..self.job(job) })
            }));
        }
        let archived = stored.envelopes.iter().filter(|it| it.number > next && self.0.is_in_archive(it.number));
        jobs.extend(archived.filter_map(|envelope| Some((Reverse(envelope.number), self.archived_job(envelope)?))));

        next = jobs.keys().nth(size).map_or(next, |Reverse(number)| *number);
        let next_page_token = if next == 0 { String::new() } else { next.to_string() };
        Ok(ListJobsResponse { jobs: jobs.into_values().take(size).collect(), next_page_token })
    }

    /// `None` for one whose record is damaged and not yet replaced, since its id is not known.
    fn archived_job(self, envelope: &Envelope) -> Option<api::Job> {
        let summary = envelope.summary.as_ref().filter(|_| !envelope.id.is_empty())?;
        let call = summary.calls.first().filter(|_| summary.kind() == JobKind::DurableCall);
        let (mut waiting_reason, mut lacks_executor) = (String::new(), false);
        if call.is_some() && summary.state() == JobState::Waiting {
            let (lane, parked) = self.0.state.index.parked.get(envelope.number)?;
            (waiting_reason, lacks_executor) = (self.parked_reason(lane, &parked), self.nobody_delivers());
        }
        let was_pending = call.is_some_and(|call| matches!(call.state(), TaskState::Waiting | TaskState::Running));
        let loss = match (envelope.lost, was_pending) {
            (false, _) => "",
            (true, false) => " (lost to damage)",
            (true, true) => " (lost to damage while pending)",
        };
        Some(api::Job {
            job_id: codec::job_id(envelope),
            name: [call.map_or(&envelope.name, |call| &call.method), loss].concat(),
            state: summary.state,
            counts: Some(task_counts(&Counts::default().plus(summary.tasks.iter().map(|count| u64::from(*count))))),
            queue: codec::queue(summary),
            priority: envelope.priority,
            caller: summary.caller.clone(),
            kind: summary.kind,
            submit_time: Some(timestamp(summary.submit_time)),
            end_time: envelope.duration_millis.map(|duration| timestamp(summary.submit_time + duration)),
            waiting_reason,
            lacks_executor,
            undo_state: summary.undo_state,
            schedule: envelope.schedule.clone(),
            ..api::Job::default()
        })
    }
}
