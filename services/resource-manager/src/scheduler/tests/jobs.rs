//! The life of a job.

use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End::{self, ExitCode};
use tidegate_proto::tasks::v1::{
    Interruption, JobState, ListJobsRequest, ListTasksRequest, SubmitJobRequest, TaskSpec,
};

use super::rig::{Rig, SETTINGS, reason};
use super::specs::{array, command, job, named};
use crate::scheduler::Settings;
use crate::time::{DAY, MINUTE, Now, SECOND, duration};

#[test]
fn a_task_waits_for_the_whole_of_an_array_that_it_depends_on() {
    let mut rig = Rig::with_slots(4);
    let id = rig.submit(job([named("link", &["compile"]), TaskSpec { name: "compile".into(), ..array(2) }]));
    rig.finish(ExitCode(0));
    assert_eq!(rig.states(&id), [Waiting, Succeeded, Running]);
    assert_eq!(rig.task(&id, 0).waiting_reason, "depends on compile");
    rig.finish(ExitCode(0));
    assert_eq!(rig.states(&id), [Running, Succeeded, Succeeded]);
}

#[test]
fn a_retry_runs_only_what_did_not_succeed() {
    let mut rig = Rig::with_slots(1);
    let id = rig.submit(job([named("a", &[]), named("b", &[]), named("c", &["a", "b"]), named("d", &["c"])]));
    rig.finish(ExitCode(0));
    assert_eq!(reason(&rig.retry(&id).unwrap_err()), Some("JOB_UNFINISHED"));
    rig.finish(ExitCode(1));
    assert_eq!(rig.states(&id), [Succeeded, Failed, DependencyFailed, DependencyFailed]);

    rig.retry(&id).unwrap();
    rig.settle();
    (0..3).for_each(|_| _ = rig.finish(ExitCode(0)));
    let starts: Vec<_> = rig.executor("a").starts.iter().map(|it| (it.index, it.attempt)).collect();
    assert_eq!(starts, [(0, 1), (1, 1), (1, 2), (2, 1), (3, 1)]);
    assert_eq!(reason(&rig.retry(&id).unwrap_err()), Some("JOB_SUCCEEDED"));
}

#[test]
fn attempts_back_off_and_each_keeps_its_record() {
    let mut rig = Rig::with_slots(1);
    let id = rig.submit(job([TaskSpec { attempts: 3, backoff: Some(duration(2 * SECOND)), ..command() }]));
    for (code, pause) in [(3, 2 * SECOND), (4, 4 * SECOND)] {
        rig.finish(ExitCode(code));
        rig.wait(pause - 100);
        assert!(rig.reason(&id).ends_with(&format!("its last attempt exited with {code}")));
        rig.wait(100 + pause / 5);
        assert_eq!(rig.states(&id), [Running]);
    }
    let timed_out = End::Interruption(Interruption::TimedOut.into());
    rig.finish(timed_out.clone());
    let task = rig.task(&id, 0);
    assert_eq!(task.state(), TimedOut);
    let ends: Vec<_> = task.attempts.into_iter().map(|it| (it.number, it.outcome.unwrap().end.unwrap())).collect();
    assert_eq!(ends, [(1, ExitCode(3)), (2, ExitCode(4)), (3, timed_out)]);
}

#[test]
fn a_cancel_reaches_an_executor_that_was_away() {
    let mut rig = Rig::with_slots(1);
    let id = rig.submit(job([array(2)]));
    rig.crash();
    rig.cancel(&id).unwrap();
    rig.settle();
    assert_eq!(rig.states(&id), [Running, Cancelled]);
    rig.fail_over();
    assert_eq!(rig.job(&id).unwrap().state(), JobState::Cancelled);
    assert!(rig.executor("a").held().is_empty());
}

