//! Goes through the resource manager's pages of calls, and applies a filter's conditions on fields.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use gateway_proxy::routing::Snapshot;
use gateway_transport::workers::off_the_runtime;
use tidegate_proto::calls::v1::{CallFilter, ListCallsResponse};
use tidegate_proto::internal::calls::v1::operations_service_client::OperationsServiceClient;
use tidegate_proto::internal::calls::v1::{FindCallsRequest, FoundCall};
use tidegate_rpc::Channel;
use tokio::time::Instant;
use tonic::Status;

use super::fields::{Fields, Verdict};
use super::names;
use crate::durable::{revisions, until_schemas_are_loaded};
use crate::intake::as_outage;
use crate::state::State;

/// After this long a request is answered with what it has, so that its caller sees progress and can stop.
const TIME_FOR_A_PAGE: Duration = Duration::from_secs(1);
/// A scan shares connections and the scheduler with deliveries, which get their turn between its steps.
const REQUESTS_AT_ONCE: u32 = 64;

pub(super) struct Search<'a> {
    state: &'a State,
    pub(super) manager: OperationsServiceClient<Channel>,
    /// Its `page_token` moves on with each page.
    pub(super) request: FindCallsRequest,
    snapshot: Arc<Snapshot>,
    fields: Option<Arc<Fields>>,
    /// No page of this search has had a call so far.
    has_found_none: bool,
    answer_by: Instant,
}

impl<'a> Search<'a> {
    pub(super) async fn new(state: &'a State, filter: CallFilter, page_token: String) -> Result<Self, Status> {
        let CallFilter { backend, method, caller, idempotency_key, order_key, group, .. } = &filter;
        for text in [backend, method, caller, idempotency_key, order_key, group, &page_token] {
            names::check_length("a value of the filter", text)?;
        }
        filter.codes.iter().try_for_each(|code| names::check_code(code))?;
        until_schemas_are_loaded(state).await;
        let snapshot = state.until_discovered(|_| true).await;
        if !filter.fields.is_empty() {
            names::check_method(&snapshot, backend, method)?;
        }
        let fields = Fields::of(&filter, snapshot.clone())?.map(Arc::new);
        let (with_bodies, has_found_none) = (fields.is_some(), page_token.is_empty());
        Ok(Self {
            state,
            manager: state.require_intake()?.operations(),
            request: FindCallsRequest { filter: Some(filter), page_token, with_bodies, ..FindCallsRequest::default() },
            snapshot,
            fields,
            has_found_none,
            answer_by: Instant::now() + TIME_FOR_A_PAGE,
        })
    }

    pub(super) async fn list(mut self, size: u32) -> Result<ListCallsResponse, Status> {
        let mut page = ListCallsResponse::default();
        self.request.with_reasons = true;
        loop {
            let missing = size - page.calls.len() as u32;
            for (call, verdict) in self.next_page(missing).await? {
                if page.calls.len() == size as usize {
                    return Ok(ListCallsResponse { next_page_token: call.page_token, ..page });
                }
                page.calls.extend(call.info.filter(|_| verdict == Verdict::Wanted));
                page.unreadable += u32::from(verdict == Verdict::Unreadable);
            }
            if self.is_over() || page.calls.len() == size as usize {
                return Ok(ListCallsResponse { next_page_token: self.request.page_token, ..page });
            }
        }
    }

    /// After the last page, or when it is time to answer.
    pub(super) fn is_over(&self) -> bool {
        self.request.page_token.is_empty() || Instant::now() >= self.answer_by
    }

    /// The calls that are wanted, or may be. With conditions on fields, they can be more than `limit`.
    pub(super) async fn next_page(&mut self, limit: u32) -> Result<Vec<(FoundCall, Verdict)>, Status> {
        let limit = if self.fields.is_some() { REQUESTS_AT_ONCE } else { limit };
        let request = FindCallsRequest { limit, ..self.request.clone() };
        let page = self.manager.find_calls(request).await.map_err(as_outage)?.into_inner();
        self.has_found_none &= page.calls.is_empty();
        // Calls are kept for longer than their back ends and methods, so a name is wrong only if no call has it.
        let (backend, method) = self.request.filter.as_ref().map_or(("", ""), |it| (&it.backend, &it.method));
        if !page.backend_is_known && page.calls.is_empty() {
            names::check_backend(&self.snapshot, backend)?;
        }
        if self.has_found_none && page.next_page_token.is_empty() {
            names::check_method(&self.snapshot, backend, method)?;
        }
        self.request.page_token = page.next_page_token;
        let Some(fields) = self.fields.clone() else {
            return Ok(page.calls.into_iter().map(|call| (call, Verdict::Wanted)).collect());
        };
        let (mut methods, mut known) = (Vec::new(), HashMap::new());
        for FoundCall { info, revision, .. } in &page.calls {
            let path = info.as_ref().filter(|_| *revision != 0).map(|info| &info.method);
            if let Some(path) = path
                && let Entry::Vacant(entry) = known.entry((path, revision))
            {
                entry.insert(revisions::method_of(self.state, path, *revision).await?);
            }
            methods.push(path.and_then(|path| known[&(path, revision)].clone()));
        }
        let judge = move || {
            let verdicts = fields.judge(&page.calls, &methods);
            page.calls.into_iter().zip(verdicts).filter(|(_, verdict)| *verdict != Verdict::Unwanted).collect()
        };
        Ok(off_the_runtime(judge).await)
    }
}
