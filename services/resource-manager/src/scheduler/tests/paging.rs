//! What goes to the archive, what comes back, and for how long it is kept.

use prost::Message;
use tidegate_proto::internal::calls::v1::{BackendLimits, SubmitCallRequest};
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Change, Entry};
use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{JobState, ListJobsRequest, SubmitJobRequest};
use tonic::Code;

use super::rig::{Rig, reason};
use super::specs::{UNLIMITED, answer, array, call, command, job, of_size};
use crate::time::{DAY, MINUTE, SECOND, duration};

const LIMITS: BackendLimits = BackendLimits { concurrency: 8, ..UNLIMITED };

fn backlog(rig: &mut Rig, calls: usize, limits: BackendLimits) -> Vec<String> {
    let mut accept = |_| {
        let id = rig.try_call(call(limits)).unwrap();
        rig.page();
        id
    };
    (0..calls).map(&mut accept).collect()
}

#[test]
fn a_backlog_waits_in_the_archive_and_is_delivered_once_and_in_order() {
    let mut rig = Rig::small();
    let ids = backlog(&mut rig, 200, LIMITS);
    rig.wait(MINUTE);
    assert!(rig.scheduler.state.jobs.len() < 20 && rig.purged > 0);
    rig.crash();
    assert_eq!(rig.view().cluster().backlogs[0].pending, 200);
    rig.add("a", 0);
    assert_eq!(rig.deliver(10 * SECOND, Some(answer(Code::Ok))), ids);
    assert!(rig.scheduler.state.jobs.is_empty() && rig.scheduler.state.index.lines.is_empty());
    assert!(ids.iter().all(|id| rig.states(id) == [Succeeded]));
}

#[test]
fn probes_of_a_back_end_that_is_away_write_nothing_to_the_archive() {
    let mut rig = Rig::small();
    backlog(&mut rig, 100, LIMITS);
    rig.add("a", 0);
    rig.deliver(5 * SECOND, None);
    let writes = rig.archive.writes;
    assert!(rig.deliver(MINUTE, None).len() > 100);
    assert_eq!(rig.archive.writes, writes);
}

#[test]
fn parked_calls_that_failed_in_an_outage_come_back_with_their_back_end() {
    let mut rig = Rig::small();
    let ids = backlog(&mut rig, 100, LIMITS);
    rig.add("a", 0);
    rig.deliver(5 * MINUTE, Some(answer(Code::Unavailable)));
    assert!(rig.scheduler.state.index.parked.len() > 50);
    rig.deliver(10 * SECOND, Some(answer(Code::Ok)));
    assert!(ids.iter().all(|id| rig.states(id) == [Succeeded]));
}

#[test]
fn a_parked_call_is_shown_cancelled_and_expired_like_any_other() {
    let mut rig = Rig::small();
    let ids = backlog(&mut rig, 50, BackendLimits { expiry: Some(duration(MINUTE)), ..LIMITS });
    assert!(rig.scheduler.state.job(&ids[49]).is_none());
    assert_eq!(rig.reason(&ids[49]), "no executor is connected");
    assert_eq!(reason(&rig.delete(&ids[49]).unwrap_err()), Some("JOB_UNFINISHED"));
    rig.cancel(&ids[49]).unwrap();
    rig.advance(MINUTE);
    rig.page();
    assert!(ids[..49].iter().all(|id| rig.states(id) == [Expired]) && rig.states(&ids[49]) == [Cancelled]);
}

#[test]
fn a_list_has_each_job_once_wherever_it_is() {
    let mut rig = Rig::small();
    let mut ids = backlog(&mut rig, 40, LIMITS);
    ids.iter().step_by(3).for_each(|id| _ = rig.cancel(id).unwrap());
    rig.page();
    rig.retry(&ids[0]).unwrap();
    rig.delete(&ids.remove(3)).unwrap();
    ids.push(rig.submit(job([command()])));
    for page_size in [1, 7, 100] {
        let (mut request, mut listed) = (ListJobsRequest { page_size, ..Default::default() }, Vec::new());
        while listed.is_empty() || !request.page_token.is_empty() {
            let page = rig.list(&request);
            listed.extend(page.jobs);
            request.page_token = page.next_page_token;
        }
        assert!(listed.into_iter().eq(ids.iter().rev().map(|id| rig.job(id).unwrap())));
    }
}

