//! `tidegate call cancel`, `call delete` and `job delete`.

use futures_util::{StreamExt, stream};
use tidegate_test_backend::Script;
use tidegate_test_harness::{Site, eventually};
use tonic::Code;

use crate::{Scene, WAIT, job_id, scripted, text, with_echo};

const SECRET: &str = "Zq8#kV2$wX9!";

async fn leaves_the_disk(scene: &Scene) {
    eventually("its bytes to go", async || (!scene.on_disk().contains(SECRET)).then_some(()).ok_or(())).await;
}

#[tokio::test]
async fn a_deleted_call_leaves_the_disk_and_frees_its_key() {
    let mut scene = Scene::new("").await;
    let backend = scene.backend().await;
    let kept = job_id(scene.echo(text("kept"), &[WAIT]).await.unwrap().metadata());
    let id = job_id(scene.echo(text(SECRET), &[WAIT, ("idempotency-key", "k")]).await.unwrap().metadata());
    scene.up.stop().await;
    assert!(scene.on_disk().contains(SECRET));
    scene.up.restart().await;

    assert_eq!(scene.command(&["call", "delete", &id]).await, format!("{id}  deleted\n"));
    assert!(scene.failure(&["call", "delete", &id]).await.contains("there is no job"));
    leaves_the_disk(&scene).await;
    scene.up.restart().await;
    assert_eq!(scene.command(&["job", "list", "--ids"]).await.trim(), kept);
    scene.echo(text("another"), &[WAIT, ("idempotency-key", "k")]).await.unwrap();
    assert_eq!(backend.calls().len(), 3);
}

#[tokio::test]
async fn a_backlog_is_deleted_only_once_it_has_been_cancelled() {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let scene = Scene::at(site, &with_echo(""), &["--job-memory", "1MiB"]).await;
    let _backend = scene.backend().await;
    scene.echo(text("succeeds"), &[WAIT]).await.unwrap();
    scene.echo(scripted(Script { code: Code::NotFound as _, ..Script::default() }), &[WAIT]).await.unwrap_err();
    let submit = |_| scene.submit(text(SECRET), &[("tidegate-delay", "1h")]);
    let ids: Vec<_> = stream::iter(0..100).map(submit).buffered(8).collect().await;

    let of_echo =
        async |arguments: &[&str]| scene.command(&[&["call"], arguments, &["--backend", "echo"]].concat()).await;
    assert_eq!(of_echo(&["delete", "--dry-run"]).await, "2 calls to back end echo would be deleted\n");
    assert_eq!(of_echo(&["cancel", "--dry-run"]).await, "100 calls to back end echo would be cancelled\n");
    let output =
        scene.site.run(&scene.up, &["call", "delete", "--backend", "echo", "--state", "succeeded,waiting"]).await;
    assert_eq!(String::from_utf8_lossy(&output.stdout), "1 call to back end echo deleted\n");
    assert!(String::from_utf8_lossy(&output.stderr).contains("100 more have not ended, and are kept"));
    assert!(String::from_utf8_lossy(&output.stderr).contains("key will run again"));
    let output = scene.site.run(&scene.up, &["call", "delete", "--backend", "echo", "--state", "cancelled"]).await;
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(scene.failure(&["call", "delete", &ids[99]]).await.contains("has not ended"));
    assert!(scene.failure(&["call", "delete", "--backend", "ecko"]).await.contains("there is no back end \"ecko\""));
    assert!(scene.failure(&["call", "delete"]).await.contains("give a filter"));

    assert_eq!(of_echo(&["cancel"]).await, "100 calls to back end echo cancelled\n");
    assert_eq!(of_echo(&["delete"]).await, "101 calls to back end echo deleted\n");
    leaves_the_disk(&scene).await;
    scene.status_shows("Kept: 0 jobs and calls").await;
}

#[tokio::test]
async fn a_deleted_job_takes_its_output_with_it() {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let scene = Scene { up: site.up(&[]).await, addresses: Default::default(), site };
    scene.command(&["run", "--", "echo", SECRET]).await;
    let id = scene.command(&["job", "list", "--ids"]).await;
    scene.command(&["job", "delete", id.trim()]).await;
    leaves_the_disk(&scene).await;
}
