//! Jobs with undos.

use tidegate_proto::internal::assignments::v1::assignment::Work;
use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End::{self, ExitCode};
use tidegate_proto::tasks::v1::{Interruption, JobState, ListJobsRequest, TaskSpec, UndoState, When};
use tonic::Code;

use super::rig::{Rig, reason};
use super::specs::{answer, array, job, named, on, step, undoable};
use crate::time::{DAY, MINUTE, SECOND};

const LOST: End = End::Interruption(Interruption::Lost as i32);

fn ok() -> End {
    answer(Code::Ok)
}

fn declined() -> End {
    answer(Code::FailedPrecondition)
}

/// Tasks 0 to 2 in a row, and the undos of the first two as 3 and 4.
fn checkout(rig: &mut Rig) -> String {
    rig.submit(job([undoable(step("charge", &[])), undoable(step("reserve", &["charge"])), step("mail", &["reserve"])]))
}

fn standing(rig: &Rig, id: &str) -> (JobState, UndoState) {
    rig.job(id).map(|job| (job.state(), job.undo_state())).unwrap()
}

/// Each delivery's task, and the number that sets its idempotency key apart.
fn deliveries(rig: &mut Rig) -> Vec<(u32, u32)> {
    let restarts = |work: &Option<Work>| if let Some(Work::Delivery(it)) = work { it.restarts } else { 0 };
    rig.executor("a").starts.iter().map(|start| (start.index, restarts(&start.work))).collect()
}

#[test]
fn a_job_that_succeeds_undoes_nothing() {
    let mut rig = Rig::with_slots(1);
    let id = checkout(&mut rig);
    (0..3).for_each(|index| rig.end(index, ok()));
    assert_eq!(rig.states(&id), [Succeeded, Succeeded, Succeeded, Skipped, Skipped]);
    assert_eq!(standing(&rig, &id), (JobState::Succeeded, UndoState::Unspecified));
}

#[test]
fn dependents_are_undone_first_and_a_retry_starts_anew_with_new_keys() {
    let mut rig = Rig::with_slots(1);
    let id = checkout(&mut rig);
    [(0, ok()), (1, ok()), (2, declined())].into_iter().for_each(|(index, end)| rig.end(index, end));
    assert_eq!((rig.at_work(), standing(&rig, &id).1), (vec![4], UndoState::Undoing));
    rig.end(4, ok());
    rig.fail_over();
    rig.end(3, ok());
    assert_eq!(standing(&rig, &id), (JobState::Failed, UndoState::Undone));

    rig.page();
    rig.retry(&id).unwrap();
    rig.settle();
    [(0, ok()), (1, declined()), (3, ok())].into_iter().for_each(|(index, end)| rig.end(index, end));
    assert_eq!(deliveries(&mut rig), [(0, 0), (1, 0), (2, 0), (4, 0), (3, 0), (0, 1), (1, 1), (3, 1)]);
    assert_eq!(rig.states(&id), [Succeeded, Failed, DependencyFailed, Succeeded, Skipped]);
}

#[test]
fn a_step_with_no_answer_is_delivered_until_it_has_one_even_after_a_cancel() {
    for (last, undone) in [(ok(), vec![4]), (declined(), vec![3])] {
        let mut rig = Rig::with_slots(1);
        let id = checkout(&mut rig);
        rig.end(0, ok());
        rig.end(1, LOST);
        rig.cancel(&id).unwrap();
        rig.wait(SECOND);
        rig.end(1, answer(Code::ResourceExhausted));
        rig.wait(2 * SECOND);
        rig.end(1, last);
        assert_eq!(rig.at_work(), undone);
        rig.deliver(SECOND, Some(ok()));
        assert_eq!(standing(&rig, &id), (JobState::Cancelled, UndoState::Undone));
        assert_eq!(deliveries(&mut rig)[..4], [(0, 0), (1, 0), (1, 0), (1, 0)]);
    }
}

#[test]
fn a_step_that_was_only_ever_refused_is_not_sent_again_after_a_failure() {
    let mut rig = Rig::with_slots(1);
    let id = rig.submit(job([undoable(step("a", &[])), undoable(step("b", &[]))]));
    rig.end(0, answer(Code::ResourceExhausted));
    rig.end(1, declined());
    assert_eq!(rig.states(&id), [Cancelled, Failed, Skipped, Skipped]);
}

#[test]
fn an_outcome_that_stays_unknown_needs_attention_and_a_retry_asks_again_under_the_same_key() {
    let mut rig = Rig::with_slots(1);
    let id = checkout(&mut rig);
    rig.end(0, ok());
    rig.deliver(2 * MINUTE, Some(LOST));
    assert_eq!(standing(&rig, &id), (JobState::Failed, UndoState::NeedsAttention));
    assert!(rig.task(&id, 1).outcome_unknown);
    assert!(rig.job(&id).unwrap().attention.starts_with("nobody knows whether task 1 (reserve) took effect"));

    rig.retry(&id).unwrap();
    rig.settle();
    [1, 4, 3].into_iter().for_each(|index| rig.end(index, ok()));
    assert_eq!(standing(&rig, &id), (JobState::Failed, UndoState::Undone));
    assert!(deliveries(&mut rig).iter().all(|(_, restarts)| *restarts == 0));
}

