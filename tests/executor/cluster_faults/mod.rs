//! Kills, freezes and restarts every process of a whole cluster, under a mix of jobs and durable calls, some ordered.
//! Journal nodes also lose their index, and work is parked, deleted and expires meanwhile.
//!
//! `TIDEGATE_FAULT_ROUNDS` sets the length, and `TIDEGATE_FAULT_SEED` the faults and the work. Six rounds kill and
//! freeze each process once.

mod audit;
mod forgetting;
mod load;
mod order;
mod stale;
mod transfers;

use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tidegate_test_backend::Backend;
use tidegate_test_harness::{Process, Signal, Site, setting};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::support::{client, no_process_is_left, site};

const SLOTS: &str = "2";
/// Some freezes are shorter than this, and some longer.
const EXECUTOR_TIMEOUT: &str = "3s";
/// So little that most delayed calls are parked.
const JOB_MEMORY: &str = "512KiB";
/// So many submit jobs, and as many make calls.
const USERS: usize = 6;
const LONGEST_FAULT_MS: u64 = 4500;

/// Two such clusters would starve each other on a small machine.
static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    Stop,
}

/// Writes a configuration with the back end `echo` and these routes, and gives its path.
fn write_config(site: &Site, backend: &Backend, routes: &str) -> String {
    let (path, address) = (site.path("gateway.toml"), backend.address());
    let config = format!("[backends.echo]\naddresses = ['{address}']\nservices = ['test.*']\n{routes}");
    std::fs::write(&path, config).unwrap();
    path
}

/// Three journal nodes, two managers, three executors and two gateways.
async fn start(site: &Site, config: &str, job_memory: &str) -> [Vec<Process>; 4] {
    let addresses = [3, 2, 3, 2].map(|count| (0..count).map(|_| site.address()).collect::<Vec<_>>());
    let [journals, managers, _, gateways] = addresses.each_ref().map(|addresses| addresses.join(","));
    let roles: [(_, &[&str]); 4] = [
        ("journal", &["--peers", &journals]),
        (
            "resource-manager",
            &["--journal", &journals, "--executor-timeout", EXECUTOR_TIMEOUT, "--job-memory", job_memory],
        ),
        ("task-executor", &["--resource-manager", &managers, "--gateway", &gateways, "--slots", SLOTS]),
        ("gateway", &["--resource-manager", &managers, "--config", config]),
    ];
    let mut cluster: [Vec<Process>; 4] = Default::default();
    for (((role, flags), addresses), processes) in roles.into_iter().zip(&addresses).zip(&mut cluster) {
        for address in addresses {
            let data: &[&str] =
                if matches!(role, "journal" | "task-executor") { &["--data-dir", address] } else { &[] };
            processes.push(site.serve(role, address, &[flags, data].concat()).await);
        }
    }
    join_all(cluster.iter().flatten().map(Process::ready)).await;
    cluster
}

/// `index` is a directory to delete while the process is down.
async fn inflict(process: &mut Process, fault: Fault, after: Duration, lasting: Duration, index: Option<PathBuf>) {
    sleep(after).await;
    match fault {
        Fault::Kill => process.kill().await,
        Fault::Freeze => process.signal(Signal::STOP),
        Fault::Stop => assert!(process.stop().await.success(), "{} did not stop well", process.address),
    }
    sleep(lasting).await;
    match fault {
        Fault::Freeze => process.signal(Signal::CONT),
        Fault::Kill | Fault::Stop => {
            if let Some(index) = index.filter(|index| index.exists()) {
                println!("deleting the index of {}", process.address);
                std::fs::remove_dir_all(index).expect("a directory of ours");
            }
            process.restart().await;
        }
    }
}

