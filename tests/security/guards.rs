//! Once a route has a guard, nothing is open by omission, by a misspelling or by a damaged file.

use http::StatusCode;
use serde_json::{Value, json};
use tidegate_test_harness::{Process, Signal, TOKEN, eventually};
use tonic::Code::{self, PermissionDenied, Unauthenticated};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::caller::{Caller, Protocol};
use crate::{ALICE, ECHO, GET, LIST_JOBS, PARTNERS, SUBMIT_JOB, Scene};

const ECHO_SERVICE: &str = "test.echo.v1.EchoService";
const MIRROR_SERVICE: &str = "test.mirror.v1.MirrorService";

async fn status(gateway: &Process) -> Value {
    let response = Caller::at(&gateway.address).bearing(TOKEN).get("/tidegate/v1/gateway").await;
    serde_json::from_slice(response.body()).expect("JSON")
}

/// Waits until the gateway has refused its file with these `words`.
async fn refuses_file(gateway: &Process, words: &str) {
    eventually(words, async || {
        let status = status(gateway).await;
        if status["configError"].as_str().is_some_and(|error| error.contains(words)) { Ok(()) } else { Err(status) }
    })
    .await;
}

#[tokio::test]
async fn a_route_that_does_not_say_who_passes_or_hides_a_guard_is_refused() {
    let scene = Scene::new().await;
    let guard = "[[routes]]\nauth = ['partners']";
    for (routes, words) in [
        (
            format!("[[routes]]\nservice = 'a.B'\ntimeout = '1s'\n{guard}"),
            "routes[0]: the route for a.B/* does not say",
        ),
        (format!("{guard}\nmethod = 'M'\n[[routes]]\nrate_limit = {{ calls = 1 }}"), "or `open = true`"),
        (format!("{guard}\n[[routes]]\nservice = 'a.B'\nallow = []"), "routes[1]: the guard for a.B/* would never run"),
        (format!("[[routes]]\nservice = 'a.*'\nopen = true\n{guard}\nservice = 'a.B'"), "move this route above"),
        ("[[routes]]\nauth = []".to_owned(), "routes[0].auth: this names no provider"),
        (format!("{guard}\nopen = true"), "routes[0].open: give this, or auth"),
    ] {
        scene.configure(&format!("{PARTNERS}{routes}"));
        let said = scene.complaint(scene.site.command(&["check", "gateway.toml"])).await;
        assert!(said.contains(words), "{said}");
    }
}

#[tokio::test]
async fn a_call_that_misses_every_guard_is_refused_in_every_protocol_and_in_a_job() {
    let scene = Scene::new().await;
    let missed = ["service = 'test.echo.v1.EchoServcie'", "service = 'EchoService'", "authority = 'a.test'"];
    let routes = missed.map(|condition| format!("[[routes]]\n{condition}\nauth = ['partners']\n")).concat();
    let opened = "[[routes]]\nmethod = 'Get'\nopen = true\n[[routes]]\nmethod = 'Put'\nallow = [{ method = '*' }]";
    let up = scene.up(&format!("{PARTNERS}{routes}{opened}")).await;
    up.logged("learnt a schema").await;
    let nobody = Caller::at(&up.address);
    nobody.bearing(TOKEN).until(LIST_JOBS, Code::Ok).await;
    for caller in [nobody.clone(), nobody.with("x-api-key", ALICE), nobody.with("tidegate-durable", "async")] {
        caller.assert_refused(ECHO, PermissionDenied, "NO_ROUTE").await;
    }
    let job = json!({ "tasks": [{ "call": { "method": ECHO } }] });
    nobody.bearing(TOKEN).assert_request_refused(SUBMIT_JOB, &job, PermissionDenied, "NO_ROUTE").await;
    assert_eq!(scene.backend.calls(), []);

    nobody.assert_passes(GET).await;
    nobody.assert_passes(crate::PUT).await;
    nobody.call(Protocol::Grpc, "/grpc.health.v1.Health/Check", &json!({})).await.ok();
    assert_eq!(nobody.get("/no/such/path").await.status(), StatusCode::NOT_FOUND);
}

