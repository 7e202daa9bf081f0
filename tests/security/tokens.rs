//! The tokens of Tidegate's own APIs.

mod expiry;

use std::cell::Cell;

use http::StatusCode;
use serde_json::json;
use tidegate_test_harness::{TOKEN, eventually};
use tonic::Code::{self, PermissionDenied, Unauthenticated, Unimplemented};

use crate::caller::{API, Caller, PROTOCOLS, Protocol};
use crate::{ECHO, LIST_JOBS, SCOPES, SUBMIT_JOB, Scene, scoped};

const CREATE_JOURNAL: &str = "/tidegate.journal.v1.JournalService/CreateJournal";
const DELIVER: &str = "/tidegate.internal.calls.v1.DeliveryService/Deliver";
const OPEN: [&str; 2] = ["tidegate.handshake.v1.HandshakeService", "tidegate.calls.v1.CallService"];

/// The path of each method of Tidegate's services, and whether it is unary.
fn methods(wanted: impl Fn(&str) -> bool) -> Vec<(String, bool)> {
    let services = API.services().filter(|service| wanted(service.full_name()));
    let methods: Vec<_> = services.flat_map(|service| service.methods().collect::<Vec<_>>()).collect();
    assert!(methods.len() > 5);
    let describe = |method: prost_reflect::MethodDescriptor| {
        let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
        (path, !method.is_client_streaming() && !method.is_server_streaming())
    };
    methods.into_iter().map(describe).collect()
}

fn is_internal(service: &str) -> bool {
    service.starts_with("tidegate.internal.")
}

#[tokio::test]
async fn every_public_method_needs_a_token_with_a_scope() {
    let scene = Scene::new().await;
    let scopeless = scene.run(&["token", "add", "scoped", "idle"]).await;
    let up = scene.up("").await;
    let nobody = Caller::at(&up.address);
    for (caller, code, reason) in [
        (nobody.clone(), Unauthenticated, "TOKEN_MISSING"),
        (nobody.bearing(&TOKEN[1..]), Unauthenticated, "TOKEN_WRONG"),
        (nobody.bearing(&scopeless), PermissionDenied, "SCOPE_MISSING"),
    ] {
        for (path, unary) in methods(|service| !is_internal(service) && !OPEN.contains(&service)) {
            for protocol in &PROTOCOLS[..if unary { 4 } else { 2 }] {
                caller.call(*protocol, &path, &json!({})).await.assert_refused(code, reason);
            }
        }
        let segment = caller.get("/_tidegate/journal/segments/a/1").await;
        assert_eq!(segment.headers()["tidegate-error"], reason);
    }
}

#[tokio::test]
async fn a_scope_opens_its_own_methods_and_no_others() {
    let scene = Scene::new().await;
    let up = scene.up("").await;
    Caller::at(&up.address).bearing(TOKEN).until(LIST_JOBS, Code::Ok).await;
    let (call, command) = (json!({ "call": { "method": ECHO } }), json!({ "command": { "argv": ["true"] } }));
    for (needed, path, request) in [
        ("read", LIST_JOBS, json!({})),
        ("read", "/tidegate.journal.v1.JournalService/ListJournals", json!({})),
        ("read", "/tidegate.gateway.v1.GatewayService/GetStatus", json!({})),
        ("journal-write", CREATE_JOURNAL, json!({ "journal": "orders" })),
        ("submit-calls", SUBMIT_JOB, json!({ "tasks": [call] })),
        ("submit-commands", SUBMIT_JOB, json!({ "tasks": [command] })),
        ("read", "/tidegate.calls.v1.CallAdminService/ListCalls", json!({})),
        ("submit-commands", "/tidegate.calls.v1.CallAdminService/RetryCalls", json!({ "all": true })),
        ("admin", "/tidegate.calls.v1.CallAdminService/DeleteCalls", json!({ "all": true })),
        ("admin", "/tidegate.calls.v1.CallAdminService/ResumeCalls", json!({ "method": "*" })),
        ("admin", SUBMIT_JOB, json!({ "tasks": [call, command] })),
        ("admin", "/tidegate.resource_manager.v1.ResourceManagerService/DrainExecutor", json!({ "executorId": "x" })),
    ] {
        for scope in SCOPES {
            let caller = Caller::at(&up.address).bearing(&scoped(scope));
            if scope == needed || scope == "admin" {
                let answer = caller.call(Protocol::Grpc, path, &request).await;
                assert!([Code::Ok, Code::AlreadyExists, Code::NotFound].contains(&answer.code), "{scope}: {answer:?}");
            } else {
                caller.assert_request_refused(path, &request, PermissionDenied, "SCOPE_MISSING").await;
            }
        }
    }
}