#[test]
fn a_request_id_holds_for_as_long_as_its_job_is_kept() {
    let mut rig = Rig::with_slots(1);
    let request = SubmitJobRequest { request_id: "r".into(), retention: Some(duration(SECOND)), ..job([command()]) };
    let id = rig.submit(request.clone());
    rig.finish(ExitCode(0));
    rig.page();
    rig.fail_over();
    assert_eq!(rig.submit(request.clone()), id);
    let refusal = rig.try_submit(SubmitJobRequest { priority: 1, ..request.clone() }).unwrap_err();
    assert_eq!(reason(&refusal), Some("REQUEST_ID_REUSED"));
    assert!(refusal.message().contains(&id));
    rig.wait(SECOND);
    assert_eq!(reason(&rig.job(&id).unwrap_err()), Some("JOB_UNKNOWN"));
    assert_ne!(rig.submit(request), id);
}

#[test]
fn only_unfinished_jobs_take_memory() {
    let mut rig = Rig::new(Settings { job_memory: 150_000, ..SETTINGS });
    let first = rig.submit(job([array(1000)]));
    let refusal = rig.try_submit(job([array(1000)])).unwrap_err();
    assert!(refusal.message().contains("limit of 150000") && refusal.message().contains("--job-memory"));
    rig.cancel(&first).unwrap();
    rig.page();
    rig.submit(job([array(1000)]));
    assert_eq!(rig.job(&first).unwrap().counts.unwrap().cancelled, 1000);
    assert_eq!(reason(&rig.retry(&first).unwrap_err()), Some("JOB_MEMORY_FULL"));
}

#[test]
fn steps_of_the_wall_clock_change_no_decision() {
    let mut rig = Rig::with_slots(1);
    let done = rig.submit(job([command()]));
    rig.finish(ExitCode(0));
    let id = rig.submit(job([command(), TaskSpec { delay: Some(duration(MINUTE)), ..command() }]));
    for wall in [730 * DAY as i64, -3_600_000] {
        rig.scheduler.advance(Now { wall, ..rig.scheduler.now });
        rig.settle();
        assert_eq!((rig.states(&done), rig.states(&id)), (vec![Succeeded], vec![Running, Waiting]));
        assert_eq!(rig.task(&id, 1).waiting_reason, "delayed until 1970-01-01T00:01:00Z");
    }
}

#[test]
fn pages_cover_everything_once() {
    let mut rig = Rig::with_slots(2);
    let ids: Vec<_> = (0..5).map(|_| rig.submit(job([array(7)]))).collect();
    let mut request = ListJobsRequest { page_size: 3, states: vec![JobState::Waiting.into()], ..Default::default() };
    let first = rig.list(&request);
    request.page_token = first.next_page_token;
    let second = rig.list(&request);
    assert!(first.jobs.iter().chain(&second.jobs).map(|job| &job.job_id).eq(ids[1..].iter().rev()));
    assert_eq!(second.next_page_token, "");

    let states = vec![Waiting.into()];
    let mut request = ListTasksRequest { job_id: ids[0].clone(), page_size: 3, states, page_token: String::new() };
    let list_tasks = |request: &_| rig.look(&ids[0], |view, job| view.list_tasks(job, request)).unwrap();
    for (indices, token) in [(&[2, 3, 4][..], "5"), (&[5, 6], "")] {
        let page = list_tasks(&request).unwrap();
        assert_eq!(page.tasks.iter().map(|task| task.index).collect::<Vec<_>>(), indices);
        assert_eq!(page.next_page_token, token);
        request.page_token = page.next_page_token;
    }
    request.page_token = "x".into();
    assert_eq!(reason(&list_tasks(&request).unwrap_err()), Some("PAGE_TOKEN_INVALID"));
}

#[test]
fn snapshots_keep_the_journal_in_proportion_to_the_state() {
    let mut rig = Rig::new(Settings { snapshot_after: 10_000, retention: SECOND, ..SETTINGS });
    rig.add("a", 1);
    let kept = rig.submit(job([TaskSpec { delay: Some(duration(DAY)), ..command() }]));
    for _ in 0..500 {
        rig.submit(job([command()]));
        rig.finish(ExitCode(0));
        rig.page();
        assert!(rig.journal[rig.purged..].iter().map(Vec::len).sum::<usize>() < 25_000);
    }
    rig.fail_over();
    assert_eq!(rig.states(&kept), [Waiting]);
}
