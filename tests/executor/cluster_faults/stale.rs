//! A process holds a delivery while it is frozen, and is thawed after the key's next call has arrived.
//!
//! It holds the first calls of two keys. The deadline of `brief` passes during the freeze, and that of `patient` does
//! not. So the stale delivery of `patient` arrives, which shows that only its deadline stops that of `brief`.

use std::fs;
use std::time::{Duration, Instant};

use tidegate_client::Client;
use tidegate_proto::calls::v1::call_admin_service_client::CallAdminServiceClient;
use tidegate_proto::calls::v1::{InspectCallRequest, PauseCallsRequest, ResumeCallsRequest, call_admin_service_server};
use tidegate_test_backend::{Backend, ECHO_SERVICE, EchoRequest, EchoServiceClient};
use tidegate_test_harness::{Process, Signal, Site, eventually, within_patience};

use super::load::{Call, durably, insist, job_id};
use super::order::was_lost;
use super::write_config;
use crate::support::{EXECUTOR_TIMEOUT, client, site};

const ROUTES: &str = "[[routes]]\nmethod = 'Put'\ndurable.attempt_timeout = '5s'
    [[routes]]\nmethod = 'Echo'\ndurable.attempt_timeout = '1h'";
/// The time limit of `brief`, and 2 s for clocks that differ.
const FENCE: Duration = Duration::from_secs(7);
/// More than all else that a frozen process is sent, and small enough that two fit any window of HTTP/2.
const PAYLOAD_BYTES: usize = 12_000;

#[derive(Clone, Copy, PartialEq)]
enum Frozen {
    Executor,
    /// Its executor gives it up, and goes to the other.
    Gateway,
    /// Nobody withdraws the deliveries from the gateway, as when the network to it is cut.
    GatewayAndItsExecutor,
}

#[tokio::test]
async fn a_thawed_executor_s_delivery_never_follows_the_key_s_next_call() {
    play(Frozen::Executor).await;
}

#[tokio::test]
async fn a_thawed_gateway_s_delivery_never_follows_the_key_s_next_call() {
    play(Frozen::Gateway).await;
}

#[tokio::test]
async fn a_delivery_that_nobody_withdraws_never_follows_the_key_s_next_call() {
    play(Frozen::GatewayAndItsExecutor).await;
}

async fn play(frozen: Frozen) {
    let (site, backend) = (site(), Backend::start().await);
    let config = write_config(&site, &backend, ROUTES);
    let journal = site.serve("journal", &site.address(), &["--data-dir", "journal"]).await;
    let flags = [["--journal", &journal.address], EXECUTOR_TIMEOUT].concat();
    let manager = site.serve("resource-manager", &site.address(), &flags).await;
    let flags = ["--resource-manager", &manager.address, "--config", &config];
    let mut gateway = site.serve("gateway", &site.address(), &flags).await;
    let front = site.serve("gateway", &site.address(), &flags).await;
    tokio::join!(gateway.ready(), front.ready());
    let mut executor = start_executor(&site, &manager, &format!("{},{}", gateway.address, front.address)).await;
    let client = client([&front]);
    let mut admin = CallAdminServiceClient::new(client.channel(call_admin_service_server::SERVICE_NAME));
    let ended = async |id: &str| within_patience("a call to end", client.tasks().wait(id)).await.unwrap();

    // This opens the connections in which the deliveries will lie.
    ended(&submit(&client, "patient", 0).await).await;
    admin.pause_calls(PauseCallsRequest { backend: "echo".into(), ..Default::default() }).await.unwrap();
    let brief = [submit(&client, "brief", 1).await, submit(&client, "brief", 2).await];
    let patient = [submit(&client, "patient", 1).await, submit(&client, "patient", 2).await];
    if frozen == Frozen::Executor {
        // A thawed executor drops the orders that it has not read. This one reads them, and waits for a handshake.
        gateway.restart().await;
        gateway.ready().await;
    }
    gateway.signal(Signal::STOP);
    let began = Instant::now();
    admin.resume_calls(ResumeCallsRequest { backend: "echo".into(), ..Default::default() }).await.unwrap();
    eventually("both deliveries to be held", async || {
        let are_held = match frozen {
            Frozen::Executor => is_delivering(&executor, 2).await,
            _ => unread_bytes(&gateway) >= 2 * PAYLOAD_BYTES,
        };
        are_held.then_some(()).ok_or(())
    })
    .await;
    if frozen != Frozen::Gateway {
        executor.signal(Signal::STOP);
    }
    if frozen == Frozen::Executor {
        gateway.signal(Signal::CONT);
    }
    let _other = match frozen {
        Frozen::Gateway => None,
        _ => Some(start_executor(&site, &manager, &front.address).await),
    };

    ended(&brief[1]).await;
    assert!(began.elapsed() >= FENCE, "the next call had ended after {:?}", began.elapsed());
    ended(&patient[0]).await;
    assert_eq!(arrivals(&backend, "patient"), [(0, 1), (1, 2)]);

    let holder = if frozen == Frozen::Executor { &mut executor } else { &mut gateway };
    // Otherwise it could tell a thawed executor to stop before that has sent anything.
    manager.signal(Signal::STOP);
    holder.signal(Signal::CONT);
    if frozen != Frozen::Gateway {
        eventually("the stale delivery that is in time", async || {
            let arrived = arrivals(&backend, "patient");
            if arrived.contains(&(1, 1)) { Ok(()) } else { Err(arrived) }
        })
        .await;
    }
    manager.signal(Signal::CONT);
    holder.ready().await;
    // It ends what it has begun, so nothing of it can come after the last call.
    assert!(holder.stop().await.success());
    ended(&submit(&client, "brief", 3).await).await;
    assert_eq!(arrivals(&backend, "brief"), [(1, 2), (2, 1), (3, 1)]);

    let mut inspect = async |id: &str| {
        admin.inspect_call(InspectCallRequest { job_id: id.into(), index: 0 }).await.unwrap().into_inner()
    };
    assert!(was_lost(&inspect(&patient[0]).await.attempts[0]));
    let fenced = inspect(&patient[1]).await.call.unwrap();
    assert!(fenced.attempt_count == 0 && fenced.detail.contains("lost"), "{fenced:?}");
}

