use tidegate_test_backend::{Options, Reflection};

use super::*;

fn calls(method: &str, code: &str) -> String {
    format!(
        r#"tidegate_gateway_calls_total{{backend="echo",service="{ECHO_SERVICE}",method="{method}",code="{code}"}}"#
    )
}

/// Calls a method of any name, by gRPC.
async fn call(scene: &Scene, path: String) -> Code {
    let client = Client::new([scene.gateway.address.parse().expect("an address")], None);
    let mut client = tonic::client::Grpc::new(client.channel(ECHO_SERVICE));
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    let answer = client.unary(tonic::Request::new(()), path.parse().expect("a path"), codec).await;
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test]
async fn a_call_counts_once_with_the_code_that_ends_it() {
    let backend = Backend::start().await;
    let scene = Scene::new(&[&backend], "").await;
    let mut clients = [scene.client(), scene.client()];
    for client in &mut clients {
        client.echo(EchoRequest::default()).await.unwrap();
    }
    let [client, _] = &mut clients;
    client.echo(failing(Code::NotFound)).await.unwrap_err();
    assert!(scene.get("/v1/echo/hello").await.contains("hello"));

    let late = Script { replies: 1, code: Code::Aborted.into(), ..Script::default() };
    let mut stream = client.expand(scripted(late)).await.unwrap().into_inner();
    stream.message().await.unwrap();
    stream.message().await.unwrap_err();

    let endless = client.expand(scripted(Script { replies: 1, hang: true, ..Script::default() })).await.unwrap();
    scene.sample("tidegate_gateway_backend_calls{backend=\"echo\"}", 1).await;
    drop(endless);
    scene.sample(&calls("Expand", "CANCELLED"), 1).await;

    let expected = [
        ("Echo", "NOT_FOUND", 1),
        ("Echo", "OK", 2),
        ("Expand", "ABORTED", 1),
        ("Expand", "CANCELLED", 1),
        ("Get", "OK", 1),
    ];
    let expected = expected.map(|(method, code, count)| format!("{} {count}", calls(method, code)));
    assert_eq!(scene.samples("tidegate_gateway_calls_total").await, expected);
    let timed = format!(r#"{{backend="echo",service="{ECHO_SERVICE}",method="Echo"}}"#);
    scene.sample(&format!("tidegate_gateway_call_duration_seconds_count{timed}"), 3).await;
}

#[tokio::test]
async fn callers_cannot_make_up_labels() {
    let backend = Backend::start().await;
    let scene = Scene::new(&[&backend], "").await;
    for number in 0..20 {
        assert_eq!(call(&scene, format!("/{ECHO_SERVICE}/Made{number}")).await, Code::Unimplemented);
        assert_eq!(call(&scene, format!("/made.Up{number}/Method")).await, Code::Unimplemented);
        assert!(scene.get(&format!("/made/up/{number}")).await.starts_with("HTTP/1.1 404"));
    }
    assert!(scene.get("/tidegate/v1/jobs").await.starts_with("HTTP/1.1 404"), "no call for a back end");
    let unknown = |backend, code| {
        format!(
            r#"tidegate_gateway_calls_total{{backend="{backend}",service="unknown",method="unknown",code="{code}"}} 20"#
        )
    };
    let expected = [unknown("", "NOT_FOUND"), unknown("", "UNIMPLEMENTED"), unknown("echo", "UNIMPLEMENTED")];
    assert_eq!(scene.samples("tidegate_gateway_calls_total").await, expected);
}

#[tokio::test]
async fn with_no_schema_a_method_gets_its_labels_once_it_has_succeeded() {
    let backend = Options { reflection: Reflection::None, ..Options::default() }.start().await;
    let scene = Scene::new(&[&backend], "").await;
    scene.client().echo(failing(Code::NotFound)).await.unwrap_err();
    assert!(!scene.samples("tidegate_gateway_calls_total").await.concat().contains("Echo"));
    scene.client().echo(EchoRequest::default()).await.unwrap();
    scene.sample(&calls("Echo", "OK"), 1).await;
    scene.client().echo(failing(Code::NotFound)).await.unwrap_err();
    scene.sample(&calls("Echo", "NOT_FOUND"), 1).await;
}

#[tokio::test]
async fn retries_and_ejections_are_counted_and_outlast_a_reload() {
    let (good, bad) = (Backend::start().await, Backend::start().await);
    let settings = "balance = \"round_robin\"\nejection = { failures = 1, time = \"5m\" }\n";
    let scene = Scene::new(&[&good, &bad], settings).await;
    bad.fail_next(1, Code::Unavailable);
    for _ in 0..4 {
        scene.client().put(EchoRequest::default()).await.unwrap();
    }
    scene.gateway.signal(rustix::process::Signal::HUP);
    scene.gateway.logged("reloaded").await;
    scene.sample(&calls("Put", "OK"), 4).await;
    for (name, value) in [("retries_total", 1), ("ejections_total", 1), ("replicas", 2), ("healthy_replicas", 1)] {
        scene.sample(&format!("tidegate_gateway_{name}{{backend=\"echo\"}}"), value).await;
    }
}

#[tokio::test]
async fn a_queue_and_a_refused_configuration_show() {
    let backend = Backend::start().await;
    let scene = Scene::new(&[&backend], "max_calls = 1\nqueue_timeout = \"5m\"\n").await;
    for mut client in [scene.client(), scene.client(), scene.client()] {
        tokio::spawn(async move { client.echo(scripted(Script { hang: true, ..Script::default() })).await });
    }
    scene.sample("tidegate_gateway_backend_queued_calls{backend=\"echo\"}", 2).await;
    scene.sample("tidegate_gateway_config_refused", 0).await;
    std::fs::write(scene.site.path("gateway.toml"), "nonsense").unwrap();
    scene.sample("tidegate_gateway_config_refused", 1).await;
}

#[tokio::test]
async fn a_listener_for_back_ends_alone_has_neither_metrics_nor_console() {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    std::fs::write(site.path("gateway.toml"), "listener_defaults.serves = [\"backends\", \"http\"]").unwrap();
    let gateway = site.serve("gateway", &site.address(), &["--config", "gateway.toml"]).await;
    for page in ["/_tidegate/metrics", "/_tidegate/", "/_tidegate/console/main.js"] {
        assert!(gateway.get(page).await.unwrap().contains("this listener does not serve"), "{page}");
    }
}
