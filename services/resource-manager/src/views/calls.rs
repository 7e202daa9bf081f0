//! Finds calls, in memory and in the archive together.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Either;
use prost::Message;
use tidegate_proto::calls::v1::CallInfo;
use tidegate_proto::internal::archive::v1::Envelope;
use tidegate_proto::internal::calls::v1::{DescribeCallResponse, FindCallsResponse, FoundCall};
use tidegate_proto::tasks::v1::{Call, JobKind, TaskState};
use tidegate_rpc::status::code_name;
use tidegate_rpc::{Reason, Refusal, call_filter, credentials};

use super::View;
use crate::archive::codec;
use crate::archive::stored::{Stored, Unreadable};
use crate::outcome::call_info;
use crate::search::Search;
use crate::state::TaskId;
use crate::state::job::Job;
use crate::time::timestamp;

/// Bounds the time for which one page keeps the scheduler from other work.
const TASKS_SCANNED: usize = 20_000;
const PAGE_BYTES: usize = 4 << 20;

/// The calls that one page has from the archive. They are worked out beside the scheduler's task.
pub(crate) struct Archived {
    calls: Vec<(FoundCall, Option<Arc<Job>>)>,
    /// The first job that was not looked at, or 0.
    next: u64,
}

impl Archived {
    pub(crate) fn of(search: &Search, jobs: Vec<(Envelope, Stored)>, next: u64) -> Self {
        let mut calls = Vec::new();
        for (envelope, stored) in jobs {
            match stored.job {
                Ok(job) => {
                    let wanted = search.calls_of(&job).take(search.limit + 1);
                    calls.extend(wanted.map(|index| (found(search, &job, index), Some(job.clone()))));
                }
                Err(fault) => calls.extend(damaged(&envelope, &fault).map(|call| (call, None))),
            }
        }
        Self { calls, next }
    }
}

impl View<'_> {
    pub(crate) fn find_calls(self, search: &Search, archived: Archived) -> FindCallsResponse {
        let (jobs, mut calls) = (&self.0.state.jobs, BTreeMap::new());
        let is_before = |number: u64, next: u64| next == 0 || search.position(number) < search.position(next);
        let (in_memory, last) = match search.ascending {
            true => (Either::Left(jobs.range(search.from.0..)), search.last.min(self.0.state.counters.last_job)),
            false => (Either::Right(jobs.range(..=search.from.0).rev()), 0),
        };
        // Every job before `next` has been looked at, in both places.
        let (mut next, mut scanned) = (archived.next, 0);
        for (number, job) in in_memory.take_while(|(number, _)| is_before(**number, archived.next)) {
            if calls.len() > search.limit || scanned >= TASKS_SCANNED {
                next = *number;
                break;
            }
            scanned += job.groups.len();
            for index in search.calls_of(job).take(search.limit + 1) {
                calls.insert((search.position(*number), index), (found(search, job, index), Some(&**job)));
            }
        }
        for (call, job) in &archived.calls {
            if is_before(call.number, next) && self.0.is_in_archive(call.number) {
                let index = call.info.as_ref().map_or(0, |info| info.index);
                calls.insert((search.position(call.number), index), (call.clone(), job.as_deref()));
            }
        }

        let (mut page, mut bytes, mut next) = (Vec::new(), 0, (next, 0));
        let token = |(number, index): TaskId| format!("{number}.{index}.{last}");
        let is_too_new = |number: u64| search.ascending && number > last;
        for ((_, index), (mut call, job)) in calls {
            if page.len() == search.limit || bytes >= PAGE_BYTES || is_too_new(call.number) {
                next = (call.number, index);
                break;
            }
            if let Some((info, job)) = call.info.as_mut().zip(job) {
                self.complete(info, job, search.with_reasons);
            }
            call.page_token = token((call.number, index));
            bytes += call.encoded_len();
            page.push(call);
        }
        let is_last = next.0 == 0 || is_too_new(next.0);
        let next_page_token = if is_last { String::new() } else { token(next) };
        let (state, backend) = (&self.0.state, search.backend());
        let has_stored = self.0.disk.totals().is_some_and(|totals| totals.call_bytes.contains_key(backend));
        let backend_is_known = has_stored || state.backends.contains_key(backend) || state.line(backend).is_some();
        FindCallsResponse { calls: page, next_page_token, backend_is_known }
    }

    pub(crate) fn describe_call(self, job: &Job, index: u32) -> Result<DescribeCallResponse, Refusal> {
        job.check_index(index)?;
        let Some(call) = job.request(index) else {
            let message = format!("task {index} of job {} is a command; see `tidegate job status`", job.header.job_id);
            return Err(Reason::NotACall.refusal(message));
        };
        let (info, attempts) = (self.call_info(job, index), self.attempts(job, index));
        let revision = job.request_revision(index);
        Ok(DescribeCallResponse { call: Some(info), request: Some(as_shown(&call)), attempts, revision })
    }

    pub(crate) fn call_info(self, job: &Job, index: u32) -> CallInfo {
        let mut info = call_info(job, index);
        self.complete(&mut info, job, true);
        info
    }

    /// Adds what only the scheduler knows.
    fn complete(self, info: &mut CallInfo, job: &Job, with_reason: bool) {
        info.at_most_once = self.0.attempt_limit(job.group(info.index)) == Some(1);
        if !job.has_ended() && self.0.is_in_archive(job.number()) && !self.0.is_parked(job) {
            info.set_state(TaskState::Lost);
            info.detail = "`journal repair` has dropped its place in line".to_owned();
        } else if with_reason {
            info.detail += &self.waiting_reason(job, info.index);
        }
    }
}

/// Calls of format 1 may have credentials among their metadata.
pub(super) fn as_shown(call: &Call) -> Call {
    let mut call = call.clone();
    call.metadata.retain(|header| !credentials::is_well_known(&header.name));
    call
}

fn found(search: &Search, job: &Job, index: u32) -> FoundCall {
    let body = search.with_bodies.then(|| job.request(index)).flatten().unwrap_or_default().body;
    let revision = if search.with_bodies { job.request_revision(index) } else { 0 };
    FoundCall { number: job.number(), info: Some(call_info(job, index)), body, revision, ..FoundCall::default() }
}

/// What the index knows of a durable call whose record cannot be read.
fn damaged(envelope: &Envelope, fault: &Unreadable) -> Option<FoundCall> {
    let summary = envelope.summary.as_ref().filter(|summary| summary.kind() == JobKind::DurableCall)?;
    let call = summary.calls.first()?;
    let info = CallInfo {
        job_id: if envelope.id.is_empty() { String::new() } else { codec::job_id(envelope) },
        backend: call.backend.clone(),
        method: call.method.clone(),
        state: call_filter::state_of(summary, call).into(),
        code: call.code.map_or("", |code| code_name(code.into())).to_owned(),
        detail: format!("it cannot be read: {}", fault.cause),
        caller: summary.caller.clone(),
        submit_time: Some(timestamp(summary.submit_time)),
        ..CallInfo::default()
    };
    Some(FoundCall { number: envelope.number, info: Some(info), is_damaged: true, ..FoundCall::default() })
}