#[tokio::test]
async fn a_guard_that_fits_no_method_is_reported_and_status_shows_every_guard() {
    let scene = Scene::new().await;
    scene.write("api.binpb", tidegate_test_backend::FILE_DESCRIPTOR_SET);
    let gateway = scene
        .gateway(&format!(
            "schema.descriptor_set = 'api.binpb'\n{PARTNERS}
            [[routes]]\nservice = 'test.echo.v1.EchoServcie'\nauth = ['partners']
            [[routes]]\nservice = '.{ECHO_SERVICE}'\nallow = []
            [[routes]]\nservice = 'MirrorService'\nallow = []
            [[routes]]\nmethod = 'Colect'\nallow = []
            [[routes]]\nservice = '{ECHO_SERVICE}'\nauth = ['partners']\ndeny = [{{ method = 'Expadn' }}, {{ method = 'P*' }}]
            [[routes]]\nopen = true"
        ))
        .await;
    let shown = scene.site.stdout(&gateway, &["status"]).await;
    let checked = scene.complaint(scene.site.command(&["check", "gateway.toml"])).await;
    for (key, meant) in [
        ("routes[0].service", ECHO_SERVICE),
        ("routes[1].service", ECHO_SERVICE),
        ("routes[2].service", MIRROR_SERVICE),
        ("routes[3].method", "Collect"),
        ("routes[4].deny[0].method", "Expand"),
    ] {
        gateway.logged(key).await;
        for text in [&shown, &checked] {
            let advice = format!("did you mean `{meant}`?");
            assert!(text.lines().any(|line| line.contains(key) && line.contains(&advice)), "{key} in {text}");
        }
    }
    let status = status(&gateway).await;
    assert_eq!(status["problems"].as_array().map(Vec::len), Some(5), "{status}");
    for (index, guard) in [(0, "auth partners"), (1, "closed"), (4, "auth partners; deny Expadn, P*"), (5, "open")] {
        assert_eq!(status["routes"][index]["guard"], guard);
        assert!(shown.lines().any(|line| line.trim_end().ends_with(guard)), "{shown}");
    }
}

#[tokio::test]
async fn a_file_that_is_emptied_or_cut_short_leaves_the_guards_in_force() {
    let scene = Scene::new().await;
    let start = format!("{PARTNERS}[[routes]]\nopen = true\nmethod = 'Get'\n");
    scene.write("gateway.toml", format!("{start}[[routes]]\nauth = ['partners']\n"));
    let backend = scene.backend.address().to_string();
    let gateway = scene.start(&["serve", "gateway", "--config", "gateway.toml", "--backend", &backend], |c| c).await;
    let nobody = Caller::at(&gateway.address);
    for (text, words) in [
        ("", "has become empty"),
        (PARTNERS, "add `[[routes]]` with `open = true`"),
        ("\u{feff}# [[routes]]\r\n \n", "has become empty"),
        (start.as_str(), "would remove every guard"),
        (start.trim_end_matches("method = 'Get'\n"), "as if half written"),
        ("[[routes]]\ntimeout = '1s'", "would remove every guard"),
    ] {
        scene.write("gateway.toml", text);
        refuses_file(&gateway, words).await;
        nobody.assert_refused(ECHO, Unauthenticated, "CREDENTIALS_MISSING").await;
    }
    scene.write("gateway.toml", "[[routes]]\nmethod = 'Echo'\nopen = true");
    nobody.until(ECHO, Code::Ok).await;
}

#[tokio::test]
async fn a_file_that_is_cut_in_mid_line_keeps_its_deny_and_one_that_is_edited_does_not() {
    let scene = Scene::new().await;
    let route = "[[routes]]\nallow = [{ method = '*' }]\n";
    let gateway = scene.gateway(&format!("{route}  # Not yet.\n  deny = [{{ method = 'Echo' }}]\n")).await;
    let (whole, nobody) =
        (std::fs::read_to_string(scene.site.path("gateway.toml")).unwrap(), Caller::at(&gateway.address));
    for (refusals, lost) in (1..).zip([" yet", "deny"]) {
        scene.write("gateway.toml", whole.split_once(lost).unwrap().0);
        let is_refused = || gateway.log().matches("in the middle of a line").count() >= refusals;
        eventually("the refusal", async || is_refused().then_some(()).ok_or(())).await;
        nobody.assert_refused(ECHO, PermissionDenied, "CALLER_DENIED").await;
    }
    scene.write("gateway.toml", whole.split_once("  deny").unwrap().0);
    nobody.until(ECHO, Code::Ok).await;
}

