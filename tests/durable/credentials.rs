//! Which credentials are stored, dropped or refused, and who can see them.

use tidegate_client::Client;
use tidegate_proto::tasks::v1::task_service_client::TaskServiceClient;
use tidegate_proto::tasks::v1::{GetTaskRequest, task_service_server};
use tidegate_test_harness::{Site, TOKEN};
use tonic::Code;

use crate::{ASYNC, Scene, WAIT, assert_refused, job_id, text, with_echo};

const NAMES: [&str; 6] =
    ["authorization", "proxy-authorization", "cookie", "x-api-key", "x-amz-security-token", "x-goog-iap-jwt-assertion"];

/// All that a token can learn of a call.
pub(crate) async fn as_shown(scene: &Scene, job_id: &str) -> String {
    let client = Client::new([scene.up.address.parse().expect("an address")], TOKEN.parse().ok());
    let mut tasks = TaskServiceClient::new(client.channel(task_service_server::SERVICE_NAME));
    let task = tasks.get_task(GetTaskRequest { job_id: job_id.into(), index: 0 }).await.expect("the task");
    let shown = scene.command(&["call", "show", job_id]).await + &scene.command(&["call", "list", "--json"]).await;
    format!("{task:?} {:?} {shown} {}", scene.get(job_id, 0).await, scene.up.log())
}

#[tokio::test]
async fn a_credential_that_no_rule_covers_keeps_its_call_out() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    for name in NAMES {
        let refused = scene.echo(text("unwanted-body"), &[ASYNC, (name, "callers-secret")]).await;
        assert_refused(
            refused,
            Code::FailedPrecondition,
            &format!("[backends.echo]\ndurable.store_credentials = [\"{name}\"]"),
        );
    }
    scene.echo(text("our-own-token"), &[WAIT, ("authorization", &format!("Bearer {TOKEN}"))]).await.unwrap();
    let stored = scene.on_disk();
    assert!(
        stored.contains("our-own-token") && !stored.contains("unwanted-body") && !stored.contains("callers-secret")
    );
    let [call] = &backend.calls()[..] else { panic!("{:?}", backend.calls()) };
    assert!(!call.metadata.contains_key("authorization"));
}

#[tokio::test]
async fn the_lines_that_a_refusal_gives_let_the_call_in() {
    let scene = Scene::at(Site::new(env!("CARGO_BIN_EXE_tidegate")), "", &["--backend", "$0"]).await;
    let backend = scene.backend().await;
    scene.status_shows("test.echo.v1.EchoService").await;
    let sent = [WAIT, ("authorization", "Bearer callers-secret"), ("x-api-key", "other-secret")];
    let refusal = scene.echo(text(""), &sent).await.unwrap_err();
    scene.reload(refusal.message().split_once('\n').unwrap().1).await;

    let job = job_id(scene.echo(text(""), &sent).await.unwrap().metadata());
    let seen = &backend.calls()[0].metadata;
    assert_eq!([&seen["authorization"], &seen["x-api-key"]], ["Bearer callers-secret", "other-secret"]);
    let shown = as_shown(&scene, &job).await;
    assert!(shown.contains("EchoService/Echo") && !shown.contains("-secret"), "{shown}");
}

#[tokio::test]
async fn a_credential_is_dropped_where_the_configuration_shows_that_it_is_not_needed() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    std::fs::write(scene.site.path("token"), "the-gateways-own-secret").unwrap();
    for (settings, delivered) in [
        ("durable.drop_credentials = ['authorization']", None),
        ("[[routes]]\nremove_metadata = ['authorization']", None),
        ("credential = { file = 'token' }", Some("Bearer the-gateways-own-secret")),
        ("[[routes]]\nset_metadata = { authorization = 'the-routes-secret' }", Some("the-routes-secret")),
        (
            "[[routes]]\nmetadata = { authorization = 'callers-*' }\nset_metadata = { authorization = 'matched-secret' }",
            Some("matched-secret"),
        ),
    ] {
        scene.reload(&with_echo(settings)).await;
        let job =
            job_id(scene.echo(text("a-body"), &[WAIT, ("authorization", "callers-secret")]).await.unwrap().metadata());
        assert_eq!(
            backend.calls().last().unwrap().metadata.get("authorization").map(String::as_str),
            delivered,
            "{settings}"
        );
        assert!(!as_shown(&scene, &job).await.contains("-secret"));
    }
    assert!(scene.on_disk().contains("a-body") && !scene.on_disk().contains("-secret"));
}

#[tokio::test]
async fn a_back_end_that_misses_a_dropped_credential_is_reported() {
    let scene = Scene::new("durable.drop_credentials = ['x-session']").await;
    let backend = scene.backend().await;
    backend.fail_next(1, Code::Unauthenticated);
    let failure = scene.echo(text(""), &[WAIT, ("x-session", "secret")]).await.unwrap_err();
    assert_eq!(failure.code(), Code::Unauthenticated);
    scene.status_shows("back end echo answers UNAUTHENTICATED").await;
    scene.up.logged("durable.store_credentials").await;
}

#[tokio::test]
async fn a_stored_reply_goes_only_to_the_credentials_that_made_it() {
    for rule in ["store_credentials", "drop_credentials"] {
        let mut scene = Scene::new(&format!("durable.{rule} = ['x-api-key']")).await;
        let backend = scene.backend().await;
        let (key, mine) = (("idempotency-key", "1"), ("x-api-key", "mine"));
        let job = job_id(scene.echo(text("private"), &[WAIT, key, mine]).await.unwrap().metadata());
        scene.up.restart().await;
        for stranger in [&[WAIT, key][..], &[ASYNC, key], &[WAIT, key, ("x-api-key", "theirs")]] {
            for body in ["private", "another"] {
                let refusal = scene.echo(text(body), stranger).await.unwrap_err();
                let said = format!("{refusal:?}");
                assert!(
                    refusal.code() == Code::PermissionDenied && !said.contains(&job) && !said.contains("new key"),
                    "{said}"
                );
            }
        }
        assert_eq!(job_id(scene.echo(text("private"), &[WAIT, key, mine]).await.unwrap().metadata()), job);
        assert_eq!(backend.calls().len(), 1);
    }
}
