//! Which answers are delivered again, how soon, and how many at once.

use std::collections::{HashMap, HashSet};

use tidegate_proto::internal::calls::v1::{BackendLimits, DeliveryFacts, Destination, SubmitCallRequest};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, TaskState};
use tonic::Code;

use super::rig::{Rig, SETTINGS};
use super::specs::{UNLIMITED, answer, call};
use crate::time::{MINUTE, SECOND, duration};

const DEFAULTS: BackendLimits = BackendLimits { concurrency: 64, ..UNLIMITED };
const LOST: End = End::Interruption(Interruption::Lost as i32);
const STEP: u64 = 20;

type Answer = (Option<End>, DeliveryFacts);

fn plain(code: Code) -> Answer {
    (Some(answer(code)), DeliveryFacts::default())
}

/// A scheduler with one executor, and the times at which each call was delivered.
struct Scene {
    rig: Rig,
    deliveries: HashMap<String, Vec<u64>>,
}

impl Scene {
    fn with_backlog(calls: usize) -> (Self, Vec<String>) {
        let mut rig = Rig::new(SETTINGS);
        let ids = (0..calls).map(|_| rig.try_call(call(DEFAULTS)).unwrap()).collect();
        rig.add("a", 0);
        (Self { rig, deliveries: HashMap::new() }, ids)
    }

    /// For a time, answers each delivery after a step. `backend` gets the job id, the time, and how many deliveries
    /// were answered before it in that step.
    fn run(&mut self, millis: u64, mut backend: impl FnMut(&str, u64, usize) -> Answer) {
        for _ in 0..millis / STEP {
            self.rig.advance(STEP);
            let (at, executor) = (self.rig.scheduler.now.at, self.rig.executor("a"));
            for place in 0..executor.running.len() {
                let id = executor.running[0].job_id.clone();
                let (end, facts) = backend(&id, at, place);
                executor.finish_with(0, end, STEP, Some(facts));
                self.deliveries.entry(id).or_default().push(at);
            }
            self.rig.settle();
        }
    }

    /// The same, while a new call comes every second and succeeds.
    fn run_beside_others(&mut self, millis: u64, id: &str, outcome: &Answer) {
        for _ in 0..millis / SECOND {
            self.rig.call(call(DEFAULTS));
            self.run(SECOND, |job, _, _| if job == id { outcome.clone() } else { plain(Code::Ok) });
        }
    }

    fn total(&self) -> usize {
        self.deliveries.values().map(Vec::len).sum()
    }

    fn count(&self, state: TaskState) -> usize {
        self.rig.scheduler.state.index.counts.of(state) as usize
    }

    fn set_limits(&mut self, limits: BackendLimits) {
        self.rig.scheduler.set_limits([("shop".to_owned(), limits)].into());
    }
}

/// The deliveries of a lone call in 15 minutes, and how it then stands.
fn fate(code: Code, facts: DeliveryFacts) -> (usize, TaskState) {
    let (mut scene, ids) = Scene::with_backlog(1);
    scene.run(15 * MINUTE, |_, _, _| (Some(answer(code)), facts.clone()));
    (scene.total(), scene.rig.states(&ids[0])[0])
}

#[test]
fn each_answer_is_final_or_delivered_again_as_the_manual_says() {
    use Code::*;
    let facts = |change: fn(&mut DeliveryFacts)| {
        let mut facts = DeliveryFacts::default();
        change(&mut facts);
        facts
    };
    let (once, nothing) = ((1, TaskState::Failed), DeliveryFacts::default());
    for code in [Internal, Unknown, Aborted, Cancelled, DeadlineExceeded] {
        assert_eq!(fate(code, nothing.clone()), once, "{code:?}");
        assert_eq!(fate(code, facts(|it| it.idempotent = true)), (20, TaskState::Failed), "{code:?}");
    }
    for code in [InvalidArgument, NotFound, AlreadyExists, PermissionDenied, Unauthenticated, DataLoss, Unimplemented] {
        assert_eq!(fate(code, facts(|it| (it.idempotent, it.pushback_millis) = (true, Some(1)))), once, "{code:?}");
    }
    for code in [Unavailable, ResourceExhausted, NotFound] {
        assert_eq!(fate(code, facts(|it| (it.code_is_retried, it.is_final) = (true, true))), once);
        assert_eq!(fate(code, facts(|it| (it.code_is_retried, it.pushback_millis) = (true, Some(-1)))), once);
    }
    let listed = facts(|it| it.code_is_retried = true);
    for (code, facts) in [(Unavailable, nothing.clone()), (ResourceExhausted, nothing), (Internal, listed)] {
        let (deliveries, state) = fate(code, facts);
        assert!(deliveries > 20 && matches!(state, TaskState::Waiting | TaskState::Running), "{code:?}: {deliveries}");
    }
}

