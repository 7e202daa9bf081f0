//! When a call is sent again, as docs/retries.md states it.

use futures_util::future::join_all;
use h2::Reason;
use tidegate_rpc::deadline::parse_timeout;
use tokio::time::sleep;

use crate::support::*;

const UNAVAILABLE: (&str, &str) = ("grpc-status", "14");

fn failing(name: &str, code: Code, fail_times: u32) -> EchoRequest {
    EchoRequest { script: Some(Script { code: code as i32, fail_times, ..Script::default() }), ..text(name) }
}

fn attempts(backend: &Backend, name: &str) -> usize {
    backend.calls().iter().filter(|call| call.texts == [name]).count()
}

#[tokio::test]
async fn with_no_configuration_only_idempotent_methods_are_retried_and_only_on_unavailable() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let caller = gateway.caller().await;
    let cases = [
        ("idempotent", PUT, Code::Unavailable, 2, Code::Ok, 3),
        ("no side effects", GET, Code::Unavailable, 1, Code::Ok, 2),
        ("hopeless", PUT, Code::Unavailable, 9, Code::Unavailable, 3),
        ("another code", PUT, Code::Internal, 1, Code::Internal, 1),
        ("unsafe", ECHO, Code::Unavailable, 1, Code::Unavailable, 1),
    ];
    for (name, path, code, times, outcome, expected) in cases {
        caller.call(path, &failing(name, code, times), &[]).await.assert_code(outcome);
        assert_eq!(attempts(&backend, name), expected, "{name}");
    }
    let calls = backend.calls();
    let counts: Vec<_> = calls.iter().map(|call| call.metadata.get("grpc-previous-rpc-attempts").cloned()).collect();
    assert_eq!(counts[..3], [None, Some("1".into()), Some("2".into())]);
}

#[tokio::test]
async fn a_route_overrules_the_schema() {
    let backend = Backend::start().await;
    let routes = "[[routes]]\nmethod = 'Put'\nidempotent = false\n\
                  [[routes]]\nretry = { max_attempts = 99, codes = ['aborted'], max_backoff = '1ms' }";
    let gateway = Gateway::before(&[backend.address()], routes).await;
    let caller = gateway.caller().await;
    caller.call(PUT, &failing("never", Code::Unavailable, 1), &[]).await.assert_code(Code::Unavailable);
    caller.call(ECHO, &failing("listed", Code::Aborted, 99), &[]).await.assert_code(Code::Aborted);
    caller.call(ECHO, &failing("unlisted", Code::Unavailable, 1), &[]).await.assert_code(Code::Unavailable);
    assert_eq!(["never", "listed", "unlisted"].map(|name| attempts(&backend, name)), [1, 5, 1]);
}

#[tokio::test]
async fn a_refused_stream_is_sent_again_with_the_exact_bytes() {
    let mut puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], "").await;
    let (caller, message) = (gateway.caller().await, framed(b"a late body"));
    for early in [0, 7] {
        let mut call = caller.open(ECHO, &[]);
        call.write(message.slice(..early), false);
        puppet.next().await.reset(Reason::REFUSED_STREAM);
        let mut second = puppet.next().await;
        call.write(message.slice(early..), true);
        assert_eq!(second.read().await, message);
        assert!(!second.metadata().contains_key("grpc-previous-rpc-attempts"));
        second.succeed();
        call.answer().await.reply();
    }
    let call = caller.start(ECHO, &text("a"), &[]);
    for _ in 0..2 {
        puppet.next().await.reset(Reason::REFUSED_STREAM);
    }
    call.answer().await.assert_refused(Code::Unavailable, "BACKEND_REFUSED");
    puppet.assert_no_more_calls();
}

#[tokio::test]
async fn headers_commit_a_call_unless_its_route_opts_in_and_a_message_always_does() {
    let mut puppet = Puppet::start().await;
    let routes = "[[routes]]\nmethod = 'Put'\nretry.after_headers = true\n[[routes]]\nretry = {}";
    let gateway = Gateway::before(&[puppet.address], routes).await;
    let caller = gateway.caller().await;
    for (path, message, retried) in [(ECHO, false, false), (PUT, false, true), (PUT, true, false)] {
        let call = caller.start(path, &text("a"), &[]);
        let mut first = puppet.next().await;
        first.begin(&[("x-attempt", "first")]);
        if message {
            first.write(framed(b""));
        }
        first.end(&[UNAVAILABLE]);
        if retried {
            puppet.next().await.succeed();
        }
        let answer = call.answer().await;
        answer.assert_code(if retried { Code::Ok } else { Code::Unavailable });
        assert_eq!(answer.headers.contains_key("x-attempt"), !retried);
        puppet.assert_no_more_calls();
    }
}

