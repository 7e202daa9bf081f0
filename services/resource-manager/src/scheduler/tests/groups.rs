//! Fair turns among groups, priority, and the limits of routes.

use tidegate_proto::internal::calls::v1::{BackendLimits, RouteLimits, SubmitCallRequest};
use tidegate_proto::tasks::v1::TaskState::*;
use tonic::Code;

use super::rig::{Rig, reason};
use super::specs::{UNLIMITED, answer, call, call_with, to_method};
use crate::time::{MINUTE, SECOND, duration};

const ONE_AT_ONCE: BackendLimits = BackendLimits { concurrency: 1, ..UNLIMITED };

fn of_group(group: &str, limits: BackendLimits, route: &RouteLimits) -> SubmitCallRequest {
    call_with(limits, |to| (to.group, to.route, to.route_limits) = (group.into(), 1, Some(route.clone())))
}

fn with_limits(limits: BackendLimits) -> RouteLimits {
    RouteLimits { name: "shop.Orders/*".into(), limits: Some(limits), ..Default::default() }
}

#[test]
fn a_caller_s_backlog_delays_no_other_caller_whatever_methods_it_is_for() {
    let mut rig = Rig::small();
    let mut queue = |caller: &str, method: usize| {
        rig.queue(to_method(
            &format!("/a.A/M{method}"),
            SubmitCallRequest { caller: caller.into(), ..call(ONE_AT_ONCE) },
        ))
    };
    let flood: Vec<_> = (0..200).map(|place| queue("jwt:flood", place % 5)).collect();
    let others: Vec<_> = (0..40).map(|place| queue(["jwt:a", "jwt:b"][place % 2], 0)).collect();
    rig.add("a", 0);
    let delivered = rig.deliver(30 * SECOND, Some(answer(Code::Ok)));
    assert_eq!(delivered.len(), flood.len() + others.len());
    assert!(others.iter().all(|id| delivered[..65].contains(id)), "{delivered:?}");
    assert!(flood.iter().filter(|id| delivered[..60].contains(id)).count() >= 18, "{delivered:?}");
}

#[test]
fn more_groups_than_memory_holds_each_get_one_turn_a_round() {
    let (mut rig, route) = (Rig::small(), RouteLimits::default());
    let ids: Vec<_> =
        (0..300).map(|place| rig.queue(of_group(&(place / 3).to_string(), ONE_AT_ONCE, &route))).collect();
    rig.add("a", 0);
    let (writes, delivered) = (rig.archive.writes, rig.deliver(31 * SECOND, Some(answer(Code::Ok))));
    for (round, calls) in delivered.chunks(100).enumerate() {
        assert!(ids.iter().skip(round).step_by(3).all(|id| calls.contains(id)), "round {round}");
    }
    assert!(delivered.len() == 300 && rig.archive.writes - writes < 330, "{}", rig.archive.writes - writes);
}

#[test]
fn a_group_at_its_concurrency_says_so_and_keeps_no_other_out_of_memory() {
    let (mut rig, route) = (Rig::small(), RouteLimits { group_concurrency: 2, ..Default::default() });
    let limits = BackendLimits { concurrency: 90, ..UNLIMITED };
    let ids: Vec<_> = (0..200).map(|place| rig.queue(of_group(&(place / 10).to_string(), limits, &route))).collect();
    rig.add("a", 0);
    rig.deliver(100, Some(answer(Code::Ok)));
    (0..30).for_each(|_| rig.page());
    assert_eq!(rig.running().len(), 40);
    assert_eq!(rig.reason(&ids[199]), "its group is at the group_concurrency of 2");
}

