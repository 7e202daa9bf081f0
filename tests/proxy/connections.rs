//! The connections to back ends, which callers share.

use std::collections::HashSet;
use std::sync::mpsc;

use futures_util::future::join_all;
use tidegate_test_harness::Relay;

use crate::support::*;

fn connections_used(backend: &Backend) -> usize {
    backend.calls().iter().map(|call| call.connection).collect::<HashSet<_>>().len()
}

#[tokio::test]
async fn a_back_end_with_a_max_age_fails_and_repeats_nothing() {
    let backend = Options { max_age: Some(Duration::from_secs(1)), ..Options::default() }.start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let mut load = Load::start(&gateway, ECHO).await;
    while connections_used(&backend) < 4 {
        load.advance(300).await;
    }
    Load::assert_each_ran_once(load.finish().await, &backend.calls());
}

#[tokio::test]
async fn after_goaway_a_stream_lives_on_and_new_calls_get_a_new_connection() {
    let backend = Options { max_age: Some(Duration::from_secs(1)), ..Options::default() }.start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let caller = gateway.caller().await;
    let mut chat = caller.chat().await;
    gateway.until("GOAWAY", |status| status.backends[0].replicas[0].connections == 0).await;
    caller.served_by(&[]).await;
    assert_eq!(connections_used(&backend), 2);
    chat.assert_alive().await;
}

#[tokio::test]
async fn a_full_connection_brings_another_up_to_the_cap() {
    let backend = Options { max_streams: Some(10), ..Options::default() }.start().await;
    let gateway = Gateway::before(&[backend.address()], "max_connections = 2\nqueue_timeout = '50ms'").await;
    let (caller, mut held) = (gateway.caller().await, Vec::new());
    for count in 1..=20_usize {
        held.push(caller.chat().await);
        assert_eq!(connections_used(&backend), count.div_ceil(10));
    }
    let refused = caller.call(ECHO, &text("a"), &[]).await;
    assert!(refused.assert_refused(Code::ResourceExhausted, "CONNECTIONS_FULL").contains("max_connections"));
    held.pop();
    gateway.carrying(19).await;
    caller.served_by(&[]).await;
}

#[tokio::test]
async fn calls_leave_one_of_many_streams_for_reflection() {
    let backend = Options { max_streams: Some(32), ..Options::default() }.start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let (caller, mut held) = (gateway.caller().await, Vec::new());
    for count in 1..=32_usize {
        held.push(caller.chat().await);
        assert_eq!(connections_used(&backend), count.div_ceil(31));
    }
}

#[tokio::test]
async fn by_default_more_than_32_connections_are_opened() {
    let backend = Options { max_streams: Some(1), ..Options::default() }.start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let caller = gateway.caller().await;
    let _held = join_all((0..40).map(|_| caller.chat())).await;
    assert_eq!(connections_used(&backend), 40);
}

#[tokio::test]
async fn more_large_calls_at_once_than_the_stream_limit_all_finish() {
    let backend = Options { max_streams: Some(250), ..Options::default() }.start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let (caller, message) = (gateway.caller().await, framed(&vec![1; 1 << 20]));
    let calls: Vec<_> = (0..400).map(|_| caller.open(MIRROR, &[])).collect();
    gateway.carrying(400).await;
    join_all(calls.into_iter().map(async |mut call| {
        call.write(message.clone(), true);
        for expected in message.chunks(64 << 10) {
            assert!(call.read(expected.len()).await == expected);
        }
        assert!(call.answer().await.assert_code(Code::Ok).body.is_empty());
    }))
    .await;
}

#[tokio::test]
async fn thousands_of_cancellations_leave_the_shared_connection_alive() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let (holder, canceller) = (gateway.caller().await, gateway.caller().await);
    let mut chat = holder.chat().await;
    for _ in 0..10 {
        let calls: Vec<_> = (0..500).map(|_| canceller.start(ECHO, &stalling(), &[])).collect();
        gateway.carrying(501).await;
        drop(calls);
        gateway.carrying(1).await;
        chat.assert_alive().await;
    }
    backend.wait_for_calls(|calls| calls[1..].iter().all(|call| call.cancelled)).await;
    chat.assert_alive().await;
}

#[tokio::test]
async fn a_caller_that_leaves_while_the_back_end_stalls_harms_nobody() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let backend = runtime.spawn(Backend::start()).await.unwrap();
    let gateway = Gateway::before(&[backend.address()], "").await;
    let (stayer, leaver) = (gateway.caller().await, gateway.caller().await);
    let mut chat = stayer.chat().await;

    let ((resume, resumed), (stall, stalled)) = (mpsc::channel::<()>(), tokio::sync::oneshot::channel());
    runtime.spawn(async move { stall.send(()).map(|()| resumed.recv()) });
    stalled.await.unwrap();
    let calls: Vec<_> = (0..256).map(|_| leaver.start(ECHO, &text("a"), &[])).collect();
    gateway.carrying(257).await;
    drop((leaver, calls));
    gateway.carrying(1).await;
    let waiting = stayer.start(ECHO, &text("a"), &[]);
    gateway.carrying(2).await;
    drop(resume);

    waiting.answer().await.reply();
    chat.assert_alive().await;
    assert_eq!(connections_used(&backend), 1);
    runtime.shutdown_background();
}

#[tokio::test]
async fn calls_leave_connections_that_have_gone_dark_long_before_a_keepalive_ping_is_due() {
    let backend = Options { health: false, ..Options::default() }.start().await;
    let relay = Relay::start("127.0.0.1:0", backend.address()).await;
    let gateway = Gateway::before(&[relay.address()], "keepalive_timeout = '2s'").await;
    let caller = gateway.caller().await;
    caller.call(ECHO, &text("before"), &[]).await.assert_code(Code::Ok);
    relay.break_connections(true);
    let hasty = [("grpc-timeout", "500m")];
    caller.call(ECHO, &text("lost"), &hasty).await.assert_code(Code::DeadlineExceeded);
    eventually("an answer", async || {
        let status = caller.call(ECHO, &text("after"), &hasty).await.status();
        (status.code() == Code::Ok).then_some(()).ok_or(status)
    })
    .await;
}
