use proptest::prelude::*;
use tidegate_proto::tasks::v1::Outcome;

use super::*;

fn command(id: u64, index: u32, slots: u32) -> Assignment {
    let work = Some(Work::Process(Process { slots, ..Default::default() }));
    Assignment { assignment_id: id, index, work, ..Default::default() }
}

fn result(assignment_id: u64) -> AssignmentResult {
    AssignmentResult { assignment_id, ..Default::default() }
}

#[test]
fn a_result_waits_for_company_only_while_the_queue_can_fill_the_slots() {
    let (mut holdings, now) = (Holdings::new(1), Instant::now());
    (0..3).for_each(|id| _ = holdings.accept(command(id, id as u32, 1), now));
    for (id, due) in [(0, now + LINGER), (1, now)] {
        holdings.start_next(now).unwrap();
        holdings.finish(result(id), now);
        assert_eq!(holdings.report_due(), Some(due));
    }
}

#[test]
fn an_attempt_never_runs_beside_itself() {
    let (mut holdings, now) = (Holdings::new(2), Instant::now());
    (0..2).for_each(|id| _ = holdings.accept(command(id, 7, 1), now));
    holdings.start_next(now).unwrap();
    assert!(!holdings.can_start());
    holdings.finish(result(0), now);
    assert!(holdings.can_start());
}

#[test]
fn an_executor_without_slots_returns_every_command() {
    let mut holdings = Holdings::new(0);
    holdings.accept(command(1, 0, 0), Instant::now());
    assert_eq!((holdings.report().returned, holdings.held()), (vec![1], vec![]));
}

#[test]
fn large_results_are_spread_over_reports() {
    let (mut holdings, now) = (Holdings::new(1), Instant::now());
    let outcome = Some(Outcome { message: "x".repeat(3 << 20), ..Default::default() });
    (0..3).for_each(|id| holdings.finish(AssignmentResult { outcome: outcome.clone(), ..result(id) }, now));
    assert_eq!((holdings.report().results.len(), holdings.report_due()), (2, Some(now)));
    assert_eq!((holdings.report().results.len(), holdings.report_due()), (1, None));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// Plays the manager, whose sessions break at any moment.
    #[test]
    fn every_assignment_ends_as_a_result_or_never_starts(steps in prop::collection::vec((0..9_u8, 0..24_u64), 0..150)) {
        let (mut holdings, now) = (Holdings::new(3), Instant::now());
        let (mut assigned, mut started) = (0, BTreeSet::new());
        let (mut unstarted, mut recorded) = (BTreeSet::new(), BTreeSet::new());
        let mut running = BTreeMap::new();
        let ending = [(4, 0), (4, 0), (4, 0), (7, 0), (8, 0)];
        for (step, (action, number)) in steps.iter().copied().chain(ending).enumerate() {
            if step == steps.len() {
                holdings.leave(now);
            }
            match action {
                0 | 1 => {
                    holdings.accept(command(assigned, assigned as u32, number as u32 % 5), now);
                    assigned += 1;
                }
                2 => while let Some(command) = holdings.start_next(now) {
                    prop_assert!(started.insert(command.id));
                    running.insert(command.id, command.attempt.slots);
                },
                3 => holdings.revoke(&[number], now),
                4 => {
                    if let Some((id, _)) = running.pop_first() {
                        holdings.finish(result(id), now);
                    }
                }
                5 => holdings.stop(&[number], now),
                6 | 7 => {
                    if action == 6 {
                        let _lost_on_the_way = holdings.report();
                    }
                    let held = holdings.hello(now).held;
                    unstarted.extend((0..assigned).filter(|id| !held.contains(id) && !recorded.contains(id)));
                }
                _ => {
                    let report = holdings.report();
                    unstarted.extend(report.returned);
                    let ids: Vec<_> = report.results.iter().map(|result| result.assignment_id).collect();
                    holdings.acknowledge(&ids);
                    recorded.extend(ids);
                }
            }
            prop_assert!(running.values().sum::<u32>() <= 3);
            prop_assert!(started.is_disjoint(&unstarted));
        }
        prop_assert!(holdings.is_settled());
        prop_assert_eq!(recorded.len() + unstarted.len(), assigned as usize);
        prop_assert_eq!(recorded, started);
    }
}