async fn start_executor(site: &Site, manager: &Process, gateways: &str) -> Process {
    let address = site.address();
    let flags = ["--data-dir", &address, "--resource-manager", &manager.address, "--gateway", gateways];
    let executor = site.serve("task-executor", &address, &flags).await;
    executor.ready().await;
    executor
}

async fn is_delivering(executor: &Process, calls: u32) -> bool {
    let metrics = executor.get("/_tidegate/metrics").await.unwrap();
    metrics.contains(&format!("tidegate_executor_delivering_calls {calls}\n"))
}

async fn submit(client: &Client, key: &str, place: u32) -> String {
    let request = EchoRequest { text: format!("{key} {place}"), payload: vec![0; PAYLOAD_BYTES].into(), script: None };
    let call = Call { id: String::new(), request, delayed: false, at_most_once: false };
    let send = async || {
        let (mut client, mut request) = (EchoServiceClient::new(client.channel(ECHO_SERVICE)), durably(&call, "async"));
        request.metadata_mut().insert("tidegate-order-key", key.parse().unwrap());
        if key == "brief" { client.put(request).await } else { client.echo(request).await }
    };
    job_id(&insist("an ordered call", send).await)
}

/// The place and the attempt of each delivery of `key` that the back end has seen.
fn arrivals(backend: &Backend, key: &str) -> Vec<(u32, u32)> {
    let calls = backend.calls();
    let arrivals = calls.iter().filter_map(|call| {
        let place = call.metadata["idempotency-key"].strip_prefix(key)?.trim();
        Some((place.parse().unwrap(), call.metadata["tidegate-attempt"].parse().unwrap()))
    });
    arrivals.collect()
}

/// What has reached the sockets of a process, and has not been read.
fn unread_bytes(process: &Process) -> usize {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap().flatten();
    let files: Vec<_> = descriptors.flat_map(|entry| fs::read_link(entry.path())).collect();
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    let unread = sockets.lines().skip(1).filter_map(|line| {
        let columns: Vec<_> = line.split_whitespace().collect();
        let (queues, inode) = (columns[4], columns[9]);
        let is_its_own = files.contains(&format!("socket:[{inode}]").into());
        is_its_own.then(|| usize::from_str_radix(queues.split_once(':').unwrap().1, 16).unwrap())
    });
    unread.sum()
}
