//! A filter of calls, and the page of it that is asked for.

use bytes::Bytes;
use tidegate_proto::calls::v1::CallFilter;
use tidegate_proto::internal::archive::v1::{CallConditions, Filter, ScanRequest};
use tidegate_proto::internal::calls::v1::FindCallsRequest;
use tidegate_proto::tasks::v1::TaskState;
use tidegate_rpc::call_filter::{Matcher, hash_if_any};
use tidegate_rpc::{Reason, Refusal, status};

use crate::outcome::{call_summary, idempotency_key};
use crate::state::TaskId;
use crate::state::job::Job;
use crate::state::key::Key;
use crate::time::unix_millis;

const MAX_PAGE: u32 = 1000;

pub(crate) struct Search {
    matcher: Matcher,
    key: String,
    /// The first call to look at. The calls of one job always come in their own order.
    pub(crate) from: TaskId,
    /// The last job to look at, so that a search from the oldest does not chase new calls.
    pub(crate) last: u64,
    pub(crate) limit: usize,
    pub(crate) ascending: bool,
    pub(crate) with_bodies: bool,
    pub(crate) with_reasons: bool,
}

impl Search {
    pub(crate) fn new(request: FindCallsRequest) -> Result<Self, Refusal> {
        let FindCallsRequest { filter, page_token, limit, oldest_first, with_bodies, with_reasons } = request;
        let (filter, parts) = (filter.unwrap_or_default(), page_token.split('.').map(str::parse));
        let (from, last) = match parts.collect::<Result<Vec<u64>, _>>().as_deref() {
            _ if page_token.is_empty() && oldest_first => ((1, 0), u64::MAX),
            _ if page_token.is_empty() => ((u64::MAX, 0), 0),
            Ok(&[number, index, last]) if let Ok(index) = index.try_into() => ((number, index), last),
            _ => {
                let message = format!("{page_token:?} is no page token; give a next_page_token");
                return Err(Reason::PageTokenInvalid.refusal(message));
            }
        };
        Ok(Self {
            matcher: Matcher::new(conditions(&filter)?),
            key: filter.idempotency_key,
            from,
            last,
            limit: limit.clamp(1, MAX_PAGE) as usize,
            ascending: oldest_first,
            with_bodies,
            with_reasons,
        })
    }

    pub(crate) fn scan(&self) -> ScanRequest {
        ScanRequest {
            from: self.from.0,
            limit: self.limit as u32,
            filter: Some(Filter { calls: Some(self.matcher.conditions().clone()), ..Filter::default() }),
            summaries_only: true,
            ascending: self.ascending,
            ..ScanRequest::default()
        }
    }

    pub(crate) fn backend(&self) -> &str {
        &self.matcher.conditions().backend
    }

    /// Sorts jobs in the order of this search.
    pub(crate) fn position(&self, number: u64) -> u64 {
        if self.ascending { number } else { !number }
    }

    /// The indices of the calls of `job` that are wanted.
    pub(crate) fn calls_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = u32> {
        let header = &job.header;
        let submit_time = header.submitted.and_then(|moment| moment.time).map_or(0, unix_millis);
        let groups = if self.matcher.admits_job(&header.caller, submit_time) { &job.groups[..] } else { &[] };
        let first = if job.number() == self.from.0 { self.from.1 } else { 0 };
        groups.iter().map(|group| group.tasks.start).filter(move |index| *index >= first && self.admits(job, *index))
    }

    fn admits(&self, job: &Job, index: u32) -> bool {
        let (state, with_code) = (job.task(index).state, !self.matcher.conditions().codes.is_empty());
        self.matcher.admits_state(state)
            && (self.key.is_empty() || (job.is_durable_call() && self.key == idempotency_key(job, index)))
            && call_summary(job, index, with_code)
                .is_some_and(|it| self.matcher.admits_call(&job.header.caller, &it, state))
    }
}

fn conditions(filter: &CallFilter) -> Result<CallConditions, Refusal> {
    let refuse = |message: String| Reason::FilterInvalid.refusal(message);
    let code = |name: &String| {
        let unknown = || refuse(format!("{name:?} is no gRPC code; write one such as INTERNAL or NOT_FOUND"));
        status::code_named(name).map(i32::from).ok_or_else(unknown)
    };
    if let Some(state) = filter.states.iter().find(|it| TaskState::try_from(**it).is_err() || **it == 0) {
        return Err(refuse(format!("{state} is no state of a call")));
    }
    let (since, until) = (filter.since.map(unix_millis), filter.until.map(unix_millis));
    if since.zip(until).is_some_and(|(since, until)| since >= until) {
        return Err(refuse("`since` is not before `until`, so no call can match".to_owned()));
    }
    let key = &filter.idempotency_key;
    Ok(CallConditions {
        backend: filter.backend.clone(),
        method: filter.method.clone(),
        states: filter.states.clone(),
        codes: filter.codes.iter().map(code).collect::<Result<_, _>>()?,
        caller: filter.caller.clone(),
        key_prefix: if key.is_empty() { Bytes::new() } else { Bytes::copy_from_slice(&Key::prefix(key)) },
        order_key: hash_if_any(&filter.order_key),
        group: filter.group.clone(),
        since,
        until,
    })
}
