//! gRPC-Web, binary and text.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::stream;
use http_body_util::BodyExt;
use prost::Message;
use tidegate_test_backend::{EchoRequest, Script};

use crate::client::{ECHO, Gateway, MIRROR, Reply, envelope, envelopes, gzip, next_chunk};

const BINARY: &str = "application/grpc-web+proto";
const TEXT: &str = "application/grpc-web-text";

fn scripted(script: Script) -> Vec<u8> {
    envelope(0, EchoRequest { script: Some(script), ..EchoRequest::default() }.encode_to_vec())
}

fn from_text(reply: &Reply) -> Vec<u8> {
    assert_eq!(reply.header("content-type"), "application/grpc-web-text+proto");
    reply.body.chunks(4).flat_map(|group| BASE64_STANDARD.decode(group).unwrap()).collect()
}

#[tokio::test]
async fn an_immediate_error_is_in_the_headers_and_a_later_one_in_a_whole_frame() {
    let gateway = Gateway::start().await;
    let trailers = [("x-tail".to_owned(), "t".to_owned())].into();
    let failing = Script { code: 5, message: "é\n".to_owned(), trailers, ..Script::default() };
    for http2 in [false, true] {
        let call = |script| gateway.post(&format!("{ECHO}/Expand"), BINARY, scripted(script)).http2(http2).send();
        let early = call(failing.clone()).await;
        assert_eq!((early.status, early.header("content-type"), early.text()), (200, BINARY, ""));
        assert_eq!(["grpc-status", "grpc-message", "x-tail"].map(|name| early.header(name)), ["5", "%C3%A9%0A", "t"]);

        let late = call(Script { replies: 1, ..failing.clone() }).await;
        let [(0, _), (0x80, trailers)] = &envelopes(&late.body)[..] else { panic!("{late:?}") };
        let mut lines: Vec<_> = str::from_utf8(trailers).unwrap().split_inclusive("\r\n").collect();
        lines.sort();
        assert_eq!(lines, ["grpc-message: %C3%A9%0A\r\n", "grpc-status: 5\r\n", "x-tail: t\r\n"]);
    }
}

#[tokio::test]
async fn text_may_be_cut_anywhere_and_padded_midway() {
    let gateway = Gateway::start().await;
    let request = envelope(0, b"\x0a\x05hello");
    let text = BASE64_STANDARD.encode(&request[..4]) + &BASE64_STANDARD.encode(&request[4..]);
    let expected = [request.clone(), envelope(0x80, "grpc-status: 0\r\n")].concat();
    for cut in [1, 3, 7] {
        let chunks: Vec<_> = text.as_bytes().chunks(cut).map(<[u8]>::to_vec).collect();
        let call = gateway.post(&format!("{ECHO}/Echo"), TEXT, "").chunks(stream::iter(chunks));
        assert_eq!(from_text(&call.send().await), expected);
    }
    let asks_for_text = gateway.post(&format!("{ECHO}/Echo"), BINARY, request).header("accept", TEXT);
    assert_eq!(from_text(&asks_for_text.send().await), expected);
}

#[tokio::test]
async fn a_truncated_or_garbled_body_gets_an_error_at_once() {
    let gateway = Gateway::start().await;
    let text = BASE64_STANDARD.encode(envelope(0, b"\x0a\x05hello"));
    for (body, cause) in [(&text[..13], "middle"), (&text[..12], "middle"), ("AAA!", "base64")] {
        let reply = gateway.post(&format!("{ECHO}/Echo"), TEXT, body.to_owned()).send().await;
        assert_eq!(reply.header("grpc-status"), "3", "{reply:?}");
        assert!(reply.header("grpc-message").contains(cause), "{reply:?}");
    }
}

#[tokio::test]
async fn compressed_messages_pass_through_untouched() {
    let gateway = Gateway::start().await;
    let request = envelope(1, gzip(b"\x0a\x01a"));
    let call = gateway.post(&format!("{MIRROR}/Plain"), BINARY, request.clone());
    let reply = call.header("grpc-encoding", "gzip").send().await;
    assert!(reply.header("grpc-encoding") == "gzip" && reply.body.starts_with(&request), "{reply:?}");
}

#[tokio::test]
async fn a_back_end_that_dies_midway_gives_unavailable() {
    let gateway = Gateway::start().await;
    let script = Script { replies: 1, hang: true, ..Script::default() };
    let mut body = gateway.post(&format!("{ECHO}/Expand"), BINARY, scripted(script)).open().await.into_body();
    assert_eq!(next_chunk(&mut body).await, envelope(0, ""));
    gateway.backend.kill().await;
    let rest = body.collect().await.unwrap().to_bytes();
    assert!(matches!(&envelopes(&rest)[..], [(0x80, end)] if str::from_utf8(end).unwrap().contains("grpc-status: 14")));
}
