//! Executors that come, go and come back.

use tidegate_proto::internal::assignments::v1::Hello;
use tidegate_proto::resource_manager::v1::ExecutorState;
use tidegate_proto::tasks::v1::TaskSpec;
use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End::ExitCode;

use super::executor::{Executor, offering};
use super::rig::{Rig, SETTINGS, reason};
use super::specs::{array, command, job};
use crate::time::{MINUTE, SECOND};

fn once() -> TaskSpec {
    TaskSpec { at_most_once: true, ..command() }
}

fn state_of(rig: &Rig, id: &str) -> ExecutorState {
    rig.view().executor(id).unwrap().state()
}

#[test]
fn running_tasks_go_on_through_a_failover_and_run_once() {
    let mut rig = Rig::with_slots(2);
    let id = rig.submit(job([command(), once()]));
    rig.executor("a").finish(0, Some(ExitCode(0)), SECOND);
    rig.report("a");
    rig.fail_over();
    assert_eq!(rig.states(&id), [Succeeded, Running]);
    assert_eq!(rig.executor("a").starts.len(), 2);
}

#[test]
fn an_assignment_that_never_arrived_is_no_attempt() {
    let mut rig = Rig::with_slots(1);
    let id = rig.try_submit(job([once()])).unwrap();
    rig.commit();
    rig.fail_over();
    assert_eq!((rig.states(&id), rig.task(&id, 0).attempts.len()), (vec![Running], 1));
}

#[test]
fn a_silent_executor_loses_its_tasks_and_its_late_results_count_for_nothing() {
    let mut rig = Rig::with_slots(2);
    let id = rig.submit(job([command(), once()]));
    rig.add("b", 2);
    rig.executor("a").session = None;
    rig.wait(SETTINGS.executor_timeout - 100);
    assert_eq!(rig.states(&id), [Running, Running]);
    rig.wait(100);
    assert_eq!((rig.states(&id), state_of(&rig, "a")), (vec![Running, Lost], ExecutorState::Lost));

    rig.executor("a").finish(0, Some(ExitCode(0)), SECOND);
    rig.connect("a");
    rig.settle();
    assert_eq!(rig.states(&id), [Running, Lost]);
    assert!(rig.executor("a").held().is_empty());
    let attempts = rig.task(&id, 0).attempts;
    assert_eq!(attempts[0].outcome.as_ref().unwrap().message, "executor a stopped answering");
    assert_eq!((attempts[1].number, attempts[1].executor_id.as_str()), (2, "b"));
}

#[test]
fn a_pause_of_the_manager_is_not_held_against_executors() {
    let mut rig = Rig::with_slots(1);
    rig.advance(MINUTE);
    rig.commit();
    assert_eq!(state_of(&rig, "a"), ExecutorState::Active);
}

#[test]
fn a_task_that_keeps_ending_its_executor_is_given_up() {
    let mut rig = Rig::with_slots(1);
    let id = rig.submit(job([command()]));
    for _ in 0..10 {
        assert_eq!(rig.states(&id), [Running]);
        rig.executor("a").restart();
        rig.connect("a");
        rig.settle();
    }
    assert_eq!((rig.states(&id), rig.task(&id, 0).attempts.len()), (vec![Lost], 10));
}

#[test]
fn a_heartbeat_shows_what_an_executor_has_dropped() {
    let mut rig = Rig::with_slots(1);
    let id = rig.try_submit(job([once()])).unwrap();
    rig.commit();
    rig.report("a");
    assert_eq!(rig.states(&id), [Waiting], "it was still on its way");
    rig.settle();
    rig.executor("a").running.clear();
    rig.settle();
    assert_eq!(rig.states(&id), [Lost]);
}

#[test]
fn a_registration_that_arrives_late_is_refused() {
    let mut rig = Rig::with_slots(1);
    let (early, of_old_process) = (rig.next_id(), rig.executor("a").hello());
    rig.executor("a").restart();
    let abandoned = rig.executor("a").hello();
    rig.connect("a");
    let id = rig.submit(job([once()]));
    for (session, hello) in [(early, of_old_process), (rig.next_id(), abandoned)] {
        assert_eq!(reason(&rig.scheduler.attach(session, hello).unwrap_err()), Some("REGISTRATION_OVERTAKEN"));
    }
    rig.settle();
    assert_eq!((rig.states(&id), rig.executor("a").starts.len()), (vec![Running], 1));
}

#[test]
fn a_manager_refuses_an_executor_that_has_seen_a_later_one() {
    let mut rig = Rig::with_slots(1);
    let hello = Hello { epoch: 2, ..rig.executor("a").hello() };
    assert_eq!(reason(&rig.scheduler.attach(9, hello).unwrap_err()), Some("EPOCH_STALE"));
}

#[test]
fn a_new_executor_at_an_old_address_leaves_no_phantom_slots() {
    let mut rig = Rig::with_slots(2);
    let mut successor = Executor::new("b", offering(1));
    successor.info.address = rig.executor("a").info.address.clone();
    rig.executors.insert("b".into(), successor);
    rig.connect("b");
    assert_eq!((rig.view().cluster().slots, state_of(&rig, "a")), (1, ExecutorState::Lost));
}

#[test]
fn a_drain_lets_tasks_finish_within_its_grace_and_outlasts_restarts() {
    let mut rig = Rig::with_slots(2);
    let id = rig.submit(job([array(3)]));
    rig.scheduler.drain("a", Some(5 * SECOND)).unwrap();
    rig.finish(ExitCode(0));
    rig.fail_over();
    assert_eq!((rig.states(&id), state_of(&rig, "a")), (vec![Succeeded, Running, Waiting], ExecutorState::Draining));
    rig.wait(5 * SECOND);
    assert_eq!(state_of(&rig, "a"), ExecutorState::Drained);
    assert_eq!(rig.reason(&id), "every executor is draining or blocked");
    rig.scheduler.resume("a").unwrap();
    rig.settle();
    assert_eq!(rig.states(&id), [Succeeded, Running, Running]);
}

#[test]
fn a_block_moves_tasks_at_once() {
    let mut rig = Rig::with_slots(1);
    let id = rig.submit(job([command()]));
    rig.add("b", 1);
    rig.scheduler.block("a").unwrap();
    rig.settle();
    assert_eq!(rig.task(&id, 0).attempts[1].executor_id, "b");
    assert!(rig.executor("a").held().is_empty());
    rig.executor("a").restart();
    rig.connect("a");
    assert_eq!(state_of(&rig, "a"), ExecutorState::Blocked);
}
