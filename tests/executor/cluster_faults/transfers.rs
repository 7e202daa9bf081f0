//! Transfers between two banks during the faults. Each must end wholly done or wholly undone.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tidegate_client::Client;
use tidegate_proto::schedules::v1::{GetScheduleRequest, Overlap, PauseScheduleRequest, SetScheduleRequest};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{
    Call, Header, JobState, ListJobsRequest, SubmitJobRequest, TaskSpec, Undo, UndoState, undo,
};
use tidegate_test_backend::{Options, bank};
use tidegate_test_harness::{Process, setting, within_patience};
use tokio_util::sync::CancellationToken;

use super::load::insist;
use super::{ONE_AT_A_TIME, start, torment};
use crate::support::{client, site};

const BANKS: [&str; 2] = ["east", "west"];
const USERS: usize = 32;
/// Room for every user's transfer, and for the ticks and ended jobs that pile up during an outage.
const JOB_MEMORY: &str = "16MiB";
/// The name of each transfer that the schedule makes.
const SCHEDULED: &str = "standing order";

fn call(bank: &str, method: &str, body: &Value) -> Call {
    Call {
        method: format!("/test.bank.v1.Accounts/{method}"),
        metadata: vec![Header { name: "x-bank".into(), value: bank.to_owned().into() }],
        json_body: body.to_string(),
        ..Call::default()
    }
}

/// A debit, the credit that it pays for, and a note in the first bank, which may still fail them both.
fn transfer(name: &str, [from, to]: [&str; 2], cents: i64) -> SubmitJobRequest {
    let step = |(step, bank, body): (&str, &str, Value)| {
        let work = Some(undo::Work::Call(call(bank, "Reverse", &json!({"id": format!("${{{step}.id}}")}))));
        TaskSpec {
            name: step.into(),
            work: Some(Work::Call(call(bank, "Post", &body))),
            undo: (step != "note").then(|| Box::new(Undo { work, ..Undo::default() })),
            ..TaskSpec::default()
        }
    };
    let steps = [
        ("debit", from, json!({"transfer": name, "debit": cents})),
        ("credit", to, json!({"transfer": "${debit.transfer}", "credit": "${debit.debit}"})),
        ("note", from, json!({"transfer": "${credit.transfer}"})),
    ];
    SubmitJobRequest { name: name.into(), tasks: steps.map(step).into(), ..Default::default() }
}

/// Gives the cents of each transfer, by its name.
async fn pay(gateways: &Client, user: usize, mut random: Rng, done: &CancellationToken) -> Vec<(String, i64)> {
    let (tasks, mut made) = (gateways.tasks(), Vec::new());
    while !done.is_cancelled() {
        let (name, cents, mut banks) = (format!("{user}-{}", made.len()), random.i64(1..100_000), BANKS);
        random.shuffle(&mut banks);
        let job = SubmitJobRequest { request_id: name.clone(), ..transfer(&name, banks, cents) };
        let id = insist("a transfer", async || tasks.submit(job.clone()).await).await.job_id;
        if random.u8(..5) == 0 {
            tokio::time::sleep(Duration::from_millis(random.u64(..300))).await;
            insist("a cancel", async || tasks.cancel(&id).await).await;
        }
        insist("a transfer's end", async || tasks.wait(&id).await).await;
        made.push((name, cents));
    }
    made
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_transfer_is_wholly_done_or_undone_and_the_money_adds_up() {
    let (seed, rounds) = (setting("TIDEGATE_FAULT_SEED", 1), setting("TIDEGATE_FAULT_ROUNDS", 6));
    let (site, mut random, _turn) = (site(), Rng::with_seed(seed), ONE_AT_A_TIME.lock().await);
    let banks =
        join_all(BANKS.map(|_| Options { descriptors: bank::DESCRIPTORS.into(), ..Options::default() }.start())).await;
    let config = BANKS.iter().zip(&banks).map(|(name, bank)| {
        let address = bank.address();
        format!(
            "[backends.{name}]\naddresses = ['{address}']\n[[routes]]\nmetadata.x-bank = '{name}'\nbackend = '{name}'\n"
        )
    });
    std::fs::write(site.path("gateway.toml"), config.collect::<String>()).unwrap();
    let mut cluster = start(&site, &site.path("gateway.toml"), JOB_MEMORY).await;
    let (gateways, done, name) = (client(&cluster[3]), CancellationToken::new(), || "s".to_owned());
    let schedule = SetScheduleRequest {
        name: name(),
        job: Some(transfer(SCHEDULED, BANKS, 1)),
        every: Duration::from_secs(1).try_into().ok(),
        overlap: Overlap::Allow.into(),
        ..Default::default()
    };
    insist("a schedule", async || gateways.schedules().set_schedule(schedule.clone()).await).await;

    let users = join_all((0..USERS).map(|user| pay(&gateways, user, random.fork(), &done)));
    let faults = async {
        torment(&site, &mut cluster, rounds, &mut random).await;
        done.cancel();
    };
    let mut made: BTreeMap<_, _> = tokio::join!(users, faults).0.into_iter().flatten().collect();
    insist("a pause", async || gateways.schedules().pause_schedule(PauseScheduleRequest { name: name() }).await).await;

    let jobs: Vec<_> = gateways.tasks().list(ListJobsRequest::default()).try_collect().await.unwrap();
    let (mut expected, mut undone, mut ticks) = (BTreeMap::<_, [i64; 2]>::new(), 0, 0);
    for job in &jobs {
        let job = within_patience("a transfer's end", gateways.tasks().wait(&job.job_id)).await.unwrap();
        let cents = if job.name == SCHEDULED { 1 } else { made.remove(&job.name).expect("one job for a transfer") };
        let is_done = job.state() == JobState::Succeeded;
        assert!(is_done || job.undo_state() == UndoState::Undone, "{job:?}");
        (undone, ticks) = (undone + usize::from(!is_done), ticks + u64::from(job.name == SCHEDULED));
        let sums = expected.entry(job.name).or_default();
        *sums = if is_done { [sums[0] - cents, sums[1] + cents] } else { *sums };
    }
    assert_eq!(made, BTreeMap::new(), "these were acknowledged, and are gone");

    let (books, mut changes) = (Vec::from_iter(banks.iter().map(|bank| bank.books())), BTreeMap::<_, [i64; 2]>::new());
    for (place, (ledger, _)) in books.iter().enumerate() {
        ledger
            .iter()
            .for_each(|entry| changes.entry(&entry.transfer).or_default()[place] += entry.credit - entry.debit);
    }
    for (name, expected) in &expected {
        let mut change = changes.get(name).copied().unwrap_or_default();
        change.sort_unstable();
        assert_eq!(change, *expected, "the two banks' changes for transfer {name}");
    }
    assert_eq!(changes.values().flatten().sum::<i64>(), 0);
    let schedule = gateways.schedules().get_schedule(GetScheduleRequest { name: name() }).await.unwrap().into_inner();
    assert_eq!(schedule.schedule.unwrap().counts.unwrap().submitted, ticks);

    let repeats: usize = books.iter().map(|(_, repeats)| repeats).sum();
    println!("seed {seed}: {} transfers, {ticks} by a schedule, {undone} undone, {repeats} calls repeated", jobs.len());
    assert!(undone > 0 && undone < jobs.len() && ticks > 0 && repeats > 0);
    join_all(cluster.iter_mut().flatten().map(Process::kill)).await;
    assert!(cluster.iter().flatten().all(|process| !process.log().contains("panicked")));
}
