//! HTTP/2 frames that no client should send.

use tidegate_rpc::tls;
use tidegate_test_harness::within_patience;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Scene;
use crate::caller::{Caller, HTTP2_GREETING};

pub(crate) const HEADERS: u8 = 1;
pub(crate) const RESET: u8 = 3;
const PUSH_PROMISE: u8 = 5;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const ACK: u8 = 1;
pub(crate) const END_STREAM: u8 = 1;
pub(crate) const END_HEADERS: u8 = 4;
const PROTOCOL_ERROR: [u8; 4] = [0, 0, 0, 1];

pub(crate) fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
}

async fn answer_to(address: &str, frames: &[u8], awaited: u8) -> Vec<u8> {
    first_frame(&Caller::at(address), frames, |header| header[3] == awaited).await.1
}

/// Sends `frames` on a new connection, and returns the kind and payload of the first frame whose header `is_awaited`.
pub(crate) async fn first_frame(caller: &Caller, frames: &[u8], is_awaited: impl Fn([u8; 9]) -> bool) -> (u8, Vec<u8>) {
    let mut stream = caller.connect(tls::Protocol::Http2).await.expect("a connection");
    stream.write_all(&[HTTP2_GREETING, frames].concat()).await.expect("a connection");
    loop {
        let mut header = [0; 9];
        within_patience("a frame", stream.read_exact(&mut header)).await.expect("a frame");
        let mut payload = vec![0; header[2].into()];
        stream.read_exact(&mut payload).await.expect("its payload");
        if is_awaited(header) {
            return (header[3], payload);
        }
    }
}

#[tokio::test]
async fn a_push_promise_ends_its_connection_before_it_is_complete() {
    let scene = Scene::new().await;
    let gateway = scene.gateway("").await;
    let [complete, continued] = [END_HEADERS, 0].map(|flags| frame(PUSH_PROMISE, flags, 1, &[0, 0, 0, 2, 0x82]));
    for promise in [&complete[..], &continued[..], &complete[..10]] {
        assert_eq!(answer_to(&gateway.address, promise, GOAWAY).await[4..8], PROTOCOL_ERROR, "{promise:?}");
    }
}

#[tokio::test]
async fn answers_to_pings_that_were_never_sent_do_not_fill_the_log() {
    let scene = Scene::new().await;
    let gateway = scene.gateway("").await;
    let journal = scene.site.serve("journal", &scene.site.address(), &["--data-dir", "journal"]).await;
    let frames = [frame(PING, ACK, 0, b"unwanted").repeat(1000), frame(PING, 0, 0, b"the last")].concat();
    for role in [gateway, journal] {
        assert_eq!(answer_to(&role.address, &frames, PING).await, b"the last");
        assert!(role.log().lines().count() < 100, "{}", role.log());
    }
}
