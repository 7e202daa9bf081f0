//! Durable calls, through real processes to a scripted back end.

mod credentials;
mod damage;
mod deletion;
mod delivery;
mod keys;
mod limits;
mod operations;
mod order;
mod releases;
mod restarts;
mod results;
mod retries;
mod routes;
mod scene;
mod steps;
mod storage;
mod upgrade;
mod waiting;

use tidegate_client::{Channel, Client};
use tidegate_test_backend::{EchoRequest, EchoServiceClient, Script};
use tidegate_test_harness::Process;
use tonic::metadata::MetadataMap;
use tonic::{Request, Status};

use self::scene::{Scene, with_echo};

const WAIT: (&str, &str) = ("tidegate-durable", "wait");
const ASYNC: (&str, &str) = ("tidegate-durable", "async");

type Metadata<'a> = &'a [(&'static str, &'a str)];

fn anonymous(server: &Process, service: &'static str) -> Channel {
    Client::new([server.address.parse().expect("an address")], None).channel(service)
}

fn echo_client(server: &Process) -> EchoServiceClient<Channel> {
    EchoServiceClient::new(anonymous(server, "test.echo.v1.EchoService"))
}

fn request<M>(message: M, metadata: Metadata<'_>) -> Request<M> {
    let mut request = Request::new(message);
    for (name, value) in metadata {
        request.metadata_mut().append(*name, value.parse().expect("a metadata value"));
    }
    request
}

fn text(text: &str) -> EchoRequest {
    EchoRequest { text: text.into(), ..EchoRequest::default() }
}

fn scripted(script: Script) -> EchoRequest {
    EchoRequest { script: Some(script), ..text("scripted") }
}

fn job_id(metadata: &MetadataMap) -> String {
    metadata.get("tidegate-job").expect("a job id").to_str().expect("text").to_owned()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: tonic::Code, cause: &str) {
    let status = outcome.expect_err("a refusal");
    assert_eq!(status.code(), code, "{status:?}");
    assert!(status.message().contains(cause), "{status:?} does not say {cause:?}");
    assert!(status.metadata().contains_key("tidegate-error"), "{status:?}");
}
