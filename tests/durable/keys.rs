//! Callers' repeats.

use futures_util::future::join_all;
use prost::Message;
use tidegate_test_backend::{Options, Script};
use tidegate_test_harness::eventually;
use tonic::Code;

use crate::{ASYNC, Scene, WAIT, assert_refused, echo_client, job_id, request, scripted, text, with_echo};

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

#[tokio::test]
async fn a_repeat_is_the_same_message_in_any_order_and_says_that_it_is_replayed() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    scene.status_shows("reflection").await;
    // Each new map has an order of its own.
    let order = |last: &str| {
        scripted(Script {
            headers: ["a", "b", "c", "d", "e", last].map(|name| (name.into(), name.into())).into(),
            ..Script::default()
        })
    };
    let first = order("f");
    let repeat =
        std::iter::repeat_with(|| order("f")).find(|repeat| repeat.encode_to_vec() != first.encode_to_vec()).unwrap();

    let first = scene.echo(first, &[WAIT, KEY]).await.unwrap();
    assert_eq!(first.metadata().get("tidegate-replayed"), None);
    for mode in [WAIT, ASYNC] {
        let repeated = scene.echo(repeat.clone(), &[mode, KEY]).await.unwrap();
        assert_eq!(job_id(repeated.metadata()), job_id(first.metadata()));
        assert_eq!(repeated.metadata().get("tidegate-replayed").unwrap(), "true");
    }
    assert_refused(scene.echo(order("g"), &[WAIT, KEY]).await, Code::InvalidArgument, "another request");
    assert_eq!(backend.calls().len(), 1);
}

#[tokio::test]
async fn a_stored_answer_never_asks_for_a_retry() {
    let scene = Scene::new("durable.attempts = 1").await;
    let _backend = scene.backend().await;
    let trailers = [("grpc-retry-pushback-ms".into(), "100".into()), ("retry-after".into(), "1".into())].into();
    let busy = scripted(Script { code: Code::ResourceExhausted.into(), trailers, ..Script::default() });
    for replayed in [false, true] {
        let stored = scene.echo(busy.clone(), &[WAIT, KEY]).await.unwrap_err();
        let has = |name| stored.metadata().contains_key(name);
        assert_eq!((stored.code(), has("tidegate-replayed")), (Code::ResourceExhausted, replayed));
        assert!(!has("grpc-retry-pushback-ms") && !has("retry-after"), "{stored:?}");
    }
}

#[tokio::test]
async fn a_key_belongs_to_the_values_that_its_route_matches_and_not_to_a_back_end() {
    let backends = "[backends.staging]\naddresses = ['$0']\n[backends.prod]\naddresses = ['$1']\n";
    let routes = |staging: &str| {
        format!(
            "{backends}[[routes]]\nauthority = 'staging.test'\nbackend = '{staging}'
            [[routes]]\nmetadata = {{ x-tenant = '*' }}\nremove_metadata = ['x-tenant']\nbackend = 'prod'
            [[routes]]\nauthority = '*.test'\nbackend = 'prod'"
        )
    };
    let scene = Scene::configured(&routes("staging")).await;
    let [staging, prod] = [scene.backend().await, scene.backend_at(1, Options::default()).await];
    let answered_by = async |authority, tenant: Option<&str>| {
        let metadata: Vec<_> = [WAIT, KEY].into_iter().chain(tenant.map(|tenant| ("x-tenant", tenant))).collect();
        scene.echo_as(authority, text("same"), &metadata).await.unwrap().into_inner().backend
    };
    assert_eq!([answered_by("staging.test", None).await, answered_by("prod.test", None).await], ["at 0", "at 1"]);
    for (authority, tenant) in
        [("PROD.test:443", None), ("a.test", Some("blue")), ("b.test", Some("blue")), ("a.test", Some("red"))]
    {
        answered_by(authority, tenant).await;
    }
    assert_eq!((staging.calls().len(), prod.calls().len()), (1, 3));

    scene.reload(&routes("prod")).await;
    assert_eq!((answered_by("staging.test", None).await.as_str(), prod.calls().len()), ("at 0", 3));
    assert!(!scene.up.log().contains("another space"));
    scene.reload(&with_echo("")).await;
    scene.up.logged("now have another space").await;
}