#[tokio::test]
async fn a_write_whose_back_end_dies_is_not_repeated() {
    let mut puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], "").await;
    let caller = gateway.caller().await;
    let call = caller.start(ECHO, &text("pay"), &[]);
    let mut exchange = puppet.next().await;
    exchange.read().await;
    exchange.crash().await;
    assert!(call.answer().await.assert_refused(Code::Unavailable, "CONNECTION_LOST").contains("may have run"));
    puppet.assert_no_more_calls();
}

#[tokio::test]
async fn one_deadline_covers_every_attempt() {
    let mut puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], "[[routes]]\nretry = {}").await;
    let caller = gateway.caller().await;
    let call = caller.start(ECHO, &text("a"), &[("grpc-timeout", "60S")]);
    let first = puppet.next().await;
    sleep(Duration::from_millis(400)).await;
    first.end(&[UNAVAILABLE]);
    let second = puppet.next().await;
    assert!(parse_timeout(second.metadata()["grpc-timeout"].as_bytes()).unwrap() <= Duration::from_millis(59_600));
    second.succeed();
    call.answer().await.reply();
}

#[tokio::test]
async fn pushback_delays_or_stops_a_retry() {
    let mut puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], "[[routes]]\nretry = {}").await;
    let caller = gateway.caller().await;
    let call = caller.start(ECHO, &text("a"), &[("grpc-timeout", "60S")]);
    puppet.next().await.end(&[UNAVAILABLE, ("grpc-retry-pushback-ms", "300")]);
    let second = puppet.next().await;
    assert!(parse_timeout(second.metadata()["grpc-timeout"].as_bytes()).unwrap() <= Duration::from_millis(59_700));
    second.end(&[UNAVAILABLE, ("grpc-retry-pushback-ms", "-1")]);
    assert_eq!(call.answer().await.assert_code(Code::Unavailable).trailers["grpc-retry-pushback-ms"], "-1");

    let call = caller.start(ECHO, &text("a"), &[("grpc-timeout", "20S")]);
    puppet.next().await.end(&[UNAVAILABLE, ("grpc-retry-pushback-ms", "25000")]);
    call.answer().await.assert_code(Code::Unavailable);
    puppet.assert_no_more_calls();
}

#[tokio::test]
async fn a_request_that_outgrows_the_replay_buffer_is_sent_once_in_full() {
    let mut puppet = Puppet::start().await;
    let config = "[[routes]]\nretry = {}\n[limits]\nmax_replay_size_per_call = '100KiB'";
    let gateway = Gateway::before(&[puppet.address], config).await;
    let caller = gateway.caller().await;
    for (kib, attempts) in [(90, 3), (200, 1)] {
        let (mut call, message) = (caller.open(COLLECT, &[]), framed(&b"1234".repeat(kib << 8)));
        call.write(message.clone(), true);
        for _ in 0..attempts {
            let mut exchange = puppet.next().await;
            assert!(exchange.read().await == message);
            exchange.end(&[UNAVAILABLE]);
        }
        call.answer().await.assert_code(Code::Unavailable);
        puppet.assert_no_more_calls();
    }
    assert_eq!(gateway.status().await.replay_bytes, 0);
}

#[tokio::test]
async fn each_attempt_goes_to_another_replica() {
    let replicas = join_all([(); 3].map(|()| Backend::start())).await;
    let addresses: Vec<_> = replicas.iter().map(Backend::address).collect();
    let gateway = Gateway::before(&addresses, "ejection.failures = 0").await;
    let caller = gateway.caller().await;
    for name in (0..10).map(|number| number.to_string()) {
        caller.call(PUT, &failing(&name, Code::Unavailable, 0), &[]).await.assert_code(Code::Unavailable);
        assert!(replicas.iter().all(|replica| attempts(replica, &name) == 1));
    }
}