#[tokio::test]
async fn no_inner_api_is_open_to_users_through_the_gateway() {
    let scene = Scene::new().await;
    scene.configure("");
    let arguments = ["up", "--data-dir", "up", "--config", "gateway.toml"];
    let up = scene.start(&arguments, |command| command.env("TIDEGATE_CLUSTER_TOKEN", "between-roles")).await;
    let nobody = Caller::at(&up.address);
    for (path, _) in methods(is_internal) {
        for secret in [TOKEN, &scoped("admin"), "between-roles"] {
            for protocol in PROTOCOLS {
                let answer = nobody.bearing(secret).call(protocol, &path, &json!({})).await;
                // Executors deliver through the gateway, so that one method is there for roles.
                if path != DELIVER || protocol == Protocol::Rest {
                    assert!([Unimplemented, Code::NotFound].contains(&answer.code), "{path}: {answer:?}");
                } else if secret == "between-roles" {
                    answer.ok();
                } else {
                    answer.assert_refused(PermissionDenied, "CLUSTER_TOKEN_NEEDED");
                }
            }
        }
    }
    nobody.call(Protocol::Grpc, DELIVER, &json!({})).await.assert_refused(Unauthenticated, "TOKEN_MISSING");
    assert_eq!(scene.backend.calls(), []);
    let openapi = nobody.get("/_tidegate/openapi.json").await;
    assert_eq!(openapi.status(), StatusCode::OK);
    assert!(!String::from_utf8_lossy(openapi.body()).contains("tidegate.internal"));
}

#[tokio::test]
async fn a_role_refuses_to_start_without_a_token() {
    let scene = Scene::new().await;
    let (listen, peer) = (scene.site.address(), scene.site.address());
    for role in [
        &["journal", "--data-dir", "journal"][..],
        &["resource-manager", "--journal", &peer],
        &["task-executor", "--data-dir", "executor", "--resource-manager", &peer],
        &["gateway", "--journal", &peer],
    ] {
        let mut command = scene.site.command(&[&["serve"], role, &["--listen", &listen]].concat());
        command.env("TIDEGATE_TOKEN", "");
        assert!(scene.complaint(command).await.contains("this role needs a token"), "{role:?}");
    }
}

#[tokio::test]
async fn the_token_of_a_running_cluster_is_replaced_with_no_failed_call() {
    let scene = Scene::new().await;
    scene.configure("");
    scene.write("token", "old");
    let start = async |arguments: &[&str]| {
        let arguments = [&["serve"], arguments].concat();
        scene
            .start(&arguments, |command| command.env_remove("TIDEGATE_TOKEN").env("TIDEGATE_TOKEN_FILE", "token"))
            .await
    };
    let journal = start(&["journal", "--data-dir", "journal"]).await;
    let manager = start(&["resource-manager", "--journal", &journal.address]).await;
    let gateway = start(&["gateway", "--resource-manager", &manager.address, "--config", "gateway.toml"]).await;
    let flags = ["task-executor", "--data-dir", "executor", "--resource-manager", &manager.address, "--gateway"];
    let executor = start(&[&flags[..], &[&gateway.address]].concat()).await;
    let roles = [
        (&journal, "/tidegate.journal.v1.JournalService/ListJournals"),
        (&manager, LIST_JOBS),
        (&gateway, LIST_JOBS),
        (&executor, "/tidegate.task_executor.v1.TaskExecutorService/GetInfo"),
    ];
    let everywhere = async |secret, code| {
        for (role, path) in roles {
            Caller::at(&role.address).bearing(secret).until(path, code).await;
        }
    };
    everywhere("old", Code::Ok).await;
    let command = json!({ "tasks": [{ "command": { "argv": ["true"] } }] });
    let direct = Caller::at(&manager.address).bearing(&scoped("submit-calls"));
    direct.call(Protocol::Grpc, SUBMIT_JOB, &command).await.assert_refused(PermissionDenied, "SCOPE_MISSING");
    // Only a gateway can check a call, so a manager takes none from a user.
    let call = json!({ "tasks": [{ "call": { "method": ECHO } }] });
    let unchecked = Caller::at(&manager.address).bearing("old").call(Protocol::Grpc, SUBMIT_JOB, &call).await;
    assert!(unchecked.code != Code::Ok && unchecked.message.contains("gateway"), "{unchecked:?}");

    let (done, calls) = (Cell::new(false), Cell::new(0));
    let load = async {
        // A durable call takes every hop between roles.
        let caller = Caller::at(&gateway.address).with("tidegate-durable", "wait");
        while !done.get() {
            caller.call(Protocol::Grpc, ECHO, &json!({})).await.ok();
            calls.set(calls.get() + 1);
        }
    };
    let replace = async {
        for (contents, marker) in [("old\nnew", "first"), ("new\nold", "second"), ("new", "third")] {
            // The marker shows when every role has read the file.
            scene.write("token", format!("{contents}\n{marker}\n"));
            everywhere(marker, Code::Ok).await;
            let enough = calls.get() + 5;
            eventually("more calls", async || (calls.get() >= enough).then_some(()).ok_or(())).await;
        }
        done.set(true);
    };
    tokio::join!(load, replace);
    everywhere("new", Code::Ok).await;
    everywhere("old", Unauthenticated).await;
    assert_eq!(scene.backend.calls().len(), calls.get());
}
