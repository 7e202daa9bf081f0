//! Ordered calls during the faults. The back end must get each key's calls in order, and one at a time.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use tidegate_client::Client;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Attempt, Interruption, TaskState};
use tidegate_test_backend::{Backend, Call as Delivery, ECHO_SERVICE, EchoRequest, EchoServiceClient, Script};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Code;

use super::audit::Results;
use super::load::{Call, durably, insist, job_id};

pub(super) const KEYS: usize = 8;
/// Ordered calls are the only ones to `Put`.
pub(super) const ROUTE: &str = "[[routes]]\nmethod = 'Put'\ndurable.attempt_timeout = '3s'";
/// From the start of a lost delivery: the route's time limit, and 2 s for clocks that differ.
const FENCE: Duration = Duration::from_secs(5);
/// The manager's times are in whole milliseconds, and a new manager's begin anew.
const ROUNDING: Duration = Duration::from_millis(50);
/// With `PAYLOAD_BYTES`, enough that the end of each key's backlog is parked.
const BACKLOG: usize = 6;
const PAYLOAD_BYTES: usize = 1000;

/// Makes one key's calls. Each is acknowledged before the next is made, so their order is known.
pub(super) async fn make_calls(gateways: &Client, key: usize, mut random: Rng, done: &CancellationToken) -> Vec<Call> {
    let (client, mut calls) = (EchoServiceClient::new(gateways.channel(ECHO_SERVICE)), Vec::new());
    while !done.is_cancelled() {
        let (code, fail_times) = match random.u8(..10) {
            0 => (Code::NotFound, 0),
            1 => (Code::Unavailable, 1),
            _ => (Code::Ok, 0),
        };
        let delay_ms = [0, 50, 200, 400][random.usize(..4)];
        let request = EchoRequest {
            text: format!("ordered {key} {}", calls.len()),
            payload: vec![0; PAYLOAD_BYTES].into(),
            script: Some(Script { code: code as _, fail_times, delay_ms, ..Default::default() }),
        };
        let mut call = Call { id: String::new(), request, delayed: false, at_most_once: random.u8(..6) == 0 };
        let put = async || {
            let mut request = durably(&call, "async");
            request.metadata_mut().insert("tidegate-order-key", key.into());
            client.clone().put(request).await
        };
        call.id = job_id(&insist("an ordered call", put).await);
        calls.push(call);
        if let Some(oldest) = calls.len().checked_sub(BACKLOG) {
            insist("an ordered call's end", async || gateways.tasks().wait(&calls[oldest].id).await).await;
        }
    }
    calls
}

/// The key of an ordered call, and its place there.
fn place(delivery: &Delivery) -> Option<(usize, usize)> {
    let (key, place) = delivery.metadata.get("idempotency-key")?.strip_prefix("ordered ")?.split_once(' ')?;
    Some((key.parse().unwrap(), place.parse().unwrap()))
}

/// Looks at the back end after each change, and fails if it works on two calls of a key. Gives each delivery's time.
pub(super) async fn watch(backend: &Backend, over: &CancellationToken) -> Vec<SystemTime> {
    let times = RefCell::new(Vec::new());
    let look = |deliveries: &[Delivery]| {
        times.borrow_mut().resize(deliveries.len(), SystemTime::now());
        let mut running = HashMap::new();
        for (key, place) in deliveries.iter().filter(|it| !it.finished && !it.cancelled).filter_map(place) {
            // A call may overlap a lost delivery of itself.
            let other = *running.entry(key).or_insert(place);
            assert_eq!(other, place, "two calls of key {key} overlap");
        }
        false
    };
    while !over.is_cancelled() {
        // The back end would give up on a wait that lasted for the whole test.
        _ = timeout(Duration::from_secs(1), backend.wait_for_calls(look)).await;
    }
    look(&backend.calls());
    times.take()
}

pub(super) fn was_lost(attempt: &Attempt) -> bool {
    attempt.outcome.as_ref().unwrap().end == Some(End::Interruption(Interruption::Lost.into()))
}

/// `keys` has each key's calls, and `times` is from [`watch`].
pub(super) fn check(keys: &[Vec<Call>], results: &Results, backend: &Backend, times: &[SystemTime]) {
    let mut arrivals = vec![Vec::new(); keys.len()];
    for (position, delivery) in backend.calls().iter().enumerate() {
        if let Some((key, place)) = place(delivery) {
            arrivals[key].push((place, times.get(position).copied().unwrap_or_else(SystemTime::now)));
        }
    }
    let (mut lost, mut fences, mut repeated) = (0, 0, 0);
    for (key, (calls, arrivals)) in keys.iter().zip(arrivals).enumerate() {
        let places: Vec<_> = arrivals.iter().map(|(place, _)| *place).collect();
        assert!(places.is_sorted(), "the calls of key {key} arrived as {places:?}");
        for (place, call) in calls.iter().enumerate() {
            let (task, delivered) = (&results[&call.id][0], places.iter().filter(|it| **it == place).count());
            let facts = format!("{} was delivered {delivered} times: {task:?}", call.request.text);
            let is_declined = call.request.script.as_ref().unwrap().code == Code::NotFound as i32;
            let expected = if is_declined { TaskState::Failed } else { TaskState::Succeeded };
            match task.state() {
                TaskState::Lost | TaskState::TimedOut if call.at_most_once => assert!(delivered <= 1, "{facts}"),
                _ if call.at_most_once => assert_eq!(delivered, 1, "{facts}"),
                state => assert!(state == expected && delivered > 0, "{facts}"),
            }
            repeated += usize::from(delivered > 1);

            let next = arrivals.iter().find(|(later, _)| *later > place);
            for attempt in task.attempts.iter().filter(|attempt| was_lost(attempt)) {
                lost += 1;
                let Some((_, arrived)) = next else { continue };
                let waited = arrived.duration_since(attempt.start_time.unwrap().try_into().unwrap()).unwrap();
                assert!(waited + ROUNDING >= FENCE, "the next call came {waited:?} after a lost delivery: {facts}");
                fences += 1;
            }
        }
    }
    let total: usize = keys.iter().map(Vec::len).sum();
    println!("{total} ordered calls: {repeated} delivered more than once, {lost} deliveries lost");
    assert!(fences > 0, "no call followed a lost delivery, so the faults have shown nothing about those");
}
