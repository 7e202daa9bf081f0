//! Callers' repeats.

use futures_util::future::join_all;
use tidegate_test_backend::Script;
use tidegate_test_harness::eventually;
use tonic::Code;

use crate::{Scene, WAIT, assert_refused, echo_client, job_id, request, scripted, text};

const KEY: (&str, &str) = ("idempotency-key", "order-1");

#[tokio::test]
async fn repeats_share_one_delivery_even_after_a_crash() {
    let mut scene = Scene::new("").await;
    let backend = scene.backend().await;
    let mut replies = join_all((0..20).map(|_| scene.echo(text("once"), &[WAIT, KEY]))).await;
    scene.up.restart().await;
    replies.push(scene.echo(text("once"), &[WAIT, KEY]).await);

    let job = scene.submit(text("once"), &[KEY]).await;
    for reply in replies.into_iter().map(Result::unwrap) {
        assert_eq!((reply.get_ref().text.as_str(), &job_id(reply.metadata())), ("once", &job));
    }
    assert_eq!(backend.calls().len(), 1);

    assert_refused(scene.echo(text("other"), &[WAIT, KEY]).await, Code::InvalidArgument, "key");
    let other_method = echo_client(&scene.up).put(request(text("other"), &[WAIT, KEY])).await.unwrap();
    assert_eq!(other_method.get_ref().text, "other");
}

#[tokio::test]
async fn a_stored_error_comes_back_whole() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    let failing = scripted(Script {
        code: Code::NotFound.into(),
        message: "no café: 100%".into(),
        reason: "GONE".into(),
        trailers: [("x-trailer".into(), "t".into())].into(),
        ..Script::default()
    });
    let direct = eventually("the back end", async || match scene.echo(failing.clone(), &[]).await.unwrap_err() {
        unreached if unreached.code() == Code::Unavailable => Err(unreached),
        direct => Ok(direct),
    })
    .await;
    for _ in 0..2 {
        let stored = scene.echo(failing.clone(), &[WAIT, KEY]).await.unwrap_err();
        assert_eq!(
            (stored.code(), stored.message(), stored.details()),
            (direct.code(), direct.message(), direct.details())
        );
        assert_eq!(stored.metadata().get("x-trailer").unwrap(), "t");
    }
    assert_eq!(backend.calls().len(), 2);
}

#[tokio::test]
async fn a_key_on_a_plain_call_only_passes_through() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    for _ in 0..2 {
        eventually("the back end", async || scene.echo(text("plain"), &[KEY]).await).await;
    }
    assert_eq!(backend.calls().iter().filter(|call| call.metadata[KEY.0] == KEY.1).count(), 2);
}
