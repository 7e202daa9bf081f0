//! What passes through arrives as it was sent, and what breaks is never shown as a success.

use std::io::Write;

use futures_util::future::join_all;
use h2::Reason;
use prost::Message;

use crate::support::*;

async fn puppet_show(more: &str) -> (Puppet, Gateway, Caller) {
    let puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], more).await;
    let caller = gateway.caller().await;
    (puppet, gateway, caller)
}

#[tokio::test]
async fn all_four_call_shapes_pass_with_their_metadata() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let caller = gateway.caller().await;

    let (headers, trailers) = ([("x-head".into(), "h".into())].into(), [("x-tail".into(), "t".into())].into());
    let script = Script { headers, trailers, echo_metadata: true, ..Script::default() };
    let unary = caller.call(ECHO, &scripted(script), &[("x-asked", "a")]).await;
    assert_eq!(unary.reply().metadata["x-asked"], "a");
    assert_eq!([values(&unary.headers, "x-head"), values(&unary.trailers, "x-tail")], [["h"], ["t"]]);
    assert!(!unary.reply().metadata.contains_key("grpc-timeout"));

    let expanded = caller.call(EXPAND, &scripted(Script { replies: 3, ..Script::default() }), &[]).await;
    assert_eq!(expanded.replies().iter().map(|reply| reply.index).collect::<Vec<_>>(), [0, 1, 2]);

    let mut collect = caller.open(COLLECT, &[]);
    ["a", "b", "c"].into_iter().for_each(|part| collect.send(&text(part)));
    collect.half_close();
    assert_eq!(collect.answer().await.reply().text, "abc");

    let mut chat = caller.chat().await;
    chat.assert_alive().await;
    chat.half_close();
    assert_eq!(chat.answer().await.replies(), []);
}

#[tokio::test]
async fn an_immediate_error_stays_one_headers_frame() {
    let (mut puppet, _gateway, caller) = puppet_show("").await;
    let call = caller.start(ECHO, &text("a"), &[]);
    let sent = [("grpc-status", "5"), ("grpc-message", "no %C3%A9 %zz"), ("x-why", "gone")];
    puppet.next().await.end(&[&sent[..], &[("tidegate-error", "NOT_MINE")]].concat());
    let answer = call.answer().await;
    assert!(answer.trailers_only && answer.http == 200);
    sent.iter().for_each(|(name, value)| assert_eq!(values(&answer.headers, name), [*value]));
    assert!(!answer.headers.contains_key("tidegate-error"));
}

#[tokio::test]
async fn a_rejected_upload_gets_the_back_ends_status_every_time() {
    let (mut puppet, _gateway, caller) = puppet_show("").await;
    let chunk = framed(&[7; 20_000]);
    for round in 0..1000 {
        let mut call = caller.open(COLLECT, &[]);
        (0..4).for_each(|_| call.write(chunk.clone(), false));
        let mut exchange = puppet.next().await;
        if round % 2 == 1 {
            exchange.begin(&[]);
        }
        exchange.end(&[("grpc-status", "7"), ("grpc-message", "not yours")]);
        assert_eq!(call.answer().await.assert_code(Code::PermissionDenied).status().message(), "not yours");
    }
}

#[tokio::test]
async fn a_reply_that_breaks_off_is_never_ok() {
    let (mut puppet, _gateway, caller) = puppet_show("").await;
    let whole = framed(b"0123456789");
    for sent in [whole.slice(..8), whole] {
        for crash in [false, true] {
            let mut call = caller.start(ECHO, &text("a"), &[]);
            let mut exchange = puppet.next().await;
            exchange.begin(&[]);
            exchange.write(sent.clone());
            assert_eq!(call.read(sent.len()).await, sent);
            if crash {
                exchange.crash().await;
                call.answer().await.assert_refused(Code::Unavailable, "CONNECTION_LOST");
            } else {
                exchange.reset(Reason::NO_ERROR);
                call.answer().await.assert_refused(Code::Internal, "STREAM_RESET");
            }
        }
    }
}

