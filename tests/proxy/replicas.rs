//! Balancing, health, ejection and limits.

use std::collections::{BTreeMap, HashSet};

use futures_util::future::join_all;

use crate::support::*;

async fn two_replicas(more: &str) -> ([Backend; 2], Gateway, Caller) {
    let replicas = [Backend::named("a").await, Backend::named("b").await];
    let gateway = Gateway::start(&(backend_table("echo", &replicas.each_ref().map(Backend::address)) + more)).await;
    let caller = gateway.caller().await;
    (replicas, gateway, caller)
}

/// The calls that each replica gets of so many, made one at a time.
async fn shares(caller: &Caller, calls: usize) -> BTreeMap<String, usize> {
    let mut shares = BTreeMap::new();
    for _ in 0..calls {
        *shares.entry(caller.served_by(&[]).await).or_default() += 1;
    }
    shares
}

#[tokio::test]
async fn the_calls_of_one_connection_are_spread_and_avoid_a_stuck_replica() {
    let ([a, _b], gateway, caller) = two_replicas("").await;
    assert_eq!(shares(&caller, 300).await.len(), 2);
    a.set_delay(Duration::from_secs(3600));
    let mut calls = Vec::new();
    let mut answered = 0;
    for _ in 0..100 {
        let (mut call, stuck) = (caller.start(ECHO, &text("a"), &[]), a.calls().len());
        tokio::select! {
            _ = call.headers() => answered += 1,
            _ = a.wait_for_calls(|calls| calls.len() > stuck) => {}
        }
        calls.push(call);
    }
    assert!(answered >= 80, "{answered}: {:?}", gateway.status().await);
}

#[tokio::test]
async fn round_robin_takes_turns() {
    let (_replicas, _gateway, caller) = two_replicas("balance = 'round_robin'").await;
    assert_eq!(shares(&caller, 20).await, [("a".into(), 10), ("b".into(), 10)].into());
}

#[tokio::test]
async fn a_hashed_key_stays_with_its_replica_while_that_lives() {
    let ([a, _b], gateway, caller) = two_replicas("balance = 'hash'\nhash_key = 'x-user'").await;
    let (other, mut owners) = (gateway.caller().await, HashSet::new());
    let users: Vec<_> = (0..40).map(|user| user.to_string()).collect();
    for user in &users {
        let owner = caller.served_by(&[("x-user", user)]).await;
        assert_eq!(other.served_by(&[("x-user", user)]).await, owner);
        owners.insert(owner);
    }
    assert_eq!(owners.len(), 2);
    a.drain().await;
    for user in &users {
        assert_eq!(caller.served_by(&[("x-user", user)]).await, "b");
    }
}

#[tokio::test]
async fn a_replica_gets_no_calls_while_it_says_that_it_is_not_serving() {
    let ([a, b], gateway, caller) = two_replicas("balance = 'round_robin'\nhealth.interval = '20ms'").await;
    a.set_serving(false).await;
    gateway.sees(a.address(), ReplicaState::NotServing).await;
    assert_eq!(shares(&caller, 10).await, [("b".into(), 10)].into());
    b.set_serving(false).await;
    gateway.sees(b.address(), ReplicaState::NotServing).await;
    assert!(
        caller.call(ECHO, &text("a"), &[]).await.assert_refused(Code::Unavailable, "NO_REPLICA").contains("health")
    );
    a.set_serving(true).await;
    gateway.sees(a.address(), ReplicaState::Serving).await;
    assert_eq!(caller.served_by(&[]).await, "a");
}

#[tokio::test]
async fn a_back_end_with_no_health_service_counts_as_healthy() {
    let backend = Options { health: false, ..Options::default() }.start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    gateway.sees(backend.address(), ReplicaState::Serving).await;
    gateway.caller().await.served_by(&[]).await;
}

#[tokio::test]
async fn one_of_two_replicas_is_ejected_over_all_threads_but_never_the_last() {
    let ([a, b], gateway, caller) = two_replicas("balance = 'round_robin'\nejection.time = '1h'").await;
    let callers = [caller, gateway.caller().await];
    a.fail_next(usize::MAX, Code::Internal);
    for number in 0..40 {
        callers[number / 2 % 2].call(ECHO, &text("a"), &[]).await;
    }
    assert_eq!(a.calls().len(), 5);
    gateway.sees(a.address(), ReplicaState::Ejected).await;

    b.fail_next(20, Code::Internal);
    for _ in 0..20 {
        callers[0].call(ECHO, &text("a"), &[]).await.assert_code(Code::Internal);
    }
    gateway.sees(b.address(), ReplicaState::Serving).await;
    assert_eq!(callers[0].served_by(&[]).await, "b");
}

#[tokio::test]
async fn an_ejected_replica_returns() {
    let ([a, _b], gateway, caller) = two_replicas("balance = 'round_robin'\nejection.time = '200ms'").await;
    a.fail_next(5, Code::Unavailable);
    for _ in 0..10 {
        caller.call(ECHO, &text("a"), &[]).await;
    }
    gateway.process.logged("replica is ejected").await;
    gateway.sees(a.address(), ReplicaState::Serving).await;
    assert_eq!(shares(&caller, 4).await["a"], 2);
}

#[tokio::test]
async fn calls_past_the_limit_queue_and_past_the_queue_are_refused() {
    let (_replicas, gateway, caller) = two_replicas("max_calls = 2\nmax_queued = 1\nqueue_timeout = '1h'").await;
    let other = gateway.caller().await;
    let (first, _second) = (caller.chat().await, other.chat().await);
    let queued = caller.start(ECHO, &text("a"), &[]);
    gateway.until("the queue", |status| status.backends[0].queued_calls == 1).await;
    let refused = other.call(ECHO, &text("a"), &[]).await;
    assert!(refused.assert_refused(Code::ResourceExhausted, "BACKEND_BUSY").contains("max_calls"));
    drop(first);
    queued.answer().await.reply();
}

#[tokio::test]
async fn with_every_replica_down_a_call_fails_at_once_unless_its_route_waits() {
    let site = Gateway::site();
    let addresses = [(); 2].map(|()| site.address().parse().unwrap());
    let more = "services = ['test.*']\n[[routes]]\nmethod = 'Put'\nwait_for_ready = true";
    let gateway = Gateway::at(site, 1, &(backend_table("echo", &addresses) + more)).await;
    let caller = gateway.caller().await;
    let message = caller.call(ECHO, &text("a"), &[]).await.assert_refused(Code::Unavailable, "NO_REPLICA");
    assert!(addresses.iter().all(|address| message.contains(&address.to_string())), "{message}");
    let impatient = caller.call(PUT, &text("a"), &[("grpc-timeout", "50m")]).await;
    impatient.assert_refused(Code::DeadlineExceeded, "DEADLINE_EXCEEDED");

    let waiting = [(); 3].map(|()| caller.start(PUT, &text("a"), &[]).answer());
    gateway.carrying(3).await;
    let _backend = Options { listen: addresses[1], ..Options::default() }.start().await;
    assert!(join_all(waiting).await.iter().all(|answer| answer.reply().text == "a"));
}
