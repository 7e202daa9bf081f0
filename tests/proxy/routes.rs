//! Which back end gets a call, and what is changed on the way.

use tidegate_test_backend::{ECHO_SERVICE, Reflection};

use crate::support::*;

/// Back ends `a` and `b`, each with more keys, and then `routes`.
async fn two_backends(more: [&str; 2], routes: &str) -> ([Backend; 2], Gateway, Caller) {
    let [a, b] = [Backend::named("a").await, Backend::named("b").await];
    let tables = [backend_table("a", &[a.address()]) + more[0], backend_table("b", &[b.address()]) + more[1]];
    let gateway = Gateway::start(&format!("{}\n{routes}", tables.join("\n"))).await;
    let caller = gateway.caller().await;
    ([a, b], gateway, caller)
}

#[tokio::test]
async fn the_first_route_that_matches_applies() {
    let routes = "[[routes]]\nmetadata = { x-tenant = 'beta-*', x-on = 'yes' }\nbackend = 'b'\n\
                  [[routes]]\nauthority = '*.b.test'\nbackend = 'b'\n\
                  [[routes]]\nservice = 'test.echo.*'\nmethod = '?et'\nbackend = 'b'\n\
                  [[routes]]\nservice = 'test.echo.v1.EchoService'\nbackend = 'a'\n\
                  [[routes]]\nbackend = 'b'";
    let ([_a, b], _gateway, mut caller) = two_backends(["", ""], routes).await;
    assert_eq!(caller.served_by(&[]).await, "a");
    assert_eq!(caller.served_by(&[("x-tenant", "beta-1")]).await, "a");
    assert_eq!(caller.served_by(&[("x-tenant", "alpha"), ("x-tenant", "beta-1"), ("x-on", "yes")]).await, "b");
    assert_eq!(caller.call(GET, &text("a"), &[]).await.reply().backend, "b");
    assert_eq!(caller.call(PUT, &text("a"), &[]).await.reply().backend, "a");
    caller.call(MIRROR, &text("a"), &[]).await.assert_code(Code::Ok);
    assert_eq!(b.calls().last().unwrap().path, MIRROR);
    for (authority, expected) in [("API.b.test:8080", "b"), ("b.test", "a")] {
        caller.authority = authority.into();
        assert_eq!(caller.served_by(&[]).await, expected, "{authority}");
    }
}

#[tokio::test]
async fn a_split_follows_its_weights() {
    let routes = "[[routes]]\nmethod = 'Put'\nsplit = { a = 0, b = 1 }\n[[routes]]\nsplit = { a = 4, b = 1 }";
    let ([a, _b], _gateway, caller) = two_backends(["", ""], routes).await;
    for _ in 0..500 {
        caller.served_by(&[]).await;
    }
    // Over five standard deviations either way.
    assert!((350..=450).contains(&a.calls().len()), "{}", a.calls().len());
    for _ in 0..20 {
        assert_eq!(caller.call(PUT, &text("a"), &[]).await.reply().backend, "b");
    }
}

#[tokio::test]
async fn a_mirror_gets_copies_and_never_affects_the_call() {
    let routes = "[[routes]]\nmethod = 'Put'\nbackend = 'a'\nmirror = { backend = 'b', percent = 0 }\n\
                  [[routes]]\nbackend = 'a'\nmirror.backend = 'b'";
    let ([a, b], _gateway, caller) = two_backends(["", ""], routes).await;
    caller.call(PUT, &text("not copied"), &[("tidegate-mirror", "true")]).await.reply();
    let mut collect = caller.open(COLLECT, &[("x-kept", "1")]);
    ["x", "y"].into_iter().for_each(|part| collect.send(&text(part)));
    collect.half_close();
    assert_eq!(collect.answer().await.reply().backend, "a");
    let copies = b.wait_for_calls(|calls| calls.iter().any(|call| call.finished)).await;
    assert_eq!((copies.len(), &copies[0].texts), (1, &vec!["x".to_owned(), "y".to_owned()]));
    assert_eq!([&copies[0].metadata["tidegate-mirror"], &copies[0].metadata["x-kept"]], ["true", "1"]);
    assert!(a.calls().iter().all(|call| !call.metadata.contains_key("tidegate-mirror")));

    let chat = caller.chat().await;
    b.wait_for_calls(|calls| calls.len() == 2).await;
    drop(chat);
    assert!(!b.wait_for_calls(|calls| calls[1].cancelled).await[1].half_closed);

    b.set_delay(Duration::from_secs(3600));
    assert_eq!(caller.served_by(&[]).await, "a");
    b.kill().await;
    assert_eq!(caller.served_by(&[]).await, "a");
}

#[tokio::test]
async fn metadata_is_set_and_removed_both_ways() {
    let mut puppet = Puppet::start().await;
    let more = "authority = 'inner.test'\nset_metadata.x-key = 'secret'\n\
                [[routes]]\nset_metadata.X-Set = 'new'\nremove_metadata = ['x-drop']\n\
                set_response_metadata.x-via = 'gateway'\nremove_response_metadata = ['x-debug']";
    let gateway = Gateway::before(&[puppet.address], more).await;
    let caller = gateway.caller().await;
    let sent = [("x-set", "1"), ("x-set", "2"), ("x-drop", "1"), ("x-key", "mine"), ("tidegate-caller", "admin")];
    let call = caller.start(ECHO, &text("a"), &sent);
    let mut exchange = puppet.next().await;
    let seen = ["x-set", "x-drop", "x-key", "tidegate-caller"].map(|name| values(exchange.metadata(), name).join(","));
    assert_eq!(seen, ["new", "", "secret", ""]);
    assert_eq!(exchange.request.uri().host(), Some("inner.test"));
    exchange.begin(&[("x-debug", "1"), ("x-via", "back end")]);
    exchange.end(&[("grpc-status", "0"), ("x-debug", "1")]);
    let answer = call.answer().await;
    assert_eq!(values(&answer.headers, "x-via"), ["gateway"]);
    assert!(!answer.headers.contains_key("x-debug") && !answer.trailers.contains_key("x-debug"));
}

