//! What one caller sends never closes a connection that carries the calls of others.

use crate::support::*;

async fn taking_metadata_of(limit: u32) -> Puppet {
    Puppet::with(|settings| settings.max_header_list_size(limit)).await
}

#[tokio::test]
async fn metadata_beyond_a_back_ends_limit_fails_alone_and_unsent() {
    let mut puppet = taking_metadata_of(2048).await;
    let more = format!("set_metadata = {{ x-added = '{}' }}\n[[routes]]\nretry = {{}}", "a".repeat(1000));
    let gateway = Gateway::before(&[puppet.address], &more).await;
    let caller = gateway.caller().await;
    let assert_refused = async |size| {
        let answer = caller.call(ECHO, &text("a"), &[("cookie", &"a".repeat(size))]).await;
        assert!(answer.assert_refused(Code::ResourceExhausted, "METADATA_TOO_LARGE").contains("takes 2048"));
    };
    // It is the first call on its connection.
    assert_refused(14_000).await;
    let bystander = caller.start(ECHO, &text("a"), &[("cookie", &"a".repeat(500))]);
    let waiting = puppet.next().await;
    for size in [1000, 14_000, 40_000] {
        assert_refused(size).await;
    }
    waiting.succeed();
    bystander.answer().await.reply();
    puppet.assert_no_more_calls();
}

#[tokio::test]
async fn large_metadata_goes_to_the_replica_that_takes_it() {
    let (small, mut large) = (taking_metadata_of(2048).await, Puppet::start().await);
    let gateway = Gateway::before(&[small.address, large.address], "balance = 'round_robin'").await;
    let (caller, cookie) = (gateway.caller().await, "a".repeat(14_000));
    for _ in 0..10 {
        let call = caller.start(ECHO, &text("a"), &[("cookie", &cookie)]);
        let answering = async { large.next().await.succeed() };
        tokio::join!(answering, async { call.answer().await.reply() });
    }
    let address = large.address;
    drop(large);
    gateway.sees(address, ReplicaState::Unreachable).await;
    caller.call(ECHO, &text("a"), &[("cookie", &cookie)]).await.assert_refused(Code::Unavailable, "NO_REPLICA");
}

#[tokio::test]
async fn a_connection_that_is_closed_over_malformed_metadata_carries_no_other_call() {
    let mut puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], "").await;
    let caller = gateway.caller().await;
    let bystander = caller.start(ECHO, &text("a"), &[("x-data-bin", "YQ==")]);
    let waiting = puppet.next().await;
    for entry in [("x-data-bin", "not base64"), ("x-text", &"é".repeat(3000))] {
        let call = caller.start(ECHO, &text("a"), &[entry]);
        let exchange = puppet.next().await;
        assert!(!exchange.shares_connection_with(&waiting));
        exchange.crash().await;
        call.answer().await.assert_refused(Code::Unavailable, "CONNECTION_LOST");
    }
    waiting.succeed();
    bystander.answer().await.reply();
}

#[tokio::test]
async fn a_back_end_that_has_hung_up_over_cancellations_never_gets_so_many_on_one_connection_again() {
    const ALLOWED: usize = 200;
    let mut puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], "").await;
    let caller = gateway.caller().await;
    for is_first in [true, false] {
        let bystander = caller.start(ECHO, &text("a"), &[]);
        let (waiting, mut resets) = (puppet.next().await, 0);
        for _ in 0..=ALLOWED {
            let mut call = caller.start(ECHO, &text("a"), &[]);
            let mut exchange = puppet.next().await;
            resets += usize::from(exchange.shares_connection_with(&waiting));
            exchange.begin(&[]);
            call.headers().await;
            drop(call);
            exchange.cancelled().await;
        }
        assert_eq!(resets > ALLOWED, is_first, "{resets}");
        if is_first {
            waiting.protest().await;
            bystander.answer().await.assert_code(Code::Unavailable);
        } else {
            waiting.succeed();
            bystander.answer().await.reply();
        }
    }
}

#[tokio::test]
async fn new_calls_avoid_a_stream_of_small_messages_once_the_back_end_has_hung_up_over_one() {
    let mut puppet = Puppet::with(|settings| settings.data_frame_budget(25_600)).await;
    let gateway = Gateway::before(&[puppet.address], "").await;
    let caller = gateway.caller().await;

    let mut chatty = caller.open(COLLECT, &[]);
    let _unread = puppet.next().await;
    // The round trip keeps the gateway from merging the messages.
    within_patience("the back end to hang up", async {
        while gateway.status().await.backends[0].calls == 1 {
            chatty.send(&text("a"));
        }
    })
    .await;

    let mut chatty = caller.open(COLLECT, &[]);
    let unread = puppet.next().await;
    for _ in 0..90 {
        chatty.send(&text("a"));
        gateway.status().await;
    }
    let _other = caller.start(ECHO, &text("a"), &[]);
    assert!(!puppet.next().await.shares_connection_with(&unread));
}
