//! Where a backlog goes when routes and back ends change under it.

use prost::Message;
use prost_types::FileDescriptorSet;
use tidegate_proto::tasks::v1::TaskState;
use tidegate_test_backend::{FILE_DESCRIPTOR_SET, Options, Reflection};
use tidegate_test_harness::Site;

use tonic::Code;

use crate::{ASYNC, Scene, WAIT, assert_refused, job_id, text, with_echo};

/// A back end whose reflection has the mirror service alone.
fn without_echo() -> Options {
    let mut set = FileDescriptorSet::decode(FILE_DESCRIPTOR_SET).expect("descriptors");
    set.file.retain(|file| file.package() != "test.echo.v1");
    Options { descriptors: set.encode_to_vec().into(), ..Options::default() }
}

#[tokio::test]
async fn a_call_follows_its_service_when_its_back_end_gets_another_name() {
    let no_reflection = Options { reflection: Reflection::None, ..Options::default() };
    for (config, flags, other) in [
        ("", &["--backend", "$1", "--backend", "$0"][..], without_echo()),
        ("", &["--backend", "$1", "--backend", "$0"], no_reflection),
        ("[backends.echo]\naddresses = ['$0']", &[], without_echo()),
    ] {
        let mut scene = Scene::at(Site::new(env!("CARGO_BIN_EXE_tidegate")), "", &["--backend", "$0"]).await;
        let (first, other) = (scene.backend().await, scene.backend_at(1, other).await);
        scene.status_shows("test.echo.v1.EchoService").await;
        first.kill().await;
        let job = scene.submit(text("kept"), &[]).await;

        scene.restart_as(config, flags).await;
        let backend = scene.backend().await;
        assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded, "{config} {flags:?}");
        assert_eq!((backend.calls().len(), other.calls().len()), (1, 0));
    }
}

#[tokio::test]
async fn a_backlog_stays_with_its_server_when_flags_that_serve_one_service_change_places() {
    let route = |name: &str| format!("[[routes]]\nbackend = '{name}'");
    let in_a_file = format!("[backends.echo]\naddresses = ['$0']\n{}", route("backend-1"));
    let beside_another = format!("[backends.admin]\naddresses = ['$0']\nauthority = 'admin'\n{}", route("backend-1"));
    for (config, flags) in [
        (route("backend-1"), &["--backend", "$1", "--backend", "$0"][..]),
        (beside_another, &["--backend", "$1", "--backend", "$0"]),
        (route("backend-2"), &["--backend", "$1", "--backend", "$2,$0"]),
        (in_a_file, &["--backend", "$1"]),
    ] {
        let (site, before) = (Site::new(env!("CARGO_BIN_EXE_tidegate")), ["--backend", "$0", "--backend", "$1"]);
        let mut scene = Scene::at(site, &route("backend-1"), &before).await;
        let other = scene.backend_at(1, Options::default()).await;
        let job = scene.submit(text("kept"), &[]).await;

        scene.restart_as(&config, flags).await;
        let backend = scene.backend().await;
        assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded, "{config} {flags:?}");
        assert_eq!((backend.calls().len(), other.calls().len()), (1, 0), "{config} {flags:?}");
        assert_ne!(backend.calls()[0].authority, "admin");
    }
}

#[tokio::test]
async fn keys_are_answered_and_calls_wait_while_a_build_lacks_their_service() {
    let scene = Scene::configured("[backends.echo]\naddresses = ['$0']").await;
    let first = scene.backend().await;
    scene.status_shows("test.echo.v1").await;
    let [answered, pending, new] = ["answered", "pending", "new"].map(|key| ("idempotency-key", key));
    scene.echo(text("a"), &[WAIT, answered]).await.unwrap();
    first.kill().await;
    let job = scene.submit(text("b"), &[pending, ("tidegate-delay", "2s")]).await;

    // The test server answers the echo service whatever its reflection says.
    let lacking = scene.backend_at(0, without_echo()).await;
    lacking.fail_next(usize::MAX, Code::Unimplemented);
    scene.waits_for(&job, "does not serve it").await;
    assert_eq!(scene.echo(text("a"), &[WAIT, answered]).await.unwrap().get_ref().text, "a");
    assert_eq!(scene.submit(text("b"), &[pending]).await, job);
    for metadata in [&[ASYNC, new][..], &[ASYNC], &[("tidegate-version", "1")]] {
        assert_refused(scene.echo(text("c"), metadata).await, Code::Unimplemented, "no back end");
    }

    lacking.kill().await;
    let _whole = scene.backend().await;
    assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded);
}