#[tokio::test]
async fn an_answer_with_no_status_gets_the_code_that_grpc_gives_it() {
    let (mut puppet, _gateway, caller) = puppet_show("").await;
    let by_http = [(400, 13), (401, 16), (403, 7), (404, 12), (429, 14), (503, 14), (500, 2), (200, 2)];
    for (http, code) in by_http {
        let call = caller.start(ECHO, &text("a"), &[]);
        puppet.next().await.answer_http(http);
        assert!(call.answer().await.assert_refused(code.into(), "BACKEND_NOT_GRPC").contains(&http.to_string()));
    }
    let by_reset =
        [(Reason::CANCEL, 1), (Reason::ENHANCE_YOUR_CALM, 8), (Reason::INADEQUATE_SECURITY, 7), (1.into(), 13)];
    for (reason, code) in by_reset {
        let call = caller.start(ECHO, &text("a"), &[]);
        puppet.next().await.reset(reason);
        call.answer().await.assert_refused(code.into(), "STREAM_RESET");
    }
    let call = caller.start(ECHO, &text("a"), &[]);
    let mut exchange = puppet.next().await;
    exchange.begin(&[]);
    exchange.end(&[("x-not", "a status")]);
    call.answer().await.assert_refused(Code::Unknown, "REPLY_MALFORMED");
}

#[tokio::test]
async fn ten_thousand_fast_calls_on_a_retry_route_each_get_a_message_and_a_status() {
    let backend = Options { record: false, ..Options::default() }.start().await;
    let gateway = Gateway::before(&[backend.address()], "[[routes]]\nretry = {}").await;
    let caller = &gateway.caller().await;
    join_all((0..20).map(async |lane| {
        for number in 0..500 {
            let request = text(if number % 2 == 0 { "" } else { "a" });
            if lane % 2 == 0 {
                assert_eq!(caller.call(ECHO, &request, &[]).await.reply().text, request.text);
                continue;
            }
            let web = caller.call(ECHO, &request, &[("content-type", "application/grpc-web+proto")]).await;
            let trailers = web.body.strip_prefix(&framed(&request.encode_to_vec())[..]).expect("the message");
            assert_eq!(trailers[0], 0x80);
            assert!(String::from_utf8_lossy(&trailers[5..]).replace(' ', "").contains("grpc-status:0\r\n"));
        }
    }))
    .await;
}

#[tokio::test]
async fn metadata_passes_up_to_its_limit_and_beyond_it_fails_only_its_own_call() {
    let (mut puppet, _gateway, caller) = puppet_show("").await;
    let bystander = caller.start(ECHO, &text("a"), &[]);
    let waiting = puppet.next().await;
    for kib in [7, 20, 100] {
        let large = "A".repeat(kib << 10);
        for after_headers in [false, true] {
            let call = caller.start(ECHO, &text("a"), &[]);
            let mut exchange = puppet.next().await;
            if after_headers {
                exchange.begin(&[]);
            }
            exchange.end(&[("grpc-status", "3"), ("grpc-status-details-bin", &large)]);
            let answer = call.answer().await;
            if kib < 64 {
                assert_eq!(answer.assert_code(Code::InvalidArgument).trailers["grpc-status-details-bin"], large);
            } else {
                assert!(answer.assert_refused(Code::ResourceExhausted, "METADATA_TOO_LARGE").contains("65536"));
            }
        }
        let call = caller.start(ECHO, &text("a"), &[("x-large", &large)]);
        if kib < 64 {
            let exchange = puppet.next().await;
            assert_eq!(exchange.metadata()["x-large"], large);
            exchange.succeed();
            call.answer().await.reply();
        } else {
            call.answer().await.assert_refused(Code::ResourceExhausted, "METADATA_TOO_LARGE");
        }
    }
    waiting.succeed();
    bystander.answer().await.reply();
    puppet.assert_no_more_calls();
}

#[tokio::test]
async fn binary_metadata_of_any_form_passes_unchanged_both_ways() {
    let (mut puppet, _gateway, caller) = puppet_show("").await;
    let forms = ["YQ==", "YQ", "", "YQ,Yg==", "!not base64!", "é"];
    let metadata = forms.map(|form| ("x-data-bin", form));
    let call = caller.start(ECHO, &text("a"), &metadata);
    let mut exchange = puppet.next().await;
    assert_eq!(values(exchange.metadata(), "x-data-bin"), forms);
    exchange.begin(&metadata);
    exchange.end(&[&metadata[..], &[("grpc-status", "9"), ("grpc-status-details-bin", "!")]].concat());
    let answer = call.answer().await;
    assert_eq!([values(&answer.headers, "x-data-bin"), values(&answer.trailers, "x-data-bin")], [forms; 2]);
    assert_eq!(answer.assert_code(Code::FailedPrecondition).trailers["grpc-status-details-bin"], "!");
}

