//! What a gateway still knows of a back end that is down when it starts.

use prost::Message;
use prost_types::{FileDescriptorSet, MethodDescriptorProto, ServiceDescriptorProto};
use tidegate_proto::tasks::v1::TaskState;
use tidegate_test_backend::{Options, Reflection};
use tidegate_test_harness::Site;
use tonic::Code;

use crate::results::json;
use crate::{ASYNC, Scene, WAIT, assert_refused, text};

const KEY: (&str, &str) = ("idempotency-key", "k");

#[tokio::test]
async fn calls_are_accepted_and_keys_are_answered_while_the_back_end_is_still_down() {
    for reflection in [Reflection::Both, Reflection::None] {
        let mut scene = Scene::at(Site::new(env!("CARGO_BIN_EXE_tidegate")), "", &["--backend", "$0"]).await;
        let options = Options { reflection, ..Options::default() };
        let backend = scene.backend_at(0, options.clone()).await;
        scene.status_shows(if reflection == Reflection::None { "every unclaimed path" } else { "test.echo.v1" }).await;
        scene.echo(text("answered"), &[WAIT, KEY]).await.unwrap();
        backend.kill().await;

        scene.up.restart().await;
        if reflection == Reflection::Both {
            let post = http::Request::post("/v1/echo").header(ASYNC.0, ASYNC.1);
            assert_eq!(json(&scene, post, "{}").await.0.status, 202);
            scene.up.restart().await;
        }
        assert_eq!(scene.echo(text("answered"), &[WAIT, KEY]).await.unwrap().get_ref().text, "answered");
        let job = scene.submit(text("later"), &[]).await;
        let _backend = scene.backend_at(0, options).await;
        assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded);
    }
}

#[tokio::test]
async fn a_saved_schema_belongs_to_its_addresses_and_yields_to_the_server_there() {
    let mut scene = Scene::at(Site::new(env!("CARGO_BIN_EXE_tidegate")), "", &["--backend", "$0"]).await;
    let backend = scene.backend().await;
    scene.status_shows("test.echo.v1").await;
    scene.echo(text(""), &[WAIT]).await.unwrap();
    backend.kill().await;

    scene.restart_as("", &["--backend", "$1"]).await;
    assert_refused(scene.echo(text(""), &[ASYNC]).await, Code::Unavailable, "has never answered");

    scene.restart_as("[backends.renamed]\naddresses = ['$0']", &[]).await;
    scene.status_shows("test.echo.v1").await;
    let _another = scene.backend_at(0, Options { reflection: Reflection::None, ..Options::default() }).await;
    scene.status_shows("every unclaimed path").await;
    assert!(!scene.site.stdout(&scene.up, &["status"]).await.contains("test.echo.v1"));
}

/// They are in a service whose name comes before that of the echo service.
fn with_thousands_of_methods() -> Options {
    let mut set = FileDescriptorSet::decode(Options::default().descriptors).expect("a descriptor set");
    let file = set.file.iter_mut().find(|file| file.package() == "test.echo.v1").expect("the echo service's file");
    let echo = file.service[0].method.iter().find(|method| method.name() == "Echo").expect("its method Echo");
    let copy = |number| MethodDescriptorProto { name: Some(format!("M{number}")), options: None, ..echo.clone() };
    let method = (0..5000).map(copy).collect();
    file.service.push(ServiceDescriptorProto { name: Some("Big".into()), method, options: None });
    Options { descriptors: set.encode_to_vec().into(), ..Options::default() }
}

#[tokio::test]
async fn a_back_end_that_gives_no_schema_at_a_restart_keeps_its_calls_from_the_default_one() {
    let config = "[backends.echo]\naddresses = ['$0']\n[backends.other]\naddresses = ['$1']\ndefault = true";
    let mut scene = Scene::configured(config).await;
    let other = scene.backend_at(1, Options { reflection: Reflection::None, ..Options::default() }).await;
    let mut backend = scene.backend_at(0, with_thousands_of_methods()).await;
    scene.status_shows("test.echo.v1").await;
    scene.echo(text(""), &[WAIT]).await.unwrap();
    for code in [Code::Unauthenticated, Code::PermissionDenied, Code::Internal, Code::Unimplemented] {
        scene.command(&["call", "pause", "--backend", "echo"]).await;
        let earlier = scene.submit(text("earlier"), &[]).await;
        scene.up.kill().await;
        backend.kill().await;
        backend = scene.backend_at(0, Options { reflection_error: Some(code), ..Options::default() }).await;
        // The second start shows that the first has not overwritten what was saved.
        for _ in 0..2 {
            scene.up.restart().await;
            scene.status_shows("not now").await;
            scene.submit(text("later"), &[]).await;
        }
        scene.command(&["call", "resume", "--backend", "echo"]).await;
        assert_eq!(scene.ended(&earlier).await.state(), TaskState::Succeeded);
        assert_eq!(scene.echo(text("plain"), &[]).await.unwrap().get_ref().text, "plain");
        assert_eq!(other.calls().len(), 0, "{code:?}");
    }
}

#[tokio::test]
async fn a_back_end_that_always_refuses_reflection_gets_calls_at_once_and_while_it_is_down() {
    let mut scene = Scene::at(Site::new(env!("CARGO_BIN_EXE_tidegate")), "", &["--backend", "$0"]).await;
    let options = Options { reflection_error: Some(Code::Unauthenticated), ..Options::default() };
    let backend = scene.backend_at(0, options).await;
    scene.status_shows("every unclaimed path").await;
    scene.echo(text(""), &[WAIT]).await.unwrap();
    backend.kill().await;
    scene.up.restart().await;
    scene.submit(text("later"), &[]).await;
}