#[tokio::test]
async fn metadata_is_removed_from_a_failure_that_was_held_for_a_retry() {
    let mut puppet = Puppet::start().await;
    let route = "[[routes]]\nretry.after_headers = true\nremove_response_metadata = ['x-debug']";
    let gateway = Gateway::before(&[puppet.address], route).await;
    let caller = gateway.caller().await;
    let call = caller.start(ECHO, &text("a"), &[]);
    let mut exchange = puppet.next().await;
    exchange.begin(&[]);
    exchange.end(&[("grpc-status", "5"), ("x-debug", "1"), ("x-why", "gone")]);
    let answer = call.answer().await;
    answer.assert_code(Code::NotFound);
    assert!(answer.trailers.contains_key("x-why") && !answer.trailers.contains_key("x-debug"));
}

#[tokio::test]
async fn callers_get_the_highest_version_in_common() {
    let (backends, gateway, caller) = two_backends(["versions = 1", "versions = '2-3'"], "").await;
    let cases =
        [(None, 0, "1"), (Some("1"), 0, "1"), (Some("2"), 1, "2"), (Some("1-2"), 1, "2"), (Some("1-9"), 1, "3")];
    for (offered, backend, chosen) in cases {
        let metadata = Vec::from_iter(offered.map(|offered| ("tidegate-version", offered)));
        let answer = caller.call(ECHO, &text("a"), &metadata).await;
        assert_eq!(answer.reply().backend, ["a", "b"][backend], "{offered:?}");
        assert_eq!(answer.headers["tidegate-version"], chosen);
        assert_eq!(backends[backend].calls().last().unwrap().metadata["tidegate-version"], chosen);
    }
    let apart = caller.call(ECHO, &text("a"), &[("tidegate-version", "4-5")]).await;
    let message = apart.assert_refused(Code::FailedPrecondition, "VERSION_MISMATCH");
    assert!(message.contains("4-5") && message.contains("1 and 2-3"), "{message}");
    let malformed = caller.call(ECHO, &text("a"), &[("tidegate-version", "two")]).await;
    malformed.assert_refused(Code::InvalidArgument, "VERSION_MALFORMED");
    assert_eq!(gateway.status().await.problems, [""; 0]);
}

#[tokio::test]
async fn two_back_ends_that_claim_one_service_are_reported() {
    let (_backends, gateway, caller) = two_backends(["", ""], "").await;
    let report = format!("back ends a and b both claim {ECHO_SERVICE}");
    assert!(gateway.status().await.problems.iter().any(|problem| problem.contains(&report)));
    gateway.process.logged(&report).await;
    assert_eq!(caller.served_by(&[]).await, "a");
    caller.call("/no.Such/Method", &text("a"), &[]).await.assert_refused(Code::Unimplemented, "SERVICE_UNKNOWN");
}

#[tokio::test]
async fn a_back_end_may_start_late_and_its_last_good_schema_is_kept() {
    let site = Gateway::site();
    let listen = site.address().parse().unwrap();
    let gateway = Gateway::at(site, 1, &backend_table("echo", &[listen])).await;
    let caller = gateway.caller().await;
    caller.call(ECHO, &text("a"), &[]).await.assert_refused(Code::Unavailable, "BACKEND_UNDISCOVERED");

    let backend = Options { listen, ..Options::default() }.start().await;
    gateway.until("the schema", |status| !status.backends[0].services.is_empty()).await;
    caller.served_by(&[]).await;

    backend.drain().await;
    let backend = Options { listen, reflection: Reflection::None, ..Options::default() }.start().await;
    gateway.until("the report", |status| status.problems.iter().any(|problem| problem.contains("last good"))).await;
    backend.fail_next(1, Code::Unavailable);
    caller.call(PUT, &text("still known to be idempotent"), &[]).await.reply();
}

#[tokio::test]
async fn a_changed_schema_is_picked_up_while_running() {
    let (mut puppet, site) = (Puppet::start().await, Gateway::site());
    let file = site.path("api.proto");
    let api = |service| {
        format!("syntax = 'proto3'; package p; message M {{}} service {service} {{ rpc Do(M) returns (M); }}")
    };
    std::fs::write(&file, api("Old")).unwrap();
    let schema = "schema = { proto_files = ['api.proto'], interval = '50ms' }";
    let gateway = Gateway::at(site, 1, &(backend_table("api", &[puppet.address]) + schema)).await;
    let caller = gateway.caller().await;
    caller.call("/p.New/Do", &text(""), &[]).await.assert_refused(Code::Unimplemented, "SERVICE_UNKNOWN");
    std::fs::write(&file, api("New")).unwrap();
    gateway.until("the new service", |status| status.backends[0].services == ["p.New"]).await;
    let call = caller.start("/p.New/Do", &text(""), &[]);
    puppet.next().await.succeed();
    call.answer().await.reply();
}
