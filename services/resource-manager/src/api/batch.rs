//! Cancels, retries or deletes the jobs that a request names, with a result for each.

use std::collections::HashMap;
use std::slice;

use futures_util::{StreamExt, TryStreamExt, stream};
use tidegate_proto::tasks::v1::{Job, JobResult, UndoState};
use tidegate_rpc::{Reason, Refusal};
use tonic::{Code, Status};

use crate::active::Handle;
use crate::archive::stored::Stored;
use crate::scheduler::Scheduler;
use crate::views::View;

const MAX_BATCH: usize = 1000;
/// Bounds the memory that the jobs of one batch take while they are read from the archive.
const JOBS_AT_ONCE: usize = 32;

/// What became of a job, which is shown if it is still kept.
type Outcome = Result<Option<Job>, Refusal>;
/// Acts on the job with an id, given what the archive has under it.
type Action = fn(&mut Scheduler, &str, &[Stored]) -> Outcome;

/// A job that a batch names, and where it does.
#[derive(Clone)]
struct Named {
    number: u64,
    full_id: String,
    place: usize,
}

pub(super) fn cancel(scheduler: &mut Scheduler, job_id: &str, stored: &[Stored]) -> Outcome {
    let located = scheduler.cancel(scheduler.locate(job_id, stored)?)?;
    Ok(Some(View(scheduler).job(scheduler.job(&located))))
}

/// What a retry does, by its `no_restart`.
pub(super) fn retrying(no_restart: bool) -> Action {
    if no_restart { resume } else { retry }
}

fn resume(scheduler: &mut Scheduler, job_id: &str, stored: &[Stored]) -> Outcome {
    if scheduler.job(&scheduler.locate(job_id, stored)?).undo_state() == UndoState::Undone {
        let message =
            format!("job {job_id} has been undone, and needs nothing more; a plain `job retry` starts it anew");
        return Err(Reason::JobUndone.refusal(message));
    }
    retry(scheduler, job_id, stored)
}

fn retry(scheduler: &mut Scheduler, job_id: &str, stored: &[Stored]) -> Outcome {
    let located = scheduler.retry(scheduler.locate(job_id, stored)?)?;
    Ok(Some(View(scheduler).job(scheduler.job(&located))))
}

/// Oldest first, so that the calls of an order key keep their order.
pub(super) async fn retry_all(
    active: &Handle,
    job_ids: Vec<String>,
    no_restart: bool,
) -> Result<Vec<JobResult>, Status> {
    let (results, oldest_first) = find_all(active, job_ids).await?;
    act_in_turn(active, results, &oldest_first, retrying(no_restart)).await
}

/// Newest first, or each head of an order key would release the next to be delivered.
pub(super) async fn cancel_all(active: &Handle, job_ids: Vec<String>) -> Result<Vec<JobResult>, Status> {
    let (results, mut named) = find_all(active, job_ids).await?;
    named.reverse();
    act_in_turn(active, results, &named, cancel).await
}

pub(super) async fn delete_all(active: &Handle, job_ids: Vec<String>) -> Result<Vec<JobResult>, Status> {
    let outcomes = for_each(active, job_ids, Scheduler::delete).await?;
    Ok(outcomes.into_iter().map(|(result, _)| result).collect())
}

/// Gives a result for each id, which has the error of one that names no job, and the jobs from the oldest on.
async fn find_all(active: &Handle, job_ids: Vec<String>) -> Result<(Vec<JobResult>, Vec<Named>), Status> {
    let find = |scheduler: &mut Scheduler, job_id: &str, stored: &[Stored]| {
        Ok((scheduler.job(&scheduler.locate(job_id, stored)?).number(), job_id.to_owned()))
    };
    let (mut results, mut named) = (Vec::new(), Vec::new());
    for (result, found) in for_each(active, job_ids, find).await? {
        named.extend(found.map(|(number, full_id)| Named { number, full_id, place: results.len() }));
        results.push(result);
    }
    named.sort_by_key(|job| job.number);
    Ok((results, named))
}

/// Runs `act` on several jobs at once, and so in no order.
async fn for_each<T: Send + 'static>(
    active: &Handle,
    job_ids: Vec<String>,
    act: fn(&mut Scheduler, &str, &[Stored]) -> Result<T, Refusal>,
) -> Result<Vec<(JobResult, Option<T>)>, Status> {
    if job_ids.len() > MAX_BATCH {
        let message = format!("a batch may name {MAX_BATCH} jobs, not {}; split it", job_ids.len());
        return Err(Reason::BatchTooLarge.error(message));
    }
    let act_on = |job_id: String| async move {
        match active.with_stored(&job_id, act).await {
            Ok(value) => Ok((JobResult { job_id, ..JobResult::default() }, Some(value))),
            Err(outage) if outage.code() == Code::Unavailable => Err(outage),
            Err(error) => Ok((failed(job_id, &error), None)),
        }
    };
    stream::iter(job_ids).map(act_on).buffered(JOBS_AT_ONCE).try_collect().await
}

async fn act_in_turn(
    active: &Handle,
    mut results: Vec<JobResult>,
    mut jobs: &[Named],
    action: Action,
) -> Result<Vec<JobResult>, Status> {
    while !jobs.is_empty() {
        let numbers: Vec<_> = jobs.iter().take(JOBS_AT_ONCE).map(|job| job.number).collect();
        let read = active.archive.load_some(&numbers).await?;
        let page = jobs[..read.found().1].to_vec();
        jobs = &jobs[page.len()..];
        let act = move |scheduler: &mut Scheduler| {
            let stored: HashMap<_, _> = read.found().0.iter().map(|(_, it)| (it.number, slice::from_ref(it))).collect();
            let act_on = |job: Named| {
                (job.place, action(scheduler, &job.full_id, stored.get(&job.number).copied().unwrap_or_default()))
            };
            Ok(page.into_iter().map(act_on).collect::<Vec<_>>())
        };
        for (place, outcome) in active.transact(act).await? {
            match outcome.map_err(Status::from) {
                Ok(job) => results[place].job = job,
                Err(outage) if outage.code() == Code::Unavailable => return Err(outage),
                Err(error) => results[place] = failed(results[place].job_id.clone(), &error),
            }
        }
    }
    Ok(results)
}

fn failed(job_id: String, error: &Status) -> JobResult {
    JobResult { job_id, code: error.code().into(), message: error.message().into(), job: None }
}
