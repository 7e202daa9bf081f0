//! A schedule acts as the token that set it.

use serde_json::{Value, json};
use tidegate_test_harness::{Signal, TOKEN, eventually};
use tonic::Code;

use crate::caller::{Caller, Protocol};
use crate::{ECHO, PARTNERS, SCOPES, Scene, scoped};

fn path(verb: &str) -> String {
    format!("/tidegate.schedules.v1.ScheduleService/{verb}Schedule")
}

fn schedule(every: &str, task: &Value) -> Value {
    json!({"name": "s", "every": every, "job": {"tasks": [task]}})
}

async fn until_shown(admin: &Caller, text: &str) {
    eventually(text, async || {
        let shown = String::from_utf8_lossy(admin.get("/tidegate/v1/schedules/s").await.body()).into_owned();
        if shown.contains(text) { Ok(()) } else { Err(shown) }
    })
    .await;
}

#[tokio::test]
async fn a_token_schedules_only_what_it_may_submit_and_changes_only_its_own() {
    let scene = Scene::new().await;
    let up = scene.up("").await;
    let [reader, _, of_calls, of_commands, admin] = SCOPES.map(|scope| Caller::at(&up.address).bearing(&scoped(scope)));
    let (call, command) = (json!({"call": {"method": ECHO}}), json!({"command": {"argv": ["true"]}}));
    let with_undo = json!({"call": {"method": ECHO}, "undo": command});
    for (caller, task) in [(&reader, &call), (&of_calls, &command), (&of_calls, &with_undo), (&of_commands, &call)] {
        caller
            .assert_request_refused(&path("Set"), &schedule("3600s", task), Code::PermissionDenied, "SCOPE_MISSING")
            .await;
    }
    of_calls.call(Protocol::Grpc, &path("Set"), &schedule("3600s", &call)).await.ok();

    let name = json!({"name": "s"});
    for (verb, request) in [("Set", &schedule("1s", &command)), ("Trigger", &name), ("Pause", &name), ("Delete", &name)]
    {
        of_commands.assert_request_refused(&path(verb), request, Code::PermissionDenied, "SCHEDULE_FOREIGN").await;
    }
    admin.call(Protocol::Grpc, &path("Trigger"), &name).await.ok();
    let calls = scene.backend.wait_for_calls(|calls| !calls.is_empty()).await;
    assert_eq!(calls[0].metadata["tidegate-caller"], "token:submit-calls");
}

#[tokio::test]
async fn each_run_passes_the_routes_of_its_time_and_removing_the_token_pauses_the_schedule() {
    let scene = Scene::new().await;
    let up = scene.up("").await;
    let [owner, admin] = [&scoped("submit-calls"), TOKEN].map(|secret| Caller::at(&up.address).bearing(secret));
    owner.call(Protocol::Grpc, &path("Set"), &schedule("1s", &json!({"call": {"method": ECHO}}))).await.ok();
    until_shown(&admin, "JOB_STATE_SUCCEEDED").await;

    scene.configure(&format!("{PARTNERS}[[routes]]\nauth = ['partners']"));
    up.signal(Signal::HUP);
    until_shown(&admin, "TICK_OUTCOME_REFUSED").await;
    // The manager's figures are gathered at intervals.
    eventually("the metric", async || {
        let metrics = up.get("/_tidegate/metrics").await.unwrap();
        if metrics.contains("tidegate_manager_schedule_failing{schedule=\"s\"} 1") { Ok(()) } else { Err(metrics) }
    })
    .await;

    scene.run(&["token", "remove", "scoped", "submit-calls"]).await;
    until_shown(&admin, "\"paused\":true").await;
    until_shown(&admin, "has been removed").await;
    assert!(scene.site.run(&up, &["status"]).await.stdout.windows(8).any(|word| word == b"schedule"));
    admin
        .assert_request_refused(
            &path("Trigger"),
            &json!({"name": "s"}),
            Code::FailedPrecondition,
            "SCHEDULE_TOKEN_REMOVED",
        )
        .await;
}
