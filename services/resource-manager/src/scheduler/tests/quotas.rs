//! What is refused as memory and the disk fill, and what goes on.

use tidegate_proto::internal::calls::v1::{BackendLimits, SubmitCallRequest};
use tidegate_proto::tasks::v1::Reply;
use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_rpc::Refusal;
use tonic::Code;

use super::archive::RESERVE;
use super::rig::{Rig, SETTINGS, reason};
use super::specs::{UNLIMITED, answer, call, call_to, command, job, of_size};
use crate::scheduler::Settings;
use crate::time::{DAY, MINUTE, SECOND, duration};

const MIB: u64 = 1 << 20;

/// How many are accepted, and the refusal of the next.
fn fill(rig: &mut Rig, request: &SubmitCallRequest) -> (u64, Refusal) {
    for accepted in 0.. {
        match rig.try_call(request.clone()) {
            Ok(_) => rig.page(),
            Err(refusal) => return (accepted, refusal),
        }
    }
    unreachable!()
}

fn leave_free(rig: &mut Rig, bytes: u64) {
    rig.archive.other_bytes = rig.archive.disk_bytes - bytes;
    rig.report_usage();
}

fn problems(rig: &Rig) -> String {
    rig.view().cluster().problems.join("\n")
}

#[test]
fn a_back_end_takes_its_part_of_the_disk_and_the_shared_half_and_no_more() {
    let mut rig = Rig::new(Settings { job_memory: 16 * MIB, ..SETTINGS });
    rig.archive.disk_bytes = 400 * MIB;
    rig.report_usage();
    rig.scheduler.set_limits(["a", "b", "c", "d"].map(|name| (name.to_owned(), UNLIMITED)).into());
    let mut fill = |backend| {
        let (accepted, refusal) = fill(&mut rig, &of_size(4 << 20, call_to(backend, UNLIMITED)));
        assert!(reason(&refusal) == Some("STORAGE_FULL") && refusal.message().contains("call delete --backend"));
        accepted * 4
    };
    // Of 280 MiB, each is sure of 35, and 140 are shared.
    let (first, second) = (fill("a"), fill("b"));
    assert!((164..=175).contains(&first) && (28..=44).contains(&second), "{first} and {second} MiB");
    rig.submit(job([command()]));
    assert!(problems(&rig).contains("back end \"a\" is at 9") && rig.view().cluster().refusing);
}

#[test]
fn delayed_and_anonymous_calls_each_leave_half_of_a_quota() {
    let limits = BackendLimits { max_pending: 10, ..UNLIMITED };
    let delayed = SubmitCallRequest { delay: Some(duration(365 * DAY)), ..call(limits) };
    let mut anonymous = call(limits);
    anonymous.destination.as_mut().unwrap().others_are_verified = true;
    for (request, words) in [(delayed.clone(), "delayed calls"), (anonymous, "anonymous calls")] {
        let mut rig = Rig::new(SETTINGS);
        let (accepted, refusal) = fill(&mut rig, &request);
        assert!(accepted == 5 && refusal.message().contains(words), "{accepted}: {refusal}");
        assert_eq!(fill(&mut rig, &SubmitCallRequest { caller: "jwt:a".into(), ..call(limits) }).0, 5);
    }

    let mut rig = Rig::new(SETTINGS);
    fill(&mut rig, &delayed);
    rig.advance(365 * DAY);
    assert_eq!(fill(&mut rig, &delayed).0, 5, "those that have become due count no longer");
}

#[test]
fn pending_calls_leave_memory_to_jobs_and_to_other_back_ends() {
    let mut rig = Rig::new(Settings { job_memory: 100_000, ..SETTINGS });
    rig.scheduler.set_limits(["a", "b"].map(|name| (name.to_owned(), UNLIMITED)).into());
    let (accepted, refusal) = fill(&mut rig, &call_to("a", UNLIMITED));
    assert!(accepted == 375 && refusal.message().contains("--job-memory"), "{accepted}: {refusal}");
    assert_eq!(fill(&mut rig, &call_to("b", UNLIMITED)).0, 125);
    rig.submit(job([command()]));
}

#[test]
fn a_filling_disk_stops_calls_then_jobs_then_deliveries_and_never_a_repeat_or_a_deletion() {
    let mut rig = Rig::new(SETTINGS);
    let limits = BackendLimits { expiry: Some(duration(MINUTE)), ..UNLIMITED };
    let keyed = SubmitCallRequest { idempotency_key: "k".into(), ..call(limits) };
    let (pending, other) = (rig.call(keyed.clone()), rig.call(call(limits)));
    assert_eq!(problems(&rig), "");
    leave_free(&mut rig, 3 * RESERVE);
    assert!(problems(&rig).contains("has room for only"));

    leave_free(&mut rig, 2 * RESERVE);
    assert_eq!(reason(&rig.try_call(call(limits)).unwrap_err()), Some("DISK_FULL"));
    rig.submit(job([command()]));
    leave_free(&mut rig, RESERVE);
    assert_eq!(reason(&rig.try_submit(job([command()])).unwrap_err()), Some("DISK_FULL"));

    leave_free(&mut rig, RESERVE / 2);
    rig.add("a", 0);
    rig.wait(2 * MINUTE);
    rig.fail_over();
    assert!(rig.reason(&pending).contains("no room for its reply") && problems(&rig).contains("deliveries wait"));
    assert_eq!(rig.call(keyed), pending);
    rig.cancel(&other).unwrap();
    rig.delete(&other).unwrap();

    leave_free(&mut rig, RESERVE);
    rig.wait(SECOND);
    rig.finish(answer(Code::Ok));
    assert_eq!(rig.states(&pending), [Succeeded], "the time without room did not count toward its expiry");
}

#[test]
fn a_large_reply_waits_at_its_executor_until_the_disk_has_room() {
    let mut rig = Rig::with_slots(0);
    let id = rig.call(call(UNLIMITED));
    leave_free(&mut rig, RESERVE / 4 + MIB);
    rig.finish(End::Reply(Reply { body: vec![0; 1 << 20].into(), ..Default::default() }));
    rig.fail_over();
    assert_eq!((rig.states(&id), rig.executor("a").held().len()), (vec![Running], 1));
    leave_free(&mut rig, RESERVE);
    rig.settle();
    assert_eq!((rig.states(&id), rig.executor("a").starts.len()), (vec![Succeeded], 1));
}

#[test]
fn a_retry_cannot_pass_the_limit_on_a_backlog() {
    let mut rig = Rig::new(SETTINGS);
    let one = || call(BackendLimits { max_pending: 1, ..UNLIMITED });
    let cancelled = rig.call(one());
    rig.cancel(&cancelled).unwrap();
    rig.page();
    let pending = rig.call(one());
    assert_eq!(reason(&rig.retry(&cancelled).unwrap_err()), Some("BACKLOG_FULL"));
    rig.cancel(&pending).unwrap();
    rig.retry(&cancelled).unwrap();
}
