//! Durable calls by gRPC-Web, Connect and plain JSON, asked for by header and by route.

use prost::Message;
use tidegate_test_backend::{Backend, EchoRequest, EchoResponse};
use tidegate_test_harness::{Process, Site, eventually};

use crate::client::{Call, ECHO, Reply, envelope, envelopes};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Web,
    ConnectProto,
    ConnectJson,
    Json,
}

impl Protocol {
    const ALL: [Self; 4] = [Self::Web, Self::ConnectProto, Self::ConnectJson, Self::Json];

    fn call(self, up: &Process, method: &str, text: &str) -> Call {
        let call = Call::new(&up.address, "POST", &format!("{ECHO}/{method}"));
        let encoded = EchoRequest { text: text.to_owned(), ..EchoRequest::default() }.encode_to_vec();
        let json = format!(r#"{{"text":"{text}"}}"#);
        match self {
            Self::Web => call.header("content-type", "application/grpc-web").body(envelope(0, encoded)),
            Self::ConnectProto => call.header("content-type", "application/proto").body(encoded),
            Self::ConnectJson => {
                call.header("content-type", "application/json").header("connect-protocol-version", "1").body(json)
            }
            Self::Json => call.header("content-type", "application/json").body(json),
        }
    }

    /// The text in the reply of a call that succeeded.
    fn text(self, reply: &Reply) -> String {
        match self {
            Self::Web => {
                let frames = envelopes(&reply.body);
                assert_eq!((frames.len(), &frames[1].1[..]), (2, &b"grpc-status: 0\r\n"[..]));
                EchoResponse::decode(frames[0].1.clone()).unwrap().text
            }
            Self::ConnectProto => EchoResponse::decode(reply.body.clone()).unwrap().text,
            Self::ConnectJson | Self::Json => reply.json()["text"].as_str().unwrap_or_default().to_owned(),
        }
    }
}

async fn start(routes: &str) -> (Site, Backend, Process) {
    let (site, backend) = (Site::new(env!("CARGO_BIN_EXE_tidegate")), Backend::start().await);
    let config = format!("[backends.main]\naddresses = ['{}']\n{routes}", backend.address());
    std::fs::write(site.path("tidegate.toml"), config).unwrap();
    let up = site.up(&["--config", "tidegate.toml"]).await;
    eventually("the first discovery", async || Call::new(&up.address, "GET", "/nowhere").send().await.having(404))
        .await;
    (site, backend, up)
}

#[tokio::test]
async fn a_key_gets_the_one_stored_reply_in_every_protocol() {
    let (_site, backend, up) = start("").await;
    for first in Protocol::ALL {
        let key = format!("{first:?}");
        let mut jobs = Vec::new();
        for protocol in [first].into_iter().chain(Protocol::ALL) {
            let call = protocol.call(&up, "Echo", &key).header("tidegate-durable", "wait");
            let reply = call.header("idempotency-key", &key).send().await.having(200).unwrap();
            assert_eq!(protocol.text(&reply), key);
            jobs.push(reply.header("tidegate-job").to_owned());
        }
        let delivered = backend.calls().pop().unwrap().metadata["tidegate-job"].clone();
        assert!(jobs.iter().all(|job| *job == delivered), "{jobs:?} are not all {delivered}");
    }
    assert_eq!(backend.calls().len(), Protocol::ALL.len());
}

#[tokio::test]
async fn a_route_makes_a_call_durable_in_every_protocol() {
    let routes = "[[routes]]\nmethod = 'Echo'\ndurable = 'wait'\n[[routes]]\nmethod = 'Put'\ndurable = 'async'";
    let (_site, _backend, up) = start(routes).await;
    for protocol in Protocol::ALL {
        let status = if protocol == Protocol::Json { 202 } else { 200 };
        for (call, status, text) in [
            (protocol.call(&up, "Echo", "kept"), 200, "kept"),
            (protocol.call(&up, "Put", "kept"), status, ""),
            (protocol.call(&up, "Echo", "kept").header("tidegate-durable", "async"), status, ""),
        ] {
            let reply = call.send().await.having(status).unwrap();
            assert_eq!(protocol.text(&reply), text, "{protocol:?}");
            let path = format!("/tidegate/v1/calls/{}?wait=60s", reply.header("tidegate-job"));
            let result = Call::new(&up.address, "GET", &path).ok().await;
            assert_eq!(result["call"]["response"]["text"], "kept", "{protocol:?}");
        }
    }
}