#[tokio::test]
async fn compressed_messages_pass_untouched_and_each_direction_has_its_own_encoding() {
    fn compressed(payload: std::io::Result<Vec<u8>>) -> Vec<u8> {
        [&[1], &framed(&payload.unwrap())[1..], &framed(b"this one is plain")[..]].concat()
    }
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut deflate = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&[1; 100_000]).and(deflate.write_all(&[2; 100_000])).unwrap();
    let (request, reply) = (compressed(gzip.finish()), compressed(deflate.finish()));

    let (mut puppet, _gateway, caller) = puppet_show("").await;
    let offer = [("grpc-encoding", "gzip"), ("grpc-accept-encoding", "deflate,zstd")];
    let mut call = caller.open(CHAT, &[&offer[..], &[("content-type", "application/grpc+custom")]].concat());
    call.write(request.clone().into(), true);
    let mut exchange = puppet.next().await;
    offer.iter().for_each(|(name, value)| assert_eq!(exchange.metadata()[*name], *value));
    assert_eq!(exchange.metadata()["content-type"], "application/grpc+custom");
    assert_eq!(exchange.read().await, request);
    exchange.begin(&[("grpc-encoding", "deflate"), ("grpc-accept-encoding", "gzip")]);
    exchange.write(reply.clone().into());
    exchange.end(&[("grpc-status", "0")]);
    let answer = call.answer().await;
    assert_eq!(answer.assert_code(Code::Ok).body, reply);
    assert_eq!([&answer.headers["grpc-encoding"], &answer.headers["grpc-accept-encoding"]], ["deflate", "gzip"]);
}

#[tokio::test]
async fn a_deadline_holds_before_and_after_headers_and_cancels_upstream() {
    let (mut puppet, _gateway, caller) = puppet_show("[[routes]]\nmethod = 'Put'\ntimeout = '2s'").await;
    let second = [("grpc-timeout", "2S")];
    let calls = [(ECHO, &second[..], false), (ECHO, &second[..], true), (PUT, &[("grpc-timeout", "1H")][..], true)];
    let mut running = Vec::new();
    for (path, metadata, headers) in calls {
        let call = caller.start(path, &text("a"), metadata);
        let mut exchange = puppet.next().await;
        if headers {
            exchange.begin(&[]);
        }
        running.push((path, call, exchange, headers));
    }
    for (path, call, exchange, headers) in running {
        let answer = call.answer().await;
        let message = answer.assert_refused(Code::DeadlineExceeded, "DEADLINE_EXCEEDED");
        assert!(message.contains(path) && message.contains(&puppet.address.to_string()), "{message}");
        assert_eq!(message.contains("its route's `timeout`"), path == PUT, "{message}");
        assert_eq!(answer.trailers_only, !headers);
        exchange.cancelled().await;
    }
    let brief = caller.call(ECHO, &text("a"), &[("grpc-timeout", "100m")]).await;
    brief.assert_refused(Code::DeadlineExceeded, "DEADLINE_EXCEEDED");
    let malformed = caller.call(ECHO, &text("a"), &[("grpc-timeout", "soon")]).await;
    malformed.assert_refused(Code::InvalidArgument, "TIMEOUT_MALFORMED");
}

#[tokio::test]
async fn a_cancellation_is_never_taken_for_a_half_close() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let caller = gateway.caller().await;
    // The first has had no response headers when it is cancelled, and the second has.
    for (place, path) in [COLLECT, CHAT].into_iter().enumerate() {
        let mut call = caller.open(path, &[]);
        (0..3).for_each(|_| call.send(&text("a")));
        backend.wait_for_calls(|calls| calls.get(place).is_some_and(|call| call.texts.len() == 3)).await;
        drop(call);
        let calls = backend.wait_for_calls(|calls| calls[place].cancelled).await;
        assert!(!calls[place].half_closed && !calls[place].finished);
    }
    let chat = caller.call(CHAT, &scripted(Script { replies: 5, interval_ms: 5, ..Script::default() }), &[]).await;
    assert_eq!(chat.replies().len(), 6);
    assert!(backend.calls()[2].half_closed);
}

#[tokio::test]
async fn a_message_has_no_size_limit() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "[[routes]]\nretry = {}").await;
    let (caller, message) = (gateway.caller().await, framed(&b"0123456".repeat(6 << 20)));
    let mut call = caller.open(MIRROR, &[]);
    call.write(message.clone(), true);
    assert!(call.answer().await.assert_code(Code::Ok).body == message);
}