#[test]
fn a_failed_undo_keeps_only_what_it_rests_on_and_the_job_is_kept_until_it_is_mended() {
    let mut rig = Rig::with_slots(1);
    let steps = [step("a", &[]), step("b", &["a"]), step("apart", &[])].map(undoable);
    let id = rig.submit(job([&steps[..], &[step("last", &["b", "apart"])]].concat()));
    let ends = [(0, ok()), (1, ok()), (2, ok()), (3, declined()), (5, declined()), (6, ok())];
    ends.into_iter().for_each(|(index, end)| rig.end(index, end));
    assert_eq!(rig.states(&id)[4..], [DependencyFailed, Failed, Succeeded]);

    rig.page();
    rig.advance(400 * DAY);
    rig.page();
    let listed = rig.list(&ListJobsRequest { needs_attention: true, ..Default::default() }).jobs;
    assert_eq!(listed.iter().map(|job| &job.job_id).collect::<Vec<_>>(), [&id]);
    assert!(rig.job(&id).unwrap().attention.starts_with("task 5 (undo b) did not succeed"));

    rig.retry(&id).unwrap();
    rig.settle();
    [5, 4].into_iter().for_each(|index| rig.end(index, ok()));
    assert_eq!(standing(&rig, &id), (JobState::Failed, UndoState::Undone));
    assert_eq!(rig.list(&ListJobsRequest { needs_attention: true, ..Default::default() }).jobs, []);
}

#[test]
fn handlers_start_after_the_undoing() {
    let mut rig = Rig::with_slots(4);
    let handlers = [on(When::Failure, named("sorry", &["b"])), on(When::Always, named("tidy", &["a"]))];
    let id = rig.submit(job([&[undoable(step("a", &[])), step("b", &["a"])], &handlers[..]].concat()));
    rig.end(0, ok());
    assert_eq!(rig.at_work(), [1]);
    rig.end(1, declined());
    assert_eq!(rig.at_work(), [4]);
    rig.end(4, ok());
    assert_eq!(rig.at_work(), [2, 3]);
    rig.deliver(SECOND, Some(ExitCode(0)));
    assert_eq!(standing(&rig, &id), (JobState::Failed, UndoState::Undone));
}

#[test]
fn an_array_is_undone_item_by_item() {
    let mut rig = Rig::with_slots(2);
    let id = rig.submit(job([undoable(TaskSpec { name: "copy".into(), ..array(4) })]));
    rig.end(0, ExitCode(1));
    rig.end(1, ExitCode(0));
    rig.deliver(SECOND, Some(ExitCode(0)));
    let states = rig.states(&id);
    assert_eq!((states[0], states[1], states[3]), (Failed, Succeeded, Cancelled));
    assert!((0..4).all(|item| states[item + 4] == if states[item] == Succeeded { Succeeded } else { Skipped }));
}

#[test]
fn one_task_of_a_saga_cannot_be_retried_and_cancelling_one_undoes_the_rest() {
    let mut rig = Rig::with_slots(1);
    let id = checkout(&mut rig);
    rig.end(0, ok());
    let refusal = rig.scheduler.cancel_task(rig.locate(&id).unwrap(), 3).unwrap_err();
    assert_eq!(reason(&refusal), Some("TASK_BOUND"));
    rig.scheduler.cancel_task(rig.locate(&id).unwrap(), 2).unwrap();
    [1, 4, 3].into_iter().for_each(|index| rig.end(index, ok()));
    assert_eq!(standing(&rig, &id), (JobState::Cancelled, UndoState::Undone));
    let refusal = rig.scheduler.retry_task(rig.locate(&id).unwrap(), 2).unwrap_err();
    assert_eq!(reason(&refusal), Some("TASK_BOUND"));
}

#[test]
fn a_vague_error_does_not_say_what_became_of_a_lost_delivery() {
    for code in [Code::Internal, Code::Unknown, Code::Aborted] {
        let mut rig = Rig::with_slots(1);
        let id = checkout(&mut rig);
        [(0, ok()), (1, LOST)].into_iter().for_each(|(index, end)| rig.end(index, end));
        rig.wait(MINUTE);
        rig.end(1, answer(code));
        assert_eq!(standing(&rig, &id), (JobState::Failed, UndoState::NeedsAttention), "{code}");

        rig.retry(&id).unwrap();
        rig.settle();
        [(1, answer(code)), (3, ok())].into_iter().for_each(|(index, end)| rig.end(index, end));
        assert_eq!(standing(&rig, &id), (JobState::Failed, UndoState::Undone), "{code}");
    }
}

#[test]
fn a_back_end_that_ran_out_of_time_may_have_done_the_work() {
    let mut rig = Rig::with_slots(1);
    let id = checkout(&mut rig);
    [(0, ok()), (1, answer(Code::DeadlineExceeded))].into_iter().for_each(|(index, end)| rig.end(index, end));
    assert_eq!(standing(&rig, &id), (JobState::Failed, UndoState::NeedsAttention));
}