#[tokio::test]
async fn a_hedge_races_a_slow_attempt_and_the_loser_is_cancelled() {
    let mut puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], "[[routes]]\nhedge = { max_attempts = 3, delay = '20ms' }").await;
    let caller = gateway.caller().await;

    let call = caller.start(ECHO, &text("a"), &[]);
    let (mut first, mut second, third) = (puppet.next().await, puppet.next().await, puppet.next().await);
    assert_eq!(first.read().await, second.read().await);
    assert_eq!(third.metadata()["grpc-previous-rpc-attempts"], "2");
    third.end(&[UNAVAILABLE]);
    second.succeed();
    call.answer().await.reply();
    first.cancelled().await;

    let call = caller.start(ECHO, &text("a"), &[]);
    let (first, second, third) = (puppet.next().await, puppet.next().await, puppet.next().await);
    first.end(&[("grpc-status", "5")]);
    call.answer().await.assert_code(Code::NotFound);
    tokio::join!(second.cancelled(), third.cancelled());
    puppet.assert_no_more_calls();
}

#[tokio::test]
async fn a_hedge_that_waits_for_a_connection_obeys_a_pushback_that_stops() {
    let mut puppet = Puppet::with(|settings| settings.max_concurrent_streams(1)).await;
    let more = "max_connections = 1\nqueue_timeout = '1h'\n[[routes]]\nhedge = { max_attempts = 3, delay = '0s' }";
    let gateway = Gateway::before(&[puppet.address], more).await;
    let caller = gateway.caller().await;
    let call = caller.start(ECHO, &text("a"), &[("grpc-timeout", "5S")]);
    let first = puppet.next().await;
    gateway.until("the hedge", |status| status.backends[0].replicas[0].calls == 2).await;
    first.end(&[UNAVAILABLE, ("grpc-retry-pushback-ms", "-1")]);
    call.answer().await.assert_code(Code::Unavailable);
    puppet.assert_no_more_calls();
}

#[tokio::test]
async fn a_call_that_may_have_run_is_never_said_to_be_refused() {
    let mut puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], "[[routes]]\nmethod = 'Put'\nretry = {}").await;
    let caller = gateway.caller().await;

    let mut call = caller.start(ECHO, &text("a"), &[]);
    let mut exchange = puppet.next().await;
    exchange.begin(&[]);
    call.headers().await;
    exchange.reset(Reason::REFUSED_STREAM);
    call.answer().await.assert_refused(Code::Unavailable, "STREAM_RESET");

    let call = caller.start(PUT, &text("a"), &[]);
    puppet.next().await.end(&[UNAVAILABLE, ("grpc-message", "half done")]);
    for _ in 0..3 {
        puppet.next().await.reset(Reason::REFUSED_STREAM);
    }
    assert_eq!(call.answer().await.assert_code(Code::Unavailable).status().message(), "half done");
}

#[tokio::test]
async fn the_budget_holds_an_outage_to_a_few_more_attempts_over_all_threads() {
    let backend = Backend::start().await;
    let gateway = Gateway::start(&backend_table("echo", &[backend.address()])).await;
    let callers = join_all([(); 4].map(|()| gateway.caller())).await;
    backend.fail_next(usize::MAX, Code::Unavailable);
    let calls = (0..1000).map(|number| callers[number % 4].start(PUT, &text("a"), &[]).answer());
    for answer in join_all(calls).await {
        answer.assert_code(Code::Unavailable);
    }
    let attempts = backend.calls().len();
    assert!((1150..=1400).contains(&attempts), "{attempts}");
}

#[tokio::test]
async fn a_replica_that_crashes_with_32_idempotent_calls_goes_unseen() {
    let (doomed, survivor) = (Backend::named("doomed").await, Backend::named("survivor").await);
    doomed.set_delay(Duration::from_secs(3600));
    let gateway = Gateway::before(&[doomed.address(), survivor.address()], "balance = 'round_robin'").await;
    let caller = gateway.caller().await;
    let calls: Vec<_> = (0..64).map(|_| caller.start(PUT, &text("a"), &[]).answer()).collect();
    doomed.wait_for_calls(|calls| calls.len() == 32).await;
    doomed.kill().await;
    assert!(join_all(calls).await.iter().all(|answer| answer.reply().backend == "survivor"));
}
