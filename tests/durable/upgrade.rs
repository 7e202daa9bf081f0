//! Data directories that released versions wrote must open, with their calls and keys.
//!
//! Each fixture is the journal of a `tidegate up` whose clock was set to the year 2100, so that nothing in it grows old.
//! Never write one again: add another. Its back end `echo` had a route for the authority `*.test` that set `x-route`.
//! The call with the key `answered` succeeded. Those with the keys `pending` and `delayed` were made while the back end
//! was down. Each has its key as its text, and the credential `x-api-key: stored-secret`.
//! In the last fixture, `answered` and `delayed` are only in the archive, the second behind other delayed calls.

use std::fs;
use std::path::Path;

use tidegate_proto::tasks::v1::TaskState;
use tidegate_test_harness::Site;
use tonic::Code;

use crate::credentials::as_shown;
use crate::{ASYNC, Scene, WAIT, assert_refused, job_id, text, with_echo};

const SETTINGS: &str = "durable.store_credentials = ['x-api-key']
    [[routes]]\nauthority = '*.test'\nset_metadata = { x-route = 'set' }";

async fn opened(fixture: &str) -> Scene {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/durable").join(fixture);
    for entry in walkdir::WalkDir::new(&fixture).into_iter().map(|entry| entry.expect("a readable fixture")) {
        let copy = site.directory().join("up").join(entry.path().strip_prefix(&fixture).expect("a path below it"));
        let copied = if entry.path().is_dir() { fs::create_dir(copy) } else { fs::copy(entry.path(), copy).map(drop) };
        copied.expect("a writable directory");
    }
    Scene::at(site, &with_echo(SETTINGS), &[]).await
}

#[tokio::test]
async fn pending_calls_are_delivered_and_keys_still_join() {
    for fixture in ["format-1", "format-2", "format-2-archive"] {
        let mut scene = opened(fixture).await;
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
