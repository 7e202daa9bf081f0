//! Limits on rates, and on the time that a caller may take.

use std::time::Duration;

use http::StatusCode;
use serde_json::json;
use tidegate_rpc::tls;
use tidegate_test_harness::within_patience;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code::{self, ResourceExhausted, Unauthenticated};

use crate::caller::{Caller, HTTP2_GREETING, PROTOCOLS, Protocol};
use crate::{ALICE, BOB, ECHO, GET, PARTNERS, Scene};

#[tokio::test]
async fn a_route_over_its_rate_says_when_to_come_back_even_after_a_reload() {
    let scene = Scene::new().await;
    let route = "[[routes]]\nmethod = 'Echo'\nrate_limit = { calls = 1, per = '1h', burst = 4 }";
    let gateway = scene.gateway(route).await;
    let caller = Caller::at(&gateway.address);
    caller.assert_passes(ECHO).await;
    scene.configure(&format!("[[routes]]\nmethod = 'Put'\nrate_limit = {{ calls = 1 }}\n{route}"));
    gateway.logged("reloaded the configuration").await;
    for protocol in PROTOCOLS {
        let answer = caller.call(protocol, ECHO, &json!({})).await;
        answer.assert_refused(ResourceExhausted, "RATE_LIMITED");
        let pushback: u32 = answer.header("grpc-retry-pushback-ms").parse().expect("a number");
        assert!((3_000_000..=3_600_000).contains(&pushback), "{answer:?}");
        if matches!(protocol, Protocol::Connect | Protocol::Rest) {
            assert_eq!(answer.http, StatusCode::TOO_MANY_REQUESTS);
            assert_eq!(answer.header("retry-after"), pushback.div_ceil(1000).to_string());
        }
    }
    assert_eq!(scene.backend.calls().len(), 4);
    caller.assert_passes(GET).await;
}

#[tokio::test]
async fn each_caller_has_a_rate_of_its_own_and_strangers_use_up_nothing() {
    let scene = Scene::new().await;
    let each = "caller_rate_limit = { calls = 4, per = '1d' }";
    let all = "rate_limit = { calls = 8, per = '1d' }";
    let routes =
        format!("[[routes]]\nmethod = 'Echo'\nauth = ['partners']\n{all}\n{each}\n[[routes]]\nopen = true\n{each}");
    let gateway = scene.gateway(&format!("{PARTNERS}{routes}")).await;
    let nobody = Caller::at(&gateway.address);
    for key in [ALICE, BOB] {
        nobody.assert_refused(ECHO, Unauthenticated, "CREDENTIALS_MISSING").await;
        nobody.with("x-api-key", key).assert_passes(ECHO).await;
        nobody.with("x-api-key", key).assert_refused(ECHO, ResourceExhausted, "RATE_LIMITED").await;
    }
    nobody.assert_passes(GET).await;
    nobody.with("x-forwarded-for", "192.0.2.1").assert_refused(GET, ResourceExhausted, "RATE_LIMITED").await;
    assert_eq!(scene.status_from_another_address(&gateway.address).await, "HTTP/1.1 200");
}

impl Scene {
    /// Calls from the site's own loopback address, where the others come from 127.0.0.1.
    async fn status_from_another_address(&self, gateway: &str) -> String {
        let socket = tokio::net::TcpSocket::new_v4().expect("a socket");
        socket.bind(self.site.address().parse().expect("an address")).expect("a free address");
        let mut stream = socket.connect(gateway.parse().expect("an address")).await.expect("a connection");
        stream.write_all(b"GET /v1/echo/hello HTTP/1.1\r\nhost: a\r\n\r\n").await.expect("a connection");
        let mut start = [0; 12];
        within_patience("an answer", stream.read_exact(&mut start)).await.expect("an answer");
        String::from_utf8_lossy(&start).into_owned()
    }
}

/// Sends `start`, then a byte now and then if it `trickles`, until the gateway hangs up.
async fn assert_cut_off(address: &str, start: &[u8], trickles: bool) {
    let stream = Caller::at(address).connect(tls::Protocol::Http1).await.expect("a connection");
    let (mut reader, mut writer) = tokio::io::split(stream);
    writer.write_all(start).await.expect("a connection");
    let trickle = async {
        while !trickles || writer.write_all(b"a").await.is_ok() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let mut rest = Vec::new();
    within_patience("the gateway to hang up", async {
        tokio::select! {
            () = trickle => {}
            _ = reader.read_to_end(&mut rest) => {}
        }
    })
    .await;
}

#[tokio::test]
async fn a_slow_handshake_or_slow_headers_lose_their_connection() {
    let scene = Scene::new().await;
    scene.run(&["certificate", "gateway"]).await;
    let [greeting, secure, heads] = [(); 3].map(|()| scene.site.address());
    let gateway = scene
        .gateway(&format!(
            "[listener_defaults]\nhandshake_timeout = '1h'\nheader_timeout = '1h'\nkeepalive_interval = '1h'
            [[listeners]]\naddress = '{greeting}'\nhandshake_timeout = '200ms'
            [[listeners]]\naddress = '{secure}'\nhandshake_timeout = '200ms'
            tls = {{ cert = 'tls/gateway.pem', key = 'tls/gateway.key' }}
            [[listeners]]\naddress = '{heads}'\nheader_timeout = '200ms'"
        ))
        .await;
    Caller::at(&gateway.address).until(ECHO, Code::Ok).await;
    let long_headers = [HTTP2_GREETING, &[0, 0x3f, 0, 1, 4, 0, 0, 0, 1]].concat();
    let unfinished_headers = [HTTP2_GREETING, &[0, 0, 1, 1, 0, 0, 0, 0, 1, 0x83]].concat();
    tokio::join!(
        assert_cut_off(&greeting, b"", false),
        assert_cut_off(&greeting, b"PRI * HTTP/2.0\r\n", false),
        assert_cut_off(&secure, b"", false),
        assert_cut_off(&secure, &[22, 3, 1, 0x3f, 0], true),
        assert_cut_off(&heads, b"GET / HTTP/1.1\r\nname: ", true),
        assert_cut_off(&heads, &long_headers, true),
        assert_cut_off(&heads, &unfinished_headers, false),
    );
    let slow = json!({ "script": { "delayMs": 600 } });
    Caller::at(&heads).call(Protocol::Grpc, ECHO, &slow).await.ok();
}