#[test]
fn failed_work_is_kept_for_a_week_unless_it_names_a_retention() {
    let mut rig = Rig::with_slots(1);
    let mut end = |retention, failed_retention, exit_code| {
        let id = rig.submit(SubmitJobRequest { retention, failed_retention, ..job([command()]) });
        rig.finish(End::ExitCode(exit_code));
        id
    };
    let days = |days| Some(duration(days * DAY));
    let ids = [end(None, None, 0), end(days(2), None, 1), end(days(2), days(3), 1), end(None, None, 1)];
    rig.page();
    for kept in [3, 2, 1, 1, 1, 1, 0] {
        rig.advance(DAY);
        assert_eq!(ids.iter().skip_while(|id| rig.job(id).is_err()).count(), kept);
    }
}

#[test]
fn a_job_that_is_retried_on_its_way_to_the_archive_stays() {
    let mut rig = Rig::with_slots(1);
    let id = rig.submit(job([command()]));
    rig.finish(End::ExitCode(1));
    let departures = rig.scheduler.departures();
    rig.archive.store(departures.jobs, &[]);
    rig.retry(&id).unwrap();
    rig.scheduler.departed(&[]);
    rig.settle();
    rig.finish(End::ExitCode(0));
    rig.page();
    assert_eq!(rig.job(&id).unwrap().state(), JobState::Succeeded);
}

#[test]
fn deleted_jobs_count_toward_the_disk_for_a_snapshot() {
    let mut rig = Rig::with_slots(0);
    for _ in 0..10 {
        let id = rig.submit(job([array(1)]));
        rig.cancel(&id).unwrap();
        rig.settle();
        rig.delete(&id).unwrap();
    }
    let changes = rig.scheduler.state.deleted.records().map(|job| Change { kind: Some(Kind::Deleted(job)) }).collect();
    let written = Entry { changes, ..Default::default() }.encoded_len() as u64;
    assert!(written > 0 && rig.scheduler.snapshot_bytes() >= written);
}

#[test]
fn a_deleted_call_frees_its_key_at_once_and_for_good() {
    let mut rig = Rig::with_slots(0);
    let keyed = SubmitCallRequest { idempotency_key: "k".into(), ..call(UNLIMITED) };
    let id = rig.call(keyed.clone());
    rig.finish(answer(Code::Ok));
    rig.page();
    rig.delete(&id).unwrap();
    rig.settle();
    rig.fail_over();
    assert_eq!(reason(&rig.job(&id).unwrap_err()), Some("JOB_UNKNOWN"));
    assert_ne!(rig.call(keyed), id);
    rig.page();
    assert!(rig.archive.jobs.is_empty() && rig.scheduler.state.discarded.is_empty());
}

#[test]
fn jobs_come_back_from_the_archive_as_they_went_and_their_numbers_are_not_used_again() {
    let mut rig = Rig::with_slots(1);
    let keyed = SubmitCallRequest { idempotency_key: "k".into(), caller: "jwt:a".into(), ..call(UNLIMITED) };
    let named = SubmitJobRequest { name: "n".into(), queue: "q".into(), request_id: "r".into(), ..job([array(3)]) };
    let ids = [rig.call(of_size(3 << 20, keyed)), rig.submit(named)];
    ids.iter().for_each(|id| _ = rig.cancel(id).unwrap());
    rig.settle();
    let images = |rig: &Rig| ids.each_ref().map(|id| rig.look(id, |_, job| job.image()).unwrap());
    let before = images(&rig);
    rig.page();
    assert!(rig.archive.jobs[&1].len() > 3 && images(&rig) == before);

    rig.scheduler.journaled(1 << 30);
    rig.settle();
    rig.fail_over();
    let id = rig.submit(job([command()]));
    assert_eq!(rig.scheduler.state.job(&id).unwrap().number(), 3);
}