#[test]
fn a_missing_method_is_waited_for_ten_minutes() {
    let (mut scene, ids) = Scene::with_backlog(1);
    let missing = (Some(answer(Code::Unimplemented)), DeliveryFacts { described: true, ..Default::default() });
    scene.run(5 * MINUTE, |_, _, _| missing.clone());
    scene.rig.fail_over();
    scene.run(6 * MINUTE, |_, _, _| missing.clone());
    let times = &scene.deliveries[&ids[0]];
    assert!((10 * MINUTE..11 * MINUTE).contains(&(times[times.len() - 1] - times[0])), "{times:?}");
    assert_eq!(scene.count(TaskState::Failed), 1);
}

#[test]
fn pushback_sets_the_wait_even_while_others_succeed() {
    let (mut scene, ids) = Scene::with_backlog(1);
    let later = DeliveryFacts { pushback_millis: Some(7000), ..Default::default() };
    scene.run_beside_others(200 * SECOND, &ids[0], &(Some(answer(Code::ResourceExhausted)), later));
    let times = &scene.deliveries[&ids[0]];
    assert!(times.len() > 25 && times.windows(2).all(|pair| (7000..7100).contains(&(pair[1] - pair[0]))), "{times:?}");
}

#[test]
fn a_saturated_back_end_gets_every_call_and_refuses_few() {
    for capacity in [1, 4, 16, 50] {
        let (mut scene, _) = Scene::with_backlog(2000);
        scene.run(MINUTE, |_, _, place| plain(if place < capacity { Code::Ok } else { Code::ResourceExhausted }));
        assert_eq!(scene.count(TaskState::Succeeded), 2000, "at {capacity}");
        assert!(scene.total() < 2400, "{} deliveries at {capacity}", scene.total());
    }
}

#[test]
fn a_back_end_with_a_quota_gets_every_call() {
    // The two slower ones are below the throttles' floor, which is four deliveries a second for both together.
    for (period, calls, most_deliveries) in [(50, 1000, 1300), (SECOND, 200, 4 * 200), (10 * SECOND, 30, 4 * 300)] {
        let (mut scene, _) = Scene::with_backlog(calls);
        let (mut saved, mut last_at) = (0, 0);
        scene.run(2 * period * calls as u64, |_, at, _| {
            saved = (saved + at - std::mem::replace(&mut last_at, at)).min(3 * period);
            let has_quota = saved >= period;
            saved -= if has_quota { period } else { 0 };
            plain(if has_quota { Code::Ok } else { Code::ResourceExhausted })
        });
        assert_eq!(scene.count(TaskState::Succeeded), calls, "one in {period} ms");
        assert!(scene.total() < most_deliveries, "{} deliveries at one in {period} ms", scene.total());
    }
}

#[test]
fn a_back_end_that_recovers_gets_its_whole_concurrency_back() {
    let (mut scene, ids) = Scene::with_backlog(3000);
    scene.run(MINUTE, |_, _, _| plain(Code::ResourceExhausted));
    assert!(scene.total() < 500, "{}", scene.total());
    assert_eq!(scene.rig.scheduler.throttled_to("shop"), Some(1));
    scene.rig.wait(SECOND);
    assert_eq!(scene.rig.reason(&ids[2999]), "back end shop has said that it is busy, so it gets 1 calls at once");
    scene.run(15 * SECOND, |_, _, _| plain(Code::Ok));
    assert_eq!((scene.count(TaskState::Succeeded), scene.rig.scheduler.throttled_to("shop")), (3000, None));
}

#[test]
fn a_call_that_alone_is_refused_ends_with_that_answer_and_slows_nobody() {
    let (mut scene, ids) = Scene::with_backlog(1);
    scene.run_beside_others(MINUTE, &ids[0], &plain(Code::ResourceExhausted));
    assert_eq!(scene.rig.states(&ids[0]), [TaskState::Failed]);
    assert!((20..=24).contains(&scene.deliveries[&ids[0]].len()), "{:?}", scene.deliveries[&ids[0]]);
    assert_eq!(scene.rig.scheduler.throttled_to("shop"), None);
}

#[test]
fn a_batch_of_calls_that_are_always_refused_leaves_room_for_the_others() {
    // Small ones, whose replies may be too large, cannot be told from a sign of load until they come round again.
    for (count, body_bytes, least_at_once) in [(500, 5000, 64), (40, 5, 24)] {
        let (mut scene, _) = Scene::with_backlog(1);
        scene.run(SECOND, |_, _, _| plain(Code::Ok));
        let mut request = call(DEFAULTS);
        request.call.as_mut().unwrap().body = vec![0; body_bytes].into();
        let batch: HashSet<_> = (0..count).map(|_| scene.rig.try_call(request.clone()).unwrap()).collect();
        for _ in 0..60 {
            let good = scene.rig.call(call(DEFAULTS));
            scene.run(SECOND, |id, _, _| plain(if batch.contains(id) { Code::ResourceExhausted } else { Code::Ok }));
            assert_eq!(scene.rig.states(&good), [TaskState::Succeeded]);
            assert!(scene.rig.scheduler.throttled_to("shop").unwrap_or(64) >= least_at_once, "{count} of {body_bytes}");
        }
    }
}

