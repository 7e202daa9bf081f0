//! Results by job id, over JSON, and of calls inside jobs.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use prost::Message;
use serde_json::Value;
use tidegate_client::Client;
use tidegate_proto::tasks::v1::task_service_client::TaskServiceClient;
use tidegate_proto::tasks::v1::{
    Call, Header, JobState, SubmitJobRequest, TaskSpec, WaitJobRequest, task_service_server, task_spec,
};
use tidegate_rpc::Body;
use tidegate_test_harness::{TOKEN, eventually};
use tonic::Code;
use tower::ServiceExt;

use crate::{ASYNC, Scene, WAIT, anonymous, assert_refused, text};

pub(crate) async fn json(
    scene: &Scene,
    request: http::request::Builder,
    body: &'static str,
) -> (http::response::Parts, Value) {
    let request = request.header("content-type", "application/json").body(Body::new(Full::new(Bytes::from(body))));
    let response = anonymous(&scene.up, "").oneshot(request.expect("a request")).await.expect("a response");
    let (head, body) = response.into_parts();
    (head, serde_json::from_slice(&body.collect().await.expect("a body").to_bytes()).expect("JSON"))
}

#[tokio::test]
async fn json_callers_get_202_and_follow_the_location() {
    let scene = Scene::new("").await;
    let _backend = scene.backend().await;
    let post = |(name, value): (&str, &str)| http::Request::post("/v1/echo").header(name, value);
    assert_eq!(json(&scene, post(WAIT), r#"{"text":"now"}"#).await.1["text"], "now");

    let (accepted, _) = json(&scene, post(ASYNC), r#"{"text":"later"}"#).await;
    assert_eq!(accepted.status, 202);
    let location = format!("{}?wait=60s", accepted.headers["location"].to_str().unwrap());
    let (_, result) = json(&scene, http::Request::get(location), "").await;
    assert_eq!(result["call"]["state"], "TASK_STATE_SUCCEEDED");
    assert_eq!(result["call"]["response"]["text"], "later");

    assert_refused(scene.get(&"0".repeat(32), 0).await, Code::NotFound, "0000");
}

#[tokio::test]
async fn a_call_in_a_job_is_routed_and_checked_like_any_other() {
    let scene = Scene::new("[[routes]]\nmethod = \"Put\"\ndurable = \"off\"").await;
    let backend = scene.backend().await;
    eventually("the schema", async || {
        let (_, document) = json(&scene, http::Request::get("/_tidegate/openapi.json"), "").await;
        document.to_string().contains("Expand").then_some(()).ok_or(())
    })
    .await;
    let client = Client::new([scene.up.address.parse().unwrap()], Some(TOKEN.parse().unwrap()));
    let mut tasks = TaskServiceClient::new(client.channel(task_service_server::SERVICE_NAME));
    let job = |method: &str| {
        let metadata = [("x-tenant", "blue"), ("tidegate-caller", "forged")]
            .map(|(name, value)| Header { name: name.into(), value: value.into() });
        let call = Call {
            method: method.into(),
            body: text("task").encode_to_vec().into(),
            metadata: metadata.into(),
            ..Default::default()
        };
        let task = TaskSpec { work: Some(task_spec::Work::Call(call)), ..TaskSpec::default() };
        SubmitJobRequest { tasks: vec![task.clone(), task], ..SubmitJobRequest::default() }
    };

    for (method, code, cause) in [
        ("/test.echo.v1.EchoService/Put", Code::FailedPrecondition, "off"),
        ("/test.echo.v1.EchoService/Expand", Code::InvalidArgument, "stream"),
        ("/tidegate.tasks.v1.TaskService/SubmitJob", Code::InvalidArgument, "back end"),
        ("/tidegate.internal.calls.v1.IntakeService/FetchCall", Code::InvalidArgument, "back end"),
        ("no method", Code::InvalidArgument, "method"),
    ] {
        assert_refused(tasks.submit_job(job(method)).await, code, cause);
    }
    let mut stranger = TaskServiceClient::new(anonymous(&scene.up, task_service_server::SERVICE_NAME));
    assert_refused(stranger.submit_job(job("/test.echo.v1.EchoService/Echo")).await, Code::Unauthenticated, "token");
    assert!(backend.calls().is_empty());

    let job_id = tasks.submit_job(job("/test.echo.v1.EchoService/Echo")).await.unwrap().into_inner().job_id;
    let ended = tasks.wait_job(WaitJobRequest { job_id }).await.unwrap().into_inner().job.unwrap();
    assert_eq!(ended.state(), JobState::Succeeded);
    let [first, second] = &backend.calls()[..] else { panic!("{:?}", backend.calls()) };
    assert_eq!((first.texts[0].as_str(), first.metadata["x-tenant"].as_str()), ("task", "blue"));
    assert!(!first.metadata.values().any(|value| value == "forged"));
    assert_ne!(first.metadata["idempotency-key"], second.metadata["idempotency-key"]);
}

#[tokio::test]
async fn a_call_in_a_job_is_refused_for_metadata_that_it_could_not_honour() {
    let scene = Scene::new("").await;
    let client = Client::new([scene.up.address.parse().unwrap()], Some(TOKEN.parse().unwrap()));
    let mut tasks = TaskServiceClient::new(client.channel(task_service_server::SERVICE_NAME));
    for (name, code, cause) in [
        ("cookie", Code::FailedPrecondition, "store_credentials"),
        ("tidegate-delay", Code::InvalidArgument, "the task's `delay`"),
        ("tidegate-dealy", Code::InvalidArgument, "did you mean"),
    ] {
        let metadata = vec![Header { name: name.into(), value: "1h".into() }];
        let call = Call { method: "/test.echo.v1.EchoService/Echo".into(), metadata, ..Call::default() };
        let task = TaskSpec { work: Some(task_spec::Work::Call(call)), ..TaskSpec::default() };
        assert_refused(
            tasks.submit_job(SubmitJobRequest { tasks: vec![task], ..Default::default() }).await,
            code,
            cause,
        );
    }
}
