//! Limits, halts and conditions within a job, single tasks, and jobs that follow others.

use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End::ExitCode;
use tidegate_proto::tasks::v1::{Halt, JobState, SubmitJobRequest, TaskArray, TaskSpec, When};

use super::rig::{Rig, reason};
use super::specs::{array, command, job, named, on};
use crate::time::SECOND;

#[test]
fn an_array_keeps_to_its_concurrency_and_leaves_the_other_slots_to_others() {
    let mut rig = Rig::with_slots(4);
    let array = Some(TaskArray { count: 9, concurrency: 2, ..Default::default() });
    let narrow = rig.submit(job([TaskSpec { array, ..command() }]));
    let other = rig.submit(job([command()]));
    assert_eq!(rig.running(), [&narrow[..], &narrow, &other]);
    rig.finish(ExitCode(0));
    assert_eq!(rig.running(), [&narrow[..], &other, &narrow]);
}

#[test]
fn a_halt_starts_nothing_more_and_stops_what_runs_only_if_it_is_now() {
    for (halt, second) in [(Halt::Soon, Running), (Halt::Now, Cancelled)] {
        let mut rig = Rig::with_slots(2);
        let id = rig.submit(SubmitJobRequest { halt: halt.into(), ..job([array(20)]) });
        rig.end(0, ExitCode(1));
        assert_eq!(rig.states(&id)[..3], [Failed, second, Cancelled]);
        rig.deliver(SECOND, Some(ExitCode(0)));
        assert_eq!((rig.executor("a").starts.len(), rig.job(&id).unwrap().state()), (2, JobState::Failed));

        rig.retry(&id).unwrap();
        rig.deliver(2 * SECOND, Some(ExitCode(0)));
        assert_eq!(rig.job(&id).unwrap().state(), JobState::Succeeded);
    }
}

#[test]
fn a_condition_that_does_not_hold_skips_its_task_and_fails_nothing() {
    for (code, states, state) in [
        (0, [Succeeded, Skipped, Skipped, Succeeded], JobState::Succeeded),
        (1, [Failed, Succeeded, Succeeded, Succeeded], JobState::Failed),
    ] {
        let mut rig = Rig::with_slots(1);
        let (page, tidy) = (on(When::Failure, named("page", &["work"])), on(When::Always, named("tidy", &["work"])));
        let id = rig.submit(job([named("work", &[]), page, named("log", &["page"]), tidy]));
        rig.end(0, ExitCode(code));
        rig.deliver(SECOND, Some(ExitCode(0)));
        assert_eq!((rig.states(&id), rig.job(&id).unwrap().state()), (states.to_vec(), state));
    }
}

#[test]
fn one_task_is_cancelled_and_retried_while_the_others_go_on() {
    let mut rig = Rig::with_slots(2);
    let id = rig.submit(job([named("a", &[]), named("b", &[]), named("c", &["a"])]));
    let refusal = rig.scheduler.retry_task(rig.locate(&id).unwrap(), 0).unwrap_err();
    assert_eq!(reason(&refusal), Some("TASK_BOUND"));
    rig.scheduler.cancel_task(rig.locate(&id).unwrap(), 0).unwrap();
    rig.settle();
    assert_eq!(rig.states(&id), [Cancelled, Running, DependencyFailed]);

    rig.scheduler.retry_task(rig.locate(&id).unwrap(), 0).unwrap();
    rig.settle();
    assert_eq!(rig.states(&id), [Running, Running, Waiting]);
    rig.deliver(SECOND, Some(ExitCode(0)));
    assert_eq!(rig.job(&id).unwrap().state(), JobState::Succeeded);
}

#[test]
fn a_job_follows_another_only_if_that_succeeds_and_can_be_retried_after_it() {
    let mut rig = Rig::with_slots(2);
    let first = rig.submit(job([command()]));
    let second = rig.submit(SubmitJobRequest { after: vec![first.clone()], ..job([command()]) });
    rig.fail_over();
    assert_eq!(rig.running(), [&first[..]]);
    assert!(rig.reason(&second).contains(&first), "{}", rig.reason(&second));
    rig.finish(ExitCode(1));
    assert_eq!(rig.states(&second), [DependencyFailed]);
    assert_eq!(rig.job(&second).unwrap().after_failure, format!("job {first} has failed"));

    rig.retry(&first).unwrap();
    rig.deliver(SECOND, Some(ExitCode(0)));
    rig.retry(&second).unwrap();
    rig.look_up_awaited();
    rig.settle();
    assert_eq!(rig.running(), [second]);
}