#[tokio::test]
async fn a_guard_whose_known_methods_all_take_earlier_routes_is_reported() {
    let scene = Scene::new().await;
    scene.write("api.binpb", tidegate_test_backend::FILE_DESCRIPTOR_SET);
    let check = async |routes: &str| {
        scene.configure(&format!("schema.descriptor_set = 'api.binpb'\n{routes}"));
        let output = scene.site.command(&["check", "gateway.toml"]).output().await.expect("a program");
        String::from_utf8_lossy(&output.stderr).into_owned()
    };
    let open = "[[routes]]\nservice = 'test.echo.*'\nopen = true\n";
    for guarded in ["method = 'Collect'", "service = '*.EchoService'"] {
        let said = check(&format!("{open}[[routes]]\n{guarded}\nauth = ['token']")).await;
        assert!(said.contains("routes[1]: earlier routes take every known method"), "{said}");
        assert_eq!(check(&format!("{open}authority = 'a.test'\n[[routes]]\n{guarded}\nauth = ['token']")).await, "");
    }

    // A back end with no schema might serve any name, but not one that is a slip of the pen away from a known one.
    let opaque = "[backends.opaque]\naddresses = ['opaque:1']\n[[routes]]\nauth = ['token']\n";
    assert!(check(&format!("{opaque}service = 'test.echo.v1.EchoServcie'")).await.contains("did you mean"));
    for other in ["test.echo.v2.EchoService", "shop.v1.Orders"] {
        assert_eq!(check(&format!("{opaque}service = '{other}'")).await, "");
    }
}

#[tokio::test]
async fn a_host_with_a_final_dot_meets_the_same_guard() {
    let scene = Scene::new().await;
    let gateway = scene.gateway("[[routes]]\nauthority = 'a.test'\nallow = []\n[[routes]]\nopen = true").await;
    gateway.logged("learnt a schema").await;
    for host in ["a.test.", "A.test.:80"] {
        Caller::at(&gateway.address).naming(host).assert_refused(ECHO, PermissionDenied, "CALLER_DENIED").await;
    }
}

#[tokio::test]
async fn a_file_with_no_guard_may_start_empty_but_not_become_so() {
    let scene = Scene::new().await;
    scene.write("gateway.toml", "# Nothing yet.");
    let gateway = scene.start(&["serve", "gateway", "--config", "gateway.toml"], |command| command).await;
    scene.write("gateway.toml", "# Still nothing.");
    gateway.logged("reloaded the configuration").await;
    scene.configure("");
    Caller::at(&gateway.address).until(ECHO, Code::Ok).await;
    scene.write("gateway.toml", "");
    gateway.signal(Signal::HUP);
    refuses_file(&gateway, "has become empty").await;
    Caller::at(&gateway.address).assert_passes(ECHO).await;
}

#[tokio::test]
async fn status_names_a_key_file_that_is_gone() {
    let scene = Scene::new().await;
    let gateway = scene.gateway(&format!("{PARTNERS}[[routes]]\nauth = ['partners']")).await;
    std::fs::remove_file(scene.site.path("keys")).expect("a file");
    eventually("the problem", async || {
        let problems = status(&gateway).await["problems"].to_string();
        if problems.contains("keys") { Ok(()) } else { Err(problems) }
    })
    .await;
}

#[tokio::test]
async fn the_handshake_tells_no_stranger_where_the_back_ends_are() {
    let scene = Scene::new().await;
    let down = scene.site.address();
    scene.write("gateway.toml", "[[routes]]\nauth = ['token']");
    let gateway = scene.start(&["serve", "gateway", "--config", "gateway.toml", "--backend", &down], |c| c).await;
    let (path, request) = ("/tidegate.handshake.v1.HandshakeService/Handshake", json!({ "service": ECHO_SERVICE }));
    let answer = Caller::at(&gateway.address).call(Protocol::Grpc, path, &request).await;
    answer.assert_refused(Code::Unavailable, "BACKEND_UNDISCOVERED");
    assert!(!answer.message.contains(&down), "{answer:?}");
}

async fn reflect(gateway: &Process, question: MessageRequest) -> MessageResponse {
    let client = tidegate_client::Client::new([gateway.address.parse().expect("an address")], None);
    let mut client = ServerReflectionClient::new(client.channel("grpc.reflection.v1.ServerReflection"));
    let questions =
        tokio_stream::once(ServerReflectionRequest { host: String::new(), message_request: Some(question) });
    let mut answers = client.server_reflection_info(questions).await.expect("a stream").into_inner();
    answers.message().await.expect("a stream").and_then(|answer| answer.message_response).expect("an answer")
}

