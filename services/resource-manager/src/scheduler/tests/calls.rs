//! Durable calls.

use tidegate_proto::calls::v1::DurableCall;
use tidegate_proto::internal::calls::v1::{BackendLimits, SubmitCallRequest};
use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Interruption, TaskSpec};
use tonic::Code;

use super::rig::{Rig, SETTINGS, reason};
use super::specs::{UNLIMITED, answer, array, call, job, named};
use crate::state::State;
use crate::submission::Submission;
use crate::time::{MINUTE, SECOND, duration};

fn result(rig: &Rig, id: &str) -> DurableCall {
    rig.view().call(rig.scheduler.state.job(id).unwrap())
}

/// Ends every delivery alike for a time, and counts them.
fn deliveries(rig: &mut Rig, millis: u64, end: Option<End>) -> usize {
    let mut count = 0;
    for _ in 0..millis / 100 {
        for executor in rig.executors.values_mut() {
            count += executor.running.len();
            (0..executor.running.len()).for_each(|_| executor.finish(0, end.clone(), 1));
        }
        rig.wait(100);
    }
    count
}

#[test]
fn at_most_once_survives_an_unreachable_back_end_but_not_a_lost_answer() {
    let mut rig = Rig::with_slots(0);
    let id = rig.call(SubmitCallRequest { attempts: 1, ..call(UNLIMITED) });
    assert!(deliveries(&mut rig, 2 * SECOND, None) > 2);
    assert_eq!(deliveries(&mut rig, MINUTE, Some(End::Interruption(Interruption::Lost.into()))), 1);
    assert_eq!((result(&rig, &id).state(), result(&rig, &id).attempt_count), (Lost, 1));
}

#[test]
fn a_call_expires_with_its_last_failure_and_can_be_retried() {
    let mut rig = Rig::with_slots(0);
    let mut request = SubmitCallRequest { delay: Some(duration(5 * SECOND)), ..call(UNLIMITED) };
    request.destination.as_mut().unwrap().expiry = Some(duration(2 * SECOND));
    let id = rig.call(request);
    assert_eq!(deliveries(&mut rig, 5 * SECOND, None), 0);
    deliveries(&mut rig, 2100, None);
    assert_eq!(result(&rig, &id).detail, "it expired with no final answer; it could not be sent: refused");
    rig.retry(&id).unwrap();
    deliveries(&mut rig, SECOND, Some(answer(Code::Ok)));
    assert_eq!(result(&rig, &id).state(), Succeeded);
}

#[test]
fn a_call_does_not_expire_while_it_waits_for_another_task() {
    let mut rig = Rig::with_slots(1);
    let SubmitCallRequest { call, destination, .. } =
        call(BackendLimits { expiry: Some(duration(MINUTE)), ..UNLIMITED });
    let tasks = [named("first", &[]), TaskSpec { work: call.map(Work::Call), ..named("second", &["first"]) }];
    let submission = Submission::of_job("j".into(), job(tasks), String::new(), destination.into_iter().collect());
    rig.admit(submission.unwrap()).unwrap();
    rig.wait(2 * MINUTE);
    rig.finish(End::ExitCode(0));
    let mut from_snapshot = State::default();
    from_snapshot.apply(rig.scheduler.state.image(rig.scheduler.state.job("j").unwrap())).unwrap();
    assert_eq!(from_snapshot.jobs, rig.scheduler.state.jobs);
    deliveries(&mut rig, 55 * SECOND, None);
    assert!(!rig.scheduler.state.job("j").unwrap().has_ended());
    deliveries(&mut rig, 6 * SECOND, None);
    assert_eq!(rig.states("j"), [Succeeded, Expired]);
}

#[test]
fn limits_hold_across_executors_and_take_no_slots() {
    let mut rig = Rig::with_slots(1);
    rig.add("b", 1);
    let ids: Vec<_> = (0..9).map(|_| rig.call(call(BackendLimits { concurrency: 4, ..UNLIMITED }))).collect();
    rig.fail_over();
    assert_eq!(["a", "b"].map(|id| rig.executor(id).running.len()), [2, 2]);
    assert_eq!(rig.reason(&ids[8]), "back end shop is at its concurrency of 4");
    let commands = rig.submit(job([array(2)]));
    assert_eq!(rig.states(&commands), [Running, Running]);
}

#[test]
fn a_backlog_drains_at_the_rate_asked_for() {
    for (rate, expected) in [(0.5, 5..=6), (7.0, 69..=72), (55.0, 545..=556)] {
        let mut rig = Rig::new(SETTINGS);
        (0..600).for_each(|_| _ = rig.try_call(call(BackendLimits { rate, ..UNLIMITED })).unwrap());
        rig.wait(MINUTE);
        rig.add("a", 0);
        rig.add("b", 0);
        let count = deliveries(&mut rig, 10 * SECOND, Some(answer(Code::Ok)));
        assert!(expected.contains(&count), "{count} calls in 10 s at a rate of {rate}");
    }
}

#[test]
fn a_raised_rate_holds_at_once() {
    let mut rig = Rig::with_slots(0);
    for rate in [0.001, 0.001, 100.0] {
        rig.call(call(BackendLimits { rate, ..UNLIMITED }));
    }
    assert_eq!(deliveries(&mut rig, SECOND, Some(answer(Code::Ok))), 3);
}

#[test]
fn an_unreachable_back_end_gets_probes_and_then_its_whole_backlog() {
    let mut rig = Rig::with_slots(0);
    (0..500).for_each(|_| _ = rig.try_call(call(UNLIMITED)).unwrap());
    deliveries(&mut rig, SECOND, None);
    assert!((20..=40).contains(&deliveries(&mut rig, 10 * SECOND, None)));
    assert_eq!(deliveries(&mut rig, 6 * SECOND, Some(answer(Code::Ok))), 500);
}

#[test]
fn quotas_count_only_pending_calls() {
    for limits in [BackendLimits { max_pending: 2, ..UNLIMITED }, BackendLimits { max_pending_bytes: 60, ..UNLIMITED }]
    {
        let mut rig = Rig::with_slots(0);
        let keyed = SubmitCallRequest { idempotency_key: "k".into(), ..call(limits) };
        let id = rig.call(keyed.clone());
        rig.call(call(limits));
        assert_eq!(reason(&rig.try_call(call(limits)).unwrap_err()), Some("BACKLOG_FULL"));
        assert_eq!(rig.call(keyed), id);
        rig.finish(answer(Code::Ok));
        rig.call(call(limits));
    }
}