/// Each round strikes one process of every role, at overlapping times. Every three rounds each has had its turn.
async fn torment(site: &Site, cluster: &mut [Vec<Process>; 4], rounds: u64, random: &mut Rng) {
    let mut first_faults = [(); 4].map(|()| random.usize(..2));
    for round in 0..rounds as usize {
        if round % 6 == 0 {
            cluster.iter_mut().for_each(|processes| random.shuffle(processes));
            first_faults = first_faults.map(|_| random.usize(..3));
        }
        let kinds: &[_] =
            if round < 6 { &[Fault::Kill, Fault::Freeze] } else { &[Fault::Kill, Fault::Freeze, Fault::Stop] };
        let faults = cluster.iter_mut().zip(first_faults).map(|(processes, first)| {
            let (count, fault) = (processes.len(), kinds[(first + round / 3) % kinds.len()]);
            let [after, lasting] = [1500, LONGEST_FAULT_MS].map(|limit| Duration::from_millis(random.u64(..limit)));
            println!("round {round}: {fault:?} {} after {after:?} for {lasting:?}", processes[round % count].address);
            let index = (round % 2 == 0)
                .then(|| site.directory().join(&processes[round % count].address).join("journal/index"));
            inflict(&mut processes[round % count], fault, after, lasting, index)
        });
        join_all(faults).await;
        // Otherwise the cluster would seldom be well enough to have work in flight when the next round comes.
        join_all(cluster.iter().flatten().map(Process::ready)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn everything_acknowledged_ends_with_one_result() {
    let (seed, rounds) = (setting("TIDEGATE_FAULT_SEED", 1), setting("TIDEGATE_FAULT_ROUNDS", 6));
    println!("seed {seed}, {rounds} rounds");
    let mut random = Rng::with_seed(seed);
    let (site, backend) = (site(), Backend::start().await);
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut cluster = start(&site, &write_config(&site, &backend, order::ROUTE), JOB_MEMORY).await;
    let (gateways, done) = (client(&cluster[3]), CancellationToken::new());
    let jobs = (0..USERS).map(|user| load::submit_jobs(&gateways, user, site.directory(), random.fork(), &done));
    let jobs = join_all(jobs);
    let calls = join_all((0..USERS).map(|user| load::make_calls(&gateways, user, random.fork(), &done)));
    let ordered = join_all((0..order::KEYS).map(|key| order::make_calls(&gateways, key, random.fork(), &done)));
    let forgetting = forgetting::run(&gateways, &done);
    let faults = async {
        torment(&site, &mut cluster, rounds, &mut random).await;
        done.cancel();
    };
    let all_ended = CancellationToken::new();
    let ordered = async {
        let keys = ordered.await;
        let ids: Vec<_> = keys.iter().flatten().map(|call| &call.id).collect();
        audit::results(&gateways.tasks(), &ids).await;
        all_ended.cancel();
        keys
    };
    let (jobs, calls, keys, times, forgotten, ()) =
        tokio::join!(jobs, calls, ordered, order::watch(&backend, &all_ended), forgetting, faults);
    forgetting::check(&gateways.tasks(), &forgotten).await;
    let (jobs, calls) = (Vec::from_iter(jobs.into_iter().flatten()), Vec::from_iter(calls.into_iter().flatten()));

    let call_ids = calls.iter().chain(keys.iter().flatten()).map(|call| &call.id);
    let ids: Vec<_> = jobs.iter().map(|job| &job.id).chain(call_ids).collect();
    let results = audit::results(&gateways.tasks(), &ids).await;
    audit::nothing_else_was_accepted(&gateways.tasks(), &ids).await;
    audit::check_jobs(&jobs, &results, site.directory());
    audit::check_calls(&calls, &results, &backend, &gateways).await;
    order::check(&keys, &results, &backend, &times);

    // What was reported was also recorded.
    join_all(cluster.iter_mut().flatten().map(Process::restart)).await;
    assert!(audit::results(&gateways.tasks(), &ids).await == results, "results changed with a restart of everything");
    forgetting::check(&gateways.tasks(), &forgotten).await;

    join_all(cluster.iter_mut().flatten().map(Process::kill)).await;
    no_process_is_left(&site).await;
    assert!(cluster.iter().flatten().all(|process| !process.log().contains("panicked")));
}
