//! Data directories that released versions wrote must open, with their calls and keys.
//!
//! Each fixture is the journal of a `tidegate up` whose clock was set to the year 2100, so that nothing in it grows old.
//! Never write one again: add another. Its back end `echo` had a route for the authority `*.test` that set `x-route`.
//! The call with the key `answered` succeeded. Those with the keys `pending` and `delayed` were made while the back end
//! was down. Each has its key as its text, and the credential `x-api-key: stored-secret`.
//! In `format-2-archive`, `answered` and `delayed` are only in the archive, the second behind other delayed calls.
//!
//! `format-2-order` has other calls, under `ORDER_SETTINGS`. The method `Plain` is paused, and so is the back end. The
//! notice of the call `paid` is pending. Then come `hung`, which is never answered, and `a-0`, `b-0` and so on to `b-11`,
//! whose text is their letter. Those from `a-2` on are only in the archive.
//!
//! `format-2-revisions` has messages with their types: the JSON calls `answered` and `pending`, the second behind a pause
//! of `Echo`, and a job whose second step sent "after first".

use std::fs;
use std::path::Path;

use prost::Message;
use tidegate_client::Client;
use tidegate_proto::calls::v1::call_admin_service_client::CallAdminServiceClient;
use tidegate_proto::calls::v1::{DurableCall, InspectCallRequest, call_admin_service_server};
use tidegate_proto::tasks::v1::TaskState;
use tidegate_test_backend::{Call, Options};
use tidegate_test_harness::{Site, TOKEN};
use tonic::Code;

use crate::credentials::as_shown;
use crate::{ASYNC, Scene, WAIT, assert_refused, job_id, text, with_echo};

const SETTINGS: &str = "durable.store_credentials = ['x-api-key']
    [[routes]]\nauthority = '*.test'\nset_metadata = { x-route = 'set' }";
const ORDER_SETTINGS: &str = "[[routes]]\nmethod = 'Echo'\ndurable = { order_by = 'text', concurrency = 1 }
    [[routes]]\nmethod = 'Get'\ndurable.notify = '/test.mirror.v1.MirrorService/Plain'";

async fn opened(fixture: &str, settings: &str) -> Scene {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/durable").join(fixture);
    for entry in walkdir::WalkDir::new(&fixture).into_iter().map(|entry| entry.expect("a readable fixture")) {
        let copy = site.directory().join("up").join(entry.path().strip_prefix(&fixture).expect("a path below it"));
        let copied = if entry.path().is_dir() { fs::create_dir(copy) } else { fs::copy(entry.path(), copy).map(drop) };
        copied.expect("a writable directory");
    }
    Scene::at(site, &with_echo(settings), &[]).await
}

#[tokio::test]
async fn pending_calls_are_delivered_and_keys_still_join() {
    for fixture in ["format-1", "format-2", "format-2-archive"] {
        let mut scene = opened(fixture, SETTINGS).await;
        let backend = scene.backend().await;
        // The second round reads the old records with new ones after them.
        for _ in 0..2 {
            let repeat = async |key: &str, body: &str, mode| {
                let metadata = [mode, ("idempotency-key", key), ("x-api-key", "stored-secret")];
                scene.echo_as("a.test", text(body), &metadata).await
            };
            for key in ["answered", "pending"] {
                let reply = repeat(key, key, WAIT).await.unwrap();
                assert_eq!(reply.metadata().get("tidegate-replayed").unwrap(), "true", "{fixture}");
                assert_eq!(reply.get_ref().text, key);
                assert!(!as_shown(&scene, &job_id(reply.metadata())).await.contains("stored-secret"));
                assert_refused(repeat(key, "another", WAIT).await, Code::InvalidArgument, "another request");
            }
            let delayed = job_id(repeat("delayed", "delayed", ASYNC).await.unwrap().metadata());
            let delayed = scene.get(&delayed, 0).await.unwrap();
            assert!(delayed.state() == TaskState::Waiting && delayed.detail.starts_with("delayed until 2100"));
            scene.up.restart().await;
        }
        let [call] = &backend.calls()[..] else { panic!("{:?}", backend.calls()) };
        assert_eq!(
            [&call.texts[0], &call.metadata["x-route"], &call.metadata["x-api-key"]],
            ["pending", "set", "stored-secret"]
        );
    }
}

