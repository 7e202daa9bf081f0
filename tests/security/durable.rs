//! A durable call belongs to its verified caller.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tidegate_test_harness::{Process, TOKEN};
use tonic::Code::{self, InvalidArgument, PermissionDenied, ResourceExhausted, Unauthenticated};

use crate::caller::{Caller, PROTOCOLS, Protocol};
use crate::issuer::{SigningKey, USERS};
use crate::{ALICE, BOB, ECHO, GET, GET_CALL, LIST_JOBS, PARTNERS, PUT, SUBMIT_JOB, Scene, scoped};

const ROUTES: &str = "key_file = 'jwks.json'
    [[routes]]\nmethod = 'Echo'\nauth = ['partners', 'users']\ndeny = [{ caller = 'partners:mallory' }]
    [[routes]]\nmethod = 'Put'\nauth = ['token']\ncaller_rate_limit = { calls = 1, per = '1d' }
    [[routes]]\nopen = true";

async fn start() -> (Scene, Process, Caller) {
    let scene = Scene::new().await;
    scene.write("jwks.json", SigningKey::new(1).jwks());
    scene.write("keys", format!("alice {ALICE}\nbob {BOB}\nmallory of-mallory"));
    let up = scene.up(&format!("{PARTNERS}{USERS}{ROUTES}")).await;
    let nobody = Caller::at(&up.address);
    nobody.bearing(TOKEN).until(LIST_JOBS, Code::Ok).await;
    (scene, up, nobody)
}

async fn job_of(caller: &Caller, protocol: Protocol, path: &str) -> String {
    let waiting = caller.with("tidegate-durable", "wait");
    waiting.call(protocol, path, &json!({ "text": "private" })).await.ok().header("tidegate-job").to_owned()
}

#[tokio::test]
async fn a_result_goes_only_to_its_caller_or_on_an_open_route_to_the_holder_of_its_id() {
    let (scene, _up, nobody) = start().await;
    let [alice, bob] = [ALICE, BOB].map(|key| nobody.with("x-api-key", key));
    let carol = nobody.bearing(&SigningKey::new(1).good_token());
    nobody.with("tidegate-durable", "async").assert_refused(ECHO, Unauthenticated, "CREDENTIALS_MISSING").await;

    let forger = nobody.with("tidegate-caller", "partners:alice");
    let mut requests = Vec::new();
    for (maker, path, reader) in [(&alice, ECHO, &alice), (&carol, ECHO, &carol), (&forger, GET, &nobody)] {
        let request = json!({ "jobId": job_of(maker, Protocol::Grpc, path).await });
        for protocol in PROTOCOLS {
            let answer = reader.call(protocol, GET_CALL, &request).await.ok();
            assert_eq!(answer.reply["call"]["response"]["text"], "private");
        }
        requests.push(request);
    }
    let callers = [Some("partners:alice"), Some("users:carol"), None];
    assert_eq!(scene.seen("tidegate-caller"), callers.map(|name| name.map(str::to_owned)));
    for (stranger, code, reason) in [
        (&bob, PermissionDenied, "NOT_THE_CALLER"),
        (&nobody, Unauthenticated, "CREDENTIALS_MISSING"),
        (&forger, Unauthenticated, "CREDENTIALS_MISSING"),
        (&carol, Unauthenticated, "CREDENTIALS_MISSING"),
        (&nobody.with("x-api-key", "guess"), Unauthenticated, "API_KEY_WRONG"),
    ] {
        stranger.assert_request_refused(GET_CALL, &requests[0], code, reason).await;
    }
}

#[tokio::test]
async fn each_caller_has_idempotency_keys_of_its_own() {
    let (scene, _up, nobody) = start().await;
    let [alice, bob] = [ALICE, BOB].map(|key| nobody.with("x-api-key", key).with("idempotency-key", "order-1"));
    let jobs = [job_of(&alice, Protocol::Grpc, ECHO).await, job_of(&bob, Protocol::Grpc, ECHO).await];
    assert_ne!(jobs[0], jobs[1]);
    for protocol in PROTOCOLS {
        assert_eq!([job_of(&alice, protocol, ECHO).await, job_of(&bob, protocol, ECHO).await], jobs);
    }
    assert_eq!(scene.seen("tidegate-caller"), ["partners:alice", "partners:bob"].map(|name| Some(name.to_owned())));
}

