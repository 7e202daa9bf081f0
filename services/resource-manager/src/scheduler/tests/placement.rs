//! Which command runs next, and where.

use tidegate_proto::internal::assignments::v1::assignment::Work;
use tidegate_proto::internal::scheduler::v1::QueueSettings;
use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End::ExitCode;
use tidegate_proto::tasks::v1::{Requirements, SubmitJobRequest, TaskSpec};

use super::executor::QUEUE;
use super::rig::{Rig, SETTINGS, reason};
use super::specs::{array, command, gpus, job, needing};
use crate::time::SECOND;

fn in_queue(queue: &str, count: u32) -> SubmitJobRequest {
    SubmitJobRequest { queue: queue.into(), ..job([array(count)]) }
}

/// Ends commands at once until the executor is trusted with a full queue.
fn finish_short_commands(rig: &mut Rig) {
    for _ in 0..2 * QUEUE {
        rig.executor("a").finish(0, Some(ExitCode(0)), 1);
        rig.settle();
    }
    assert_eq!(rig.executor("a").queued.len(), QUEUE as usize);
}

#[test]
fn higher_priority_goes_first_and_then_the_oldest() {
    let mut rig = Rig::new(SETTINGS);
    let ids = [0, 5, -1, 5].map(|priority| rig.submit(SubmitJobRequest { priority, ..job([command()]) }));
    rig.add("a", 1);
    assert_eq!([(); 4].map(|()| rig.finish(ExitCode(0))), [1, 3, 0, 2].map(|position| ids[position].clone()));
}

#[test]
fn queues_share_by_weight_however_many_slots_there_are() {
    for slots in [1, 8] {
        let mut rig = Rig::new(SETTINGS);
        rig.scheduler.set_queue(QueueSettings { name: "heavy".into(), weight: 3, concurrency: 0 }).unwrap();
        rig.submit(SubmitJobRequest { priority: 100, ..in_queue("light", 200) });
        let heavy = rig.submit(in_queue("heavy", 200));
        rig.add("a", slots);
        let share = (0..120).filter(|_| rig.finish(ExitCode(0)) == heavy).count();
        assert!((88..=92).contains(&share), "{share} of 120 on {slots} slots");
    }
}

#[test]
fn a_new_queue_is_served_ahead_of_a_backlog() {
    let mut rig = Rig::with_slots(2);
    rig.submit(in_queue("backlog", 1000));
    let late = rig.submit(in_queue("late", 1));
    rig.finish(ExitCode(0));
    assert_eq!(rig.states(&late), [Running]);
}

#[test]
fn a_queue_keeps_to_its_concurrency() {
    let mut rig = Rig::with_slots(4);
    rig.scheduler.set_queue(QueueSettings { name: "one".into(), weight: 0, concurrency: 1 }).unwrap();
    let (first, second) = (rig.submit(in_queue("one", 1)), rig.submit(in_queue("one", 2)));
    assert_eq!(rig.reason(&second), "queue one is at its concurrency of 1");
    assert_eq!(rig.finish(ExitCode(0)), first);
    assert_eq!(rig.states(&second), [Running, Waiting]);
}

#[test]
fn tasks_are_told_units_that_no_other_has() {
    let mut rig = Rig::with_slots(4);
    let id = rig.submit(job([needing(gpus(1)), needing(gpus(1)), needing(gpus(2)), needing(gpus(1)), command()]));
    assert_eq!(rig.states(&id), [Running, Running, Waiting, Waiting, Running]);
    assert_eq!(rig.task(&id, 2).waiting_reason, "waits for 2 of resource \"gpu\" to be free");
    rig.fail_over();
    rig.finish(ExitCode(0));
    let units = rig.executor("a").starts.iter().map(|start| match &start.work {
        Some(Work::Process(process)) => process.grants.iter().flat_map(|grant| grant.indices.clone()).collect(),
        _ => unreachable!(),
    });
    assert_eq!(units.collect::<Vec<Vec<_>>>(), [vec![0], vec![1], vec![], vec![0, 2]]);
}

