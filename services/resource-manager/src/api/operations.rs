//! `OperationsService`. Each call does one page, so that none runs for long or takes much memory.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tidegate_proto::calls::v1::{Backlog, ListBacklogsRequest, ListBacklogsResponse};
use tidegate_proto::internal::calls::v1::operations_service_server::OperationsService;
use tidegate_proto::internal::calls::v1::*;
use tidegate_proto::tasks::v1::TaskState;
use tidegate_rpc::Reason;
use tokio::time::sleep;
use tonic::{Request, Response, Status};

use super::{Api, Reply};
use crate::active::Handle;
use crate::archive::stored::Stored;
use crate::scheduler::Scheduler;
use crate::search::Search;
use crate::state::TaskId;
use crate::views::{Archived, Backlogs, View};

/// How long a page waits before it tells its caller to ask again, while earlier ones are being written.
const BUSY_PAUSE: Duration = Duration::from_millis(100);
const DEFAULT_BACKLOGS: usize = 20;
const MAX_BACKLOGS: u32 = 1000;

#[tonic::async_trait]
impl OperationsService for Api {
    async fn find_calls(&self, request: Request<FindCallsRequest>) -> Reply<FindCallsResponse> {
        let (active, search) = (self.active()?, Search::new(request.into_inner())?);
        let scan = active.archive.scan(search.scan()).await?;
        let numbers: Vec<_> = scan.found().envelopes.iter().map(|envelope| envelope.number).collect();
        let archived = active.archive.load_some(&numbers).await?.use_up(|(jobs, covered)| {
            Archived::of(&search, jobs, numbers.get(covered).copied().unwrap_or(scan.found().next))
        });
        let find = move |view: View| Ok(scan.use_up(|_| view.find_calls(&search, archived)));
        active.view(find).await.map(Response::new)
    }

    async fn change_calls(&self, request: Request<ChangeCallsRequest>) -> Reply<ChangeCallsResponse> {
        let (active, action, request) = (self.active()?, request.get_ref().action(), request.into_inner());
        let response = match action {
            CallAction::Retry => retry(&active, request).await?,
            CallAction::Cancel => cancel(&active, request.numbers).await?,
            CallAction::Delete => delete(&active, request.numbers).await?,
            CallAction::Unspecified => {
                return Err(Reason::UpgradeUnfinished.error("the gateway is newer; upgrade the resource manager"));
            }
        };
        if response.handled == 0 {
            sleep(BUSY_PAUSE).await;
        }
        Ok(Response::new(response))
    }

    async fn describe_call(&self, request: Request<DescribeCallRequest>) -> Reply<DescribeCallResponse> {
        let call = request.into_inner().call.unwrap_or_default();
        let index = call.index;
        self.active()?.view_job(&call.job_id, move |view, job| view.describe_call(job, index)).await.map(Response::new)
    }

    async fn set_pause(&self, request: Request<SetPauseRequest>) -> Reply<SetPauseResponse> {
        let SetPauseRequest { backend, method, paused } = request.into_inner();
        let set = move |scheduler: &mut Scheduler| {
            let was_paused =
                if paused { scheduler.pause(backend, method)? } else { scheduler.unpause(&backend, &method) };
            Ok(SetPauseResponse { pauses: View(scheduler).pauses(), was_paused })
        };
        self.active()?.transact(set).await.map(Response::new)
    }

    async fn count_backlogs(&self, request: Request<CountBacklogsRequest>) -> Reply<CountBacklogsResponse> {
        let _turn = self.counting_backlogs.lock().await;
        let response = backlogs(&self.active()?, request.into_inner().request.unwrap_or_default()).await?;
        Ok(Response::new(CountBacklogsResponse { response: Some(response) }))
    }
}