#[tokio::test]
async fn the_backlog_of_staging_follows_its_route_and_never_reaches_prod() {
    const PROD: &str = "[backends.prod]\naddresses = ['$1']\n";
    const REST: &str = "[[routes]]\nbackend = 'prod'\nset_metadata = { x-key = 'of-prod' }";
    let staging = |name: &str| {
        format!(
            "{PROD}[backends.{name}]\naddresses = ['$0']
            [[routes]]\nauthority = 'staging.test'\nbackend = '{name}'\nset_metadata = {{ x-key = 'of-{name}' }}\n{REST}"
        )
    };
    let scene = Scene::configured(&staging("old")).await;
    let prod = scene.backend_at(1, Options::default()).await;
    let job = job_id(scene.echo_as("staging.test", text("a test order"), &[ASYNC]).await.unwrap().metadata());
    for without_staging in [PROD.to_owned(), format!("{PROD}{REST}")] {
        scene.reload(&without_staging).await;
        scene.waits_for(&job, "back end old, which is gone").await;
        scene.status_shows("durable calls wait").await;
    }

    scene.reload(&staging("new")).await;
    let backend = scene.backend().await;
    assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded);
    assert_eq!((backend.calls()[0].metadata["x-key"].as_str(), prod.calls().len()), ("of-new", 0));
}

#[tokio::test]
async fn a_delivery_gets_the_set_metadata_of_now_only_if_its_route_still_leads_there() {
    let route = |backend: &str, key: &str| {
        with_echo(&format!(
            "[backends.other]\naddresses = ['$1']
            [[routes]]\nmetadata = {{ x-tenant = 'blue' }}\nremove_metadata = ['x-tenant']
            backend = '{backend}'\nset_metadata = {{ x-key = '{key}' }}"
        ))
    };
    for (backend, delivered) in [("echo", Some("new-secret")), ("other", None)] {
        let scene = Scene::configured(&route("echo", "old-secret")).await;
        let job = scene.submit(text(""), &[("x-tenant", "blue"), ("x-key", "forged")]).await;
        scene.reload(&route(backend, "new-secret")).await;
        let echo = scene.backend().await;
        assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded);
        let seen = &echo.calls()[0].metadata;
        assert_eq!((seen.get("x-key").map(String::as_str), seen.get("x-tenant")), (delivered, None));
    }
}

#[tokio::test]
async fn a_delivery_names_the_chosen_version_alone_as_its_plain_twin_does() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    scene.status_shows("reflection").await;
    let offer = ("tidegate-version", "1-3");
    for metadata in [&[offer][..], &[offer, WAIT]] {
        scene.echo(text(""), metadata).await.unwrap();
    }
    assert_eq!(Vec::from_iter(backend.calls().iter().map(|call| &call.metadata["tidegate-version"])), ["1", "1"]);
}

#[tokio::test]
async fn a_call_goes_only_to_an_owner_that_speaks_its_version() {
    let backend = |name: &str, place: usize, version: u32| {
        format!("[backends.{name}]\naddresses = ['${place}']\nservices = ['test.*']\nversions = {version}\n")
    };
    let scene = Scene::configured(&backend("old", 0, 1)).await;
    let job = scene.submit(text(""), &[]).await;
    let second = scene.backend_at(1, Options::default()).await;
    scene.reload(&backend("second", 1, 2)).await;
    scene.waits_for(&job, "speaks 2").await;
    scene.reload(&(backend("second", 1, 2) + &backend("first", 0, 1))).await;
    let first = scene.backend().await;
    assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded);
    assert_eq!((first.calls()[0].metadata["tidegate-version"].as_str(), second.calls().len()), ("1", 0));
}

#[tokio::test]
async fn a_gateway_that_serves_no_deliveries_costs_a_call_no_attempt() {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let backend = Options::default().start().await;
    let serving = |serves: &str| {
        format!("[listener_defaults]\nserves = [{serves}]\n[backends.echo]\naddresses = ['{}']", backend.address())
    };
    std::fs::write(site.path("gateway.toml"), serving("'backends'")).unwrap();
    let mut cluster = site.cluster([1, 1, 1, 1], &["--config", "gateway.toml"]).await;
    let scene = Scene { up: cluster.gateways.remove(0), addresses: Default::default(), site };

    let job = scene.submit(text("once"), &[("tidegate-attempts", "1")]).await;
    scene.waits_for(&job, "add \"tidegate\" to its `serves`").await;
    scene.reload(&serving("'backends', 'tidegate'")).await;
    assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded);
}
