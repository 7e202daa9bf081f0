//! Order keys.

use tidegate_proto::internal::assignments::v1::assignment::Work;
use tidegate_proto::internal::calls::v1::{BackendLimits, SubmitCallRequest};
use tidegate_proto::tasks::v1::Interruption;
use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End;
use tonic::Code;

use super::rig::Rig;
use super::specs::{UNLIMITED, answer, call_with, to_method};
use crate::time::{MINUTE, Now, SECOND, duration, timestamp};

const LIMITS: BackendLimits = BackendLimits { concurrency: 8, ..UNLIMITED };

fn ordered(key: &str) -> SubmitCallRequest {
    call_with(LIMITS, |to| to.order_key = key.into())
}

#[test]
fn a_key_holds_across_methods_and_back_ends_and_through_a_retry_while_others_go_on() {
    let mut rig = Rig::with_slots(0);
    let elsewhere = call_with(LIMITS, |to| (to.order_key, to.backend) = ("k".into(), "bank".into()));
    let ids = [ordered("k"), to_method("/bank.Accounts/Pay", elsewhere), ordered("other")].map(|call| rig.call(call));
    assert_eq!(rig.running(), [&*ids[0], &ids[2]]);
    assert_eq!(rig.reason(&ids[1]), format!("waits for call {}, the head of order key \"k\"", ids[0]));
    rig.finish(answer(Code::Unavailable));
    rig.finish(answer(Code::Ok));
    rig.fail_over();
    rig.wait(SECOND);
    assert_eq!(rig.finish(answer(Code::NotFound)), ids[0]);
    assert_eq!(rig.running(), [&*ids[1]]);
}

#[test]
fn a_header_s_key_is_its_caller_s_and_a_field_s_is_its_service_s() {
    let mut rig = Rig::with_slots(0);
    let mut runs_at_once = |caller: &str, by_field, method| {
        let call = call_with(LIMITS, |to| (to.order_key, to.order_is_by_field) = ("k".into(), by_field));
        let id = rig.call(to_method(method, SubmitCallRequest { caller: caller.into(), ..call }));
        rig.states(&id) == [Running]
    };
    assert!(runs_at_once("jwt:a", false, "/a.A/M") && runs_at_once("jwt:b", false, "/a.A/M"));
    assert!(runs_at_once("jwt:a", true, "/a.A/M") && runs_at_once("jwt:a", true, "/b.B/M"));
    assert!(!runs_at_once("jwt:b", true, "/a.A/Other") && !runs_at_once("jwt:b", false, "/b.B/M"));
}

#[test]
fn a_delayed_call_joins_when_it_is_due_and_a_revived_one_at_the_tail() {
    let mut rig = Rig::with_slots(0);
    let delayed = rig.call(SubmitCallRequest { delay: Some(duration(SECOND)), ..ordered("k") });
    let [failed, second, third] = [(); 3].map(|()| rig.call(ordered("k")));
    rig.finish(answer(Code::Internal));
    rig.wait(2 * SECOND);
    let late = rig.call(ordered("k"));
    rig.wait(SECOND);
    rig.retry(&failed).unwrap();
    assert_eq!(rig.deliver(SECOND, Some(answer(Code::Ok))), [second, third, delayed, late, failed]);
}

#[test]
fn calls_for_one_time_keep_their_order_though_the_clocks_jitter() {
    let (mut rig, mut ids) = (Rig::with_slots(0), Vec::new());
    for jitter in [0, 1, -1, 1, 1, -2] {
        let Now { at, wall } = rig.scheduler.now;
        rig.scheduler.advance(Now { at: at + 10, wall: wall + 10 + jitter });
        ids.push(rig.call(SubmitCallRequest { not_before: Some(timestamp(5000)), ..ordered("k") }));
    }
    assert!(rig.deliver(4900, Some(answer(Code::Ok))).is_empty());
    assert_eq!(rig.deliver(2 * SECOND, Some(answer(Code::Ok))), ids);
}

#[test]
fn the_next_call_waits_for_the_deadline_of_a_lost_delivery() {
    let mut rig = Rig::with_slots(0);
    let brief = || call_with(LIMITS, |to| (to.order_key, to.attempt_timeout) = ("k".into(), Some(duration(MINUTE))));
    let [first, second, third] = [(); 3].map(|()| rig.call(brief()));
    let Some(Work::Delivery(delivery)) = rig.executor("a").running[0].work.clone() else { panic!("no delivery") };
    assert_eq!(delivery.deadline, Some(rig.scheduler.now.after(MINUTE)));
    rig.finish(End::Interruption(Interruption::Lost.into()));
    assert_eq!(rig.deliver(10 * SECOND, Some(answer(Code::Ok))), [first]);
    assert!(rig.reason(&second).contains("a lost delivery of the call before it"), "{}", rig.reason(&second));

    rig.cancel(&second).unwrap();
    rig.settle();
    rig.fail_over();
    assert!(rig.deliver(50 * SECOND, Some(answer(Code::Ok))).is_empty());
    assert_eq!(rig.deliver(5 * SECOND, Some(answer(Code::Ok))), [third]);
}

#[test]
fn the_wait_for_its_turn_does_not_count_toward_a_call_s_expiry() {
    let mut rig = Rig::small();
    let limits = BackendLimits { expiry: Some(duration(SECOND)), ..LIMITS };
    rig.add("a", 0);
    let ids: Vec<_> = (0..40).map(|_| rig.queue(call_with(limits, |to| to.order_key = "k".into()))).collect();
    rig.wait(5 * SECOND);
    assert_eq!(rig.deliver(5 * SECOND, Some(answer(Code::Ok))), ids);
}

#[test]
fn backlogs_of_few_keys_or_many_stay_on_disk_and_are_written_there_about_once() {
    for keys in [1, 4, 100] {
        let mut rig = Rig::small();
        let ids: Vec<_> = (0..300).map(|place| rig.queue(ordered(&(place % keys).to_string()))).collect();
        assert!(rig.scheduler.state.jobs.len() < 30, "{keys} keys");
        rig.crash();
        rig.add("a", 0);
        let delivered = rig.deliver(40 * SECOND, Some(answer(Code::Ok)));
        for key in 0..keys {
            let of_key: Vec<_> = ids.iter().skip(key).step_by(keys).collect();
            assert!(delivered.iter().filter(|id| of_key.contains(id)).eq(of_key.iter().copied()), "{keys} keys");
        }
        assert!(rig.archive.writes < 2 * ids.len() + 30, "{} writes for {keys} keys", rig.archive.writes);
    }
}