async fn retry(active: &Handle, request: ChangeCallsRequest) -> Result<ChangeCallsResponse, Status> {
    let search = Search::new(FindCallsRequest { filter: request.filter, ..FindCallsRequest::default() })?;
    let read = active.archive.load_some(&request.numbers).await?;
    let retry = move |scheduler: &mut Scheduler| {
        let ((jobs, covered), mut response) = (read.found(), ChangeCallsResponse::default());
        let stored: HashMap<u64, &Stored> = jobs.iter().map(|(_, stored)| (stored.number, stored)).collect();
        let covered = if scheduler.room_for_a_page().is_some() { *covered } else { 0 };
        for number in &request.numbers[..covered] {
            match scheduler.retry_call(*number, stored.get(number).copied(), |job| search.calls_of(job).count() > 0) {
                Ok(is_retried) => response.changed += u32::from(is_retried),
                // The next page meets the refusal again, once its caller knows of these.
                Err(_) if response.handled > 0 => break,
                Err(refusal) => return Err(refusal),
            }
            response.handled += 1;
        }
        Ok(response)
    };
    active.transact(retry).await
}

/// All in one step: a head that went before the parked calls of its key would release them to be delivered.
async fn cancel(active: &Handle, mut numbers: Vec<u64>) -> Result<ChangeCallsResponse, Status> {
    let choose = move |scheduler: &mut Scheduler| {
        numbers.truncate(scheduler.cancellable(&numbers));
        let parked: Vec<_> = numbers.iter().copied().filter(|it| scheduler.state.parked(*it).is_some()).collect();
        Ok((numbers, parked))
    };
    let (mut numbers, parked) = active.transact(choose).await?;
    let asked_for: HashSet<_> = parked.iter().copied().collect();
    let cancel = move |scheduler: &mut Scheduler, _| {
        // One that has been parked meanwhile begins the next page.
        let missed = numbers.iter().position(|it| scheduler.state.parked(*it).is_some() && !asked_for.contains(it));
        numbers.truncate(missed.unwrap_or(usize::MAX));
        ChangeCallsResponse { handled: numbers.len() as u32, changed: scheduler.cancel_calls(&numbers) }
    };
    active.unpark(parked, cancel).await
}

async fn delete(active: &Handle, numbers: Vec<u64>) -> Result<ChangeCallsResponse, Status> {
    let delete = move |scheduler: &mut Scheduler| {
        Ok(match scheduler.can_discard_more() {
            true => ChangeCallsResponse { handled: numbers.len() as u32, changed: scheduler.delete_calls(numbers) },
            false => ChangeCallsResponse::default(),
        })
    };
    active.transact(delete).await
}

async fn backlogs(active: &Handle, request: ListBacklogsRequest) -> Result<ListBacklogsResponse, Status> {
    let (mut counted, mut next) = (Backlogs::default(), Some(0));
    while let Some(from) = next {
        let request = request.clone();
        let (calls, after) = active.view(move |view| Ok(view.due_calls(&request, from))).await?;
        counted.add(calls);
        next = after;
    }
    let limit = if request.limit == 0 { DEFAULT_BACKLOGS } else { request.limit.min(MAX_BACKLOGS) as usize };
    let (top, mut backlogs) = (counted.top(limit, request.oldest_first), Vec::new());
    let mut rest = &top[..];
    while !rest.is_empty() {
        let read = active.archive.load_some(&rest.iter().map(|(_, (job, _))| *job).collect::<Vec<_>>()).await?;
        let (part, groups): (Vec<(u32, TaskId)>, _) = (rest[..read.found().1].to_vec(), request.groups);
        rest = &rest[part.len()..];
        let name = move |view: View| {
            let backlog = |(calls, (number, index)): (u32, TaskId)| {
                let stored = || read.found().0.iter().find(|(_, it)| it.number == number)?.1.job.as_deref().ok();
                let mut first =
                    view.call_info(view.0.state.jobs.get(&number).map(|job| &**job).or_else(stored)?, index);
                if !matches!(first.state(), TaskState::Waiting | TaskState::Running) {
                    first.detail = "this call has just ended, so the backlog is moving".to_owned();
                }
                let name = if groups { &first.group } else { &first.order_key }.clone();
                Some(Backlog { name, calls, first: Some(first) })
            };
            Ok(part.into_iter().filter_map(backlog).collect::<Vec<_>>())
        };
        backlogs.extend(active.view(name).await?);
    }
    Ok(ListBacklogsResponse { backlogs, total: counted.len() as u32 })
}
