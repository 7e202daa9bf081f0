//! Compares Tidegate's records with what the tasks and the back end saw.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use futures_util::TryStreamExt;
use tidegate_client::Client;
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Attempt, ListJobsRequest, ListTasksRequest, Task, TaskCounts, TaskState};
use tidegate_test_backend::{Backend, ECHO_SERVICE, EchoServiceClient};
use tidegate_test_harness::within_patience;

use super::load::{Call, Job, durably};

pub(super) type Results = HashMap<String, Vec<Task>>;

/// The tasks of each job, once it has ended.
pub(super) async fn results(tasks: &Tasks, ids: &[&String]) -> Results {
    let mut results = Results::new();
    for &id in ids {
        within_patience(&format!("job {id} to end"), tasks.wait(id)).await.unwrap();
        let listed = tasks.list_tasks(ListTasksRequest { job_id: id.clone(), ..Default::default() });
        assert!(results.insert(id.clone(), listed.try_collect().await.unwrap()).is_none(), "{id} was given out twice");
    }
    results
}

pub(super) async fn nothing_else_was_accepted(tasks: &Tasks, ids: &[&String]) {
    let mut jobs: Vec<_> = tasks.list(ListJobsRequest::default()).try_collect().await.unwrap();
    // These expire so soon that the repeat of one can be a new job.
    jobs.retain(|job| job.name != "true");
    let listed: BTreeSet<_> = jobs.into_iter().map(|job| job.job_id).collect();
    assert_eq!(listed.iter().collect::<BTreeSet<_>>(), ids.iter().copied().collect());
}

/// The attempt that ran to its end, if any. It must be the only one, and the last.
fn decisive(task: &Task) -> Option<(&Attempt, &End)> {
    let ends = task.attempts.iter().map(|attempt| (attempt, attempt.outcome.as_ref().unwrap().end.as_ref().unwrap()));
    let decisive = ends.into_iter().find(|(_, end)| !matches!(end, End::Interruption(_)));
    assert!(decisive.is_none_or(|(attempt, _)| Some(attempt) == task.attempts.last()), "two results: {task:?}");
    decisive
}

pub(super) fn check_jobs(jobs: &[Job], results: &Results, directory: &Path) {
    assert_eq!(fs::read_to_string(directory.join("overfull")).ok(), None, "an executor ran more than its slots");
    let log = fs::read_to_string(directory.join("runs")).unwrap();
    let mut runs = HashMap::<_, Vec<_>>::new();
    for (task, attempt) in log.lines().map(|line| line.rsplit_once(' ').unwrap()) {
        runs.entry(task).or_default().push(attempt.parse::<u32>().unwrap());
    }
    let (mut finished, mut repeated, mut lost) = (0, 0, 0);
    for job in jobs {
        let count = |state| results[&job.id].iter().filter(|task| task.state() == state).count() as u32;
        let TaskCounts { total, succeeded, failed, lost: reported_lost, .. } = job.counts;
        assert_eq!(results[&job.id].len(), total as usize);
        let states = [TaskState::Succeeded, TaskState::Failed, TaskState::Lost];
        assert_eq!(states.map(count), [succeeded, failed, reported_lost], "job {} changed after its end", job.id);
        for task in &results[&job.id] {
            let ran = runs.remove(format!("{} {}", job.id, task.index).as_str()).unwrap_or_default();
            let facts = format!("job {} ran as {ran:?}: {task:?}", job.id);
            assert!(!job.at_most_once || ran.len() <= 1, "an at-most-once task ran twice: {facts}");
            repeated += usize::from(ran.len() > 1);
            match (decisive(task), task.state()) {
                (Some((attempt, end)), state) => {
                    assert!(*end == End::ExitCode(job.exit_code) && ran.contains(&attempt.number), "{facts}");
                    let expected = if job.exit_code == 0 { TaskState::Succeeded } else { TaskState::Failed };
                    assert!(state == expected || job.cancelled && state == TaskState::Cancelled, "{facts}");
                    finished += 1;
                }
                (None, TaskState::Cancelled) if job.cancelled => {}
                (None, TaskState::Lost) if job.at_most_once || task.attempts.len() > 3 => lost += 1,
                _ => panic!("no result: {facts}"),
            }
        }
    }
    assert!(finished > 0 && runs.is_empty(), "tasks of unknown jobs ran: {runs:?}");
    let total: u32 = jobs.iter().map(|job| job.counts.total).sum();
    println!("{} jobs of {total} tasks: {finished} finished, {repeated} ran more than once, {lost} lost", jobs.len());
}

pub(super) async fn check_calls(calls: &[Call], results: &Results, backend: &Backend, gateways: &Client) {
    let mut deliveries = HashMap::<_, usize>::new();
    let seen = backend.calls();
    seen.iter().flat_map(|call| &call.texts).for_each(|text| *deliveries.entry(text).or_default() += 1);
    let mut client = EchoServiceClient::new(gateways.channel(ECHO_SERVICE));
    let (mut answered, mut repeated) = (0, 0);
    for call in calls {
        let [task] = &results[&call.id][..] else { panic!("a call is one task") };
        let delivered = deliveries.get(&call.request.text).copied().unwrap_or(0);
        let facts = format!("{} was delivered {delivered} times: {task:?}", call.request.text);
        assert!(!call.at_most_once || delivered <= 1, "an at-most-once call was delivered twice: {facts}");
        repeated += usize::from(delivered > 1);
        let Some((_, End::Reply(reply))) = decisive(task) else {
            assert!(call.at_most_once && task.state() == TaskState::Lost, "no result: {facts}");
            continue;
        };
        answered += 1;
        assert!(delivered > 0 && reply.code as i64 == call.request.script.as_ref().unwrap().code as i64, "{facts}");
        match client.echo(durably(call, "wait")).await {
            Ok(stored) => assert!(reply.code == 0 && stored.get_ref().text == call.request.text, "{facts}"),
            Err(stored) => assert_eq!(stored.code() as i32, reply.code, "{stored}: {facts}"),
        }
    }
    assert!(answered > 0 && backend.calls().len() == seen.len(), "a repeated key was delivered again");
    println!(
        "{} calls: {answered} answered, {repeated} delivered more than once, {} lost",
        calls.len(),
        calls.len() - answered
    );
}
