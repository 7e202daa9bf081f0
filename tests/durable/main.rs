//! Durable calls, through real processes to a scripted back end.

mod delivery;
mod keys;
mod limits;
mod results;

use tidegate_client::{Channel, Client};
use tidegate_proto::calls::v1::call_service_client::CallServiceClient;
use tidegate_proto::calls::v1::{DurableCall, GetCallRequest, call_service_server};
use tidegate_test_backend::EchoServiceClient;
use tidegate_test_backend::{Backend, Options};
use tidegate_test_backend::{EchoRequest, EchoResponse, Script};
use tidegate_test_harness::{Process, Site, within_patience};
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status};

const WAIT: (&str, &str) = ("tidegate-durable", "wait");
const ASYNC: (&str, &str) = ("tidegate-durable", "async");

type Metadata<'a> = &'a [(&'static str, &'a str)];

/// `tidegate up` in front of one back end, which starts only when asked.
struct Scene {
    site: Site,
    up: Process,
    backend_address: String,
}

impl Scene {
    /// `settings` follow the back end's own table in the configuration.
    async fn new(settings: &str) -> Self {
        let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
        let backend_address = site.address();
        let config =
            format!("[backends.echo]\naddresses = [\"{backend_address}\"]\nservices = [\"test.*\"]\n{settings}");
        std::fs::write(site.path("gateway.toml"), config).expect("a writable directory");
        let up = site.up(&["--config", "gateway.toml", "--no-commands"]).await;
        Self { site, up, backend_address }
    }

    async fn backend(&self) -> Backend {
        Options { listen: self.backend_address.parse().expect("an address"), ..Options::default() }.start().await
    }

    async fn echo(&self, message: EchoRequest, metadata: Metadata<'_>) -> Result<Response<EchoResponse>, Status> {
        within_patience("an answer", echo_client(&self.up).echo(request(message, metadata))).await
    }

    /// Makes an `async` call, and returns its job id.
    async fn submit(&self, message: EchoRequest, metadata: Metadata<'_>) -> String {
        job_id(self.echo(message, &[metadata, &[ASYNC]].concat()).await.expect("the call is accepted").metadata())
    }

    async fn get(&self, job_id: &str, wait_seconds: i64) -> Result<DurableCall, Status> {
        let wait = Some(prost_types::Duration { seconds: wait_seconds, nanos: 0 });
        let mut client = CallServiceClient::new(anonymous(&self.up, call_service_server::SERVICE_NAME));
        Ok(client.get_call(GetCallRequest { job_id: job_id.into(), wait }).await?.into_inner().call.expect("a call"))
    }

    async fn ended(&self, job_id: &str) -> DurableCall {
        let call = self.get(job_id, 60).await.expect("the call is known");
        assert!(call.end_time.is_some(), "{call:?}");
        call
    }
}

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