#[test]
fn a_retry_goes_behind_the_calls_that_wait() {
    let (mut scene, _) = Scene::with_backlog(3000);
    scene.run(100, |_, _, _| plain(Code::Unavailable));
    let good = scene.rig.call(call(DEFAULTS));
    let before = scene.total();
    while !scene.deliveries.contains_key(&good) {
        scene.run(STEP, |_, _, _| plain(Code::Unavailable));
        assert!(scene.total() - before <= 3000);
    }
}

#[test]
fn a_call_that_breaks_its_back_end_backs_off_to_many_minutes() {
    for beside_others in [false, true] {
        let (mut scene, ids) = Scene::with_backlog(1);
        let broken = (Some(LOST), DeliveryFacts::default());
        if beside_others {
            scene.run_beside_others(20 * MINUTE, &ids[0], &broken);
        } else {
            scene.run(20 * MINUTE, |_, _, _| broken.clone());
        }
        let times = &scene.deliveries[&ids[0]];
        assert!(times.len() <= 13 && times[times.len() - 1] - times[times.len() - 2] > 4 * MINUTE, "{times:?}");
    }
}

#[test]
fn a_back_end_that_was_away_costs_little_and_gets_its_backlog_within_seconds() {
    let timed_out = End::Interruption(Interruption::TimedOut.into());
    for away in [Some(answer(Code::Unavailable)), Some(timed_out), None] {
        let (mut scene, _) = Scene::with_backlog(300);
        scene.run(20 * MINUTE, |_, _, _| (away.clone(), DeliveryFacts::default()));
        assert!(scene.total() < 5000, "{} deliveries of {away:?}", scene.total());
        scene.rig.fail_over();
        scene.run(6 * SECOND, |_, _, _| plain(Code::Ok));
        assert_eq!(scene.count(TaskState::Succeeded), 300, "{away:?}");
    }
}

#[test]
fn attempts_cap_any_deliveries_and_a_caller_can_only_lower_them() {
    for (of_backend, of_caller, expected) in [(3, 0, 3), (3, 5, 3), (3, 2, 2), (0, 4, 4)] {
        for code in [Code::Unavailable, Code::ResourceExhausted] {
            let (mut scene, _) = Scene::with_backlog(0);
            let limits = BackendLimits { attempts: of_backend, ..DEFAULTS };
            scene.rig.call(SubmitCallRequest { attempts: of_caller, ..call(limits) });
            scene.run(MINUTE, |_, _, _| plain(code));
            assert_eq!((scene.total(), scene.count(TaskState::Failed)), (expected, 1));
        }
    }
}

#[test]
fn new_limits_hold_for_the_backlog() {
    let (mut scene, _) = Scene::with_backlog(1);
    scene.run(10 * SECOND, |_, _, _| plain(Code::Unavailable));
    let before = scene.total();
    scene.set_limits(BackendLimits { attempts: 2, ..DEFAULTS });
    scene.run(10 * SECOND, |_, _, _| plain(Code::Unavailable));
    assert_eq!((scene.total(), scene.count(TaskState::Failed)), (before, 1));

    let expiring = |seconds| BackendLimits { expiry: Some(duration(seconds * SECOND)), ..DEFAULTS };
    scene.rig.call(call(expiring(5)));
    scene.set_limits(expiring(60));
    scene.run(50 * SECOND, |_, _, _| (None, DeliveryFacts::default()));
    assert_eq!(scene.count(TaskState::Expired), 0);
    scene.set_limits(expiring(30));
    scene.run(SECOND, |_, _, _| (None, DeliveryFacts::default()));
    assert_eq!(scene.count(TaskState::Expired), 1);
}

#[test]
fn calls_that_a_gateway_holds_back_do_not_slow_the_others() {
    let (mut scene, ids) = Scene::with_backlog(400);
    scene.set_limits(BackendLimits { rate: 100.0, ..DEFAULTS });
    let held = (None, DeliveryFacts { held: true, ..Default::default() });
    scene.run(5 * SECOND, |id, _, _| if ids[..300].iter().any(|it| it == id) { held.clone() } else { plain(Code::Ok) });
    assert_eq!(scene.count(TaskState::Succeeded), 100);
}

#[test]
fn a_call_that_has_moved_keeps_to_its_new_back_ends_limits() {
    let (mut scene, ids) = Scene::with_backlog(5);
    let limits = Some(BackendLimits { concurrency: 2, ..UNLIMITED });
    let reroute = Some(Destination { backend: "store".into(), limits, ..Default::default() });
    scene.run(STEP, |_, _, _| (None, DeliveryFacts { held: true, reroute: reroute.clone(), ..Default::default() }));
    scene.rig.fail_over();
    scene.rig.wait(SECOND);
    let waiting = ids.iter().filter(|id| scene.rig.reason(id).starts_with("back end store is at its concurrency of 2"));
    assert_eq!(waiting.count(), 3);
}
