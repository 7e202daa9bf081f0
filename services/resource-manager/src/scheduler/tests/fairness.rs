//! Back ends and calls that fail or hang leave room for those that do not.

use tidegate_proto::internal::calls::v1::BackendLimits;
use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Reply, TaskSpec};
use tonic::Code;

use super::rig::{Rig, SETTINGS};
use super::specs::{UNLIMITED, answer, call, call_to, job, named};
use crate::scheduler::Settings;
use crate::submission::Submission;
use crate::time::{MINUTE, SECOND, duration};

const DEFAULTS: BackendLimits = BackendLimits { concurrency: 64, ..UNLIMITED };

/// Answers every delivery after `step`, for a time, and counts them.
fn answer_all(rig: &mut Rig, millis: u64, step: u64, mut code: impl FnMut(&str) -> Code) -> usize {
    let mut count = 0;
    for _ in 0..millis / step {
        rig.advance(step);
        while let Some(running) = rig.executor("a").running.last() {
            let end = answer(code(&running.job_id));
            let last = rig.executor("a").running.len() - 1;
            rig.executor("a").finish(last, Some(end), step);
            count += 1;
        }
        rig.settle();
    }
    count
}

fn with_backlog(calls: usize) -> Rig {
    let mut rig = Rig::with_slots(0);
    (0..calls).for_each(|_| _ = rig.try_call(call(DEFAULTS)).unwrap());
    rig.settle();
    rig
}

#[test]
fn a_new_call_is_tried_within_one_pass_of_calls_that_fail_slowly() {
    let mut rig = with_backlog(1000);
    answer_all(&mut rig, 30 * SECOND, 500, |_| Code::Unavailable);
    let good = rig.call(call(DEFAULTS));
    answer_all(&mut rig, 9 * SECOND, 500, |id| if id == good { Code::Ok } else { Code::Unavailable });
    assert_eq!(rig.states(&good), [Succeeded]);
}

#[test]
fn retries_that_all_fail_are_spaced_out_until_one_succeeds() {
    let mut rig = with_backlog(5000);
    answer_all(&mut rig, 2 * SECOND, 10, |_| Code::Unavailable);
    let deliveries = answer_all(&mut rig, 10 * SECOND, 10, |_| Code::Unavailable);
    assert!((1000..=2100).contains(&deliveries), "{deliveries} in 10 s");
    let good = rig.call(call(DEFAULTS));
    rig.executor("a").finish(0, Some(answer(Code::Ok)), 1);
    answer_all(&mut rig, 4 * SECOND, 10, |_| Code::Ok);
    assert!(rig.states(&good) == [Succeeded] && rig.scheduler.state.index.lines.is_empty());
}

#[test]
fn retries_of_which_half_succeed_are_not_slowed() {
    let (mut rig, mut random) = (with_backlog(4000), fastrand::Rng::with_seed(1));
    answer_all(&mut rig, 2 * SECOND, 10, |_| if random.bool() { Code::Ok } else { Code::Unavailable });
    assert!(rig.scheduler.state.index.counts.of(Succeeded) > 3400);
}

#[test]
fn no_number_of_hung_back_ends_shuts_out_a_healthy_one() {
    for (hung, at_once) in [(1, 20), (16, 8), (200, 1)] {
        let mut rig = Rig::with_slots(0);
        for backend in 0..hung {
            (0..64).for_each(|_| _ = rig.try_call(call_to(&format!("hung-{backend}"), DEFAULTS)).unwrap());
            rig.settle();
        }
        let before = rig.executor("a").running.len();
        (0..100).for_each(|_| _ = rig.try_call(call(DEFAULTS)).unwrap());
        rig.settle();
        rig.executor("a").finish(before, Some(answer(Code::Ok)), 1);
        rig.settle();
        let healthy = rig.scheduler.state.line("shop").unwrap().assigned;
        assert!(healthy >= at_once, "{healthy} at once beside {hung} that hang");
    }
}

#[test]
fn deliveries_in_flight_keep_to_the_memory_that_their_replies_need() {
    let mut rig = Rig::new(Settings { job_memory: 64 << 20, ..SETTINGS });
    rig.add("a", 0);
    (0..100).for_each(|_| _ = rig.try_call(call(DEFAULTS)).unwrap());
    rig.settle();
    assert_eq!(rig.executor("a").running.len(), 5, "any reply may be of 4 MiB, until one has been seen");
    rig.finish(End::Reply(Reply { body: vec![0; 1 << 20].into(), ..Default::default() }));
    assert!((10..16).contains(&rig.executor("a").running.len()));
    assert!(rig.reason("100").contains("no room for more at once"));
}

#[test]
fn the_replies_of_an_unfinished_job_hold_back_its_calls_and_no_durable_call() {
    let mut rig = Rig::new(Settings { job_memory: 20_000, ..SETTINGS });
    rig.add("a", 0);
    let limits = BackendLimits { expiry: Some(duration(MINUTE)), ..DEFAULTS };
    let (work, destination) = (call(limits).call.map(Work::Call), call(limits).destination.unwrap());
    let tasks = [named("first", &[]), named("second", &["first"])].map(|spec| TaskSpec { work: work.clone(), ..spec });
    rig.admit(Submission::of_job("j".into(), job(tasks), String::new(), vec![destination; 2]).unwrap()).unwrap();
    rig.settle();
    rig.finish(End::Reply(Reply { body: vec![0; 40_000].into(), ..Default::default() }));
    let durable = rig.call(call(limits));
    rig.wait(5 * MINUTE);
    let held = rig.task("j", 1);
    assert!(held.waiting_reason.contains("--job-memory"), "{held:?}");
    assert_eq!(rig.states(&durable), [Running]);
    // The time for which it was held is not a part of its expiry.
    rig.scheduler.settings.job_memory = SETTINGS.job_memory;
    rig.wait(MINUTE);
    assert_eq!(rig.states("j")[1], Running);
}
