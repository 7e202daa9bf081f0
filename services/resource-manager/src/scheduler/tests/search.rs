//! Finding calls wherever they are.

use tidegate_proto::calls::v1::{CallFilter, CallInfo, ListBacklogsRequest};
use tidegate_proto::internal::calls::v1::{BackendLimits, FindCallsRequest};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{TaskSpec, TaskState};
use tonic::Code;

use super::rig::Rig;
use super::specs::{UNLIMITED, answer, call, call_with, command, job};
use crate::archive::stored::by_number;
use crate::search::Search;
use crate::submission::Submission;
use crate::views::{Archived, Backlogs};

const LIMITS: BackendLimits = BackendLimits { concurrency: 1, ..UNLIMITED };

fn find(rig: &Rig, filter: &CallFilter, limit: u32, oldest_first: bool) -> Vec<CallInfo> {
    let (filter, mut calls) = (Some(filter.clone()), Vec::new());
    let mut request = FindCallsRequest { filter, limit, oldest_first, with_reasons: true, ..Default::default() };
    loop {
        let search = Search::new(request.clone()).unwrap();
        let scan = rig.archive.scan(&search.scan(), rig.scheduler.now.at);
        let stored =
            scan.envelopes.into_iter().map(|it| (it.clone(), rig.stored(&[by_number(it.number, 0)]).remove(0)));
        let page = rig.view().find_calls(&search, Archived::of(&search, stored.collect(), scan.next));
        assert!(page.calls.len() <= limit as usize);
        calls.extend(page.calls.into_iter().filter_map(|call| call.info));
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return calls;
        }
    }
}

#[test]
fn each_call_is_found_once_in_memory_parked_archived_or_inside_a_job() {
    let (mut rig, mut expected) = (Rig::small(), Vec::new());
    for place in 0..60 {
        let of_a_job = TaskSpec { work: call(LIMITS).call.map(Work::Call), ..Default::default() };
        if place % 20 == 1 {
            let (id, tasks) = (rig.next_id().to_string(), [of_a_job.clone(), command(), of_a_job]);
            let destinations = vec![call(LIMITS).destination.unwrap(); 2];
            rig.admit(Submission::of_job(id.clone(), job(tasks), String::new(), destinations).unwrap()).unwrap();
            expected.push(vec![(id.clone(), 0), (id, 2)]);
        }
        expected.push(vec![(rig.queue(call_with(LIMITS, |to| to.order_key = (place % 7).to_string())), 0)]);
    }
    rig.add("a", 1);
    rig.deliver(1000, Some(answer(Code::NotFound)));
    let failed =
        CallFilter { states: vec![TaskState::Failed.into()], codes: vec!["not_found".into()], ..Default::default() };
    for limit in [1, 2, 7, 100] {
        let ids = |oldest_first| {
            find(&rig, &CallFilter::default(), limit, oldest_first).into_iter().map(|it| (it.job_id, it.index))
        };
        assert!(ids(true).eq(expected.concat()));
        assert!(ids(false).eq(expected.iter().rev().flatten().cloned()));

        let all = find(&rig, &CallFilter::default(), limit, false);
        assert!(all.iter().all(|call| call.state() != TaskState::Waiting || !call.detail.is_empty()));
        let found = find(&rig, &failed, limit, false);
        assert!(!found.is_empty() && found.iter().eq(all.iter().filter(|call| call.code == "NOT_FOUND")));
        let found = find(&rig, &CallFilter { order_key: "3".into(), ..Default::default() }, limit, false);
        assert!(!found.is_empty() && found.iter().eq(all.iter().filter(|call| call.order_key == "3")));
    }
}

#[test]
fn backlogs_are_counted_with_their_first_calls() {
    let mut rig = Rig::small();
    for key in ["old"].into_iter().chain(["large"; 40]).chain(["old", ""]) {
        rig.advance(1);
        rig.queue(call_with(LIMITS, |to| (to.order_key, to.group) = (key.into(), "g".into())));
    }
    let top = |groups, oldest_first| {
        let mut backlogs = Backlogs::default();
        backlogs.add(rig.view().due_calls(&ListBacklogsRequest { groups, ..Default::default() }, 0).0);
        backlogs.top(5, oldest_first)
    };
    assert_eq!(top(false, false), [(40, (2, 0)), (2, (1, 0))]);
    assert_eq!(top(false, true), [(2, (1, 0)), (40, (2, 0))]);
    assert_eq!(top(true, false), [(43, (1, 0))]);
}
