//! Journals that released versions wrote must stay readable.

use std::collections::HashSet;
use std::mem::discriminant;

use prost::Message;
use tidegate_proto::internal::calls::v1::{BackendLimits, SubmitCallRequest};
use tidegate_proto::internal::scheduler::v1::Entry;
use tidegate_proto::journal::v1::ReadResponse;
use tidegate_proto::tasks::v1::TaskState::*;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{SubmitJobRequest, TaskSpec};
use tonic::Code;

use super::rig::{Rig, SETTINGS};
use super::specs::{answer, array, call, job, named};
use crate::journal::Joiner;
use crate::time::{DAY, SECOND};

/// The records of a snapshot, and of every kind of change after it. Never write this file again: add another.
const FORMAT_1: &str = "src/scheduler/tests/format-1.records";

fn entries(path: &str) -> Vec<Entry> {
    let file = std::fs::read(path).unwrap();
    let (records, mut joiner) = (ReadResponse::decode(&file[..]).unwrap().records, Joiner::default());
    records.iter().filter_map(|record| joiner.push(&record.data).unwrap()).collect()
}

#[test]
fn a_journal_of_format_1_is_taken_over() {
    // A crash may come before the archive has an ended job, once it has, or once the job has left memory.
    for steps in 0..3 {
        take_over_format_1(steps);
    }
}

fn take_over_format_1(steps: u32) {
    let entries = entries(FORMAT_1);
    let changes = entries.iter().flat_map(|entry| &entry.changes).filter_map(|change| change.kind.as_ref());
    assert_eq!(changes.map(discriminant).collect::<HashSet<_>>().len(), 11);
    let mut rig = Rig::new(SETTINGS);
    rig.advance(entries.last().unwrap().at);
    rig.journal = entries.iter().map(Entry::encode_to_vec).collect();
    rig.crash();
    let departures = rig.scheduler.departures();
    assert_eq!(departures.jobs.len(), 1);
    if steps > 0 {
        rig.archive.store(departures.jobs, &[]);
    }
    if steps > 1 {
        rig.scheduler.departed(&[]);
        rig.journal.push(rig.scheduler.seal(None).entry);
    }
    rig.crash();

    let jobs = rig.list(&Default::default()).jobs;
    assert_eq!(jobs.iter().map(|job| &job.job_id).collect::<Vec<_>>(), ["delayed", "call", "build"]);
    assert_eq!(rig.states("build"), [Succeeded, Running, Waiting]);
    assert_eq!(rig.task("build", 1).attempts[0].outcome.as_ref().unwrap().end, Some(End::ExitCode(3)));
    assert_eq!(rig.task("build", 2).waiting_reason, "depends on compile");
    assert_eq!(rig.reason("delayed"), "delayed until 1970-01-31T00:00:00Z");
    let reply = rig.look("call", |view, job| view.call(job)).unwrap().reply.unwrap();
    assert_eq!(End::Reply(reply), answer(Code::NotFound));
    assert_eq!((rig.view().queue("nightly").weight, rig.scheduler.state.backends["shop"].concurrency), (3, 4));
    assert_eq!(rig.scheduler.state.executors.keys().collect::<Vec<_>>(), ["a"]);

    // Keys still match, so the digests are of the same bytes.
    assert_eq!(rig.try_submit(build()).unwrap(), "build");
    assert_eq!(rig.try_call(keyed_call()).unwrap(), "call");
    rig.wait(10 * SECOND);
    rig.advance(30 * DAY);
    rig.add("b", 2);
    assert_eq!((rig.states("build"), rig.states("delayed")), (vec![Succeeded, Running, Waiting], vec![Running]));
}

fn build() -> SubmitJobRequest {
    let compile = TaskSpec { name: "compile".into(), ..array(2) };
    SubmitJobRequest { request_id: "r".into(), queue: "nightly".into(), ..job([compile, named("link", &["compile"])]) }
}

fn keyed_call() -> SubmitCallRequest {
    SubmitCallRequest { idempotency_key: "k".into(), ..call(BackendLimits { concurrency: 4, ..Default::default() }) }
}