#[test]
fn each_group_gets_its_rate() {
    for (rate, groups) in [(2.0, 3), (0.2, 40)] {
        let (mut rig, route) = (Rig::small(), RouteLimits { group_rate: rate, ..Default::default() });
        let calls = (0..groups * 30).map(|place| of_group(&(place % groups).to_string(), UNLIMITED, &route));
        let ids: Vec<_> = calls.map(|call| rig.queue(call)).collect();
        rig.add("a", 0);
        let (writes, delivered) = (rig.archive.writes, rig.deliver(12 * SECOND, Some(answer(Code::Ok))));
        for group in 0..groups {
            let count = ids.iter().skip(group).step_by(groups).filter(|id| delivered.contains(id)).count();
            assert!((count as f64 - 12.0 * rate).abs() <= 1.0, "{count} of group {group} at {rate}");
        }
        assert!(rig.archive.writes - writes < 2 * delivered.len(), "{} writes", rig.archive.writes - writes);
        assert_eq!(rig.reason(&ids[ids.len() - 1]), format!("its group is at the group_rate of {rate} calls a second"));
    }
}

#[test]
fn a_higher_priority_goes_first_but_never_before_the_head_of_its_key() {
    let mut rig = Rig::small();
    let mut queue = |priority: i32, key: &str| {
        let limits = Some(RouteLimits { priority, ..Default::default() });
        let route = priority as u64 + 1;
        rig.queue(call_with(ONE_AT_ONCE, |to| (to.route, to.route_limits, to.order_key) = (route, limits, key.into())))
    };
    let (head, low) = (queue(0, "k"), Vec::from_iter((0..30).map(|_| queue(0, ""))));
    let (behind, high) = (queue(1, "k"), Vec::from_iter((0..30).map(|_| queue(1, ""))));
    rig.add("a", 0);
    let delivered = rig.deliver(10 * SECOND, Some(answer(Code::Ok)));
    assert_eq!(delivered[..31], [high, vec![head]].concat());
    // One call may pass while it is read back from the archive.
    assert!(delivered[31..33].contains(&behind) && delivered.ends_with(&low[1..]));
}

#[test]
fn a_route_s_limits_hold_for_it_alone_and_change_with_a_reload() {
    let mut rig = Rig::with_slots(0);
    let route = with_limits(BackendLimits { concurrency: 1, max_pending: 3, ..UNLIMITED });
    let ids = [(); 3].map(|()| rig.call(of_group("", UNLIMITED, &route)));
    let refusal = rig.try_call(of_group("", UNLIMITED, &route)).unwrap_err();
    assert_eq!(reason(&refusal), Some("BACKLOG_FULL"));
    assert!(refusal.message().starts_with("route shop.Orders/* is at its quota of 3 pending calls"));
    let other = rig.call(call(UNLIMITED));
    assert_eq!(rig.running(), [&*ids[0], &other]);
    assert_eq!(rig.reason(&ids[1]), "route shop.Orders/* is at its concurrency of 1");

    rig.scheduler.set_route_limits([].into());
    rig.settle();
    assert_eq!(rig.running().len(), 4);
}

#[test]
fn a_route_s_expiry_replaces_its_back_end_s_and_its_attempts_only_lower_them() {
    let mut rig = Rig::with_slots(0);
    let backend = BackendLimits { expiry: Some(duration(SECOND)), attempts: 9, ..UNLIMITED };
    let route = with_limits(BackendLimits { expiry: Some(duration(MINUTE)), attempts: 2, ..UNLIMITED });
    let ids = [rig.call(call(backend)), rig.call(of_group("", backend, &route))];
    rig.deliver(20 * SECOND, None);
    assert_eq!(rig.states(&ids[0]), [Expired]);
    assert_eq!(rig.deliver(20 * SECOND, Some(answer(Code::Unavailable))), [&*ids[1], &ids[1]]);
}

#[test]
fn made_up_methods_are_bounded() {
    let mut rig = Rig::small();
    let mut accept = |number: u32| {
        if number.is_multiple_of(100) {
            rig.page();
        }
        rig.try_call(to_method(&format!("/a.A/M{number}"), call(UNLIMITED)))
    };
    assert!((0..1000).chain([0]).all(|number| accept(number).is_ok()));
    assert!(accept(1000).unwrap_err().message().contains("pending calls to 1000 methods"));
    assert!(rig.scheduler.state.index.memory.durable_calls < rig.scheduler.settings.job_memory / 4);
}