#[test]
fn a_task_that_fits_nowhere_says_so_and_holds_nothing_up() {
    let mut rig = Rig::new(SETTINGS);
    let labelled = Requirements { labels: [("name".into(), "b".into())].into(), ..Default::default() };
    let reasons = [
        (labelled, "no executor has the labels name=b"),
        (gpus(4), "no executor is large enough: it needs 4 of resource \"gpu\""),
        (Requirements { slots: 3, ..Default::default() }, "no executor is large enough: it needs 3 slots"),
        (
            Requirements { cpu_millis: 4500, ..Default::default() },
            "no executor is large enough: it needs 4.5 CPU cores",
        ),
    ];
    let ids = reasons.clone().map(|(requirements, _)| rig.submit(job([needing(requirements)])));
    assert_eq!(rig.reason(&ids[0]), "no executor is connected");
    rig.add("a", 2);
    assert_eq!(ids.each_ref().map(|id| rig.reason(id)), reasons.map(|(_, reason)| reason));
    let plain = rig.submit(job([array(2)]));
    assert_eq!(rig.states(&plain), [Running, Running]);
    rig.add("b", 1);
    assert_eq!(rig.task(&ids[0], 0).attempts[0].executor_id, "b");
}

#[test]
fn small_tasks_do_not_starve_an_older_large_one() {
    let memory = |memory_bytes| Requirements { memory_bytes, ..Default::default() };
    for (small, large) in [(memory(0), Requirements { slots: 2, ..Default::default() }), (memory(1), memory(1 << 30))] {
        let mut rig = Rig::with_slots(2);
        let small = |count| job([TaskSpec { requirements: Some(small.clone()), ..array(count) }]);
        rig.submit(small(2));
        let large = rig.submit(job([needing(large)]));
        rig.submit(small(100));
        (0..2).for_each(|_| _ = rig.finish(ExitCode(0)));
        assert_eq!(rig.states(&large), [Running]);
    }
}

#[test]
fn only_short_commands_are_queued_beyond_the_slots() {
    let mut rig = Rig::with_slots(2);
    rig.submit(job([array(100)]));
    (0..10).for_each(|_| _ = rig.finish(ExitCode(0)));
    assert!(rig.executor("a").queued.is_empty());
    finish_short_commands(&mut rig);
}

#[test]
fn a_queue_stuck_behind_long_commands_moves_to_an_idle_executor() {
    let mut rig = Rig::with_slots(1);
    let id = rig.submit(job([array(3 * QUEUE + 1)]));
    finish_short_commands(&mut rig);
    rig.add("b", QUEUE);
    rig.wait(SECOND);
    assert_eq!((rig.executor("a").queued.len(), rig.executor("b").running.len()), (0, QUEUE as usize));
    assert_eq!(rig.task(&id, 3 * QUEUE).attempts[0].number, 1);
}

#[test]
fn an_at_most_once_task_gets_a_free_slot_and_never_a_place_in_the_queue() {
    let mut rig = Rig::with_slots(1);
    rig.submit(job([array(100)]));
    finish_short_commands(&mut rig);
    let id = rig.submit(SubmitJobRequest { priority: 1, ..job([TaskSpec { at_most_once: true, ..command() }]) });
    for _ in 0..=QUEUE {
        assert!(rig.executor("a").queued.iter().all(|queued| queued.job_id != id));
        rig.executor("a").finish(0, Some(ExitCode(0)), 1);
        rig.settle();
    }
    assert_eq!(rig.states(&id), [Running]);
}

#[test]
fn the_variety_of_requirements_is_bounded() {
    let mut rig = Rig::new(SETTINGS);
    let varied = |cpus: std::ops::Range<u32>| {
        job(cpus.map(|cpu_millis| needing(Requirements { cpu_millis, ..Default::default() })).collect::<Vec<_>>())
    };
    rig.submit(varied(0..4096));
    rig.submit(varied(0..10));
    assert_eq!(reason(&rig.try_submit(varied(4090..4097)).unwrap_err()), Some("TOO_MANY_REQUIREMENTS"));
}