#[tokio::test]
async fn reflection_and_openapi_leave_out_a_service_that_is_closed_to_everyone() {
    let guarded = "[[routes]]\nservice = 'test.echo.*'\nmethod = 'Echo'\nauth = ['partners']\n";
    for rest in [
        "",
        "[[routes]]\nallow = []",
        "[[routes]]\nallow = [{ method = 'ListCalls' }]",
        "[[routes]]\nservice = 'test.mirror.*'\ndeny = [{ method = '*' }]\n[[routes]]\nopen = true",
    ] {
        let scene = Scene::new().await;
        let gateway = scene.gateway(&format!("{PARTNERS}{guarded}{rest}")).await;
        let nobody = Caller::at(&gateway.address);
        nobody.with("x-api-key", ALICE).until(ECHO, Code::Ok).await;
        let document = eventually("the schema", async || {
            let document = String::from_utf8_lossy(nobody.get("/_tidegate/openapi.json").await.body()).into_owned();
            if document.contains(ECHO_SERVICE) { Ok(document) } else { Err(document) }
        });
        let listed =
            [document.await, format!("{:?}", reflect(&gateway, MessageRequest::ListServices("".into())).await)];
        for text in listed {
            assert!(text.contains(ECHO_SERVICE) && !text.contains("test.mirror"), "{rest}: {text}");
        }
        for question in [
            MessageRequest::FileContainingSymbol(MIRROR_SERVICE.to_owned()),
            MessageRequest::FileByFilename("test/mirror/v1/mirror.proto".to_owned()),
        ] {
            assert!(matches!(reflect(&gateway, question).await, MessageResponse::ErrorResponse(_)), "{rest}");
        }
        let closed = nobody.call(Protocol::Rest, &format!("/{MIRROR_SERVICE}/Plain"), &json!({})).await;
        assert_eq!(closed.code, PermissionDenied, "{closed:?}");
    }
}

#[tokio::test]
async fn no_refusal_or_any_tells_a_stranger_the_names_in_a_closed_service() {
    let scene = Scene::new().await;
    for rest in ["", "[[routes]]\nallow = []"] {
        let gateway =
            scene.gateway(&format!("{PARTNERS}[[routes]]\nservice = 'test.echo.*'\nauth = ['partners']\n{rest}")).await;
        let nobody = Caller::at(&gateway.address);
        nobody.with("x-api-key", ALICE).until(ECHO, Code::Ok).await;
        let refusal = nobody.get("/v1/things/7").await;
        let text = String::from_utf8_lossy(refusal.body());
        assert_eq!(refusal.status(), StatusCode::FORBIDDEN, "{text}");
        assert!(text.contains("GET /v1/things/7") && !text.contains("Mirror"), "{text}");
        assert!(!String::from_utf8_lossy(nobody.get("/_tidegate/metrics").await.body()).contains("Mirror"));
        gateway.logged(MIRROR_SERVICE).await;
    }

    let routes = "[[routes]]\nservice = 'test.mirror.*'\nopen = true\n[[routes]]\nallow = []";
    let gateway = scene.gateway(routes).await;
    let (nobody, plain) = (Caller::at(&gateway.address), format!("/{MIRROR_SERVICE}/Plain"));
    nobody.until(&plain, Code::Ok).await;
    for caller in [nobody.clone(), nobody.with("connect-protocol-version", "1")] {
        let pack = async |name: &str| {
            let body = json!({ "packed": { "@type": format!("x/{name}") } }).to_string();
            let request = http::Request::post(&plain).header("content-type", "application/json").body(body.into());
            let answer = caller.send(false, request.expect("a request")).await.expect("an answer");
            (answer.status(), String::from_utf8_lossy(answer.body()).replace(name, "NAME"))
        };
        assert_eq!(pack("test.mirror.v1.Thing").await.0, StatusCode::OK);
        assert_eq!(pack("test.echo.v1.EchoRequest").await.0, StatusCode::BAD_REQUEST);
        assert_eq!(pack("test.echo.v1.EchoRequest").await, pack("test.echo.v1.Imagined").await);
    }
}
