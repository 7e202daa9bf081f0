//! Pauses of back ends and methods.

use tidegate_proto::internal::calls::v1::BackendLimits;
use tonic::Code;

use super::rig::Rig;
use super::specs::{UNLIMITED, answer, call, to_method};
use crate::time::{DAY, MINUTE, SECOND, duration};

#[test]
fn a_pause_holds_only_its_calls_and_outlasts_a_long_stop_with_none_expired() {
    let (mut rig, limits) =
        (Rig::small(), BackendLimits { concurrency: 8, expiry: Some(duration(MINUTE)), ..UNLIMITED });
    rig.add("a", 0);
    assert!(!rig.scheduler.pause(String::new(), "Cr*".into()).unwrap());
    let paused: Vec<_> = (0..50).map(|_| rig.queue(call(limits))).collect();
    let other = rig.queue(to_method("/shop.Orders/Get", call(limits)));
    assert_eq!(rig.deliver(SECOND, Some(answer(Code::Ok))), [other]);
    assert!(paused.iter().all(|id| rig.reason(id) == "method Cr* is paused"));

    rig.advance(3 * DAY);
    rig.fail_over();
    assert!(rig.deliver(SECOND, Some(answer(Code::Ok))).is_empty());
    assert_eq!(rig.view().cluster().backlogs[0].oldest_due, Some(duration(0)));
    assert!(!rig.scheduler.unpause("shop", "") && rig.scheduler.unpause("", "Cr*"));
    assert!(rig.view().cluster().backlogs[0].oldest_due.unwrap().seconds >= (3 * DAY / SECOND) as i64);
    assert_eq!(rig.deliver(5 * SECOND, Some(answer(Code::Ok))), paused);
    assert!(rig.scheduler.state.holds.is_empty());
}
