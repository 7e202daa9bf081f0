//! A request that arrives over loopback may still be a stranger's: from a web page, or through a proxy.

use tidegate_test_harness::within_patience;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Code::{self, Unauthenticated};

use crate::caller::Caller;
use crate::{ECHO, Scene};

const GET_STATUS: &str = "/tidegate.gateway.v1.GatewayService/GetStatus";
const OF_BROWSERS: [&str; 3] = ["origin: http://evil.test", "sec-fetch-site: same-origin", "user-agent: Mozilla/5.0"];

/// The HTTP status of a GET that names `host`, and has one more `header`.
async fn get(address: &str, path: &str, host: &str, header: &str) -> u16 {
    let mut stream = TcpStream::connect(address).await.expect("a connection");
    let head = format!("GET {path} HTTP/1.1\r\nhost: {host}\r\n{header}\r\n\r\n");
    stream.write_all(head.as_bytes()).await.expect("a connection");
    let mut start = [0; 12];
    within_patience("an answer", stream.read_exact(&mut start)).await.expect("an answer");
    String::from_utf8_lossy(&start[9..]).parse().expect("a status")
}

#[tokio::test]
async fn a_browser_that_names_another_site_is_refused_on_loopback() {
    let scene = Scene::new().await;
    let gateway = scene.gateway("").await;
    gateway.logged("learnt a schema").await;
    Caller::at(&gateway.address).until(ECHO, Code::Ok).await;
    let calls = scene.backend.calls().len();
    for path in ["/v1/echo/hello", "/_tidegate/", "/_tidegate/metrics", "/_tidegate/openapi.json"] {
        for host in ["evil.test:7400", "localhost.evil.test", "127.0.0.1.evil.test"] {
            for header in OF_BROWSERS {
                assert_eq!(get(&gateway.address, path, host, header).await, 403, "{path} {host} {header}");
            }
        }
    }
    assert_eq!(get(&gateway.address, "/v1/echo/hello", "not a host", OF_BROWSERS[0]).await, 400);
    assert_eq!(scene.backend.calls().len(), calls);

    for host in ["LocalHost:7400", "127.0.0.1", "[::1]:7400", &gateway.address] {
        assert_eq!(get(&gateway.address, "/v1/echo/hello", host, OF_BROWSERS[0]).await, 200, "{host}");
    }
    assert_eq!(get(&gateway.address, "/v1/echo/hello", "any.test", "user-agent: curl/8").await, 200);
}

#[tokio::test]
async fn a_listener_lets_browsers_use_the_hosts_that_it_lists() {
    let scene = Scene::new().await;
    let gateway = scene.gateway("[listener_defaults]\nhosts = ['app.test', '*.dev.test']").await;
    for (host, status) in [("App.test:8080", 200), ("a.dev.test", 200), ("dev.test", 403)] {
        assert_eq!(get(&gateway.address, "/_tidegate/", host, OF_BROWSERS[2]).await, status, "{host}");
    }
}

#[tokio::test]
async fn a_gateway_with_no_token_gives_its_status_to_no_relayed_call() {
    let scene = Scene::new().await;
    let gateway = scene.start(&["serve", "gateway"], |command| command.env_remove("TIDEGATE_TOKEN")).await;
    let local = Caller::at(&gateway.address);
    local.assert_passes(GET_STATUS).await;
    for (name, value) in [
        ("x-forwarded-for", "192.0.2.1"),
        ("x-forwarded-for", "é, 192.0.2.1"),
        ("x-forwarded-proto", "http"),
        ("forwarded", "for=192.0.2.1"),
        ("via", "1.1 sidecar"),
        ("x-real-ip", "192.0.2.1"),
        ("x-envoy-expected-rq-timeout-ms", "15000"),
        ("l5d-client-id", "web"),
    ] {
        local.with(name, value).assert_refused(GET_STATUS, Unauthenticated, "TOKEN_NOT_SET").await;
    }
}
