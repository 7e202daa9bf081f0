//! What an idempotency key joins.

use tidegate_proto::internal::calls::v1::{KeyScope, SubmitCallRequest};
use tidegate_proto::tasks::v1::Header;
use tonic::Code;

use super::rig::{Rig, reason};
use super::specs::{UNLIMITED, answer, call};

fn unscoped() -> SubmitCallRequest {
    SubmitCallRequest { idempotency_key: "k".into(), ..call(UNLIMITED) }
}

fn scoped(route_values: &'static str, credentials: &'static str) -> SubmitCallRequest {
    let key_scope = Some(KeyScope { route_values: route_values.into(), credentials: credentials.into() });
    SubmitCallRequest { key_scope, ..unscoped() }
}

/// Ends a call, so that its key is only in the archive.
fn archived(rig: &mut Rig, request: SubmitCallRequest) -> String {
    let id = rig.call(request);
    rig.finish(answer(Code::Ok));
    rig.page();
    assert!(rig.scheduler.state.jobs.values().all(|job| job.header.job_id != id));
    id
}

const PLACES: [fn(&mut Rig, SubmitCallRequest) -> String; 2] = [Rig::call, archived];

#[test]
fn a_key_belongs_to_one_caller_method_and_body() {
    for first_call in PLACES {
        let mut rig = Rig::with_slots(0);
        let keyed = |change: fn(&mut SubmitCallRequest)| {
            let mut request = SubmitCallRequest { idempotency_key: "k".into(), ..call(UNLIMITED) };
            change(&mut request);
            request
        };
        let id = first_call(&mut rig, keyed(|_| ()));
        rig.fail_over();
        assert_eq!(rig.call(keyed(|it| it.call.as_mut().unwrap().metadata.push(Header::default()))), id);
        assert_ne!(rig.call(keyed(|it| it.caller = "other".into())), id);
        assert_ne!(rig.call(keyed(|it| it.call.as_mut().unwrap().method = "/shop.Orders/Delete".into())), id);
        let refusal = rig.try_call(keyed(|it| it.call.as_mut().unwrap().body = "another".into())).unwrap_err();
        assert_eq!((refusal.code(), reason(&refusal)), (Code::InvalidArgument, Some("KEY_REUSED")));
    }
}

#[test]
fn a_key_belongs_to_what_its_route_matched() {
    for first_call in PLACES {
        let mut rig = Rig::with_slots(0);
        let requests = ["staging", "prod", ""].map(|values| scoped(values, ""));
        let [staging, prod, other] = requests.clone().map(|request| first_call(&mut rig, request));
        assert!(staging != prod && prod != other && other != staging);
        rig.fail_over();
        assert_eq!(requests.map(|request| rig.call(request)), [staging, prod, other]);
    }
}

#[test]
fn other_credentials_learn_nothing_of_a_call_and_the_first_are_stored_salted() {
    for first_call in PLACES {
        for (first, second) in [("alice's", "bob's"), ("alice's", ""), ("", "bob's")] {
            let mut rig = Rig::with_slots(0);
            let id = first_call(&mut rig, scoped("", first));
            rig.fail_over();
            let mut other_body = scoped("", second);
            other_body.call.as_mut().unwrap().body = "another".into();
            for repeat in [scoped("", second), other_body] {
                assert_eq!(rig.try_call(repeat).unwrap_err().code(), Code::PermissionDenied);
            }
            assert_eq!(rig.call(scoped("", first)), id);
            assert!(!rig.journal.concat().windows(7).any(|bytes| bytes == b"alice's"));
        }
    }
}

#[test]
fn gateways_of_two_releases_never_run_one_key_twice() {
    for first_call in PLACES {
        let mut rig = Rig::with_slots(0);
        let id = first_call(&mut rig, unscoped());
        assert_eq!(rig.call(scoped("prod", "alice's")), id);

        let mut rig = Rig::with_slots(0);
        let id = first_call(&mut rig, scoped("", ""));
        assert_eq!(rig.call(unscoped()), id);

        for first in [scoped("prod", ""), scoped("", "alice's")] {
            let mut rig = Rig::with_slots(0);
            first_call(&mut rig, first);
            assert_eq!(rig.try_call(unscoped()).unwrap_err().code(), Code::Unavailable);
        }
    }
}