#[tokio::test]
async fn pauses_still_hold_and_an_ordered_backlog_and_a_notice_are_delivered() {
    let mut scene = opened("format-2-order", ORDER_SETTINGS).await;
    let backend = scene.backend().await;
    scene.status_shows("reflection").await;
    // A key is stored as a hash, which a new call must share with the old ones.
    let newest = scene.submit(text("a"), &[("idempotency-key", "a-12")]).await;
    scene.up.restart().await;

    let find =
        async |flag: &str, value: &str| scene.command(&["call", "list", "--ids", flag, value]).await.trim().to_owned();
    let (hung, head) = (find("--key", "hung").await, find("--key", "a-0").await);
    let notice = find("--caller", "tidegate:notify").await;
    assert_eq!(find("--order-key", "a").await.lines().count(), 13);
    scene.waits_for(&head, "back end echo is paused").await;
    scene.waits_for(&newest, &format!("waits for call {head}")).await;
    assert!(backend.calls().is_empty());

    scene.command(&["call", "resume", "--backend", "echo"]).await;
    backend.wait_for_calls(|calls| !calls.is_empty()).await;
    scene.waits_for(&head, "is at its concurrency of 1").await;
    scene.command(&["call", "cancel", &hung]).await;
    for (key, count, last) in [("a", 13, newest), ("b", 12, find("--key", "b-11").await)] {
        assert_eq!(scene.ended(&last).await.state(), TaskState::Succeeded);
        let calls = backend.calls().into_iter().filter(|call| call.texts == [key]);
        let arrived: Vec<_> = calls.map(|call| call.metadata["idempotency-key"].clone()).collect();
        assert_eq!(arrived, Vec::from_iter((0..count).map(|place| format!("{key}-{place}"))));
    }

    let is_notice = |call: &Call| call.metadata["tidegate-job"] == notice;
    assert!(!backend.calls().iter().any(is_notice));
    // The fixture's method takes another type, which only a back end with no schema is sent.
    scene.reload(&with_echo(&format!("schema.reflection = false\n{ORDER_SETTINGS}"))).await;
    scene.command(&["call", "resume", "--method", "Plain"]).await;
    backend.wait_for_calls(|calls| calls.iter().any(is_notice)).await;
    let client = Client::new([scene.up.address.parse().unwrap()], TOKEN.parse().ok());
    let mut admin = CallAdminServiceClient::new(client.channel(call_admin_service_server::SERVICE_NAME));
    let shown = admin.inspect_call(InspectCallRequest { job_id: notice, index: 0 }).await.unwrap().into_inner();
    let told = DurableCall::decode(shown.raw_request.unwrap().body).unwrap();
    assert_eq!((told.state(), told.idempotency_key.as_str()), (TaskState::Succeeded, "paid"));
}

#[tokio::test]
async fn stored_types_still_read_their_messages() {
    let scene = opened("format-2-revisions", "").await;
    // The test back end goes on recording field 1 as the text.
    let moved = |message: &mut prost_types::DescriptorProto| message.field[0].number = Some(999);
    let options = Options::default().describing("EchoRequest", moved).describing("EchoResponse", moved);
    let backend = scene.backend_at(0, options).await;
    scene.status_shows("reflection").await;
    let answered = scene.command(&["call", "show", "31cf6d6e1b"]).await;
    assert_eq!(answered.matches(r#""text": "answered""#).count(), 2, "{answered}");
    let job = scene.command(&["job", "status", "7ca3ae8e07"]).await;
    assert_eq!(job.matches(r#""text":"after first""#).count(), 2, "{job}");
    scene.command(&["call", "resume", "--method", "Echo"]).await;
    assert_eq!(backend.wait_for_calls(|calls| calls.iter().any(|call| call.finished)).await[0].texts, [""]);
}
