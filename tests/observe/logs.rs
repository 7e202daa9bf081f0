use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tidegate_test_harness::eventually;

use super::*;

const TRACE: &str = "0123456789abcdef0123456789abcdef";

fn request(message: EchoRequest, metadata: &[(&'static str, &str)]) -> tonic::Request<EchoRequest> {
    let mut request = tonic::Request::new(message);
    for (name, value) in metadata {
        request.metadata_mut().insert(*name, value.parse().expect("a metadata value"));
    }
    request
}

/// Waits until the file has exactly `count` lines.
async fn lines(scene: &Scene, name: &str, count: usize) -> Vec<Value> {
    eventually(&format!("{count} lines in {name}"), async || {
        let text = std::fs::read_to_string(scene.site.path(name)).unwrap_or_default();
        let lines: Vec<_> = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        if lines.len() == count { Ok(lines) } else { Err(text) }
    })
    .await
}

#[tokio::test]
async fn the_access_log_has_a_line_for_each_call_and_no_secret() {
    let backend = Backend::start().await;
    let scene = Scene::new(&[&backend], "[observability]\naccess_log = \"access.log\"").await;
    let parent = format!("00-{TRACE}-00000000000000aa-01");
    let metadata = [("x-request-id", "a\"b"), ("traceparent", &parent), ("authorization", "Bearer secret")];
    let refusal = Script { code: Code::NotFound.into(), message: "secret".into(), ..Script::default() };
    scene.client().echo(request(scripted(refusal), &metadata)).await.unwrap_err();
    scene.get("/v1/echo/secret").await;
    scene.get(&format!("/{}?key=secret", "x".repeat(5000))).await;

    let mut lines = lines(&scene, "access.log", 3).await;
    lines.sort_by_key(|line| line["method"].to_string());
    for line in &mut lines {
        let [time, duration, peer, client] =
            ["time", "duration_ms", "peer", "client"].map(|key| line.as_object_mut().unwrap().remove(key));
        humantime::parse_rfc3339(time.unwrap().as_str().unwrap()).unwrap();
        assert!(duration.unwrap().is_f64() && peer.unwrap().as_str().unwrap().starts_with("127."));
        assert_eq!(client.unwrap(), "127.0.0.1");
    }
    let [echo, get] = ["Echo", "Get"].map(|method| format!("/{ECHO_SERVICE}/{method}"));
    let expected = json!([
        { "method": echo, "code": "NOT_FOUND", "protocol": "grpc", "backend": "echo", "request_id": "a\"b", "trace_id": TRACE },
        { "method": get, "code": "OK", "protocol": "http", "backend": "echo" },
        { "method": format!("/{}", "x".repeat(255)), "code": "NOT_FOUND", "protocol": "http", "error": "PATH_UNKNOWN" },
    ]);
    assert_eq!(Value::from(lines), expected);
}

#[tokio::test]
async fn a_reply_that_is_too_large_for_json_is_logged_as_that_and_not_as_a_cancel() {
    let backend = Backend::start().await;
    let settings = "[observability]\naccess_log = 'access.log'\n[http]\nmax_body_size = '4KiB'";
    let scene = Scene::new(&[&backend], settings).await;
    scene.get("/v1/echo/big?script.replyBytes=2000000").await;
    let [line] = &lines(&scene, "access.log", 1).await[..] else { unreachable!() };
    assert_eq!([&line["code"], &line["error"]], ["RESOURCE_EXHAUSTED", "REPLY_TOO_LARGE"]);
}

#[tokio::test]
async fn the_access_log_is_rotated_by_a_reload_and_is_whole_after_a_stop() {
    let backend = Backend::start().await;
    let mut scene = Scene::new(&[&backend], "[observability]\naccess_log = \"access.log\"").await;
    let mut client = scene.client();
    client.echo(EchoRequest::default()).await.unwrap();
    lines(&scene, "access.log", 1).await;
    std::fs::rename(scene.site.path("access.log"), scene.site.path("access.log.1")).unwrap();
    scene.gateway.signal(rustix::process::Signal::HUP);
    scene.gateway.logged("reloaded").await;
    for _ in 0..50 {
        client.echo(EchoRequest::default()).await.unwrap();
    }
    assert!(scene.gateway.stop().await.success());
    lines(&scene, "access.log", 50).await;
    lines(&scene, "access.log.1", 1).await;
}

#[tokio::test]
async fn the_access_log_is_private_also_when_it_is_opened_again() {
    let backend = Backend::start().await;
    let scene = Scene::new(&[&backend], "[observability]\naccess_log = 'access.log'").await;
    let path = scene.site.path("access.log");
    let mode = || std::fs::metadata(&path).map(|file| format!("{:o}", file.permissions().mode() & 0o777));
    let reopened_as = async |expected: &str| {
        scene.gateway.signal(rustix::process::Signal::HUP);
        eventually(expected, async || mode().ok().filter(|mode| mode == expected).ok_or_else(mode)).await;
    };
    assert_eq!(mode().unwrap(), "600");
    std::fs::rename(&path, scene.site.path("access.log.1")).unwrap();
    reopened_as("600").await;
    std::fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    reopened_as("640").await;
}

#[tokio::test]
async fn no_log_has_a_credential_or_a_query() {
    let backend = Backend::start().await;
    let scene = Scene::new(&[&backend], "[observability]\naccess_log = 'access.log'\nslow_call = '1ms'").await;
    let metadata = ["authorization", "cookie", "x-api-key"].map(|name| (name, "Bearer hush"));
    let slow = scripted(Script { delay_ms: 5, ..Script::default() });
    scene.client().echo(request(slow, &metadata)).await.unwrap();
    for query in ["script.delayMs=5&script.code=3&script.message=hush", "access_token=hush"] {
        scene.get(&format!("/v1/echo/a?{query}")).await;
    }
    let lines = Value::from(lines(&scene, "access.log", 3).await);
    let log = scene.gateway.log();
    assert!(log.matches("slow call").count() >= 2, "{log}");
    assert!(!format!("{lines}{log}").contains("hush"), "{lines}{log}");
}

#[tokio::test]
async fn an_access_log_that_cannot_be_opened_is_refused_and_one_that_is_full_fails_no_call() {
    let backend = Backend::start().await;
    let scene = Scene::new(&[&backend], "[observability]\naccess_log = \"/dev/full\"").await;
    std::fs::write(scene.site.path("gateway.toml"), "observability.access_log = \"missing/access.log\"").unwrap();
    scene.gateway.logged("cannot open the access log missing/access.log").await;
    scene.client().echo(EchoRequest::default()).await.unwrap();
    scene.gateway.logged("cannot write the access log").await;
    scene.sample("tidegate_gateway_access_log_dropped_total", 1).await;
}

#[tokio::test]
async fn a_slow_call_is_logged_and_a_long_stream_is_not() {
    let backend = Backend::start().await;
    let scene = Scene::new(&[&backend], "[observability]\nslow_call = \"20ms\"").await;
    let slow = || scripted(Script { delay_ms: 30, replies: 1, ..Script::default() });
    let mut stream = scene.client().expand(slow()).await.unwrap().into_inner();
    while stream.message().await.unwrap().is_some() {}
    scene.client().echo(request(slow(), &[("x-request-id", "r1")])).await.unwrap();
    scene.gateway.logged("slow call").await;
    let log = scene.gateway.log();
    let warnings: Vec<_> = log.lines().filter(|line| line.contains("slow call")).collect();
    assert!(matches!(warnings[..], [line] if line.contains("/Echo\"") && line.contains("request_id=\"r1\"")), "{log}");
}

#[tokio::test]
async fn request_ids_are_made_only_when_asked_for() {
    let backend = Backend::start().await;
    // What the caller got back, and what the back end saw.
    let ids = async |scene: &Scene, metadata: &[(&'static str, &str)]| {
        let message = scripted(Script { echo_metadata: true, ..Script::default() });
        let response = scene.client().echo(request(message, metadata)).await.unwrap();
        let returned = response.metadata().get("x-request-id").map(|id| id.to_str().unwrap().to_owned());
        (returned, response.into_inner().metadata.remove("x-request-id"))
    };
    let plain = Scene::new(&[&backend], "").await;
    assert_eq!(ids(&plain, &[]).await, (None, None));
    assert_eq!(ids(&plain, &[("x-request-id", "any text")]).await, (None, Some("any text".to_owned())));

    let scene = Scene::new(&[&backend], "[observability]\nrequest_ids = true").await;
    assert_eq!(ids(&scene, &[("x-request-id", "r1")]).await, (Some("r1".to_owned()), Some("r1".to_owned())));
    let (first, second) = (ids(&scene, &[]).await, ids(&scene, &[("x-request-id", "has a space")]).await);
    assert_ne!(first, second);
    for (returned, seen) in [first, second] {
        assert_eq!((returned.as_ref().map(String::len), &returned), (Some(32), &seen));
    }
    for path in ["/v1/echo/hello", "/made/up"] {
        assert!(scene.get(path).await.contains("\r\nx-request-id: "), "{path}");
    }
}