fn task(method: &str, metadata: &[(&str, &str)]) -> Value {
    let entry = |(name, value): &(&str, &str)| json!({ "name": name, "value": STANDARD.encode(value) });
    json!({ "call": { "method": method, "metadata": metadata.iter().map(entry).collect::<Vec<_>>() } })
}

#[tokio::test]
async fn a_call_in_a_job_is_checked_as_its_submitter() {
    let (scene, _up, nobody) = start().await;
    let submitter = nobody.bearing(&scoped("submit-calls"));
    let forged = [("tidegate-caller", "partners:bob")];
    let with_key = |key| task(ECHO, &[("x-api-key", key)]);
    for (tasks, code, reason) in [
        (json!([task(GET, &[]), task(ECHO, &forged)]), Unauthenticated, "JWT_MALFORMED"),
        (json!([with_key("guess")]), Unauthenticated, "API_KEY_WRONG"),
        (json!([with_key("of-mallory")]), PermissionDenied, "CALLER_DENIED"),
        (json!([with_key(ALICE), with_key(BOB)]), InvalidArgument, "TASK_INVALID"),
        (json!([task(LIST_JOBS, &[])]), InvalidArgument, "TASK_INVALID"),
        (json!([task("/test.echo.v1.EchoService/%45cho", &[])]), InvalidArgument, "TASK_INVALID"),
    ] {
        submitter.assert_request_refused(SUBMIT_JOB, &json!({ "tasks": tasks }), code, reason).await;
    }

    let jwt = format!("Bearer {}", SigningKey::new(1).good_token());
    let accepted = [
        (submitter.with("x-api-key", ALICE), task(ECHO, &forged), "partners:alice"),
        (submitter.clone(), task(ECHO, &[("authorization", &jwt)]), "users:carol"),
        (submitter.clone(), task(GET, &forged), "token:submit-calls"),
        (submitter.clone(), task(PUT, &[]), "token:submit-calls"),
    ];
    for (index, (submitter, task, name)) in accepted.into_iter().enumerate() {
        submitter.call(Protocol::Grpc, SUBMIT_JOB, &json!({ "tasks": [task] })).await.ok();
        let calls = scene.backend.wait_for_calls(|calls| calls.len() > index).await;
        let metadata = &calls[index].metadata;
        assert_eq!(metadata["tidegate-caller"], name);
        assert!(!metadata.contains_key("x-api-key") && !metadata.contains_key("authorization"), "{metadata:?}");
    }
    let again = json!({ "tasks": [task(PUT, &[])] });
    submitter.assert_request_refused(SUBMIT_JOB, &again, ResourceExhausted, "RATE_LIMITED").await;
    assert_eq!(scene.backend.calls().len(), 4);
}

#[tokio::test]
async fn a_result_is_guarded_by_its_route_as_that_is_now() {
    let scene = Scene::new().await;
    let routes = |guard: &str| {
        format!(
            "{PARTNERS}[[routes]]\nmetadata = {{ x-tenant = 'blue' }}\nremove_metadata = ['x-tenant']\n{guard}
            [[routes]]\nopen = true"
        )
    };
    let up = scene.up(&routes("auth = ['partners']")).await;
    let nobody = Caller::at(&up.address);
    let alice = nobody.with("x-api-key", ALICE);
    let request = json!({ "jobId": job_of(&alice.with("x-tenant", "blue"), Protocol::Grpc, ECHO).await });
    alice.call(Protocol::Rest, GET_CALL, &request).await.ok();

    scene.configure(&routes("auth = ['partners']\ndeny = [{ caller = 'partners:alice' }]"));
    alice.with("x-tenant", "blue").until(ECHO, PermissionDenied).await;
    alice.assert_request_refused(GET_CALL, &request, PermissionDenied, "CALLER_DENIED").await;
}
